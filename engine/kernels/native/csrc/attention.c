// Paged attention, the same for prefill and decode. A task is up to TASK_QUERIES queries that share a KV
// head. It computes their scores against the keys, a softmax for each query, then the weighted sum of the
// values.
//
// Masked positions get a weight of exactly zero, which changes no sum. So a query's result does not depend on
// which other queries share its task.
#include "amx.h"
#include "kv_cache.h"
#include "pool.h"
#include "softmax.h"

enum {
    TASK_QUERIES = HAS_AMX ? AMX_ROWS : 8 * TILE_ROWS,
    STRIDE_TOKENS = MAX((int)PANEL, (int)PAGE_TOKENS),  // a task's range of keys is aligned to this
    VALUE_PAGES = 8,                                    // V pages at a time: they stay in L1 for all tiles
};

typedef struct {
    const attention_arguments *a;
    int64_t queries;
    int64_t first, tokens;           // the positions that any of the queries sees
    int64_t position[TASK_QUERIES];  // of each query
    float sink[TASK_QUERIES];
    float *out[TASK_QUERIES];
    const char *keys, *values;
    int64_t *page_offsets;  // bytes from `keys` or `values` to each page from `first` on
    float *q, *sums;        // [query][row_stride]
    float *scores;          // [query][score_stride]
    int64_t row_stride, score_stride;
} task;

int64_t attention_scratch_bytes(int64_t positions, int64_t head_size) {
    int64_t tokens = round_up(positions, STRIDE_TOKENS) + 16;
    int64_t floats = TASK_QUERIES * (2 * round_up(head_size, PANEL) + tokens);
    int64_t offsets = tokens / PAGE_TOKENS + 2 * VALUE_PAGES;
    return (int64_t)sizeof(float) * floats + (int64_t)sizeof(int64_t) * offsets;
}

INLINE void score_tile(int rows, dtype type, const task *t, int64_t query, int64_t token) {
    if (type == I8) return;  // a KV cache is never I8, so generate no code for it
    columns keys = {.stride = PAGE_TOKENS * word_bytes(type)}, ahead = keys;
    EACH_VEC(v) {
        int64_t at = token + v * LANES, inside = at % PAGE_TOKENS * word_bytes(type);
        keys.at[v] = t->keys + t->page_offsets[at / PAGE_TOKENS] + inside;
        ahead.at[v] = t->keys + t->page_offsets[(at + STRIDE_TOKENS) / PAGE_TOKENS] + inside;
    }
    const float *q = t->q + query * t->row_stride;
    const int64_t steps = t->a->cache.head_size / depth_of(type);
    tile sums;
    tile_start(rows, &sums, NULL, 0, 0);
    if (query == 0) tile_add(rows, type, &sums, q, t->row_stride, keys, steps, TILE_VECS, ahead);
    else tile_add(rows, type, &sums, q, t->row_stride, keys, steps, 0, ahead);
    tile_store(rows, &sums, t->scores + query * t->score_stride + token, t->score_stride);
}

// Channels past the end of the head read neighbouring data in the page. Those sums are discarded.
INLINE void value_tile(int rows, dtype type, const task *t, int64_t query, span pages, int64_t channel) {
    if (type == I8) return;
    const int64_t steps = PAGE_TOKENS / depth_of(type);
    float *out = t->sums + query * t->row_stride + channel;
    tile sums;
    tile_start(rows, &sums, out, t->row_stride, pages.start > 0);
    for (int64_t page = pages.start; page < pages.stop; page++) {
        columns values = {.stride = t->a->cache.head_size * word_bytes(type)}, ahead = values;
        EACH_VEC(v) {
            const char *start = t->values + (channel + v * LANES) * word_bytes(type);
            values.at[v] = start + t->page_offsets[page];
            ahead.at[v] = start + t->page_offsets[page + VALUE_PAGES / 2];
        }
        const float *weights = t->scores + query * t->score_stride + page * steps;
        if (query) tile_add(rows, type, &sums, weights, t->score_stride, values, steps, 0, ahead);
        else tile_add(rows, type, &sums, weights, t->score_stride, values, steps, TILE_VECS, ahead);
    }
    tile_store(rows, &sums, out, t->row_stride);
}

