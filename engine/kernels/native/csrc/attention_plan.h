// How a step's attention is divided into tasks. It is worked out once a step, for all layers of one kind.
#pragma once

#include "amx.h"
#include "kv_cache.h"
#include "pool.h"
#include "tile.h"

enum {
    SEGMENT_TOKENS = 256,  // segment i is the positions from i * SEGMENT_TOKENS on
    TASK_QUERIES = HAS_AMX ? AMX_ROWS : 8 * TILE_ROWS,
};

// The chunks are sorted so that those whose tables begin with the same blocks are adjacent.
typedef struct {
    const int32_t *blocks;
    int64_t chunk, first_row;  // its index in the batch, and how many rows are sorted before it
    int64_t shareable;         // its first segments, which are whole before its first row
    int64_t shared;            // how many of those it has in common with the chunk before it
    int64_t block_size;
} sorted_chunk;

// Up to TASK_QUERIES queries for each KV head. Query i is of sorted row i / group, with the largest group.
typedef struct {
    span queries, segments;  // the latter are those that any of the queries sees
    int64_t first_chunk;     // of the sorted ones
    int64_t width;           // a task has the segments from one multiple of this power of two to the next
    int64_t first_task, tasks;  // within a head
    int64_t first_partial;      // with several tasks, each leaves a partial result for each query
} query_set;

struct attention_plan {
    int64_t batch_number, threads;  // what it was made for
    int64_t group;                  // the most query heads of any KV head
    int64_t num_sets, tasks, num_partials;  // for each KV head
    sorted_chunk *chunks;
    query_set *sets;
    float *partials;  // [KV head][num_partials][partial_floats]
};

// A partial result is a query's weighted values over some segments, then a vector whose lanes add up to the
// sum of the weights, then a vector of the highest score, to which the weights are relative.
INLINE int64_t partial_floats(int64_t head_size) { return round_up(head_size, PANEL) + 2 * LANES; }

// The width of the subtree from segment 0 on that has all of a set's segments.
INLINE int64_t tree_width(const query_set *s) {
    int64_t width = 1;
    while (width < s->segments.stop) width *= 2;
    return width;
}

INLINE span visible_positions(const attention_arguments *a, int64_t position) {
    return (span){MAX(position + 1 - a->window, 0), position + 1};
}

INLINE span covering(span a, span b) { return (span){MIN(a.start, b.start), MAX(a.stop, b.stop)}; }

// Brings `a->plan` up to date. Only `count_tasks` may call it, since no task runs then.
const attention_plan *plan_attention(const context *, const attention_arguments *);
