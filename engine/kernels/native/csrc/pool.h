// What a kernel needs of the thread pool.
#pragma once

#include "kernels.h"

typedef struct {
    int64_t start, stop;
} span;

// For a kernel whose tasks are `height` consecutive rows each.
static inline int64_t count_row_tasks(const context *c, int64_t height) {
    return (c->rows + height - 1) / height;
}

static inline span rows_of_task(const context *c, int64_t task) {
    return (span){c->rows * task / c->tasks, c->rows * (task + 1) / c->tasks};
}

// Between these two calls, another thread may take the task over and start it again. That happens if Linux
// gives this thread's core to another process. This thread may then wake up many kernels later. So between
// the calls it may write only to its scratch, and read only its own stack and memory that outlives the pool.
// If `keep_task` returns false, the task must return at once.
void offer_task(const context *);
int keep_task(const context *);

// One iteration of a busy wait. After many spins it yields the core, because the awaited thread may need that
// same core.
void spin_wait(int64_t spins);
