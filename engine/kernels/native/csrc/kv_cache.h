// Address arithmetic for the KV cache, whose layout kernels.h describes.
#pragma once

#include "vector.h"

enum { KEYS, VALUES };
enum { MAX_HEAD_SIZE = 512 };

INLINE int64_t page_bytes(const kv_cache *cache) {
    return PAGE_TOKENS * cache->head_size * element_bytes(cache->type);
}

// What `load_elements` must be multiplied by.
INLINE float kv_factor(const kv_cache *cache) { return cache->type == F8 ? F8_FACTOR : 1; }

INLINE char *head_pages(const kv_cache *cache, int64_t layer, int kind, int64_t head) {
    const int64_t run = (layer * cache->planes + kind) * cache->heads + head;
    return cache->data + (run << cache->slab_bits) * page_bytes(cache);
}

// The byte offset from head_pages() to the page that holds a slot.
INLINE int64_t page_offset(const kv_cache *cache, int64_t slot) {
    const int64_t page = slot / PAGE_TOKENS, slab = page >> cache->slab_bits;
    return slab * cache->slab_bytes + (page - (slab << cache->slab_bits)) * page_bytes(cache);
}

INLINE const int32_t *blocks_of(const batch *b, int64_t table, int64_t chunk) {
    return b->block_tables + table * b->table_entries + b->table_starts[chunk];
}

INLINE int64_t slot_of(const batch *b, int64_t table, int64_t chunk, int64_t position) {
    const uint32_t at = (uint32_t)position, size = (uint32_t)b->block_size;  // 64 bits divide slowly
    return blocks_of(b, table, chunk)[at / size] * b->block_size + at % size;
}

INLINE int64_t query_heads(const attention_arguments *a) { return a->head_starts[a->cache.heads]; }

INLINE float *qkv_row(const attention_arguments *a, int64_t row) {
    return a->qkv + row * (query_heads(a) + 2 * a->new_heads) * a->cache.head_size;
}

// Rotates channel i with channel i + size / 2.
INLINE void apply_rope(float *x, int64_t size, const float *cos_sin, int64_t position) {
    const int64_t half = size / 2;
    const float *restrict cos = cos_sin + position * size, *restrict sin = cos + half;
    float *restrict low = x, *restrict high = x + half;
    for (int64_t i = 0; i < half; i++) {
        float l = low[i], h = high[i];
        low[i] = l * cos[i] - h * sin[i];
        high[i] = h * cos[i] + l * sin[i];
    }
}

// Converts to the cache's type. It may write up to a vector's length past the end of `to`.
void round_for_cache(const kv_cache *, const float *x, int64_t count, char *to);

// Copies rows of recurrent state, which lie within one layer's place in one page of the pool.
void copy_state_rows(const kv_cache *, int64_t layer, int64_t first_slot, int64_t row, int64_t count,
                     float *rows, int to_cache);
