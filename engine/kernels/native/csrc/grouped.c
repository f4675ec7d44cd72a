// Matrix products with GROUPED weights. weights.h has their layout.
//
// Activations are quantized too. Here a "run" is the consecutive inputs that share an activation scale: a
// group, or an equal part of one. So a channel with huge values spoils only its own run. A run's products are
// summed exactly, as integers. Each run's sum is then scaled and added to a float total, in the order of the
// runs. So a row's result does not depend on the other rows.
//
// One instruction multiplies `depth` weights of each lane: 2 by int16 activations, or 4 by int8 ones. A word
// may hold more weights than that. It is then taken in `parts`, each of which is a shift and a mask. So part
// p has the weights p, p + parts and so on, and the activations are stored in that order.
#include "grouped.h"

enum {
    BLOCK_STEPS = 128,  // multiplications of each lane in an input block: whole groups, within WIDE_STEPS
    STEP_BYTES = PANEL * 4,
};

static product product_of(const matrix *m) {
    if (m->activation_bits == 16 || !QUAD_LIMIT) return PAIRS;
    return HAS_NARROW_QUADS && m->bits == 4 ? NARROW_QUADS : QUADS;
}

INLINE int product_depth(product kind) { return kind == PAIRS ? 2 : 4; }

static float largest_activation(const matrix *m) {
    return m->activation_bits == 16 ? 32767 : product_of(m) == QUADS ? QUAD_LIMIT : 127;
}

static int64_t run_inputs(const matrix *m) {
    return product_of(m) == NARROW_QUADS ? NARROW_INPUTS : m->group_size;
}

// In the operand, a run is its activations, their scale, and minus their sum.
static int64_t run_floats(const matrix *m) { return run_inputs(m) / product_depth(product_of(m)) + 2; }

int64_t grouped_operand_floats(const matrix *m) { return m->padded_inputs / run_inputs(m) * run_floats(m); }

static int64_t rounds_in(const matrix *m, int64_t inputs) { return inputs * m->bits / (32 * GROUP_PLANES); }

INLINE int64_t group_param_bytes(dtype type) { return 2 * PANEL * element_bytes(type); }

static const char *params_of(const matrix *m, int64_t panel, int64_t input) {
    const int64_t group = (panel * m->padded_inputs + input) / m->group_size;
    return m->group_params + group * group_param_bytes(m->param_type);
}

typedef struct {
    vec scales[TILE_VECS], zeros[TILE_VECS];
} group_params;

INLINE group_params load_params_of_type(dtype type, const char *from) {
    group_params p;
    EACH_VEC(v) {
        p.scales[v] = load_elements(type, from + v * LANES * element_bytes(type));
        p.zeros[v] = load_elements(type, from + (PANEL + v * LANES) * element_bytes(type));
    }
    return p;
}

INLINE group_params load_params(dtype type, const char *from) {
    if (__builtin_expect(type == F16, 1)) return load_params_of_type(F16, from);
    return type == F32 ? load_params_of_type(F32, from) : load_params_of_type(BF16, from);
}

INLINE void store_run(int parts, int depth, const int32_t *restrict values, int64_t count, void *restrict to) {
    for (int64_t word = 0; word < count; word += parts * depth)
#pragma GCC unroll 8
        for (int i = 0; i < parts * depth; i++) {
            const int32_t value = values[word + i % depth * parts + i / depth];
            if (depth == 2) ((int16_t *)to)[word + i] = (int16_t)value;
            else ((int8_t *)to)[word + i] = (int8_t)value;
        }
}

