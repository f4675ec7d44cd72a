// How the threads inside a kernel share its work.
#pragma once

#include "kernels.h"

// Waits for every thread. pool_run puts one between kernels.
void barrier(const context *);

// Returns each of `count` task numbers once between two barriers, then -1. A thread takes its own share in
// order and then steals from other threads, so that a slow core does not hold up the rest.
int64_t claim_task(const context *, int64_t count);

typedef struct {
    int64_t start, stop;
} span;

// This thread's even share of `count` tasks.
static inline span my_share(const context *c, int64_t count) {
    return (span){count * c->thread / c->threads, count * (c->thread + 1) / c->threads};
}

// One iteration of a busy wait. After many spins it yields the core, because the awaited thread may need that
// same core.
void spin_wait(int64_t spins);
