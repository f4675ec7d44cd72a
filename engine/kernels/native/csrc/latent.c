// Latent attention and its indexer. The cache has each token's channels side by side, because a token is both
// a key and a value, and because the indexer picks single tokens. A task therefore first packs some tokens
// into its scratch as a panel of weights, and all its queries then share that panel.
//
// As in attention.c, a query's result does not depend on which other queries share its task.
#include "kv_cache.h"
#include "softmax.h"

enum {
    TASK_QUERIES = 11 * TILE_ROWS,
    PACKED_STEPS = 64,  // of a panel at a time: they stay in L1 for all tiles
};

// The tokens that some queries attend to, numbered from 0.
typedef struct {
    const cached_vector *v;
    const batch *batch;
    const int32_t *positions;  // NULL if they are the sequence's first
    int64_t chunk, count;
} token_list;

int64_t latent_scratch_bytes(int64_t positions, int64_t heads, int64_t channels) {
    const int64_t for_query = 2 * (round_up(channels, PANEL) + 16), tokens = round_up(positions, PANEL) + 16;
    const int64_t floats = PACKED_STEPS * PANEL + MAX(heads, TASK_QUERIES) * for_query + TASK_QUERIES * tokens;
    return floats * (int64_t)sizeof(float);
}

static int64_t chunk_of(const batch *b, int64_t row) {
    int64_t chunk = 0;
    while (row >= b->row_starts[chunk + 1]) chunk++;
    return chunk;
}

static int64_t position_of(const batch *b, int64_t chunk, int64_t row) {
    return b->start_positions[chunk] + row - b->row_starts[chunk];
}

static char *stored_at(const cached_vector *v, const batch *b, int64_t chunk, int64_t position) {
    const int64_t slot = slot_of(b, v->table, chunk, position);
    const int64_t element = slot % PAGE_TOKENS * v->cache.head_size + v->first_channel;
    return head_pages(&v->cache, v->layer, KEYS, 0) + page_offset(&v->cache, slot) +
           element * element_bytes(v->cache.type);
}

// Tokens past the end of the list repeat its last. Their weights are zero.
static void find_tokens(const token_list *l, int64_t first, int64_t count, const char **found) {
    for (int64_t i = 0; i < count; i++) {
        const int64_t token = MIN(first + i, l->count - 1);
        found[i] = stored_at(l->v, l->batch, l->chunk, l->positions ? l->positions[token] : token);
    }
}

// A packed panel has pairs of bfloat16 if the CPU multiplies those, and otherwise floats.
INLINE dtype packed_type(dtype type) { return depth_of(type) == 2 ? BF16 : F32; }

// The next two fill packed[step][PANEL]. They may read past a token's channels, for steps or columns that are
// never used. In the first a column is a token, and in the second a channel.
INLINE void pack_keys(dtype type, const char **tokens, span steps, float *packed) {
    for (int column = 0; column < PANEL; column += LANES)
        for (int64_t step = steps.start; step < steps.stop; step += LANES) {
            vec m[LANES];
#pragma GCC unroll 16
            for (int i = 0; i < LANES; i++)
                m[i] = load_words(type, tokens[column + i] + step * word_bytes(type));
            transpose(m);
#pragma GCC unroll 16
            for (int i = 0; i < LANES; i++) vec_store(packed + (step - steps.start + i) * PANEL + column, m[i]);
        }
}

INLINE void pack_values(dtype type, const char **tokens, int64_t steps, int64_t channel, float *packed) {
    for (int64_t step = 0; step < steps; step++, tokens += depth_of(type), packed += PANEL)
        EACH_VEC(v) {
            const int64_t at = (channel + v * LANES) * element_bytes(type);
            uvec words = (uvec)load_elements(type, tokens[0] + at);
            if (depth_of(type) == 2) words = words >> 16 | (uvec)load_elements(type, tokens[1] + at);
            vec_store(packed + v * LANES, (vec)words);
        }
}

