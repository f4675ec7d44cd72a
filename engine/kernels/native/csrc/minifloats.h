// The parts of matrix.c that are for MINIFLOATS weights.
#pragma once

#include "panel.h"

int64_t minifloat_operand_floats(const matrix *);
void prepare_minifloat_row(const linear_arguments *, int64_t row, float scale);
// Computes sums[row][column] for one panel and one block of rows.
void multiply_minifloat_panel(const linear_arguments *, int64_t panel, span block, float *sums);
void look_up_minifloats(const matrix *, int64_t output, float *to);
