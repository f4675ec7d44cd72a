// The library's interface. abi.py mirrors these structures field for field.
//
// One rule gives results that do not depend on the batch, the chunk, the block size or the thread
// count: every output is summed by one thread, in an order fixed by its own position alone.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

typedef enum { F32, F16, BF16, I8 } dtype;  // I8 is for weights alone

enum {
    PAGE_TOKENS = 16,  // K and V are stored in pages of this many slots; a block is whole pages
    SLAB_PAGES = 32,   // a head's pages lie together in runs of this many
};

// One step's tokens, as runs of consecutive positions: a chunk for each sequence.
typedef struct {
    const int32_t *row_starts;    // [chunks + 1] each chunk's first row
    const int32_t *positions;     // [chunks] position of that row in its sequence
    const int32_t *table_starts;  // [chunks] where its block table starts in `tables`
    const int32_t *tables;
    int64_t chunks, block_size;
} batch;

typedef struct pool pool;

// What one thread knows as it runs a kernel. Every thread of the pool enters every kernel.
typedef struct {
    pool *pool;
    int thread, threads;
    int64_t rows;
    const batch *batch;
    char *scratch;  // this thread's own
} context;

typedef struct {
    void (*kernel)(const context *, const void *);
    const void *arguments;
} call;

#if defined(__AVX512BF16__)
enum { PLANES = 2 };  // Zen 5 decodes an eighth slower with 8
#else
enum { PLANES = 8 };
#endif

// weights[plane][panel][round][column][depth]: a round is one step from each plane. A thread thus reads
// PLANES runs of memory at once, each front to back, and gets more bytes a second than from one.
typedef struct {
    const char *weights;
    const float *bias;    // in packed column order, or NULL
    const float *scales;  // the same, for I8: what each column's whole numbers stand for
    int64_t type, inputs, outputs;
    int64_t gated;  // a panel is half gate, half up, and yields silu(gate) * up
    int64_t plane_bytes;
} matrix;

typedef struct {
    matrix matrix;
    const float *x;     // [rows, inputs]
    const float *norm;  // RMS normalisation to apply to x first, or NULL
    float *operand;     // [rows, round_up(inputs, 16) + 16] of scratch that all threads share
    float *out;         // [rows, outputs]
    int64_t accumulate;
    double eps;
} linear_arguments;

typedef struct {
    matrix matrix;
    const int32_t *tokens;  // an id outside the matrix gives zeros
    float *out;
} lookup_arguments;

// data[slab][layer][K, V][head][page]: attention reads long runs, yet a pool that fills from the
// front touches its memory a little at a time. Inside a page K is [channel / depth][token][depth]
// and V is [token / depth][channel][depth], so that attention's products run like a linear layer.
typedef struct {
    char *data;
    int64_t type, layers, heads, head_size;
} kv_cache;

typedef struct {
    kv_cache cache;
    float *qkv;                    // [rows, (query_heads + 2 * cache.heads) * head_size]; overwritten
    float *out;                    // [rows, query_heads * head_size]
    const int32_t *head_starts;    // [cache.heads + 1] each KV head's first query head
    const float *rotation;         // [position][cos, sin][head_size / 2]
    const float *q_norm, *k_norm;  // or NULL
    int64_t layer, window;         // a query sees `window` positions, its own included
    double eps;
} attention_arguments;

typedef struct {
    double temperature, top_p, min_p, uniform;  // temperature 0 is greedy
    int64_t top_k, wants_logprob, first_edit, edits, mask;  // -1 for no mask
} draw;

typedef struct {
    int32_t token;
    float penalty, offset;
} edit;

typedef struct {
    const float *logits;  // [rows, vocabulary]
    const draw *draws;
    const edit *edits;
    int32_t *tokens;
    float *logprobs;
    const uint8_t *const *masks;  // a bit for each token that may be drawn, lowest first
    int64_t vocabulary;
} sample_arguments;

enum { COUNT_BYTES = 128 };  // so that no two ranks' counts share a cache line

typedef struct {
    char *counts;       // [ranks], shared
    float *trays;       // [2][ranks][tray_floats], shared
    const float *part;  // [rows, width]
    float *residual;    // the same shape; takes the sum
    int64_t rank, ranks, tray_floats, width;
} all_reduce_arguments;

// `cores` has one for each thread, the caller's first; -1 leaves a thread to the scheduler.
EXPORT pool *pool_open(int threads, const int32_t *cores);
EXPORT void pool_close(pool *);
EXPORT void pool_run(pool *, const call *, int64_t calls, int64_t rows, const batch *, char *scratch,
                     int64_t scratch_bytes_a_thread);

// Returns at once, and changes no contents.
EXPORT void prefault(char *start, int64_t bytes);

EXPORT int panel_columns(void);
EXPORT int weight_planes(void);
EXPORT int word_depth(dtype);
EXPORT int64_t linear_scratch_bytes(void);
EXPORT int64_t attention_scratch_bytes(int64_t positions, int64_t head_size);
EXPORT int64_t sample_scratch_bytes(int64_t vocabulary);

EXPORT void linear(const context *, const void *);
EXPORT void lookup(const context *, const void *);
EXPORT void rotate_and_store(const context *, const void *);
EXPORT void attend(const context *, const void *);
EXPORT void sample(const context *, const void *);
EXPORT void all_reduce(const context *, const void *);

// Copies between the cache and wire[layer][K, V][token][head][channel], on the calling thread.
EXPORT void kv_copy(const kv_cache *, char *wire, int to_cache, const int32_t *slots, int64_t tokens,
                    int64_t first_layer, int64_t layers, int64_t first_head, int64_t heads);
