// The stages of a product with one matrix of any type, in their order.
#pragma once

#include "panel.h"

// Normalises a row of `x`, and stores it in the operand in the form that the weights' type needs.
void prepare_row(const linear_arguments *, int64_t row);
// Computes sums[row][column] for one panel and one block of rows. With `adds`, which is only for an adapter's
// weights, it adds to the sums that are there. It may use the scratch from BLOCK_ROWS rows after `sums`.
void compute_sums(const linear_arguments *, int64_t panel, span block, float *sums, int adds);
// For I8 weights, whose sums are integers: turns them into floats.
void dequantize_sums(const linear_arguments *, int64_t panel, span block, float *sums);
// Applies the bias and the activation to those sums, and stores them in `out`.
void finish_panel(const linear_arguments *, int64_t panel, span block, const float *sums);
