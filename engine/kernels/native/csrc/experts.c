// A mixture of experts. `route` picks each row's experts and sorts the pairs by expert (kernels.h). Each of
// the experts' two matrices is then `prepare_pairs` and `multiply_pairs`, which read only the experts that have
// pairs, once for a block of them. `combine` adds up each row's results, in the order of its choices.
#include "linear.h"
#include "matrix.h"

typedef struct {
    int32_t expert, start, stop;
} pair_block;

static const pair_block *blocks_of(const routing *r) { return (const pair_block *)(r->blocks + 1); }

// Marks the largest value that is not taken yet, and returns its index. Of equal values, the first wins.
static int32_t take_largest(const float *values, char *is_taken, int64_t count) {
    int32_t best = -1;
    for (int32_t i = 0; i < count; i++)
        if (!is_taken[i] && (best < 0 || values[i] > values[best])) best = i;
    is_taken[best] = 1;
    return best;
}

// These two fill in the row's experts, best first, and their scores. They return what divides those.
static float choose_by_softmax(const routing *r, const float *logits, int32_t *chosen, float *scores) {
    char is_taken[MAX_EXPERTS];
    float total = 0;
    memset(is_taken, 0, (size_t)r->experts);
    for (int64_t i = 0; i < r->top_k; i++) {
        chosen[i] = take_largest(logits, is_taken, r->experts);
        total += scores[i] = vec_exp(vec_all(logits[chosen[i]] - logits[chosen[0]]))[0];
    }
    if (r->renormalize) return total;
    vec all = {0};
    EACH_PART(i, left, r->experts, all += vec_exp(vec_load_part(logits + i, left, -INFINITY) - logits[chosen[0]]));
    return vec_sum(all);
}

static float choose_by_sigmoid(const routing *r, const float *logits, int32_t *chosen, float *scores) {
    const int64_t size = r->experts / r->groups;
    float merits[MAX_EXPERTS], group_merits[MAX_EXPERTS], total = 1e-20f;
    char is_taken[MAX_EXPERTS], is_top_group[MAX_EXPERTS];
    EACH_PART(i, left, r->experts, {
        const vec score = vec_sigmoid(vec_load_part(logits + i, left, 0));
        vec_store_part(merits + i, score + vec_load_part(r->bias + i, left, 0), left);
    });
    memset(is_taken, 0, (size_t)r->experts);
    if (r->top_groups < r->groups) {
        for (int64_t group = 0; group < r->groups; group++) {
            const float *own = merits + group * size;
            const float best = own[take_largest(own, is_taken + group * size, size)];
            group_merits[group] = best + own[take_largest(own, is_taken + group * size, size)];
            is_top_group[group] = 0;
        }
        memset(is_taken, 1, (size_t)r->experts);
        for (int64_t i = 0; i < r->top_groups; i++)
            memset(is_taken + take_largest(group_merits, is_top_group, r->groups) * size, 0, (size_t)size);
    }
    for (int64_t i = 0; i < r->top_k; i++) {
        chosen[i] = take_largest(merits, is_taken, r->experts);
        total += scores[i] = vec_sigmoid(vec_all(logits[chosen[i]]))[0];
    }
    return r->renormalize ? total : 1;
}

static void choose_experts(const routing *r, int64_t row, int32_t *chosen) {
    const float *logits = r->logits + row * r->experts;
    float *weights = r->weights + row * r->top_k;
    const float total = (r->bias ? choose_by_sigmoid : choose_by_softmax)(r, logits, chosen, weights);
    for (int64_t i = 0; i < r->top_k; i++) {
        weights[i] = weights[i] / total * (float)r->scaling;
        if (r->expert_scales) weights[i] *= r->expert_scales[chosen[i]];
    }
}

static int64_t one_task(const context *c, const void *arguments) { return (void)c, (void)arguments, 1; }