// Turns one query's scores into weights, and returns what divides its sums.
static float weigh_scores(const task *t, int64_t query) {
    const attention_arguments *a = t->a;
    const int64_t end = t->position[query] + 1 - t->first;
    const float scale = kv_factor(&a->cache) / sqrtf((float)a->cache.head_size);
    const span visible = {end - a->window, end};
    float *scores = t->scores + query * t->score_stride;
    return softmax_weights(a->cache.type, scores, t->tokens, visible, scale, t->sink[query]);
}

// Query i of a chunk belongs to token i / group, and to query head i % group of this KV head.
static void init_task(task *t, const context *c, int64_t chunk, int64_t head, span queries) {
    const attention_arguments *a = t->a;
    const batch *b = c->batch;
    const int64_t size = a->cache.head_size, group = a->head_starts[head + 1] - a->head_starts[head];
    t->queries = queries.stop - queries.start;
    t->row_stride = round_up(size, PANEL);
    t->q = (float *)c->scratch;
    t->sums = t->q + TASK_QUERIES * t->row_stride;
    t->scores = t->sums + TASK_QUERIES * t->row_stride;
    for (int64_t i = 0; i < t->queries; i++) {
        int64_t token = (queries.start + i) / group, row = b->row_starts[chunk] + token;
        int64_t query_head = a->head_starts[head] + (queries.start + i) % group, offset = query_head * size;
        t->sink[i] = a->sinks ? a->sinks[query_head] : -INFINITY;
        t->position[i] = b->start_positions[chunk] + token;
        t->out[i] = a->out + row * query_heads(a) * size + offset;
        for (int64_t j = 0; j < size; j += LANES)
            store_operand(a->cache.type, t->q + i * t->row_stride, j,
                          vec_load_part(qkv_row(a, row) + offset + j, size - j, 0));
    }
    const int64_t oldest = MAX(t->position[0] + 1 - a->window, 0), last = t->position[t->queries - 1];
    t->first = oldest / STRIDE_TOKENS * STRIDE_TOKENS;
    t->tokens = round_up(last + 1, STRIDE_TOKENS) - t->first;
    t->score_stride = t->tokens + 16;  // an odd number of cache lines avoids cache set conflicts
    t->keys = head_pages(&a->cache, a->layer, KEYS, head);
    t->values = head_pages(&a->cache, a->layer, VALUES, head);
    t->page_offsets = (int64_t *)(t->scores + TASK_QUERIES * t->score_stride);
    // Pages before the window or past the sequence's end are only prefetched or masked, and the sequence may
    // not own them. They repeat the nearest page that a query sees.
    for (int64_t page = 0; page < t->tokens / PAGE_TOKENS + VALUE_PAGES; page++) {
        int64_t slot = slot_of(b, a->table, chunk, MIN(MAX(t->first + page * PAGE_TOKENS, oldest), last));
        t->page_offsets[page] = page_offset(&a->cache, slot);
    }
}

static int64_t visible_pages(const task *t) {
    return (t->position[t->queries - 1] - t->first) / PAGE_TOKENS + 1;
}

#if defined(__AMX_BF16__)
INLINE int fits_amx(const kv_cache *cache) { return cache->type == BF16 && cache->head_size % 32 == 0; }

INLINE void prefetch_bytes(const char *start, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(start + at, 0, 2);
}

// A tile's columns are the tokens of two pages.
static void compute_scores_on_amx(const task *t) {
    const int rows = (int)t->queries, step_bytes = PAGE_TOKENS * 4;
    amx_configure(rows, AMX_STEPS);
    for (int64_t page = 0; page < visible_pages(t); page += 2) {
        amx_start(rows, NULL, 0, 0);
        for (int64_t step = 0; step < t->a->cache.head_size / 2; step += AMX_STEPS) {
            const char *keys = t->keys + step * step_bytes;
            const int64_t *offsets = t->page_offsets + page;
            prefetch_bytes(keys + offsets[4], AMX_STEPS * step_bytes);
            prefetch_bytes(keys + offsets[5], AMX_STEPS * step_bytes);
            amx_add(rows, t->q + step, t->row_stride, keys + offsets[0], keys + offsets[1], step_bytes);
        }
        amx_store(rows, t->scores + page * PAGE_TOKENS, t->score_stride);
    }
    amx_release();
}

