// The sum of a tensor over the ranks of one host, through memory that they all map.
//
// Each rank copies its part to a tray, raises its count of rounds, waits for the others' counts and
// adds up the trays in rank order. Two trays take turns: a rank can reach round n + 2 only after
// every other has announced n + 1, and so has finished reading the trays of round n.
#include <stdatomic.h>

#include "pool.h"
#include "vector.h"

static atomic_llong *rounds_of(const all_reduce_arguments *a, int64_t rank) {
    return (atomic_llong *)(a->counts + rank * COUNT_BYTES);
}

void all_reduce(const context *c, const void *arguments) {
    const all_reduce_arguments *a = arguments;
    const int64_t round = atomic_load(rounds_of(a, a->rank));
    float *trays = a->trays + round % 2 * a->ranks * a->tray_floats;
    const span rows = my_share(c, c->rows);
    const int64_t start = rows.start * a->width, n = (rows.stop - rows.start) * a->width;

    memcpy(trays + a->rank * a->tray_floats + start, a->part + start, (size_t)n * sizeof(float));
    barrier(c);
    if (c->thread == 0) atomic_store_explicit(rounds_of(a, a->rank), round + 1, memory_order_release);
    for (int64_t rank = 0, turn = 0; rank < a->ranks; rank++)
        while (atomic_load_explicit(rounds_of(a, rank), memory_order_acquire) <= round) relax(turn++);

    EACH_PART(i, left, n, {
        vec sum = vec_load_part(trays + start + i, left, 0);
        for (int64_t rank = 1; rank < a->ranks; rank++)
            sum += vec_load_part(trays + rank * a->tray_floats + start + i, left, 0);
        vec_store_part(a->residual + start + i, vec_load_part(a->residual + start + i, left, 0) + sum, left);
    });
}
