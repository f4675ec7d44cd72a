// The parts of matrix.c that are for bfloat16 weights in 12 bits, which weights.h describes.
#pragma once

#include "panel.h"

// It needs a step to be four vectors of pairs. AMX loads its weights straight from memory.
#if defined(__AVX512BF16__) && !defined(__AMX_BF16__)
#define HAS_BF12 1
#else
#define HAS_BF12 0
#endif

INLINE int is_bf12(const matrix *m) { return m->type == BF16 && m->bits == 12; }

// Computes sums[row][column] for one panel. `x` is the operand's first row.
void multiply_bf12_panel(const matrix *, int64_t panel, const float *x, int64_t x_stride, int64_t rows,
                         float *sums);
void look_up_bf12(const matrix *, int64_t output, float *to);
