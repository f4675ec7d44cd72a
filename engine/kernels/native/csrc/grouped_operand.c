// Quantizes the activations for a product with GROUPED weights. Each stage is done for a batch of runs, so
// that the CPU overlaps their reductions and divisions. Those are of integers, which the compiler may reorder.
#include "grouped_format.h"

enum { BATCH_INPUTS = 4 * MAX_GROUP_SIZE, MAX_BATCH_RUNS = BATCH_INPUTS / MIN_GROUP_SIZE };

int64_t grouped_operand_floats(const matrix *m) { return m->padded_inputs / run_inputs(m) * run_floats(m); }

INLINE float largest_activation(int parts, product kind) {
    if (allows_winograd(parts)) return kind == PAIRS ? 32767 - 255 : 120;
    return kind == PAIRS ? 32767 : kind == QUADS ? QUAD_LIMIT : 127;
}

// It is NaN if any is, since the bits of sizes are ordered as integers.
INLINE float largest_size(const float *x, int64_t count) {
    int32_t lanes[LANES] = {0}, largest = 0;
    for (const int32_t *bits = (const int32_t *)x, *end = bits + count; bits < end; bits += LANES)
#pragma GCC unroll 1
        for (int i = 0; i < LANES; i++) lanes[i] = MAX(lanes[i], bits[i] & 0x7fffffff);
#pragma GCC unroll 1
    for (int i = 0; i < LANES; i++) largest = MAX(largest, lanes[i]);
    float size;
    memcpy(&size, &largest, sizeof size);
    return size;
}

INLINE uint32_t sum_of_lanes(uvec v) {
    uint32_t lanes[LANES], sum = 0;
    vec_store(lanes, (vec)v);
#pragma GCC unroll 1
    for (int i = 0; i < LANES; i++) sum += lanes[i];
    return sum;
}

// Winograd's f(x, 0). Steps a and b are the even and the odd ones. It reads one step past the run.
INLINE uint32_t row_term(product kind, const int32_t *values, int64_t count) {
    const int depth = product_depth(kind);
    uvec sums = {0}, is_step_a;
    for (int i = 0; i < LANES; i++) is_step_a[i] = i / depth % 2 - 1;
    for (int64_t i = 0; i < count; i += LANES) {
        const uvec xa = (uvec)vec_load(values + i), xb = (uvec)vec_load(values + i + depth);
        sums += (xa + winograd_a(kind)) * (xb + winograd_b(kind));
    }
    return sum_of_lanes(sums & is_step_a);
}

// It also leaves them in `values`, as int32.
INLINE void quantize_run(product kind, const float *x, int64_t count, float scale, int32_t *values, float *to) {
    uvec total = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        const ivec whole = __builtin_convertvector(vec_round(vec_load(x + i) * (1 / scale)), ivec);
        store_narrowed(kind, to + i / product_depth(kind), whole);
        vec_store(values + i, (vec)whole);
        total += (uvec)whole;
    }
    to += count / product_depth(kind);
    to[SCALE] = scale;
    to[MINUS_SUM] = -(float)(int32_t)sum_of_lanes(total);
}

// Weights that have an order have no input scales.
INLINE void load_activations(const linear_arguments *a, const float *x, float scale, span inputs, float *to) {
    const matrix *m = &a->matrix;
    if (m->order)
        for (int64_t i = inputs.start; i < inputs.stop; i++) {
            const int32_t input = m->order[i];
            *to++ = input < 0 ? 0 : a->norm ? x[input] * scale * a->norm[input] : x[input];
        }
    else
        for (int64_t i = inputs.start; i < inputs.stop; i += LANES, to += LANES) {
            const vec v = normalised(a, x, scale, i, m->inputs - i);
            vec_store(to, m->input_scales ? v * vec_load_part(m->input_scales + i, m->inputs - i, 0) : v);
        }
}

INLINE void quantize_row(int parts, product kind, const linear_arguments *a, int64_t row, float norm_scale) {
    const matrix *m = &a->matrix;
    const int64_t count = run_inputs(m), stride = run_floats(m);
    float *to = a->operand + row * grouped_operand_floats(m), scales[MAX_BATCH_RUNS];
    _Alignas(vec) float x[BATCH_INPUTS];
    _Alignas(vec) int32_t values[BATCH_INPUTS + LANES];
    for (int64_t start = 0; start < m->padded_inputs; start += BATCH_INPUTS) {
        const int64_t inputs = MIN(BATCH_INPUTS, m->padded_inputs - start), runs = inputs / count;
        load_activations(a, a->x + row * m->inputs, norm_scale, (span){start, start + inputs}, x);
        vec_store(values + inputs, (vec){0});
        for (int64_t i = 0; i < runs; i++)
            scales[i] = MAX(0x1p-100f, largest_size(x + i * count, count) / largest_activation(parts, kind));
        for (int64_t i = 0; i < runs; i++)
            quantize_run(kind, x + i * count, count, scales[i], values + i * count, to + i * stride);
        for (int64_t i = 0; allows_winograd(parts) && i < runs; i++)
            ((uint32_t *)to)[(i + 1) * stride - RUN_WORDS + ROW_TERM] = -row_term(kind, values + i * count, count);
        to += runs * stride;
    }
}

void prepare_grouped_row(const linear_arguments *arguments, int64_t row, float scale) {
    const linear_arguments a = *arguments;  // a copy, which no store can change
    WITH_PARTS(quantize_row, parts_of(&a.matrix), product_of(&a.matrix), &a, row, scale);
}
