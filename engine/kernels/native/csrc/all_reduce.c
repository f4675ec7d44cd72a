// All-reduce among the ranks of one host, through shared memory.
//
// In each round, a rank copies its part to its buffer, increments its counter, waits for the other ranks'
// counters and sums all buffers in rank order. Two sets of buffers alternate. That is enough, because a rank
// can start round n + 2 only after every other rank has published round n + 1, and so has finished reading
// the buffers of round n.
#include <stdatomic.h>

#include "pool.h"
#include "vector.h"

static atomic_llong *counter_of(const all_reduce_arguments *a, int64_t rank) {
    return (atomic_llong *)(a->counters + rank * COUNTER_BYTES);
}

static float *buffer_of(const all_reduce_arguments *a, int64_t round, int64_t rank) {
    return a->buffers + (round % 2 * a->ranks + rank) * a->buffer_floats;
}

static int64_t count_tasks(const context *c, const void *arguments) {
    return (void)arguments, count_row_tasks(c, 16);
}

static int64_t count_one(const context *c, const void *arguments) { return (void)c, (void)arguments, 1; }

static int publish_rows(const context *c, const void *arguments, int64_t task) {
    const all_reduce_arguments *a = arguments;
    const span rows = rows_of_task(c, task);
    const int64_t start = rows.start * a->width, n = (rows.stop - rows.start) * a->width;
    float *buffer = buffer_of(a, *counter_of(a, a->rank), a->rank);
    memcpy(buffer + start, a->part + start, (size_t)n * sizeof(float));
    return 1;
}

static int wait_for_ranks(const context *c, const void *arguments, int64_t task) {
    const all_reduce_arguments *a = arguments;
    const int64_t round = (*counter_of(a, a->rank))++;
    for (int64_t rank = 0, spins = 0; rank < a->ranks; rank++)
        while (*counter_of(a, rank) <= round) spin_wait(spins++);
    return (void)c, (void)task, 1;
}

static int add_up_rows(const context *c, const void *arguments, int64_t task) {
    const all_reduce_arguments *a = arguments;
    const span rows = rows_of_task(c, task);
    const int64_t start = rows.start * a->width, n = (rows.stop - rows.start) * a->width;
    const float *parts = buffer_of(a, *counter_of(a, a->rank) - 1, 0) + start;
    EACH_PART(i, left, n, {
        vec sum = vec_load_part(parts + i, left, 0);
        for (int64_t rank = 1; rank < a->ranks; rank++)
            sum += vec_load_part(parts + rank * a->buffer_floats + i, left, 0);
        vec_store_part(a->residual + start + i, vec_load_part(a->residual + start + i, left, 0) + sum, left);
    });
    return 1;
}

const kernel publish_part = {count_tasks, publish_rows};
const kernel wait_for_parts = {count_one, wait_for_ranks};
const kernel add_up_parts = {count_tasks, add_up_rows};