#define WITH_CACHE_TYPE(function, type, ...)        \
    switch (type) {                                 \
    case F32: function(F32, __VA_ARGS__); break;    \
    case F16: function(F16, __VA_ARGS__); break;    \
    case F8: function(F8, __VA_ARGS__); break;      \
    default: function(BF16, __VA_ARGS__); break;    \
    }

// Rows of operands times a packed panel.
typedef struct {
    const float *x, *packed;
    float *sums;
    int64_t x_stride, sum_stride, steps, resume;
} panel_product;

INLINE void multiply_tile(int rows, dtype type, const panel_product *p, int64_t row) {
    if (type != packed_type(type) || type == I8) return;  // no panel has these, so generate no code for them
    const columns w = packed_columns(p->packed, type, PANEL * sizeof(float));
    tile t;
    tile_start(rows, &t, p->sums + row * p->sum_stride, p->sum_stride, (int)p->resume);
    tile_add(rows, type, &t, p->x + row * p->x_stride, p->x_stride, w, p->steps, 0, w);
    tile_store(rows, &t, p->sums + row * p->sum_stride, p->sum_stride);
}

static void multiply_rows(dtype type, const panel_product *p, int64_t rows) {
    for (int64_t i = 0, tiles = ceil_div(rows, TILE_ROWS); i < tiles; i++) {
        const int64_t first = rows * i / tiles, count = rows * (i + 1) / tiles - first;
        SPECIALISED(multiply_tile, count, packed_type(type), p, first)
    }
}

// A task's part of the scratch.
typedef struct {
    float *packed, *q, *sums, *scores;  // the last three have a row for each query
    int64_t queries, row_stride;
} workspace;

static workspace workspace_for(const context *c, const cached_vector *v, int64_t queries) {
    workspace w = {.packed = (float *)c->scratch, .queries = queries};
    w.row_stride = round_up(v->channels, PANEL) + 16;
    w.q = w.packed + PACKED_STEPS * PANEL;
    w.sums = w.q + queries * w.row_stride;
    w.scores = w.sums + queries * w.row_stride;
    return w;
}

static void set_query(const workspace *w, const cached_vector *v, int64_t query, const float *plain,
                      const float *to_rotate, int64_t position) {
    float x[MAX_LATENT_SIZE];
    const int64_t rest = v->channels - v->rotated;
    memcpy(x, plain, (size_t)rest * sizeof(float));
    memcpy(x + rest, to_rotate, (size_t)v->rotated * sizeof(float));
    apply_rope(x + rest, v->rotated, v->cos_sin, position);
    for (int64_t i = 0; i < v->channels; i += LANES)
        store_operand(v->cache.type, w->q + query * w->row_stride, i, vec_load_part(x + i, v->channels - i, 0));
}

// Every query's scores for the PANEL tokens from `first` on.
static void score_panel(const workspace *w, const token_list *l, int64_t first, float *scores, int64_t stride) {
    const dtype type = l->v->cache.type;
    const char *tokens[PANEL];
    find_tokens(l, first, PANEL, tokens);
    for (int64_t step = 0, end = l->v->channels / depth_of(type); step < end; step += PACKED_STEPS) {
        const span steps = {step, MIN(step + PACKED_STEPS, end)};
        WITH_CACHE_TYPE(pack_keys, type, tokens, steps, w->packed)
        const panel_product p = {w->q + step, w->packed, scores,
                                 w->row_stride, stride, steps.stop - step, step > 0};
        multiply_rows(type, &p, w->queries);
    }
}

static void sum_values(const workspace *w, const token_list *l, int64_t score_stride) {
    const dtype type = l->v->cache.type;
    const char *tokens[2 * PACKED_STEPS];
    for (int64_t step = 0, end = ceil_div(l->count, depth_of(type)); step < end; step += PACKED_STEPS) {
        const int64_t steps = MIN(PACKED_STEPS, end - step);
        find_tokens(l, step * depth_of(type), steps * depth_of(type), tokens);
        for (int64_t channel = 0; channel < l->v->channels - l->v->rotated; channel += PANEL) {
            WITH_CACHE_TYPE(pack_values, type, tokens, steps, channel, w->packed)
            const panel_product p = {w->scores + step, w->packed, w->sums + channel,
                                     score_stride, w->row_stride, steps, step > 0};
            multiply_rows(type, &p, w->queries);
        }
    }
}

