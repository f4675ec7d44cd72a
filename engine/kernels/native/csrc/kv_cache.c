// Everything that writes to the KV cache or copies out of it.
#include "kv_cache.h"

#include "pool.h"

INLINE void copy_strided(char *packed, char *strided, int to_strided, int64_t count, int bytes,
                         int64_t stride) {
    if (to_strided) {
#pragma GCC unroll 8
        for (int64_t i = 0; i < count; i++) copy_word(strided + i * stride, packed + i * bytes, bytes);
    } else {
#pragma GCC unroll 8
        for (int64_t i = 0; i < count; i++) copy_word(packed + i * bytes, strided + i * stride, bytes);
    }
}

// Copies one token's channels of one head, between their place in a page and a contiguous row.
static void copy_head(const kv_cache *cache, char *pages, int kind, int64_t slot, char *row, int to_cache) {
    const int size = element_bytes(cache->type), depth = depth_of(cache->type), word = size * depth;
    const int64_t channels = cache->head_size, token = slot % PAGE_TOKENS;
    char *page = pages + page_offset(cache, slot);
    if (kind == KEYS && cache->planes == 2) {
        if (word == 4) copy_strided(row, page + token * 4, to_cache, channels / depth, 4, PAGE_TOKENS * 4);
        else if (word == 2) copy_strided(row, page + token * 2, to_cache, channels, 2, PAGE_TOKENS * 2);
        else copy_strided(row, page + token, to_cache, channels, 1, PAGE_TOKENS);
    } else if (kind == VALUES && depth == 2) {
        copy_strided(row, page + token / 2 * channels * 4 + token % 2 * 2, to_cache, channels, 2, 4);
    } else {
        char *at = page + token * channels * size;
        memcpy(to_cache ? at : row, to_cache ? row : at, (size_t)(channels * size));
    }
}

// Copies the V of two adjacent tokens, which are interleaved in the same words.
static void copy_value_pair(uint32_t *restrict words, uint16_t *restrict even, uint16_t *restrict odd,
                            int64_t channels, int to_cache) {
    if (to_cache)
        for (int64_t i = 0; i < channels; i++) words[i] = even[i] | (uint32_t)odd[i] << 16;
    else
        for (int64_t i = 0; i < channels; i++) even[i] = (uint16_t)words[i], odd[i] = words[i] >> 16;
}

// Copies consecutive slots of one page, for one head, while prefetching the page `next`.
static void copy_run(const kv_cache *cache, char *pages, int kind, int64_t slot, int64_t count, char *rows,
                     int64_t stride, int to_cache, const char *next) {
    const int64_t row_bytes = page_bytes(cache) / PAGE_TOKENS;
    for (int64_t i = 0, step; i < count; i += step, rows += step * stride) {
        const int64_t token = (slot + i) % PAGE_TOKENS;
        step = kind == VALUES && depth_of(cache->type) == 2 && token % 2 == 0 && i + 1 < count ? 2 : 1;
        for (int64_t at = 0; at < step * row_bytes; at += 64)
            __builtin_prefetch(next + token * row_bytes + at);
        if (step == 1) copy_head(cache, pages, kind, slot + i, rows, to_cache);
        else copy_value_pair((uint32_t *)(pages + page_offset(cache, slot) + token * row_bytes),
                             (uint16_t *)rows, (uint16_t *)(rows + stride), cache->head_size, to_cache);
    }
}

void kv_copy(const kv_cache *cache, char *wire, int to_cache, const int32_t *slots, int64_t tokens,
             int64_t first_layer, int64_t layers, int64_t first_head, int64_t heads) {
    const int64_t row_bytes = cache->head_size * element_bytes(cache->type), stride = heads * row_bytes;
    for (int64_t layer = first_layer; layer < first_layer + layers; layer++)
        for (int kind = KEYS; kind < cache->planes; kind++, wire += tokens * stride)
            for (int64_t i = 0, run; i < tokens; i += run) {
                for (run = 1; i + run < tokens && slots[i + run] == slots[i] + run; run++)
                    if (slots[i + run] % PAGE_TOKENS == 0) break;
                for (int64_t head = 0; head < heads; head++) {
                    char *pages = head_pages(cache, layer, kind, first_head + head);
                    const int last = head + 1 == heads && i + run < tokens;
                    const char *next = head_pages(cache, layer, kind, first_head + (last ? 0 : head + 1)) +
                                       page_offset(cache, slots[last ? i + run : i]);
                    char *rows = wire + i * stride + head * row_bytes;
                    copy_run(cache, pages, kind, slots[i], run, rows, stride, to_cache, next);
                }
            }
}

