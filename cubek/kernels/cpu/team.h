// Running the shares of a launch on torch's OpenMP threads.
#pragma once
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "element.h"
#include "progress.h"

#define MOST_VISITED 256  // shares, whose progress is kept on the stack

// native.c fills this in. A template may declare more of its problem's operands.
struct call {
    i64 threads;
    element *c;
    const element *a, *b;
    const element *bias;  // or NULL
};

INLINE i64 share_start(i64 length, i64 unit, i64 shares, i64 share) {
    return min(length, ceil_div(length, unit) * share / shares * unit);
}

// The largest block up to `limit` that cuts `length` into near-equal parts of whole units.
INLINE i64 even_block(i64 length, i64 limit, i64 unit) {
    return min(limit, round_up(ceil_div(length, ceil_div(length, limit)), unit));
}

// A look at another thread's share costs a cache miss and some divisions, about 0.3 us. This many
// multiplications take over 30 us. Fewer rows than a tile's take no less time: B binds them.
#define PRODUCTS_A_VISIT (1 << 21)
#define BOUND_BY_B_ROWS 8

INLINE i64 visits_for(i64 rows, double b_elements, const struct call *call) {
    double visits = max(rows, BOUND_BY_B_ROWS) * b_elements / call->threads / PRODUCTS_A_VISIT;
    return visits < MOST_VISITED ? visits : MOST_VISITED;
}

// Memory this large comes fresh from the system, and its small pages' faults can take as long as
// the product. numpy gives the same advice, from the same size.
INLINE void ask_for_huge_pages(element *start, i64 count) {
#ifdef MADV_HUGEPAGE
    const uintptr_t huge = 2 << 20, first = ((uintptr_t)start + huge - 1) & -huge;
    if (count * sizeof(element) >= 2 * huge)
        madvise((void *)first, ((uintptr_t)(start + count) & -huge) - first, MADV_HUGEPAGE);
#endif
}

INLINE float *allocate(i64 floats) {
    return aligned_alloc(LINE * sizeof(float), round_up(floats, LINE) * sizeof(float));
}

// OpenMP's threads do not survive a fork, and a child that waited for them would hang.
// launcher.py calls note_fork for a fork that came before this library was loaded.
static int forked;
void note_fork(void) { forked = 1; }
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(0, 0, note_fork); }

// A thread keeps one for all its shares. glibc is slow to reuse small aligned blocks, so one
// allocation for each share would grow the heap with the number of groups.
struct scratch {
    float *data;
    i64 floats;
};

INLINE float *reserve(struct scratch *own, i64 floats) {
    if (floats > own->floats) {
        free(own->data);
        own->data = allocate(floats);
        own->floats = own->data ? floats : 0;
    }
    return own->data;
}

struct plan;
typedef int share_runner(const struct plan *, const struct call *, float *common,
                         struct scratch *own, i64 share, struct progress *progress);

// Runs the shares from `first` to `end`, then looks in on `visits` of those before them. It goes
// backwards, and so meets their own thread coming forwards.
INLINE int run_in_turn(share_runner run, const struct plan *plan, const struct call *call,
                       float *common, i64 first, i64 end, i64 shares, i64 visits,
                       struct progress *progress) {
    struct scratch own = {0};
    int failed = 0;
    for (i64 turn = first; turn < end + min(visits, shares - (end - first)); turn++) {
        i64 share = turn < end ? turn : first - 1 - (turn - end);
        share += share < 0 ? shares : 0;
        failed |= run(plan, call, common, &own, share, visits ? progress + share : NULL);
    }
    free(own.data);
    return failed;
}

// The last thread to end makes a system call for OpenMP, of up to half a microsecond. If that is
// not the caller, it overlaps the caller's next steps. So one other waits for it, though not long.
struct caller {
    _Alignas(64) int has_ended;
};

INLINE void let_caller_end_first(struct caller *caller, i64 thread) {
    if (!thread) __atomic_store_n(&caller->has_ended, 1, __ATOMIC_RELAXED);
    for (int looks = thread == 1 ? 8192 : 0; looks; looks--)
        if (__atomic_load_n(&caller->has_ended, __ATOMIC_RELAXED)) return;
}

// At most `most_busy` threads take shares. Each may visit `visits` of the others', for which `run`
// must heed its `progress`. Returns whether any share failed.
INLINE int run_shares(share_runner run, const struct plan *plan, const struct call *call,
                      float *common, i64 shares, i64 most_busy, i64 visits) {
    i64 busy = forked ? 1 : min(min(call->threads, most_busy), shares);
    if (busy == 1) return run_in_turn(run, plan, call, common, 0, shares, shares, 0, NULL);
    if (shares > MOST_VISITED) visits = 0;
    struct progress progress[visits ? shares : 1];
    memset(progress, 0, sizeof progress);
    int failed = 0;
    struct caller caller = {0};
    // Always the whole team: libgomp ends the threads that a smaller one leaves out.
#pragma omp parallel for schedule(static) num_threads(call->threads)
    for (i64 thread = 0; thread < busy; thread++) {
        if (run_in_turn(run, plan, call, common, shares * thread / busy,
                        shares * (thread + 1) / busy, shares, visits, progress))
            __atomic_store_n(&failed, 1, __ATOMIC_RELAXED);
        let_caller_end_first(&caller, thread);
    }
    return failed;
}