// The rows are of one chunk. Query i is of row i / heads, and head i % heads.
static void attend_rows(const context *c, const latent_arguments *a, int64_t chunk, span rows, span own_heads) {
    const cached_vector *v = &a->latent;
    const int64_t heads = own_heads.stop - own_heads.start, rank = v->channels - v->rotated;
    const int64_t position = position_of(c->batch, chunk, rows.start), end = position + rows.stop - rows.start;
    const workspace w = workspace_for(c, v, (rows.stop - rows.start) * heads);
    token_list list = {v, c->batch, NULL, chunk, end};
    if (a->selected) list.positions = a->selected + rows.start * a->top_k, list.count = MIN(end, a->top_k);
    const int64_t tokens = round_up(list.count, PANEL), stride = tokens + 16;

    int64_t index[TASK_QUERIES];  // of each query among all of the step's
    for (int64_t i = 0; i < w.queries; i++) {
        index[i] = (rows.start + i / heads) * a->heads + own_heads.start + i % heads;
        set_query(&w, v, i, a->q + index[i] * rank, a->q_rope + index[i] * v->rotated, position + i / heads);
    }
    for (int64_t token = 0; token < tokens; token += PANEL)
        score_panel(&w, &list, token, w.scores + token, stride);
    const float factor = kv_factor(&v->cache), scale = factor * (float)a->scale;
    float totals[TASK_QUERIES];
    for (int64_t i = 0; i < w.queries; i++) {
        const span visible = {0, MIN(position + i / heads + 1, list.count)};
        float *scores = w.scores + i * stride;
        const float highest = mask_scores(scores, tokens, visible);
        totals[i] = vec_sum(softmax_weights(v->cache.type, scores, tokens, highest, scale));
    }
    sum_values(&w, &list, stride);
    for (int64_t i = 0; i < w.queries; i++)
        for (int64_t j = 0; j < rank; j += LANES) {
            const vec sums = vec_load(w.sums + i * w.row_stride + j);
            vec_store_part(a->out + index[i] * rank + j, sums * (factor / totals[i]), rank - j);
        }
}

// A task is some heads of some rows. With an indexer it has one row, because each has its own tokens.
static int64_t task_rows(const latent_arguments *a) { return a->selected ? 1 : MAX(TASK_QUERIES / a->heads, 1); }

static int64_t count_attention_tasks(const context *c, const void *arguments) {
    const latent_arguments *a = arguments;
    const int64_t row_tasks = count_row_tasks(c, task_rows(a));
    const int64_t for_threads = MIN(ceil_div(c->threads, row_tasks), ceil_div(a->heads, TILE_ROWS));
    return row_tasks * MAX(ceil_div(a->heads, TASK_QUERIES), for_threads);
}

static int run_attention_task(const context *c, const void *arguments, int64_t task) {
    const latent_arguments *a = arguments;
    const int64_t height = task_rows(a), parts = c->tasks / count_row_tasks(c, height), part = task % parts;
    const int64_t end = MIN((task / parts + 1) * height, c->rows);
    const span heads = {a->heads * part / parts, a->heads * (part + 1) / parts};
    for (int64_t row = task / parts * height, stop; row < end; row = stop) {
        const int64_t chunk = chunk_of(c->batch, row);
        stop = MIN(end, c->batch->row_starts[chunk + 1]);
        attend_rows(c, a, chunk, (span){row, stop}, heads);
    }
    return 1;
}

const kernel attend_latent = {count_attention_tasks, run_attention_task};

