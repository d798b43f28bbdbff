// How threads work on one share together. Cores run at different speeds: they may be of two kinds,
// throttled, or shared with a neighbour. So a thread that ends early joins one that has not.
//
// A share is a series of steps, each cut into the same parts of its rows. These pieces are claimed
// in order, and a piece waits for the same part of the step before. Every sum is then made in one
// order, whichever threads make it.
#pragma once
#include <sched.h>

#include "vector.h"

#define MOST_PARTS 26  // so that a share's progress is two cache lines

struct progress {
    i64 claimed;
    float *sums;  // that the first thread lends, where C is too narrow to hold them
    int begun;
    uint32_t steps_done[MOST_PARTS];  // for each part
} __attribute__((aligned(LINE * sizeof(float))));

// In all of these, `progress` is NULL for a share that one thread has to itself.

// Whether this thread is to work on the share. It joins another only if `enough` pieces are left.
enum entry { TOO_LATE, JOINED, BEGAN };

INLINE enum entry enter(struct progress *progress, i64 pieces, i64 enough) {
    if (!progress || !__atomic_exchange_n(&progress->begun, 1, __ATOMIC_RELAXED)) return BEGAN;
    i64 left = pieces - __atomic_load_n(&progress->claimed, __ATOMIC_RELAXED);
    return left >= enough ? JOINED : TOO_LATE;
}

// The thread that `began` lends its `own`. One that joins before then gets NULL.
INLINE float *shared_sums(struct progress *progress, int began, float *own) {
    if (!began) return __atomic_load_n(&progress->sums, __ATOMIC_ACQUIRE);
    if (progress) __atomic_store_n(&progress->sums, own, __ATOMIC_RELEASE);
    return own;
}

INLINE i64 claim_after(struct progress *progress, i64 piece) {
    return progress ? __atomic_fetch_add(&progress->claimed, 1, __ATOMIC_RELAXED) : piece + 1;
}

// It seldom waits: only for a thread that has fallen a whole step behind, having lost its core.
INLINE void await_step(struct progress *progress, i64 part, i64 step) {
    while (progress &&
           __atomic_load_n(&progress->steps_done[part], __ATOMIC_ACQUIRE) != (uint32_t)step)
        sched_yield();
}

INLINE void finish_step(struct progress *progress, i64 part, i64 step) {
    if (progress) __atomic_store_n(&progress->steps_done[part], step + 1, __ATOMIC_RELEASE);
}
