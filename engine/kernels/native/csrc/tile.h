// The inner loop of every matrix product: a tile of up to TILE_ROWS rows by PANEL columns, accumulated in
// registers. Each sum adds its terms in order, so a row's result does not depend on the tile's other rows.
#pragma once

#include "integers.h"

enum { TILE_ROWS = 6, PANEL = TILE_VECS * LANES };

#define EACH_ROW(r) _Pragma("GCC unroll 6") for (int r = 0; r < rows; r++)
#define EACH_VEC(v) _Pragma("GCC unroll 4") for (int v = 0; v < TILE_VECS; v++)

typedef struct {
    vec sums[TILE_ROWS][TILE_VECS];
} tile;

// Where a tile's columns are: each vector's first word, and the bytes from one step to the next.
typedef struct {
    const char *at[TILE_VECS];
    int64_t stride;
} columns;

INLINE vec multiply_add(dtype type, vec w, const float *x, vec sum) {
    if (type != I8) return add_products(type, w, x, sum);
    return add_pairs_in_floats(w, x, sum);
}

INLINE void tile_start(int rows, tile *t, const float *from, int64_t stride, int resume) {
    EACH_ROW(r) EACH_VEC(v) t->sums[r][v] = resume ? vec_load(from + r * stride + v * LANES) : (vec){0};
}

INLINE void tile_store(int rows, const tile *t, float *to, int64_t stride) {
    EACH_ROW(r) EACH_VEC(v) vec_store(to + r * stride + v * LANES, t->sums[r][v]);
}

// Adds x[row][step] * w[step][column] over `steps`. Each step also prefetches `prefetches` vectors of
// `ahead`.
INLINE void tile_add(int rows, dtype type, tile *t, const float *x, int64_t x_stride, columns w,
                     int64_t steps, int prefetches, columns ahead) {
    for (int64_t step = 0; step < steps; step++) {
        vec words[TILE_VECS];
        EACH_VEC(v) {
            words[v] = load_words(type, w.at[v] + step * w.stride);
            if (v < prefetches) __builtin_prefetch(ahead.at[v] + step * ahead.stride, 0, 2);
        }
        EACH_ROW(r) EACH_VEC(v) {
            t->sums[r][v] = multiply_add(type, words[v], x + r * x_stride + step, t->sums[r][v]);
        }
    }
}

// Without an instruction that multiplies 16-bit floats, each tile would convert the same columns to F32
// again, on the execution ports that the multiplies need. So several tiles share one F32 copy, which gives
// the same sums.
INLINE int worth_widening(dtype type, int64_t rows) {
    return type != F32 && depth_of(type) == 1 && rows > 3 * TILE_ROWS;
}

INLINE columns packed_columns(const void *start, dtype type, int64_t stride) {
    columns c = {.stride = stride};
    EACH_VEC(v) c.at[v] = (const char *)start + v * LANES * word_bytes(type);
    return c;
}

// Fills to[step][PANEL].
INLINE void widen_columns(dtype type, columns from, int64_t steps, float *to) {
    for (int64_t step = 0; step < steps; step++, to += PANEL)
        EACH_VEC(v) vec_store(to + v * LANES, load_elements(type, from.at[v] + step * from.stride));
}

// Each pass interleaves the first half of the vectors with the second.
INLINE void transpose(vec m[LANES]) {
    ivec low;
    for (int i = 0; i < LANES; i++) low[i] = i / 2 + i % 2 * LANES;
#pragma GCC unroll 4
    for (int pass = 1; pass < LANES; pass *= 2) {
        vec next[LANES];
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++)
            next[i] = __builtin_shuffle(m[i / 2], m[i / 2 + LANES / 2], low + i % 2 * (LANES / 2));
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) m[i] = next[i];
    }
}

// Calls `function(rows, type, ...)` with both as constants, so that the tile stays in registers.
#define WITH_TYPE(function, rows, type, ...)                   \
    switch (type) {                                            \
    case F32: function(rows, F32, __VA_ARGS__); break;         \
    case F16: function(rows, F16, __VA_ARGS__); break;         \
    case I8: function(rows, I8, __VA_ARGS__); break;           \
    case F8: function(rows, F8, __VA_ARGS__); break;           \
    default: function(rows, BF16, __VA_ARGS__); break;         \
    }

#define SPECIALISED(function, rows, type, ...)                 \
    switch (rows) {                                            \
    case 1: WITH_TYPE(function, 1, type, __VA_ARGS__) break;   \
    case 2: WITH_TYPE(function, 2, type, __VA_ARGS__) break;   \
    case 3: WITH_TYPE(function, 3, type, __VA_ARGS__) break;   \
    case 4: WITH_TYPE(function, 4, type, __VA_ARGS__) break;   \
    case 5: WITH_TYPE(function, 5, type, __VA_ARGS__) break;   \
    default: WITH_TYPE(function, 6, type, __VA_ARGS__) break;  \
    }
