// The library's interface. library.py gives it to cffi, which has no preprocessor: EXPORT is its only macro.
//
// Results do not depend on the batch, the chunking, the block size or the thread count, because of one rule:
// each output is summed in an order that depends only on that output's position.
#pragma once

#include "weights.h"

enum {
    PAGE_TOKENS = 16,  // K and V are stored in pages of this many slots; a block is whole pages
    SLAB_BITS = 5,     // a slab usually stores 2^SLAB_BITS consecutive pages of each head contiguously
};

// Consecutive rows that have the same LoRA adapter. The first adapter is 1.
typedef struct {
    int32_t adapter, start, stop;
} adapter_tile;

// One step's tokens, as runs of consecutive positions: a chunk for each sequence.
typedef struct {
    const int32_t *row_starts;       // [chunks + 1] each chunk's first row
    const int32_t *start_positions;  // [chunks] position of that row in its sequence
    const int32_t *table_starts;     // [chunks] where its blocks start in each table
    const int32_t *block_tables;     // [tables, table_entries]
    const adapter_tile *adapter_tiles;  // the rows of the base model are in none
    const int32_t *state_loads, *state_saves, *save_rows;  // StateBatch of engine/step.py
    int64_t chunks, table_entries, num_adapter_tiles, block_size, state_pages, num_saves;
    int64_t number;  // no other batch of the same pool has it
} batch;

typedef struct pool pool;
typedef struct pool_thread pool_thread;

// What a task knows of its kernel call.
typedef struct {
    int64_t rows, tasks;
    int threads;  // how many had a core when the kernel started. It may decide the tasks, but no result.
    const batch *batch;
    char *scratch;  // private to the task's thread
    pool_thread *thread;
} context;

// A kernel is any number of tasks, which may run in any order and on any threads.
typedef struct {
    int64_t (*count_tasks)(const context *, const void *arguments);
    int (*run_task)(const context *, const void *arguments, int64_t task);  // false if taken over (pool.h)
} kernel;

typedef struct {
    const kernel *kernel;
    const void *arguments;
} call;

// Calls that all have the same rows.
typedef struct {
    const call *calls;
    int64_t count, rows;
    const batch *batch;  // NULL if none of them reads it
} segment;

// It adds b @ a to a matrix. `b` has that matrix's columns. Both are zeroed if it leaves the matrix as it is.
typedef struct {
    matrix a, b;
} adapter;

typedef struct {
    const adapter *adapters;  // NULL if there are none
    float *buffer;            // [rows, width] of scratch that all threads share
    int64_t width;
} lora;

typedef struct {
    matrix matrix;
    const float *x;     // [rows, inputs]
    const float *norm;  // RMS normalisation to apply to x first, or NULL
    float *operand;     // [rows, operand_floats(&matrix)] of scratch that all threads share
    float *out;         // [rows, outputs]
    int64_t accumulate;
    int64_t other_outputs;  // floats after each row of `out`, which other matrices fill
    double eps;
    lora lora;
} linear_arguments;

// A matrix for each head. They all have the same shape and type.
typedef struct {
    linear_arguments linear;  // without its matrix. A row of `x`, `operand` or `out` has every head.
    const matrix *matrices;
    int64_t heads;
} head_arguments;

enum { MAX_EXPERTS = 1024 };

// A pair is a row and one of its experts. Pairs are stored sorted by expert, and a pair's place is its index
// in that order. The kernel `route` fills in all the arrays that are not const.
typedef struct {
    const float *logits;  // [rows, experts]
    const float *bias, *expert_scales;  // [experts]. These and the numbers are RouterSpec's, of specs.py.
    float *weights;       // [rows, top_k]
    int32_t *places;      // [rows, top_k]; -1 if another rank has the expert
    int32_t *rows;        // the row at each place
    int32_t *blocks;      // their number, and then each one's local expert, first place and end
    int64_t experts, top_k, renormalize, groups, top_groups, first_expert, local_experts;
    double scaling;
} routing;

typedef struct {
    routing routing;
    linear_arguments linear;  // without its matrix. `operand` and `out` have a row for each place.
    const matrix *matrices;   // [local_experts]
    int64_t gathers;          // `linear.x` has the step's rows, and not one for each place
    int64_t operand_width;    // floats for each place: the most that any of the matrices needs
} expert_arguments;

typedef struct {
    routing routing;
    const float *results;  // [place, width]
    float *out;            // [rows, width]
    int64_t width, accumulate;
} combine_arguments;

typedef struct {
    matrix matrix;
    const int32_t *tokens;  // an id outside the matrix gives zeros
    float *out;
} lookup_arguments;

