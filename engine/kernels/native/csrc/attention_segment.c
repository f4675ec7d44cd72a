// One segment's attention: the keys' scores, a softmax for each query, then the weighted sum of the values.
//
// Masked positions get a weight of exactly zero, which changes no sum. So a query's result does not depend on
// the other queries.
#include "attention_segment.h"

#include "softmax.h"

enum {
    STRIDE_TOKENS = MAX((int)PANEL, (int)PAGE_TOKENS),  // the range of keys is aligned to this
    SEGMENT_PAGES = SEGMENT_TOKENS / PAGE_TOKENS,
    VALUE_PAGES = 8,  // V pages at a time: they stay in L1 for all tiles
    PAGES_AHEAD = 8,  // how far the prefetching is ahead of the reading
};

typedef struct {
    segment_work w;
    int64_t first, tokens, pages;  // the positions that get scores, and the pages of them that get weights
    // The pages in the order of reading: of K from `first` on, of V, and of the next segment's K.
    const char *keys[2 * SEGMENT_PAGES + PAGES_AHEAD], **values;
    int64_t head_size, q_stride, partial_stride, tiles;
    int64_t pace;  // the bytes that a tile prefetches in a step
} pass;

// Adds some steps of a product, and prefetches as many bytes as they read, in order. The tiles that read the
// same columns each prefetch a part, so that memory is kept busy at an even pace.
INLINE void add_steps(int rows, dtype type, const pass *p, int64_t index, tile *sums, const float *x,
                      int64_t x_stride, columns w, int64_t steps, const char *ahead) {
    const int lines = (int)ceil_div(PANEL * word_bytes(type), 64);
    ahead += index * steps * p->pace;
#pragma GCC unroll 1
    for (int64_t step = 0; step < steps; step++, ahead += p->pace) {
        __builtin_prefetch(ahead);
        if (p->pace > 64)
            for (int line = 1; line < lines; line++) __builtin_prefetch(ahead + 64 * line);
        tile_add(rows, type, sums, x + step, x_stride, w, 1, 0, w);
        EACH_VEC(v) w.at[v] += w.stride;
    }
}

INLINE void score_tile(int rows, dtype type, const pass *p, int64_t index, int64_t query, uint64_t token) {
    if (type == I8) return;  // a KV cache is never I8, so generate no code for it
    enum { PAGES = STRIDE_TOKENS / PAGE_TOKENS };
    const int64_t steps = p->head_size / depth_of(type);
    tile sums;
    tile_start(rows, &sums, NULL, 0, 0);
#pragma GCC unroll 1
    for (uint64_t part = 0; part < PAGES; part++) {  // each prefetches one page
        const int64_t step = steps * part / PAGES, count = steps * (part + 1) / PAGES - step;
        columns keys = {.stride = PAGE_TOKENS * word_bytes(type)};
        EACH_VEC(v) {
            const uint64_t at = token + v * LANES;
            keys.at[v] = p->keys[at / PAGE_TOKENS] + step * keys.stride + at % PAGE_TOKENS * word_bytes(type);
        }
        const char *ahead = p->keys[token / PAGE_TOKENS + part + PAGES_AHEAD];
        add_steps(rows, type, p, index, &sums, p->w.q + query * p->q_stride + step, p->q_stride, keys, count,
                  ahead + token % PAGE_TOKENS * p->head_size * element_bytes(type));
    }
    tile_store(rows, &sums, p->w.scores + query * SCORE_STRIDE + token, SCORE_STRIDE);
}

// Channels past the end of the head read neighbouring data in the page. Those sums are discarded.
INLINE void value_tile(int rows, dtype type, const pass *p, int64_t index, int64_t query, span pages,
                       int64_t channel) {
    if (type == I8) return;
    const int64_t steps = PAGE_TOKENS / depth_of(type), word = word_bytes(type);
    float *out = p->w.partials + query * p->partial_stride + channel;
    tile sums;
    tile_start(rows, &sums, out, p->partial_stride, pages.start > 0);
    for (int64_t page = pages.start; page < pages.stop; page++) {
        const columns values = packed_columns(p->values[page] + channel * word, type, p->head_size * word);
        add_steps(rows, type, p, index, &sums, p->w.scores + query * SCORE_STRIDE + page * steps, SCORE_STRIDE,
                  values, steps, p->values[page + PAGES_AHEAD] + channel * steps * word);
    }
    tile_store(rows, &sums, out, p->partial_stride);
}

#if defined(__AMX_BF16__)
INLINE int fits_amx(const kv_cache *cache) { return cache->type == BF16 && cache->head_size % 32 == 0; }

INLINE void prefetch_bytes(const char *start, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(start + at, 0, 2);
}

// A tile's columns are the tokens of two pages.
static void compute_scores_on_amx(const pass *p) {
    const int rows = (int)p->w.queries, step_bytes = PAGE_TOKENS * 4;
    amx_configure(rows, AMX_STEPS);
    for (int64_t page = 0; page < p->pages; page += 2) {
        amx_start(rows, NULL, 0, 0);
        for (int64_t step = 0; step < p->head_size / 2; step += AMX_STEPS) {
            const char *const *keys = p->keys + page;
            const int64_t at = step * step_bytes;
            prefetch_bytes(keys[PAGES_AHEAD] + at, AMX_STEPS * step_bytes);
            prefetch_bytes(keys[PAGES_AHEAD + 1] + at, AMX_STEPS * step_bytes);
            amx_add(rows, p->w.q + step, p->q_stride, keys[0] + at, keys[1] + at, step_bytes);
        }
        amx_store(rows, p->w.scores + page * PAGE_TOKENS, SCORE_STRIDE);
    }
    amx_release();
}

