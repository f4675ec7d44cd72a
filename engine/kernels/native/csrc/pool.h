// How the threads inside a kernel share its work.
#pragma once

#include "kernels.h"

// Waits for every thread. pool_run puts one between kernels.
void barrier(const context *);

// Hands out each of `count` tasks once between two barriers, then -1. A thread goes through its own
// share in order, and then helps with the others', so a slow core does not hold up the rest.
int64_t claim_task(const context *, int64_t count);

typedef struct {
    int64_t start, stop;
} span;

// This thread's even share of `count` tasks.
static inline span my_share(const context *c, int64_t count) {
    return (span){count * c->thread / c->threads, count * (c->thread + 1) / c->threads};
}

// One turn of a busy wait. It gives the core away when the wait drags on, since the thread
// that is awaited may need that very core.
void relax(int64_t turn);