typedef struct {
    const float *source;
    const int32_t *indices;  // [rows] the row of `source` for each; NULL for its first rows
    float *out;
    int64_t width, source_stride, out_stride;
} copy_rows_arguments;

typedef struct {
    const float *x, *norm;  // as in linear_arguments
    float *out;             // gets norm(x) * factor, which is added to it if `accumulate`
    int64_t width, accumulate;
    double factor, eps;
} scale_arguments;

// Laid out as data[slab][layer][K, V][head][page]. Attention thus reads long contiguous runs, while a cache
// that fills from the front touches only one more slab at a time. Inside a page, K is
// [channel / depth][token][depth] and V is [token / depth][channel][depth], so that attention can use the
// same inner loop as a linear layer. Latent attention has one plane in place of K and V, as [token][channel].
//
// Layers with other heads view the same memory through another `kv_cache`. A slab is then a single page.
typedef struct {
    char *data;
    int64_t type, planes, heads, head_size, slab_bits, slab_bytes;
    int64_t state_page_rows;  // `page_rows` of StateLayout, or 0 if no page ever holds recurrent state
} kv_cache;

typedef struct attention_plan attention_plan;

typedef struct {
    kv_cache cache;
    attention_plan *plan;          // zeroed at first; for all layers with the same table, heads and window
    float *qkv;                    // [rows, (query_heads + 2 * new_heads) * head_size]; overwritten
    float *out;                    // [rows, query_heads * head_size]
    const int32_t *head_starts;    // [cache.heads + 1] each KV head's first query head
    const float *cos_sin;          // [position][cos, sin][head_size / 2]
    const float *q_norm, *k_norm;  // or NULL
    const float *sinks;            // [query_heads], or NULL
    int64_t new_heads, v_norm;     // `new_heads` is cache.heads, or 0 if another layer has stored K and V
    int64_t table, layer;          // its block table, and its place within that table's blocks
    int64_t window;                // a query sees `window` positions, its own included
    double eps;
} attention_arguments;

enum { MAX_LATENT_SIZE = 1024 };

// CachedVector of specs.py.
typedef struct {
    kv_cache cache;
    const float *cos_sin, *weight, *bias;
    int64_t table, layer, first_channel, channels, normalized, rotated;
    double eps;
} cached_vector;

typedef struct {
    cached_vector vector;
    float *x;  // [rows, channels]; overwritten
} store_vector_arguments;

typedef struct {
    cached_vector key;
    const float *q, *weights;  // [rows, heads * channels] and [rows, heads]
    int32_t *selected;         // [rows, top_k]: positions in rising order. An early row has fewer.
    int64_t heads, top_k;
} select_arguments;

typedef struct {
    cached_vector latent;
    const float *q, *q_rope;  // [rows, heads * (channels - rotated)] and [rows, heads * rotated]
    float *out;               // as `q`
    const int32_t *selected;  // NULL if a row sees every position
    int64_t heads, top_k;
    double scale;
} latent_arguments;

enum { STATE_ROW = 64 };  // floats

// The next three are ConvolutionSpec, RecurrenceSpec and HeadNorm of specs.py, with their activations.
typedef struct {
    kv_cache cache;
    const float *x;  // [rows, (b, c, x)] for a lone convolution, or else [rows, (q, k, v, z)]
    float *out;
    const float *weights, *bias;
    int64_t layer, first_page, head_rows;  // its place within a page, its first of a state's pages, and rows
    int64_t heads, taps, channels;
} convolution_arguments;

typedef struct {
    convolution_arguments convolution;
    const float *scalars;  // [rows, (a, b)]
    float *squares;        // [rows, num_squares]. It writes only its own heads'.
    const int32_t *key_heads;
    const float *decay, *step_bias, *skip;
    int64_t key_size, first_head, num_squares;
    double min_step, max_step;
} recurrence_arguments;

typedef struct {
    float *x;  // [rows, heads * head_size]; overwritten
    const float *squares, *weight;
    int64_t heads, head_size, group_heads, first_head, num_squares;
    double eps;
} head_norm_arguments;

typedef struct {
    float *x;             // [rows, width]; overwritten
    const float *logits;  // [rows, logits_width], which is `width` or 1
    int64_t width, logits_width;
    int64_t activates, activation;  // the gate is the activation of the logits, and not their sigmoid
} gate_arguments;

typedef struct {
    float *x;  // [rows, width]; overwritten
    int64_t width;
    double cap;
} soft_cap_arguments;