static void quantize_run(const matrix *m, const float *x, int64_t count, float *to) {
    vec largest = {0}, total = {0};
    for (int64_t i = 0; i < count; i += LANES) largest = vec_max(vec_abs(vec_load(x + i)), largest);
    const float scale = MAX(vec_reduce_max(largest) / largest_activation(m), 0x1p-100f);
    int32_t values[MAX_GROUP_SIZE];
    for (int64_t i = 0; i < count; i += LANES) {
        const vec rounded = vec_round(vec_load(x + i) * (1 / scale));
        vec_store(values + i, (vec)__builtin_convertvector(rounded, ivec));
        total += rounded;
    }
    const int depth = product_depth(product_of(m));
    if (m->bits == 4) depth == 2 ? store_run(4, 2, values, count, to) : store_run(2, 4, values, count, to);
    else depth == 2 ? store_run(2, 2, values, count, to) : store_run(1, 4, values, count, to);
    to[count / depth] = scale;
    to[count / depth + 1] = -vec_sum(total);
}

INLINE vec activations(const linear_arguments *a, const float *x, float scale, int64_t i, int64_t left) {
    const vec v = normalised(a, x, scale, i, left);
    return a->matrix.input_scales ? v * vec_load_part(a->matrix.input_scales + i, left, 0) : v;
}

// Weights that have an order have no input scales.
INLINE float activation_of(const linear_arguments *a, const float *x, float scale, int32_t input) {
    return input < 0 ? 0 : a->norm ? x[input] * scale * a->norm[input] : x[input];
}

void prepare_grouped_row(const linear_arguments *a, int64_t row, float scale) {
    const matrix *m = &a->matrix;
    const int64_t count = run_inputs(m);
    const float *x = a->x + row * m->inputs;
    float *to = a->operand + row * grouped_operand_floats(m), run[MAX_GROUP_SIZE];
    for (int64_t start = 0; start < m->padded_inputs; start += count, to += run_floats(m)) {
        if (m->order)
            for (int64_t i = 0; i < count; i++) run[i] = activation_of(a, x, scale, m->order[start + i]);
        else
            for (int64_t i = start; i < start + count; i += LANES)
                vec_store(run + i - start, activations(a, x, scale, i, m->inputs - i));
        quantize_run(m, run, count, to);
    }
}

INLINE ivec part_of(int parts, product kind, const char *words, int part) {
    const int bits = 32 / (parts * product_depth(kind));
    const uint32_t mask = ((1u << bits) - 1) * (kind == PAIRS ? 0x10001 : 0x1010101);
    return parts == 1 ? (ivec)vec_load(words) : (ivec)((uvec)vec_load(words) >> bits * part & mask);
}

// Some consecutive runs of a panel, with one tile's activations and totals.
typedef struct {
    const float *x;
    float *totals;
    const char *weights, *params;
    dtype param_type;
    int64_t runs, rounds_per_run, runs_per_group, x_stride, param_bytes;
    int64_t plane_bytes;  // 0 if `weights` is the unpacked copy, whose steps are consecutive
} input_block;

typedef struct {
    ivec sums[TILE_ROWS][TILE_VECS];
} integer_tile;

INLINE void prefetch_ahead_of(const void *step) {
    for (int at = 0; at < STEP_BYTES; at += 64) __builtin_prefetch((const char *)step + 1024 + at, 0, 2);
}

INLINE void add_step(int rows, int parts, product kind, integer_tile *t, const char *words, const float *x,
                     int64_t x_stride) {
#pragma GCC unroll 4
    for (int part = 0; part < parts; part++) {
        ivec w[TILE_VECS];
        EACH_VEC(v) w[v] = part_of(parts, kind, words + v * sizeof(vec), part);
        EACH_ROW(r) EACH_VEC(v) {
            const ivec in_every_lane = load_pair(x + r * x_stride + part) + (ivec){0};
            t->sums[r][v] = add_integers(kind, w[v], in_every_lane, t->sums[r][v]);
        }
    }
}