static void sum_values_on_amx(const pass *p) {
    const int rows = (int)p->w.queries, steps = PAGE_TOKENS / 2;
    amx_configure(rows, steps);
    for (int64_t channel = 0; channel < p->head_size; channel += AMX_COLUMNS) {
        amx_start(rows, NULL, 0, 0);
        for (int64_t page = 0; page < p->pages; page++) {
            const char *values = p->values[page] + channel * 4;
            prefetch_bytes(p->values[page + PAGES_AHEAD] + channel * steps * 4, AMX_COLUMNS * steps * 4);
            amx_add(rows, p->w.scores + page * steps, SCORE_STRIDE, values, values + 64, p->head_size * 4);
        }
        amx_store(rows, p->w.partials + channel, p->partial_stride);
    }
    amx_release();
}
#endif

// The queries are divided evenly, since a tile of few rows waits for its own sums.
#define EACH_TILE(function, p, ...)                                                                   \
    for (int64_t index = 0, query = 0, rows; index < (p)->tiles; index++, query += rows) {            \
        rows = (uint32_t)((p)->w.queries - query) / (uint32_t)((p)->tiles - index);                   \
        SPECIALISED(function, rows, (p)->w.a->cache.type, p, index, query, __VA_ARGS__)               \
    }

static void compute_scores(const pass *p) {
#if defined(__AMX_BF16__)
    if (fits_amx(&p->w.a->cache)) return compute_scores_on_amx(p);
#endif
    for (int64_t token = 0; token < p->tokens; token += PANEL) EACH_TILE(score_tile, p, token)
}

INLINE float mask_query(const pass *p, int64_t query) {
    const span visible = {p->w.visible[query].start - p->first, p->w.visible[query].stop - p->first};
    return mask_scores(p->w.scores + query * SCORE_STRIDE, p->tokens, visible);
}

// It finds each query's highest score a turn early, so that the exponentials need not wait for it.
static void weigh_scores(const pass *p) {
    const dtype type = p->w.a->cache.type;
    const float scale = score_scale(&p->w.a->cache);
    float next = mask_query(p, 0);
    for (int64_t query = 0; query < p->w.queries; query++) {
        const float highest = next;
        if (query + 1 < p->w.queries) next = mask_query(p, query + 1);
        float *scores = p->w.scores + query * SCORE_STRIDE, *end = p->w.partials + (query + 1) * p->partial_stride;
        vec_store(end - 2 * LANES, softmax_weights(type, scores, p->tokens, highest, scale));
        vec_store(end - LANES, vec_all(highest));
    }
}

static void sum_values(const pass *p) {
#if defined(__AMX_BF16__)
    if (fits_amx(&p->w.a->cache)) return sum_values_on_amx(p);
#endif
    for (int64_t page = 0; page < p->pages; page += VALUE_PAGES) {
        const span pages = {page, MIN(page + VALUE_PAGES, p->pages)};
        for (int64_t channel = 0; channel < p->head_size; channel += PANEL) EACH_TILE(value_tile, p, pages, channel)
    }
}

// Pages before the window or past the sequence's end are only prefetched or masked, and the sequence may not
// own them. They repeat the nearest page of those that are `seen`.
INLINE int64_t offset_of_page(const segment_work *w, int64_t position, span seen) {
    position = MIN(MAX(position, seen.start), seen.stop - 1);
    return page_offset(&w->a->cache, slot_of(w->batch, w->a->table, w->chunk, position));
}

static void find_pages(pass *p) {
    const segment_work *w = &p->w;
    const char *keys = head_pages(&w->a->cache, w->a->layer, KEYS, w->head);
    const char *values = head_pages(&w->a->cache, w->a->layer, VALUES, w->head);
    const int64_t count = p->tokens / PAGE_TOKENS;
    p->values = p->keys + count;
    for (int64_t page = 0; page < count; page++) {
        const int64_t offset = offset_of_page(w, p->first + page * PAGE_TOKENS, w->seen);
        p->keys[page] = keys + offset, p->values[page] = values + offset;
    }
    for (int64_t page = count; page < count + PAGES_AHEAD; page++)
        p->values[page] = keys + offset_of_page(w, p->first + page * PAGE_TOKENS, w->visible[0]);
}

void attend_to_segment(const segment_work *w) {
    const kv_cache *cache = &w->a->cache;
    const int64_t start = w->segment * SEGMENT_TOKENS, stop = MIN(start + SEGMENT_TOKENS, w->seen.stop);
    pass p;
    p.w = *w;
    p.first = MAX(start, w->seen.start / STRIDE_TOKENS * STRIDE_TOKENS);
    p.tokens = round_up(stop - p.first, STRIDE_TOKENS), p.pages = ceil_div(stop - p.first, PAGE_TOKENS);
    p.head_size = cache->head_size, p.tiles = ceil_div(w->queries, TILE_ROWS);
    p.q_stride = query_floats(p.head_size), p.partial_stride = partial_floats(p.head_size);
    p.pace = ceil_div(PANEL * word_bytes(cache->type), p.tiles);
    find_pages(&p);
    compute_scores(&p);
    weigh_scores(&p);
    sum_values(&p);
}
