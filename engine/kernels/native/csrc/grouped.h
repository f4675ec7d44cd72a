// The parts of matrix.c that are for GROUPED weights.
#pragma once

#include "panel.h"

int64_t grouped_operand_floats(const matrix *);
void prepare_grouped_row(const linear_arguments *, int64_t row, float scale);
// Computes sums[row][column] for one panel and one block of rows.
void multiply_grouped_panel(const linear_arguments *, int64_t panel, span block, float *sums);
void look_up_grouped(const matrix *, int64_t output, float *to);
