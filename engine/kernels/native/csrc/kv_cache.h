// Address arithmetic for the KV cache, whose layout kernels.h describes.
#pragma once

#include "vector.h"

enum { KEYS, VALUES };
enum { MAX_HEAD_SIZE = 256 };

INLINE int64_t page_bytes(const kv_cache *cache) {
    return PAGE_TOKENS * cache->head_size * element_bytes(cache->type);
}

INLINE char *head_pages(const kv_cache *cache, int64_t layer, int kind, int64_t head) {
    return cache->data + ((layer * 2 + kind) * cache->heads + head) * SLAB_PAGES * page_bytes(cache);
}

// The byte offset from head_pages() to the page that holds a slot.
INLINE int64_t page_offset(const kv_cache *cache, int64_t slot) {
    int64_t page = slot / PAGE_TOKENS, slab_pages = cache->layers * 2 * cache->heads * SLAB_PAGES;
    return (page / SLAB_PAGES * slab_pages + page % SLAB_PAGES) * page_bytes(cache);
}

INLINE int64_t slot_of(const batch *b, int64_t table, int64_t chunk, int64_t position) {
    const int32_t *blocks = b->block_tables + table * b->table_entries + b->table_starts[chunk];
    return blocks[position / b->block_size] * b->block_size + position % b->block_size;
}

INLINE int64_t query_heads(const attention_arguments *a) { return a->head_starts[a->cache.heads]; }

INLINE float *qkv_row(const attention_arguments *a, int64_t row) {
    return a->qkv + row * (query_heads(a) + 2 * a->cache.heads) * a->cache.head_size;
}

// Copies rows of recurrent state, which lie within one layer's place in one page of the pool.
void copy_state_rows(const kv_cache *, int64_t layer, int64_t first_slot, int64_t row, int64_t count,
                     float *rows, int to_cache);
