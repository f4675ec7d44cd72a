// A product in which each head of a row has a matrix of its own. The operand is [head][row].
#include "linear.h"
#include "matrix.h"

static linear_arguments arguments_for(const context *c, const head_arguments *a, int64_t head) {
    linear_arguments linear = a->linear;
    linear.matrix = a->matrices[head];
    linear.operand += head * c->rows * operand_floats(&linear.matrix);
    linear.out += head * linear.matrix.outputs;
    linear.other_outputs = (a->heads - 1) * linear.matrix.outputs;
    return linear;
}

static int64_t count_prepare_tasks(const context *c, const void *arguments) {
    return (void)arguments, count_row_tasks(c, 8);
}

static int prepare_rows(const context *c, const void *arguments, int64_t task) {
    const head_arguments *a = arguments;
    const span rows = rows_of_task(c, task);
    for (int64_t row = rows.start; row < rows.stop; row++)
        for (int64_t head = 0; head < a->heads; head++) {
            linear_arguments one_row = arguments_for(c, a, head);
            one_row.x += (row * a->heads + head) * one_row.matrix.inputs;
            one_row.operand += row * operand_floats(&one_row.matrix);
            prepare_row(&one_row, 0);
        }
    return 1;
}

const kernel prepare_heads = {count_prepare_tasks, prepare_rows};

static int64_t count_products(const context *c, const void *arguments) {
    return ((const head_arguments *)arguments)->heads * count_row_tasks(c, BLOCK_ROWS);
}

// A task is all of one head's matrix, which is small, for one block of rows.
static int run_product(const context *c, const void *arguments, int64_t task) {
    const head_arguments *a = arguments;
    const linear_arguments linear = arguments_for(c, a, task % a->heads);
    const int64_t start = task / a->heads * BLOCK_ROWS;
    const span block = {start, MIN(start + BLOCK_ROWS, c->rows)};
    for (int64_t panel = 0; panel < count_panels(&linear.matrix); panel++) {
        compute_sums(&linear, panel, block, (float *)c->scratch, 0);
        finish_panel(&linear, panel, block, (float *)c->scratch);
    }
    return 1;
}

const kernel multiply_heads = {count_products, run_product};
