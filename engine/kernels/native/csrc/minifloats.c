// Matrix products with MINIFLOATS weights: MXFP4, NVFP4 and FP8. weights.h has their layout.
//
// The values are widened without their scales, which is exact, and multiplied as float weights are. Each group's
// sum is then scaled and added to a total, in the order of the groups. One tile widens the values in registers,
// and several share a widened copy. The sums are the same, so a row's result does not depend on the other rows.
#include "minifloats.h"

enum {
    BLOCK_STEPS = 128,   // in an input block: whole groups, within WIDE_STEPS
    WIDENED = 32,        // in place of the bits of a value, for the widened copy
    AHEAD_BYTES = 8192,  // how far a single tile prefetches; on Zen 5, a quarter of it is up to a fifth slower
};

// The type that the values are widened to.
static dtype type_of(const matrix *m) { return m->activation_bits == 16 && depth_of(BF16) == 2 ? BF16 : F32; }

INLINE int slab_steps(dtype type) { return SLAB_INPUTS / depth_of(type); }
INLINE int64_t slab_bytes(int64_t bits) { return PANEL * SLAB_INPUTS * bits / 8; }

static const char *slab_of(const matrix *m, int64_t panel, int64_t input) {
    return m->weights + (panel * m->padded_inputs + input) / SLAB_INPUTS * slab_bytes(m->bits);
}

static const char *scales_of(const matrix *m, int64_t panel, int64_t input) {
    const int64_t group = (panel * m->padded_inputs + input) / m->group_size;
    return m->group_params + group * PANEL * element_bytes(m->param_type);
}

// What makes up for the e4m3 values and scales, which are read too small.
static float correction_of(const matrix *m) {
    return (m->bits == 8 ? F8_FACTOR : 1) * (m->param_type == F8 ? F8_FACTOR : 1);
}

int64_t minifloat_operand_floats(const matrix *m) { return m->padded_inputs / depth_of(type_of(m)) + 16; }

// Lanes before the row's start and after its end are zero.
INLINE vec activations_at(const linear_arguments *a, const float *x, float scale, int64_t i) {
    if (i >= 0) return normalised(a, x, scale, i, a->matrix.inputs - i);
    float lanes[2 * LANES] = {0};
    vec_store(lanes + LANES, normalised(a, x, scale, 0, a->matrix.inputs));
    return vec_load(lanes + MAX(LANES + i, 0));
}

// A pair of e2m1 values is an input from each half of a slab.
INLINE vec in_order_of_pairs(vec v) {
    ivec order;
    for (int i = 0; i < LANES; i++) order[i] = i / SLAB_INPUTS * SLAB_INPUTS + i % SLAB_INPUTS / 2 + i % 2 * 4;
    return __builtin_shuffle(v, order);
}

// The same, where a vector is half of a slab.
INLINE vec pairs_of_half_slab(const linear_arguments *a, const float *x, float scale, int64_t i) {
    const int64_t first = i / SLAB_INPUTS * SLAB_INPUTS + i % SLAB_INPUTS / 2 - a->matrix.skipped;
    const vec low = activations_at(a, x, scale, first), high = activations_at(a, x, scale, first + LANES);
    return (vec){low[0], high[0], low[1], high[1]};
}

void prepare_minifloat_row(const linear_arguments *a, int64_t row, float scale) {
    const matrix *m = &a->matrix;
    const dtype type = type_of(m);
    float *operand = a->operand + row * minifloat_operand_floats(m);
    for (int64_t i = 0; i < m->padded_inputs; i += LANES) {
        const float *x = a->x + row * m->inputs;
        vec v = activations_at(a, x, scale, i - m->skipped);
        if (type == BF16 && m->bits == 4)
            v = 2 * LANES == SLAB_INPUTS ? pairs_of_half_slab(a, x, scale, i) : in_order_of_pairs(v);
        store_operand(type, operand, i, v);
    }
}

INLINE vec words_of(int bits, dtype type, const char *slab, int step, int v) {
    if (bits == 4) return e2m1_words(type, slab + v * sizeof(vec), step);
    return e4m3_words(type, slab + (step * PANEL + v * LANES) * depth_of(type));
}