// `x` is at the run's scale.
INLINE void add_to_totals(int rows, product kind, const integer_tile *t, group_params p, const float *x,
                          int64_t x_stride, float *totals) {
    EACH_VEC(v) {
        EACH_ROW(r) {
            vec sum = __builtin_convertvector(int32_sums(kind, t->sums[r][v]), vec);
            sum = vec_fma(p.zeros[v], vec_all(x[r * x_stride + 1]), sum) * p.scales[v];
            float *total = totals + r * PANEL + v * LANES;
            vec_store(total, vec_fma(sum, vec_all(x[r * x_stride]), vec_load(total)));
        }
    }
}

// Its loops over steps are not unrolled, because GCC would then run out of registers.
INLINE void add_runs(int rows, int parts, product kind, const input_block *block) {
    const input_block s = *block;
    const int is_packed = parts > 1 || (kind == QUADS && s.plane_bytes);
    const char *weights = s.weights, *params = s.params;
    const float *x = s.x;
    for (int64_t run = 0, in_group = 0; run < s.runs; run++, x += 2) {
        const float *end = x + s.rounds_per_run * GROUP_PLANES * parts;
        integer_tile t;
        EACH_ROW(r) EACH_VEC(v) t.sums[r][v] = (ivec){0};
        if (is_packed) {
            for (; x < end; weights += STEP_BYTES)
#pragma GCC unroll 1
                for (int plane = 0; plane < GROUP_PLANES; plane++, x += parts) {
                    prefetch_ahead_of(weights + plane * s.plane_bytes);
                    add_step(rows, parts, kind, &t, weights + plane * s.plane_bytes, x, s.x_stride);
                }
        } else {
#pragma GCC unroll 1
            for (; x < end; x++, weights += STEP_BYTES) add_step(rows, 1, kind, &t, weights, x, s.x_stride);
        }
        prefetch_ahead_of(params);
        add_to_totals(rows, kind, &t, load_params(s.param_type, params), x, s.x_stride, s.totals);
        if (++in_group == s.runs_per_group) in_group = 0, params += s.param_bytes;
    }
}

// Calls `function(parts, kind, ...)` with both as constants, for the combinations that this variant has.
#define WITH_PARTS(function, parts, kind, ...)                                                   \
    if (kind == PAIRS && parts == 4) function(4, PAIRS, __VA_ARGS__);                            \
    else if (kind == PAIRS && parts == 2) function(2, PAIRS, __VA_ARGS__);                       \
    else if (kind == PAIRS || !QUAD_LIMIT) function(1, PAIRS, __VA_ARGS__);                      \
    else if (parts == 2) function(2, HAS_NARROW_QUADS ? NARROW_QUADS : QUADS, __VA_ARGS__);      \
    else if (HAS_NARROW_QUADS && kind == NARROW_QUADS) function(1, NARROW_QUADS, __VA_ARGS__);   \
    else function(1, QUADS, __VA_ARGS__)

INLINE void multiply_tile(int parts, product kind, int64_t rows, const input_block *s) {
    switch (rows) {
    case 1: return add_runs(1, parts, kind, s);
    case 2: return add_runs(2, parts, kind, s);
    case 3: return add_runs(3, parts, kind, s);
    case 4: return add_runs(4, parts, kind, s);
    case 5: return add_runs(5, parts, kind, s);
    default: return add_runs(6, parts, kind, s);
    }
}

// Gives each part a word of its own, so that several tiles share the shifts and masks.
INLINE void unpack(int parts, product kind, input_block *s, float *to) {
    const char *weights = s->weights;
    s->weights = (const char *)to;
    for (int64_t round = 0; round < s->runs * s->rounds_per_run; round++, weights += STEP_BYTES)
        for (int plane = 0; plane < GROUP_PLANES; plane++)
            for (int part = 0; part < parts; part++, to += PANEL)
                EACH_VEC(v) {
                    const char *words = weights + plane * s->plane_bytes + v * sizeof(vec);
                    vec_store(to + v * LANES, (vec)part_of(parts, kind, words, part));
                }
    s->rounds_per_run *= parts;
    s->plane_bytes = 0;
}

