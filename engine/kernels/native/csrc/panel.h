// What all products with packed weights share. Each of these uses only those after it: experts.c, linear.c,
// lora.c, matrix.c, bf12.c, grouped.c and minifloats.c, and this file.
#pragma once

#include "pool.h"
#include "tile.h"

#if defined(__AMX_BF16__)
enum { PLANES = 16 };  // so that a round is the AMX_STEPS of amx.h
#elif defined(__AVX512BF16__)
enum { PLANES = 2 };  // on Zen 5, decoding is an eighth slower with 8
#else
enum { PLANES = 8 };
#endif

enum {
    INPUT_BLOCK_BYTES = 96 << 10,  // a panel is multiplied in blocks of this size, prefetching the next
    TILE_AHEAD_BYTES = 6 << 10,    // how far a single tile prefetches ahead of its reads, over all planes
    BLOCK_ROWS = 44 * TILE_ROWS,   // the most rows that share one pass over the weights
    WIDE_STEPS = 192,              // the scratch after the sums holds this many steps of a panel, at 32 bits
};

// `scale` is the row's inverse RMS.
INLINE vec normalised(const linear_arguments *a, const float *x, float scale, int64_t i, int64_t left) {
    vec v = vec_load_part(x + i, left, 0);
    return a->norm ? v * scale * vec_load_part(a->norm + i, left, 0) : v;
}

INLINE int64_t count_panels(const matrix *m) { return ceil_div(m->outputs, m->gated ? PANEL / 2 : PANEL); }