typedef struct {
    vec of[TILE_VECS];
} group_scales;

INLINE group_scales load_scales_of_type(dtype type, const char *from) {
    group_scales scales;
    EACH_VEC(v) {
        const char *at = from + v * LANES * element_bytes(type);
        scales.of[v] = type == E8M0 ? load_e8m0(at) : load_elements(type, at);
    }
    return scales;
}

INLINE group_scales load_scales(dtype type, const char *from) {
    if (type == E8M0) return load_scales_of_type(E8M0, from);
    return type == F8 ? load_scales_of_type(F8, from) : load_scales_of_type(F32, from);
}

// Some consecutive groups of a panel, with one tile's activations and totals.
typedef struct {
    const float *x;
    float *totals;
    const char *weights, *scales;
    dtype scale_type;
    int64_t groups, group_slabs, x_stride;
    columns ahead;  // what a tile prefetches while it reads the widened copy
} input_block;

INLINE void prefetch_bytes(const char *from, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(from + at, 0, 2);
}

INLINE void add_slab(int rows, int bits, dtype type, tile *t, const input_block *s) {
    prefetch_bytes(s->weights + AHEAD_BYTES, slab_bytes(bits));
#pragma GCC unroll 8
    for (int step = 0; step < slab_steps(type); step++) {
        vec words[TILE_VECS];
        EACH_VEC(v) words[v] = words_of(bits, type, s->weights, step, v);
        EACH_ROW(r) EACH_VEC(v) {
            t->sums[r][v] = multiply_add(type, words[v], s->x + r * s->x_stride + step, t->sums[r][v]);
        }
    }
}

INLINE void add_groups(int rows, int bits, dtype type, const input_block *block) {
    input_block s = *block;
    const int64_t steps = s.group_slabs * slab_steps(type), scale_bytes = PANEL * element_bytes(s.scale_type);
    for (int64_t group = 0; group < s.groups; group++, s.scales += scale_bytes) {
        tile t;
        tile_start(rows, &t, NULL, 0, 0);
        if (bits == WIDENED) {
            const columns w = packed_columns(s.weights, type, PANEL * sizeof(float));
            tile_add(rows, type, &t, s.x, s.x_stride, w, steps, 1, s.ahead);
            s.x += steps, s.weights += steps * w.stride, s.ahead.at[0] += steps * s.ahead.stride;
        } else {
            for (int64_t i = 0; i < s.group_slabs; i++, s.x += slab_steps(type), s.weights += slab_bytes(bits))
                add_slab(rows, bits, type, &t, &s);
        }
        prefetch_bytes(s.scales + AHEAD_BYTES / 4, scale_bytes);
        const group_scales scales = load_scales(s.scale_type, s.scales);
        __asm__("" : "+r"(s.totals));  // or GCC keeps a second copy of the totals on the stack
        EACH_ROW(r) EACH_VEC(v) {
            float *total = s.totals + r * PANEL + v * LANES;
            vec_store(total, vec_fma(t.sums[r][v], scales.of[v], vec_load(total)));
        }
    }
}

INLINE void multiply_tile(int bits, dtype type, int64_t rows, const input_block *s) {
    switch (rows) {
    case 1: return add_groups(1, bits, type, s);
    case 2: return add_groups(2, bits, type, s);
    case 3: return add_groups(3, bits, type, s);
    case 4: return add_groups(4, bits, type, s);
    case 5: return add_groups(5, bits, type, s);
    default: return add_groups(6, bits, type, s);
    }
}

// Fills to[step][PANEL].
INLINE void widen_slabs(int bits, dtype type, const char *slab, int64_t count, float *to) {
    for (int64_t i = 0; i < count; i++, slab += slab_bytes(bits)) {
#pragma GCC unroll 8
        for (int step = 0; step < slab_steps(type); step++, to += PANEL)
            EACH_VEC(v) vec_store(to + v * LANES, words_of(bits, type, slab, step, v));
    }
}

