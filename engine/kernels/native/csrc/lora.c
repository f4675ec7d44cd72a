// LoRA, as two more products within a linear layer's kernels. While the layer's operand is prepared, each tile
// of rows (kernels.h) is multiplied by its adapter's A. Each panel then adds the product with B to its sums,
// before the activation. Rows of the base model get exactly the results that they have without any adapter.
#include "lora.h"

#include "matrix.h"

// A tile's part of the buffer has B's operand, then the product with A, and then A's operand.
static linear_arguments expand_arguments(const lora *l, adapter_tile tile) {
    const matrix *b = &l->adapters[tile.adapter - 1].b;
    float *operand = l->buffer + tile.start * l->width;
    const float *shrunk = operand + (tile.stop - tile.start) * operand_floats(b);
    return (linear_arguments){.matrix = *b, .x = shrunk, .operand = operand};
}

int64_t count_adapter_tiles(const context *c, const linear_arguments *a) {
    return a->lora.adapters && c->batch ? c->batch->num_adapter_tiles : 0;
}

void shrink_tile(const context *c, const linear_arguments *a, int64_t index) {
    const adapter_tile tile = c->batch->adapter_tiles[index];
    const span rows = {0, tile.stop - tile.start};
    linear_arguments shrink = {.matrix = a->lora.adapters[tile.adapter - 1].a, .norm = a->norm, .eps = a->eps};
    if (!shrink.matrix.weights) return;
    const linear_arguments expand = expand_arguments(&a->lora, tile);
    shrink.x = a->x + tile.start * a->matrix.inputs;
    shrink.out = (float *)expand.x;
    shrink.operand = shrink.out + rows.stop * shrink.matrix.outputs;
    for (int64_t row = 0; row < rows.stop; row++) prepare_row(&shrink, row);
    for (int64_t panel = 0; panel < count_panels(&shrink.matrix); panel++) {
        compute_sums(&shrink, panel, rows, (float *)c->scratch, 0);
        finish_panel(&shrink, panel, rows, (float *)c->scratch);
    }
    for (int64_t row = 0; row < rows.stop; row++) prepare_row(&expand, row);
}

void expand_into_sums(const context *c, const linear_arguments *a, int64_t panel, span block, float *sums) {
    for (int64_t i = 0; i < count_adapter_tiles(c, a); i++) {
        const adapter_tile tile = c->batch->adapter_tiles[i];
        const int64_t start = MAX(tile.start, block.start), stop = MIN(tile.stop, block.stop);
        if (start >= stop || !a->lora.adapters[tile.adapter - 1].b.weights) continue;
        const linear_arguments expand = expand_arguments(&a->lora, tile);
        const span rows = {start - tile.start, stop - tile.start};
        compute_sums(&expand, panel, rows, sums + (start - block.start) * PANEL, 1);
    }
}
