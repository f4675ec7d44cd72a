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

void all_reduce(const context *c, const void *arguments) {
    const all_reduce_arguments *a = arguments;
    const int64_t round = atomic_load(counter_of(a, a->rank));
    float *buffers = a->buffers + round % 2 * a->ranks * a->buffer_floats;
    const span rows = my_share(c, c->rows);
    const int64_t start = rows.start * a->width, n = (rows.stop - rows.start) * a->width;

    memcpy(buffers + a->rank * a->buffer_floats + start, a->part + start, (size_t)n * sizeof(float));
    barrier(c);
    if (c->thread == 0) atomic_store_explicit(counter_of(a, a->rank), round + 1, memory_order_release);
    for (int64_t rank = 0, spins = 0; rank < a->ranks; rank++)
        while (atomic_load_explicit(counter_of(a, rank), memory_order_acquire) <= round) spin_wait(spins++);

    EACH_PART(i, left, n, {
        vec sum = vec_load_part(buffers + start + i, left, 0);
        for (int64_t rank = 1; rank < a->ranks; rank++)
            sum += vec_load_part(buffers + rank * a->buffer_floats + start + i, left, 0);
        vec_store_part(a->residual + start + i, vec_load_part(a->residual + start + i, left, 0) + sum, left);
    });
}