// An unsigned integer with the order of the float.
INLINE uint32_t rank_of(float score) {
    uint32_t bits;
    memcpy(&bits, &score, sizeof bits);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

static int64_t count_at_least(const float *scores, int64_t count, uint32_t rank) {
    int32_t found = 0;
    for (int64_t i = 0; i < count; i++) found += rank_of(scores[i]) >= rank;
    return found;
}

// Finds the k-th best rank bit by bit. Of the tokens that have it, the earliest are taken.
static void list_best(const float *scores, int64_t count, int64_t k, int32_t *best) {
    uint32_t least = 0;
    for (uint32_t bit = 1u << 31; bit; bit /= 2)
        if (count_at_least(scores, count, least | bit) >= k) least |= bit;
    int64_t ties = k - (least == UINT32_MAX ? 0 : count_at_least(scores, count, least + 1));
    for (int32_t i = 0; i < count; i++)
        if (rank_of(scores[i]) > least || (rank_of(scores[i]) == least && ties-- > 0)) *best++ = i;
}

static int64_t count_rows(const context *c, const void *arguments) { return (void)arguments, c->rows; }

static int select_for_row(const context *c, const void *arguments, int64_t row) {
    const select_arguments *a = arguments;
    const int64_t chunk = chunk_of(c->batch, row), position = position_of(c->batch, chunk, row);
    const token_list list = {&a->key, c->batch, NULL, chunk, position + 1};
    int32_t *selected = a->selected + row * a->top_k;
    if (list.count <= a->top_k) {
        for (int32_t i = 0; i < list.count; i++) selected[i] = i;
        return 1;
    }
    const workspace w = workspace_for(c, &a->key, a->heads);
    for (int64_t head = 0; head < a->heads; head++) {
        const float *q = a->q + (row * a->heads + head) * a->key.channels;
        set_query(&w, &a->key, head, q, q + a->key.channels - a->key.rotated, position);
    }
    for (int64_t token = 0; token < list.count; token += PANEL) {
        score_panel(&w, &list, token, w.sums, PANEL);
        EACH_VEC(v) {
            vec score = {0};
            for (int64_t head = 0; head < a->heads; head++) {
                const vec product = vec_max(vec_load(w.sums + head * PANEL + v * LANES), (vec){0});
                score = vec_fma(product, vec_all(a->weights[row * a->heads + head]), score);
            }
            vec_store(w.scores + token + v * LANES, score);
        }
    }
    list_best(w.scores, list.count, a->top_k, selected);
    return 1;
}

const kernel select_tokens = {count_rows, select_for_row};

static void normalize(const cached_vector *v, float *x) {
    const int64_t n = v->normalized;
    if (v->bias) {
        vec total = {0};
        EACH_PART(i, left, n, total += vec_load_part(x + i, left, 0));
        const float mean = vec_sum(total) / (float)n;
        for (int64_t i = 0; i < n; i++) x[i] -= mean;
    }
    const float scale = inverse_rms(x, n, (float)v->eps);
    for (int64_t i = 0; i < n; i++) x[i] = x[i] * scale * v->weight[i] + (v->bias ? v->bias[i] : 0);
}

static int64_t count_store_tasks(const context *c, const void *arguments) {
    return (void)arguments, count_row_tasks(c, 16);
}

static int store_rows(const context *c, const void *arguments, int64_t task) {
    const store_vector_arguments *a = arguments;
    const cached_vector *v = &a->vector;
    const span rows = rows_of_task(c, task);
    char rounded[MAX_LATENT_SIZE * sizeof(float)];
    for (int64_t row = rows.start; row < rows.stop; row++) {
        const int64_t chunk = chunk_of(c->batch, row), position = position_of(c->batch, chunk, row);
        float *x = a->x + row * v->channels;
        normalize(v, x);
        apply_rope(x + v->channels - v->rotated, v->rotated, v->cos_sin, position);
        round_for_cache(&v->cache, x, v->channels, rounded);
        memcpy(stored_at(v, c->batch, chunk, position), rounded,
               (size_t)(v->channels * element_bytes(v->cache.type)));
    }
    return 1;
}

const kernel store_vector = {count_store_tasks, store_rows};
