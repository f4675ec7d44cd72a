// What linear.c shares with experts.c and lora.c, and with grouped.c, which has its parts for GROUPED weights.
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
    BLOCK_ROWS = 44 * TILE_ROWS,  // the most rows that share one pass over the weights
    WIDE_STEPS = 192,             // the scratch after the sums holds this many steps of a panel, at 32 bits
};

// `scale` is the row's inverse RMS.
INLINE vec normalised(const linear_arguments *a, const float *x, float scale, int64_t i, int64_t left) {
    vec v = vec_load_part(x + i, left, 0);
    return a->norm ? v * scale * vec_load_part(a->norm + i, left, 0) : v;
}

INLINE int64_t count_panels(const matrix *m) { return ceil_div(m->outputs, m->gated ? PANEL / 2 : PANEL); }

// Normalises a row of `x`, and stores it in the operand in the form that the weights' type needs.
void prepare_row(const linear_arguments *, int64_t row);
// Computes sums[row][column] for one panel and one block of rows. With `adds`, which is only for float weights,
// it adds to the sums that are there. It may use the scratch from BLOCK_ROWS rows after `sums`.
void compute_sums(const linear_arguments *, int64_t panel, span block, float *sums, int adds);
// Applies the bias and the activation to those sums, and stores them in `out`.
void finish_panel(const linear_arguments *, int64_t panel, span block, const float *sums);
// One task: a panel's outputs for a block of rows. The arguments must be on the stack (pool.h).
int multiply_block(const context *, const linear_arguments *, int64_t panel, span block);

int64_t count_adapter_tiles(const context *, const linear_arguments *);
void shrink_tile(const context *, const linear_arguments *, int64_t index);
void expand_into_sums(const context *, const linear_arguments *, int64_t panel, span block, float *sums);

int64_t grouped_operand_floats(const matrix *);
void prepare_grouped_row(const linear_arguments *, int64_t row, float scale);
// Computes sums[row][column] for one panel and one block of rows.
void multiply_grouped_panel(const linear_arguments *, int64_t panel, span block, float *sums);
void look_up_grouped(const matrix *, int64_t output, float *to);