// State fills the memory that K and V of each head would have, for one run of PAGE_TOKENS after another.
void copy_state_rows(const kv_cache *cache, int64_t layer, int64_t first_slot, int64_t row, int64_t count,
                     float *rows, int to_cache) {
    const int64_t size = page_bytes(cache), runs = 2 * cache->heads, row_bytes = STATE_ROW * sizeof(float);
    char *data = (char *)rows;
    for (int64_t at = row * row_bytes, end = at + count * row_bytes, bytes; at < end; at += bytes, data += bytes) {
        const int64_t run = at / size, slot = first_slot + run / runs * PAGE_TOKENS;
        char *stored = head_pages(cache, layer, KEYS, run % runs) + page_offset(cache, slot) + at % size;
        bytes = MIN(size - at % size, end - at);
        memcpy(to_cache ? stored : data, to_cache ? data : stored, (size_t)bytes);
    }
}

void state_copy(const kv_cache *cache, float *wire, int to_cache, const int32_t *slots, int64_t count,
                int64_t first_layer, int64_t layers, int64_t block_size) {
    const int64_t page_rows = cache->state_page_rows;
    for (int64_t layer = first_layer; layer < first_layer + layers; layer++)
        for (int64_t i = 0; i < count; i++, wire += STATE_ROW)
            copy_state_rows(cache, layer, slots[i] / page_rows * block_size, slots[i] % page_rows, 1, wire, to_cache);
}

// The cache holds only finite values: attention multiplies the unused end of a page by zero, and
// an infinity left there by one request would turn into NaN for the next.
void round_for_cache(const kv_cache *cache, const float *x, int64_t count, char *to) {
    const vec limit = vec_all(cache->type == F8 ? 448.0f : cache->type == F16 ? 65504.0f : 0x1.fep127f);
    for (int64_t i = 0; i < count; i += LANES) {
        vec v = vec_min(vec_max(vec_load_part(x + i, count - i, 0), -limit), limit);
        store_elements(cache->type, to + i * element_bytes(cache->type), v);
    }
}

static void store_head(const attention_arguments *a, int kind, int64_t head, int64_t slot, const float *x) {
    char row[MAX_HEAD_SIZE * sizeof(float)];
    round_for_cache(&a->cache, x, a->cache.head_size, row);
    copy_head(&a->cache, head_pages(&a->cache, a->layer, kind, head), kind, slot, row, 1);
}

// For the same reason: a page that has held recurrent state has any bits in the slots after this one.
static void clear_rest_of_page(const attention_arguments *a, int64_t slot) {
    char zeros[MAX_HEAD_SIZE * sizeof(float)] = {0};
    while (++slot % PAGE_TOKENS)
        for (int64_t head = 0; head < a->cache.heads; head++)
            copy_head(&a->cache, head_pages(&a->cache, a->layer, VALUES, head), VALUES, slot, zeros, 1);
}

static void norm_and_rope(const attention_arguments *a, float *x, const float *norm, int64_t position) {
    const int64_t size = a->cache.head_size;
    if (norm) {
        float scale = inverse_rms(x, size, (float)a->eps);
        for (int64_t i = 0; i < size; i++) x[i] = x[i] * scale * norm[i];
    }
    apply_rope(x, size, a->cos_sin, position);
}

static void normalize_value(const attention_arguments *a, float *x) {
    const float scale = inverse_rms(x, a->cache.head_size, (float)a->eps);
    for (int64_t i = 0; i < a->cache.head_size; i++) x[i] *= scale;
}

static int64_t count_tasks(const context *c, const void *arguments) {
    return (void)arguments, count_row_tasks(c, 4);
}

// Applies the QK norm and RoPE to Q and K in place, and writes K and V to their slots.
static int rotate_rows(const context *c, const void *arguments, int64_t task) {
    const attention_arguments *a = arguments;
    const batch *b = c->batch;
    const int64_t size = a->cache.head_size, heads = a->new_heads;
    const span rows = rows_of_task(c, task);
    for (int64_t row = rows.start, chunk = 0; row < rows.stop; row++) {
        while (row >= b->row_starts[chunk + 1]) chunk++;
        int64_t position = b->start_positions[chunk] + row - b->row_starts[chunk];
        int64_t slot = slot_of(b, a->table, chunk, position);
        float *x = qkv_row(a, row);
        for (int64_t head = 0; head < query_heads(a); head++, x += size)
            norm_and_rope(a, x, a->q_norm, position);
        for (int64_t head = 0; head < heads; head++, x += size) {
            norm_and_rope(a, x, a->k_norm, position);
            store_head(a, KEYS, head, slot, x);
            if (a->v_norm) normalize_value(a, x + heads * size);
            store_head(a, VALUES, head, slot, x + heads * size);
        }
        if (a->cache.state_page_rows && row + 1 == b->row_starts[chunk + 1]) clear_rest_of_page(a, slot);
    }
    return 1;
}

const kernel rotate_and_store = {count_tasks, rotate_rows};