static void sum_values_on_amx(const task *t) {
    const int rows = (int)t->queries, steps = PAGE_TOKENS / 2;
    const int64_t size = t->a->cache.head_size;
    amx_configure(rows, steps);
    for (int64_t channel = 0; channel < size; channel += AMX_COLUMNS) {
        amx_start(rows, NULL, 0, 0);
        for (int64_t page = 0; page < visible_pages(t); page++) {
            const char *values = t->values + t->page_offsets[page] + channel * 4;
            if (!channel) prefetch_bytes(t->values + t->page_offsets[page + 4], page_bytes(&t->a->cache));
            amx_add(rows, t->scores + page * steps, t->score_stride, values, values + 64, size * 4);
        }
        amx_store(rows, t->sums + channel, t->row_stride);
    }
    amx_release();
}
#endif

static void compute_scores(const task *t) {
#if defined(__AMX_BF16__)
    if (fits_amx(&t->a->cache)) return compute_scores_on_amx(t);
#endif
    for (int64_t token = 0; token < t->tokens; token += PANEL)
        for (int64_t query = 0; query < t->queries; query += TILE_ROWS)
            SPECIALISED(score_tile, t->queries - query, t->a->cache.type, t, query, token)
}

static void sum_values(const task *t) {
    const kv_cache *cache = &t->a->cache;
#if defined(__AMX_BF16__)
    if (fits_amx(cache)) return sum_values_on_amx(t);
#endif
    for (int64_t page = 0, pages = visible_pages(t); page < pages; page += VALUE_PAGES) {
        span page_span = {page, MIN(page + VALUE_PAGES, pages)};
        for (int64_t channel = 0; channel < cache->head_size; channel += PANEL)
            for (int64_t query = 0; query < t->queries; query += TILE_ROWS)
                SPECIALISED(value_tile, t->queries - query, cache->type, t, query, page_span, channel)
    }
}

static void compute(const task *t) {
    const kv_cache *cache = &t->a->cache;
    compute_scores(t);
    float totals[TASK_QUERIES];
    for (int64_t query = 0; query < t->queries; query++)
        totals[query] = weigh_scores(t, query);
    sum_values(t);
    for (int64_t query = 0; query < t->queries; query++)
        for (int64_t i = 0; i < cache->head_size; i += LANES) {
            vec sums = vec_load(t->sums + query * t->row_stride + i);
            vec_store_part(t->out[query] + i, sums * (kv_factor(cache) / totals[query]), cache->head_size - i);
        }
}

static int64_t largest_group(const attention_arguments *a) {
    int64_t group = 0;
    for (int64_t head = 0; head < a->cache.heads; head++)
        group = MAX(group, a->head_starts[head + 1] - a->head_starts[head]);
    return group;
}

// Tasks are numbered by head and then chunk. This is a chunk's first number within a head. It needs no sum
// over the earlier chunks, at the price of a few tasks that are empty.
static int64_t first_task(const batch *b, int64_t group, int64_t chunk) {
    return chunk + b->row_starts[chunk] * group / TASK_QUERIES;
}

static int64_t count_tasks(const context *c, const void *arguments) {
    const attention_arguments *a = arguments;
    return a->cache.heads * first_task(c->batch, largest_group(a), c->batch->chunks);
}

static int run_task(const context *c, const void *arguments, int64_t number) {
    task t = {.a = arguments};
    const batch *b = c->batch;
    const int64_t group = largest_group(t.a), per_head = c->tasks / t.a->cache.heads;
    const int64_t head = number / per_head, in_head = number % per_head;
    int64_t chunk = 0;
    for (int64_t end = b->chunks; end - chunk > 1;) {  // a binary search
        const int64_t middle = (chunk + end) / 2;
        *(first_task(b, group, middle) <= in_head ? &chunk : &end) = middle;
    }
    const int64_t rows = b->row_starts[chunk + 1] - b->row_starts[chunk];
    const int64_t queries = rows * (t.a->head_starts[head + 1] - t.a->head_starts[head]);
    const int64_t start = (in_head - first_task(b, group, chunk)) * TASK_QUERIES;
    if (start < queries) {
        init_task(&t, c, chunk, head, (span){start, MIN(start + TASK_QUERIES, queries)});
        compute(&t);
    }
    return 1;
}

const kernel attend = {count_tasks, run_task};
