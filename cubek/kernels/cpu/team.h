// Running the shares of a launch on torch's OpenMP threads. No share ever waits for another.
#pragma once
#include <pthread.h>
#include <stdlib.h>

#include "vector.h"

// launcher.py packs this.
struct call {
    const float *a, *b;
    float *c;
    i64 threads;
    const float *bias;  // or NULL
};

INLINE i64 share_start(i64 length, i64 unit, i64 shares, i64 share) {
    return min(length, ceil_div(length, unit) * share / shares * unit);
}

INLINE float *allocate(i64 floats) {
    return aligned_alloc(LINE * sizeof(float), round_up(floats, LINE) * sizeof(float));
}

// OpenMP's threads do not survive a fork, and a child that waited for them would hang.
// launcher.py calls note_fork for a fork that came before this library was loaded.
static int forked;
void note_fork(void) { forked = 1; }
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(0, 0, note_fork); }

struct plan;
typedef int share_runner(const struct plan *, const struct call *, float *common, i64 share);

// At most `most_busy` threads take shares. Returns whether any share failed.
INLINE int run_shares(share_runner run, const struct plan *plan, const struct call *call,
                      float *common, i64 shares, i64 most_busy) {
    i64 busy = forked ? 1 : min(min(call->threads, most_busy), shares);
    int failed = 0;
    if (busy == 1) {
        for (i64 share = 0; share < shares; share++) failed |= run(plan, call, common, share);
        return failed;
    }
    // Always the whole team: libgomp ends the threads that a smaller one leaves out.
#pragma omp parallel for schedule(static) num_threads(call->threads)
    for (i64 thread = 0; thread < busy; thread++)
        for (i64 share = shares * thread / busy; share < shares * (thread + 1) / busy; share++)
            if (run(plan, call, common, share)) __atomic_store_n(&failed, 1, __ATOMIC_RELAXED);
    return failed;
}
