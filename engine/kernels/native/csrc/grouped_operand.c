// Quantizes the activations for a product with GROUPED weights.
#include "grouped_format.h"

int64_t grouped_operand_floats(const matrix *m) { return m->padded_inputs / run_inputs(m) * run_floats(m); }

INLINE float largest_activation(int parts, product kind) {
    if (allows_winograd(parts)) return kind == PAIRS ? 32767 - 255 : 120;
    return kind == PAIRS ? 32767 : kind == QUADS ? QUAD_LIMIT : 127;
}

// Winograd's f(x, 0). Steps a and b are the even and the odd ones. It reads one step past `values`.
INLINE uint32_t row_term(product kind, const int32_t *values, int64_t count) {
    const int depth = product_depth(kind);
    uvec sums = {0};
    for (int64_t i = 0; i < count; i += LANES)
        sums += ((uvec)vec_load(values + i) + winograd_a(kind)) * ((uvec)vec_load(values + i + depth) + winograd_b(kind));
    uint32_t sum = 0;
    for (int i = 0; i < LANES; i++) sum += i / depth % 2 ? 0 : sums[i];
    return sum;
}

INLINE void quantize_run(int parts, product kind, const float *x, int64_t count, float *to) {
    vec largest = {0}, total = {0};
    for (int64_t i = 0; i < count; i += LANES) largest = vec_max(vec_abs(vec_load(x + i)), largest);
    const float scale = MAX(vec_reduce_max(largest) / largest_activation(parts, kind), 0x1p-100f);
    int32_t values[MAX_GROUP_SIZE + LANES];
    vec_store(values + count, (vec){0});
    for (int64_t i = 0; i < count; i += LANES) {
        const vec rounded = vec_round(vec_load(x + i) * (1 / scale));
        const ivec whole = __builtin_convertvector(rounded, ivec);
        const hvec halves = __builtin_convertvector(whole, hvec);
        const bvec bytes = __builtin_convertvector(whole, bvec);
        if (kind == PAIRS) memcpy(to + i / 2, &halves, sizeof halves);
        else memcpy(to + i / 4, &bytes, sizeof bytes);
        vec_store(values + i, (vec)whole);
        total += rounded;
    }
    to += count / product_depth(kind);
    to[SCALE] = scale;
    to[MINUS_SUM] = -vec_sum(total);
    if (allows_winograd(parts)) ((uint32_t *)to)[ROW_TERM] = -row_term(kind, values, count);
}

INLINE vec activations(const linear_arguments *a, const float *x, float scale, int64_t i, int64_t left) {
    const vec v = normalised(a, x, scale, i, left);
    return a->matrix.input_scales ? v * vec_load_part(a->matrix.input_scales + i, left, 0) : v;
}

// Weights that have an order have no input scales.
INLINE float activation_of(const linear_arguments *a, const float *x, float scale, int32_t input) {
    return input < 0 ? 0 : a->norm ? x[input] * scale * a->norm[input] : x[input];
}

INLINE void quantize_runs(int parts, product kind, const linear_arguments *a, int64_t row, float scale) {
    const matrix *m = &a->matrix;
    const int64_t count = run_inputs(m), stride = run_floats(m);
    const float *x = a->x + row * m->inputs;
    float *to = a->operand + row * grouped_operand_floats(m), run[MAX_GROUP_SIZE];
    for (int64_t start = 0; start < m->padded_inputs; start += count, to += stride) {
        if (m->order)
            for (int64_t i = 0; i < count; i++) run[i] = activation_of(a, x, scale, m->order[start + i]);
        else
            for (int64_t i = start; i < start + count; i += LANES)
                vec_store(run + i - start, activations(a, x, scale, i, m->inputs - i));
        quantize_run(parts, kind, run, count, to);
    }
}

void prepare_grouped_row(const linear_arguments *a, int64_t row, float scale) {
    WITH_PARTS(quantize_runs, parts_of(&a->matrix), product_of(&a->matrix), a, row, scale);
}
