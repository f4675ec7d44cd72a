// Finds the chunks that share a prefix, puts their queries into the same sets, and divides the segments of
// any set that would keep the other threads waiting.
#include "attention_plan.h"

#include <stdlib.h>

enum {
    TASKS_PER_THREAD = 8,  // a set is divided if it is more than this fraction of a thread's work
    READ_COST = 8,         // reading KV from memory takes about as long as this many queries' arithmetic
};

static int64_t most_sets(int64_t rows, int64_t group) { return rows * ceil_div(group, TASK_QUERIES); }

static int64_t bytes_before_partials(int64_t rows, int64_t group) {
    const int64_t lists = (rows + 1) * sizeof(sorted_chunk) + most_sets(rows, group) * sizeof(query_set);
    return round_up(sizeof(attention_plan) + lists, 64);
}

// A divided set has under twice the tasks that its cost asks for, because the width is rounded down, and up
// to two more at its ends.
int64_t attention_plan_bytes(int64_t rows, int64_t group, int64_t head_size, int64_t threads) {
    const int64_t partials = 4 * TASKS_PER_THREAD * threads * TASK_QUERIES;
    return bytes_before_partials(rows, group) + partials * partial_floats(head_size) * sizeof(float);
}

static int64_t shareable_blocks(const sorted_chunk *c) {
    return ceil_div(c->shareable * SEGMENT_TOKENS, c->block_size);
}

static int64_t common_blocks(const sorted_chunk *a, const sorted_chunk *b) {
    const int64_t most = MIN(shareable_blocks(a), shareable_blocks(b));
    int64_t count = 0;
    while (count < most && a->blocks[count] == b->blocks[count]) count++;
    return count;
}

static int compare_chunks(const void *first, const void *second) {
    const sorted_chunk *a = first, *b = second;
    const int64_t at = common_blocks(a, b);
    if (at < shareable_blocks(a) && at < shareable_blocks(b)) return a->blocks[at] - b->blocks[at];
    return (int)(a->shareable != b->shareable ? a->shareable - b->shareable : a->chunk - b->chunk);
}

// A chunk whose window has left position 0 shares nothing, since its first blocks may be any.
static void sort_chunks(const batch *b, const attention_arguments *a, sorted_chunk *chunks) {
    for (int64_t i = 0; i < b->chunks; i++) {
        const span seen = visible_positions(a, b->start_positions[i]);
        chunks[i] = (sorted_chunk){.blocks = blocks_of(b, a->table, i), .chunk = i, .block_size = b->block_size};
        chunks[i].shareable = seen.start ? 0 : b->start_positions[i] / SEGMENT_TOKENS;
    }
    qsort(chunks, (size_t)b->chunks, sizeof *chunks, compare_chunks);
    chunks[b->chunks] = (sorted_chunk){0};
    for (sorted_chunk *c = chunks; c < chunks + b->chunks; c++) {
        const int64_t common = c > chunks ? common_blocks(c - 1, c) * b->block_size / SEGMENT_TOKENS : 0;
        c->shared = common ? MIN(common, MIN(c[-1].shareable, c->shareable)) : 0;
        c[1].first_row = c->first_row + b->row_starts[c->chunk + 1] - b->row_starts[c->chunk];
    }
}

// `chunk` is not after the chunk of the first query.
static query_set make_set(const batch *b, const attention_arguments *a, int64_t chunk, span queries) {
    const attention_plan *p = a->plan;
    const span rows = {queries.start / p->group, ceil_div(queries.stop, p->group)};
    while (p->chunks[chunk + 1].first_row <= rows.start) chunk++;
    span seen = {INT64_MAX, 0};
    for (const sorted_chunk *c = p->chunks + chunk; c->first_row < rows.stop; c++) {
        const int64_t offset = b->start_positions[c->chunk] - c->first_row;
        seen = covering(seen, visible_positions(a, offset + MAX(c->first_row, rows.start)));
        seen = covering(seen, visible_positions(a, offset + MIN(c[1].first_row, rows.stop) - 1));
    }
    const span segments = {seen.start / SEGMENT_TOKENS, ceil_div(seen.stop, SEGMENT_TOKENS)};
    return (query_set){.queries = queries, .segments = segments, .first_chunk = chunk};
}

// The queries of adjacent chunks that share any segment are divided evenly into sets.
static void make_sets(const batch *b, const attention_arguments *a) {
    attention_plan *p = a->plan;
    for (int64_t chunk = 0, end; chunk < b->chunks; chunk = end) {
        for (end = chunk + 1; p->chunks[end].shared;) end++;
        const int64_t first = p->chunks[chunk].first_row * p->group;
        const int64_t count = p->chunks[end].first_row * p->group - first, sets = ceil_div(count, TASK_QUERIES);
        for (int64_t i = 0; i < sets; i++) {
            const span queries = {first + count * i / sets, first + count * (i + 1) / sets};
            p->sets[p->num_sets++] = make_set(b, a, chunk, queries);
        }
    }
}

static int64_t segment_cost(const query_set *s) { return s->queries.stop - s->queries.start + READ_COST; }
static int64_t set_cost(const query_set *s) { return segment_cost(s) * (s->segments.stop - s->segments.start); }

static void make_tasks(attention_plan *p, int64_t heads) {
    int64_t total = 0;
    for (int64_t i = 0; i < p->num_sets; i++) total += heads * set_cost(p->sets + i);
    const int64_t limit = ceil_div(total, TASKS_PER_THREAD * p->threads);
    for (query_set *s = p->sets; s < p->sets + p->num_sets; s++) {
        s->width = tree_width(s);
        while (set_cost(s) > limit && s->width > 1 && s->width * segment_cost(s) > limit) s->width /= 2;
        s->tasks = ceil_div(s->segments.stop, s->width) - s->segments.start / s->width;
        s->first_task = p->tasks, s->first_partial = p->num_partials;
        p->tasks += s->tasks;
        if (s->tasks > 1) p->num_partials += s->tasks * (s->queries.stop - s->queries.start);
    }
}

const attention_plan *plan_attention(const context *c, const attention_arguments *a) {
    attention_plan *p = a->plan;
    const batch *b = c->batch;
    if (p->batch_number == b->number && p->threads == c->threads) return p;
    *p = (attention_plan){.batch_number = b->number, .threads = c->threads};
    for (int64_t head = 0; head < a->cache.heads; head++)
        p->group = MAX(p->group, a->head_starts[head + 1] - a->head_starts[head]);
    p->chunks = (sorted_chunk *)(p + 1);
    p->sets = (query_set *)(p->chunks + b->chunks + 1);
    p->partials = (float *)((char *)p + bytes_before_partials(c->rows, p->group));
    sort_chunks(b, a, p->chunks);
    make_sets(b, a);
    make_tasks(p, a->cache.heads);
    return p;
}
