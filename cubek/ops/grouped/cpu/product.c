// F.grouped_mm, with all its groups in one call.
#include "walk.h"

// The routine's `plan` packs this.
struct job {
    i64 rows, groups, threads;
    i64 sums_rows;  // 1 for a weight's gradient, whose A is `shape.k` by `rows`
    struct shape shape;
};

struct operands {
    i64 threads;
    element *c;
    const element *a, *b;
    const int32_t *ends;
};

// Returns 0, or 1 if scratch memory could not be had.
int launch(const struct job *job, const struct operands *call) {
    const struct shape *shape = &job->shape;
    const i64 n = shape->n, k = shape->k, threads = busy_threads(call->threads, job->threads);
    const i64 chunks = job->sums_rows ? job->groups * ceil_div(k, shape->mc)
                                      : most_chunks(shape, job->rows, job->groups);
    struct walk walk = {shape, WHOLE, write_sums, call->c};
    if (!make_room(&walk, chunks, threads)) return 1;
    ask_for_huge_pages(call->c, (job->sums_rows ? job->groups * k : job->rows) * n);
    i64 start = 0;
    for (i64 group = 0; group < job->groups; group++) {
        const i64 rows = max(min(call->ends[group], job->rows) - start, 0);
        const element *a = call->a + start * k;
        const element *b = job->sums_rows ? call->b + start * n : matrix_of(shape, call->b, group);
        if (!job->sums_rows)
            add_chunks(&walk, (struct chunk){a, NULL, k, 1, b, group, start, rows, k});
        else if (rows)
            add_chunks(&walk, (struct chunk){a, NULL, 1, k, b, group, group * k, k, rows});
        else
            memset(call->c + group * k * n, 0, k * n * sizeof(element));
        start += rows;
    }
    if (!job->sums_rows) memset(call->c + start * n, 0, (job->rows - start) * n * sizeof(element));
    share_out(&walk, threads);
    int failed = 0;
    // Always the whole team, as in team.h.
#pragma omp parallel for schedule(static) num_threads(call->threads) if (threads > 1) \
    reduction(| : failed)
    for (i64 thread = 0; thread < threads; thread++) {
        struct scratch own = {0};
        failed |= take_units(&walk, thread, threads, &own);
        free(own.data);
    }
    free(walk.runs);
    return failed;
}
