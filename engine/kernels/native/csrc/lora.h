// What the adapters add to a linear layer.
#pragma once

#include "panel.h"

int64_t count_adapter_tiles(const context *, const linear_arguments *);
void shrink_tile(const context *, const linear_arguments *, int64_t index);
void expand_into_sums(const context *, const linear_arguments *, int64_t panel, span block, float *sums);