static void prefetch_rounds(const matrix *m, const char *weights, span rounds) {
    for (int64_t at = rounds.start * STEP_BYTES; at < rounds.stop * STEP_BYTES; at += 64)
        for (int plane = 0; plane < GROUP_PLANES; plane++)
            __builtin_prefetch(weights + plane * m->plane_bytes + at, 0, 2);
}

// Full tiles, except that the last two share their rows equally.
static int64_t next_tile_rows(int64_t left) {
    return left > 2 * TILE_ROWS ? TILE_ROWS : left > TILE_ROWS ? left / 2 : left;
}

void multiply_grouped_panel(const linear_arguments *a, int64_t panel, span block, float *sums) {
    const matrix *m = &a->matrix;
    const product kind = product_of(m);
    const int64_t rows = block.stop - block.start, tiles = ceil_div(rows, TILE_ROWS), run = run_inputs(m);
    const int64_t block_inputs = tiles > 1 ? BLOCK_STEPS * product_depth(kind) : m->padded_inputs;
    const int parts = 32 / ((int)m->bits * product_depth(kind)), unpacks = tiles > 2;
    const int tile_parts = unpacks ? 1 : parts;
    memset(sums, 0, (size_t)rows * PANEL * sizeof(float));
    for (int64_t start = 0; start < m->padded_inputs; start += block_inputs) {
        const int64_t inputs = MIN(block_inputs, m->padded_inputs - start), rounds = rounds_in(m, inputs);
        input_block s = {
            .weights = m->weights + rounds_in(m, panel * m->padded_inputs + start) * STEP_BYTES,
            .params = params_of(m, panel, start),
            .param_type = m->param_type,
            .param_bytes = group_param_bytes(m->param_type),
            .runs = inputs / run,
            .rounds_per_run = rounds_in(m, run),
            .runs_per_group = m->group_size / run,
            .x_stride = grouped_operand_floats(m),
            .plane_bytes = m->plane_bytes,
        };
        const char *next = s.weights + rounds * STEP_BYTES;
        const float *x = a->operand + block.start * s.x_stride + start / run * run_floats(m);
        if (unpacks) { WITH_PARTS(unpack, parts, kind, &s, sums + BLOCK_ROWS * PANEL); }
        for (int64_t first = 0, prefetched = 0, pace = ceil_div(rounds, tiles); first < rows;) {
            const int64_t count = next_tile_rows(rows - first);
            if (unpacks) prefetch_rounds(m, next, (span){prefetched, MIN(prefetched + pace, rounds)});
            s.x = x + first * s.x_stride;
            s.totals = sums + first * PANEL;
            WITH_PARTS(multiply_tile, tile_parts, kind, count, &s);
            first += count, prefetched += pace;
        }
    }
}

void look_up_grouped(const matrix *m, int64_t output, float *to) {
    const int64_t panel = output / PANEL, column = output % PANEL, per_word = 32 / m->bits;
    const char *words = m->weights + rounds_in(m, panel * m->padded_inputs) * STEP_BYTES + column * 4;
    for (int64_t i = 0, step = 0; i < m->padded_inputs; step++) {
        const group_params p = load_params(m->param_type, params_of(m, panel, i));
        const float scale = p.scales[column / LANES][column % LANES];
        const float zero = p.zeros[column / LANES][column % LANES];
        uint32_t word;
        memcpy(&word, words + step % GROUP_PLANES * m->plane_bytes + step / GROUP_PLANES * STEP_BYTES, 4);
        for (const int64_t stop = i + per_word; i < stop; i++, word >>= m->bits) {
            const float value = (float)(word & ((1u << m->bits) - 1));
            const int64_t input = m->order ? m->order[i] : i;
            if (input < 0 || input >= m->inputs) continue;
            to[input] = (value - zero) * scale;
            if (m->input_scales) to[input] *= m->input_scales[input];
        }
    }
}
