// A linear layer's two kernels. They divide the stages of matrix.h into tasks, and add the adapters' products.
#include "linear.h"

#include "lora.h"
#include "matrix.h"

// The adapters' tiles are the first tasks, because they take longer.
static int64_t count_prepare_tasks(const context *c, const void *arguments) {
    const int quantizes_groups = ((const linear_arguments *)arguments)->matrix.type == GROUPED;  // which is slower
    return count_adapter_tiles(c, arguments) + count_row_tasks(c, quantizes_groups ? 4 : 16);
}

static int prepare_rows(const context *c, const void *arguments, int64_t task) {
    const int64_t tiles = count_adapter_tiles(c, arguments);
    if (task < tiles) return shrink_tile(c, arguments, task), 1;
    const int64_t index = task - tiles, count = c->tasks - tiles;
    for (int64_t row = c->rows * index / count; row < c->rows * (index + 1) / count; row++)
        prepare_row(arguments, row);
    return 1;
}

const kernel prepare_operand = {count_prepare_tasks, prepare_rows};

int multiply_block(const context *c, const linear_arguments *a, int64_t panel, span block) {
    float *sums = (float *)c->scratch;
    offer_task(c);
    compute_sums(a, panel, block, sums, 0);
    if (!keep_task(c)) return 0;
    if (a->matrix.type == I8) dequantize_sums(a, panel, block, sums);
    if (a->lora.adapters) expand_into_sums(c, a, panel, block, sums);
    finish_panel(a, panel, block, sums);
    return 1;
}

// A task is one panel for one block of rows. Smaller tasks balance the threads better. Each extra block reads
// the weights again, so blocks keep enough rows to hide that cost.
static int64_t count_products(const context *c, const void *arguments) {
    const int64_t panels = count_panels(&((const linear_arguments *)arguments)->matrix);
    int64_t blocks = ceil_div(c->rows, BLOCK_ROWS);
    while (c->threads > 1 && panels * blocks < 16 * c->threads && c->rows / (blocks + 1) >= 10 * TILE_ROWS)
        blocks++;
    return panels * blocks;
}

static int run_product(const context *c, const void *arguments, int64_t task) {
    const linear_arguments a = *(const linear_arguments *)arguments;  // a copy, as offer_task requires
    const int64_t panels = count_panels(&a.matrix), blocks = c->tasks / panels;
    const int64_t index = task / panels, panel = task % panels;
    return multiply_block(c, &a, panel, (span){c->rows * index / blocks, c->rows * (index + 1) / blocks});
}

const kernel multiply = {count_products, run_product};