// QkNorm of specs.py, with its activations.
typedef struct {
    float *qkv;           // [rows, width]; `normalize_qk` overwrites it
    float *mean_squares;  // [rows, 2]; `qk_mean_squares` fills it in
    const float *weight;
    int64_t width, queries, keys, copied_keys, all_queries, all_keys;
    double eps;
} qk_norm_arguments;

// The next two are SAMPLING_PARAMS and LOGIT_ADJUSTMENT of engine/step.py. A test compares them.
typedef struct {
    double temperature, top_p, min_p, uniform;  // temperature 0 is greedy
    int64_t top_k, wants_logprob, first_adjustment, num_adjustments, mask_index;  // -1 for no mask
} sampling_params;

typedef struct {
    int32_t token;
    float penalty, offset;
} logit_adjustment;

typedef struct {
    const float *logits;  // [rows, vocabulary]
    const sampling_params *params;
    const logit_adjustment *adjustments;
    int32_t *tokens;
    float *logprobs;
    const uint8_t *const *masks;  // grammar masks: a set bit allows a token; lowest bit first
    int64_t vocabulary;
} sample_arguments;

typedef struct {
    const float *logits;    // [rows, vocabulary]
    const int32_t *tokens;  // [rows]
    float *ids, *gaps;      // [rows, count]: the largest logits' tokens, and those logits minus that of `tokens`
    int64_t vocabulary, count;
} top_logits_arguments;

enum { COUNTER_BYTES = 128 };  // so that no two ranks' counters share a cache line

typedef struct {
    char *counters;     // [ranks], in shared memory
    float *buffers;     // [2][ranks][buffer_floats], in shared memory
    const float *part;  // [rows, width]
    float *residual;    // the same shape; the sum is added to it
    int64_t rank, ranks, buffer_floats, width;
} all_reduce_arguments;

// Each thread has a CPU to be pinned to or -1, and a lease and a right of cores.h. `rank` is this pool's id
// in the leases. NULL if the system refuses the memory or a thread.
EXPORT pool *pool_open(int threads, const int32_t *cpus, void *leases, const uint8_t *rights, unsigned rank);
EXPORT void pool_close(pool *);
// `scratch` is for the threads and then the caller.
EXPORT void pool_run(pool *, const segment *, int64_t segments, char *scratch, int64_t scratch_bytes_per_thread);

// Makes the pages resident. It changes no contents, so other threads may be using them.
EXPORT void prefault(char *start, int64_t bytes);
// Maps a file at the start of a huge page. NULL if it cannot.
EXPORT char *map_shared(int descriptor, int64_t bytes);
EXPORT void unmap_shared(char *start, int64_t bytes);
EXPORT void use_huge_pages(char *start, int64_t bytes);
EXPORT void make_read_only(char *start, int64_t bytes);

EXPORT int64_t attention_scratch_bytes(int64_t head_size);
EXPORT int64_t attention_plan_bytes(int64_t rows, int64_t group, int64_t head_size, int64_t threads);
EXPORT int64_t latent_scratch_bytes(int64_t positions, int64_t heads, int64_t channels);
EXPORT int64_t state_scratch_bytes(int64_t head_rows, int64_t channels);
EXPORT int64_t sample_scratch_bytes(int64_t vocabulary);

EXPORT extern const kernel lookup, copy_rows, scale_rows, gate_rows, soft_cap, qk_mean_squares, normalize_qk;
EXPORT extern const kernel sample, top_logits;
EXPORT extern const kernel store_vector, select_tokens, attend_latent;  // latent.c
EXPORT extern const kernel prepare_heads, multiply_heads;               // heads.c
EXPORT extern const kernel convolve, recur, normalize_heads;            // recurrent.c
EXPORT extern const kernel route, prepare_pairs, multiply_pairs, combine;  // experts.c
EXPORT extern const kernel prepare_operand, multiply;                  // a linear layer is these in turn
EXPORT extern const kernel rotate_and_store, attend, merge_attention;  // so is attention
EXPORT extern const kernel publish_part, wait_for_parts, add_up_parts;  // and an all-reduce

// Copies between the cache and wire[layer][plane][token][head][channel], on the calling thread.
EXPORT void kv_copy(const kv_cache *, char *wire, int to_cache, const int32_t *slots, int64_t tokens,
                    int64_t first_layer, int64_t layers, int64_t first_head, int64_t heads);
// The same for recurrent state, as wire[layer][slot][STATE_ROW].
EXPORT void state_copy(const kv_cache *, float *wire, int to_cache, const int32_t *slots, int64_t count,
                       int64_t first_layer, int64_t layers, int64_t block_size);