static int route_rows(const context *c, const void *arguments, int64_t task) {
    const routing *r = arguments;
    const int64_t pairs = c->rows * r->top_k;
    int32_t next_place[MAX_EXPERTS] = {0}, num_blocks = 0;
    (void)task;
    // Until the last loop, `places` has each pair's expert, counted from the rank's first.
    for (int64_t row = 0; row < c->rows; row++) choose_experts(r, row, r->places + row * r->top_k);
    for (int64_t pair = 0; pair < pairs; pair++) {
        const int32_t expert = r->places[pair] - (int32_t)r->first_expert;
        r->places[pair] = 0 <= expert && expert < r->local_experts ? expert : -1;
        if (r->places[pair] >= 0) next_place[expert]++;
    }
    pair_block *blocks = (pair_block *)(r->blocks + 1);
    for (int32_t expert = 0, start = 0; expert < r->local_experts; expert++) {
        const int32_t stop = start + next_place[expert];
        for (next_place[expert] = start; start < stop; start = blocks[num_blocks++].stop)
            blocks[num_blocks] = (pair_block){expert, start, MIN(start + BLOCK_ROWS, stop)};
    }
    r->blocks[0] = num_blocks;
    for (int64_t pair = 0; pair < pairs; pair++) {
        if (r->places[pair] < 0) continue;
        r->places[pair] = next_place[r->places[pair]]++;
        r->rows[r->places[pair]] = (int32_t)(pair / r->top_k);
    }
    return 1;
}

const kernel route = {one_task, route_rows};

// A few rows are one task, because waking the other threads would take longer.
static int64_t count_prepare_tasks(const context *c, const void *arguments) {
    return c->rows > 2 ? ((const expert_arguments *)arguments)->routing.blocks[0] : 1;
}

// The arguments for one block, with its first place as row 0. Experts may differ in their operands' strides.
static linear_arguments arguments_for(const expert_arguments *a, pair_block block) {
    linear_arguments linear = a->linear;
    linear.matrix = a->matrices[block.expert];
    linear.operand += block.start * a->operand_width;
    linear.out += block.start * linear.matrix.outputs;
    return linear;
}

static int prepare_blocks(const context *c, const void *arguments, int64_t task) {
    const expert_arguments *a = arguments;
    const pair_block *blocks = blocks_of(&a->routing);
    const int64_t count = a->routing.blocks[0];
    for (int64_t i = count * task / c->tasks; i < count * (task + 1) / c->tasks; i++) {
        linear_arguments one_row = arguments_for(a, blocks[i]);
        for (int64_t place = blocks[i].start; place < blocks[i].stop; place++) {
            one_row.x = a->linear.x + (a->gathers ? a->routing.rows[place] : place) * one_row.matrix.inputs;
            prepare_row(&one_row, 0);
            one_row.operand += operand_floats(&one_row.matrix);
        }
    }
    return 1;
}

const kernel prepare_pairs = {count_prepare_tasks, prepare_blocks};

static int64_t count_products(const context *c, const void *arguments) {
    const expert_arguments *a = arguments;
    return (void)c, a->routing.blocks[0] * count_panels(a->matrices);
}

static int run_product(const context *c, const void *arguments, int64_t task) {
    const expert_arguments *a = arguments;
    const int64_t panels = count_panels(a->matrices);
    const pair_block block = blocks_of(&a->routing)[task / panels];
    const linear_arguments linear = arguments_for(a, block);
    return multiply_block(c, &linear, task % panels, (span){0, block.stop - block.start});
}

const kernel multiply_pairs = {count_products, run_product};

static int64_t count_combine_tasks(const context *c, const void *arguments) {
    return (void)arguments, count_row_tasks(c, 8);
}

static int combine_rows(const context *c, const void *arguments, int64_t task) {
    const combine_arguments *a = arguments;
    const routing *r = &a->routing;
    const span rows = rows_of_task(c, task);
    for (int64_t row = rows.start; row < rows.stop; row++) {
        float *out = a->out + row * a->width;
        EACH_PART(i, left, a->width, {
            vec sum = {0};
            for (int64_t pair = row * r->top_k; pair < (row + 1) * r->top_k; pair++) {
                if (r->places[pair] < 0) continue;
                const vec result = vec_load_part(a->results + r->places[pair] * a->width + i, left, 0);
                sum = vec_fma(result, vec_all(r->weights[pair]), sum);
            }
            vec_store_part(out + i, a->accumulate ? sum + vec_load_part(out + i, left, 0) : sum, left);
        });
    }
    return 1;
}

const kernel combine = {count_combine_tasks, combine_rows};