// Calls `function(bits, type, ...)` with the type as a constant.
#define WITH_WIDE_TYPE(function, bits, m, ...) \
    (type_of(m) == BF16 ? function(bits, BF16, __VA_ARGS__) : function(bits, F32, __VA_ARGS__))
// The same, with the matrix's bits as a constant too.
#define WITH_FORMAT(function, m, ...) \
    ((m)->bits == 4 ? WITH_WIDE_TYPE(function, 4, m, __VA_ARGS__) : WITH_WIDE_TYPE(function, 8, m, __VA_ARGS__))

// The tiles share a widened copy of each input block, and each prefetches a part of the next.
static void multiply_in_blocks(const matrix *m, int64_t panel, int64_t rows, const input_block *whole) {
    const int64_t tiles = ceil_div(rows, TILE_ROWS), depth = depth_of(type_of(m));
    float *widened = whole->totals + BLOCK_ROWS * PANEL;
    input_block s = *whole;
    s.weights = (const char *)widened;
    s.ahead.stride = ceil_div(slab_bytes(m->bits), slab_steps(type_of(m)) * tiles);
    for (int64_t start = 0; start < m->padded_inputs; start += BLOCK_STEPS * depth) {
        const int64_t inputs = MIN(BLOCK_STEPS * depth, m->padded_inputs - start);
        s.groups = inputs / m->group_size;
        s.scales = scales_of(m, panel, start);
        s.ahead.at[0] = slab_of(m, panel, start + inputs);
        WITH_FORMAT(widen_slabs, m, slab_of(m, panel, start), inputs / SLAB_INPUTS, widened);
        for (int64_t i = 0; i < tiles; i++, s.ahead.at[0] += BLOCK_STEPS * s.ahead.stride) {
            const int64_t first = rows * i / tiles, count = rows * (i + 1) / tiles - first;
            s.x = whole->x + first * s.x_stride + start / depth;
            s.totals = whole->totals + first * PANEL;
            WITH_WIDE_TYPE(multiply_tile, WIDENED, m, count, &s);
        }
    }
}

void multiply_minifloat_panel(const linear_arguments *a, int64_t panel, span block, float *sums) {
    const matrix *m = &a->matrix;
    const int64_t rows = block.stop - block.start;
    const input_block whole = {
        .x = a->operand + block.start * minifloat_operand_floats(m),
        .totals = sums,
        .weights = slab_of(m, panel, 0),
        .scales = scales_of(m, panel, 0),
        .scale_type = m->param_type,
        .groups = m->padded_inputs / m->group_size,
        .group_slabs = m->group_size / SLAB_INPUTS,
        .x_stride = minifloat_operand_floats(m),
    };
    memset(sums, 0, (size_t)rows * PANEL * sizeof(float));
    if (rows > TILE_ROWS) multiply_in_blocks(m, panel, rows, &whole);
    else WITH_FORMAT(multiply_tile, m, rows, &whole);
    EACH_VEC(v) {
        const vec scales = vec_load(m->scales + panel * PANEL + v * LANES) * correction_of(m);
        for (float *sum = sums + v * LANES; sum < sums + rows * PANEL; sum += PANEL)
            vec_store(sum, vec_load(sum) * scales);
    }
}

void look_up_minifloats(const matrix *m, int64_t output, float *to) {
    const int64_t panel = output / PANEL, column = output % PANEL, depth = depth_of(type_of(m));
    for (int64_t input = 0; input < m->inputs; input++) {
        const int64_t at = input + m->skipped, i = at % SLAB_INPUTS;
        const char *slab = slab_of(m, panel, at);
        const char bytes[LANES] = {m->bits == 4 ? slab[column * 4 + i / 2] >> i % 2 * 4
                                                : slab[(i / depth * PANEL + column) * depth + i % depth]};
        const float value = m->bits == 4 ? from_e2m1((uvec){(uint8_t)bytes[0]})[0] : load_f8(bytes)[0];
        const float scale = load_scales(m->param_type, scales_of(m, panel, at)).of[column / LANES][column % LANES];
        to[input] = value * correction_of(m) * scale * m->scales[output];
    }
}
