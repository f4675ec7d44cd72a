// The task of a linear layer, which the experts run too.
#pragma once

#include "panel.h"

// One task: a panel's outputs for a block of rows. The arguments must be on the stack (pool.h).
int multiply_block(const context *, const linear_arguments *, int64_t panel, span block);
