// Matrix products with packed weights, fused with the RMS norm before them and with the bias, gated
// activation or residual add after them. weights.h defines panel, plane, round, step and word.
#include "matrix.h"

#include "activation.h"
#include "amx.h"
#include "bf12.h"
#include "grouped.h"
#include "minifloats.h"

enum {
    AMX_ROUNDS = 18,     // in an input block on AMX: half a panel of it fits the L1 cache
    AMX_FEW_ROUNDS = 4,  // the same for a single tile, which waits for memory
};

int panel_columns(void) { return PANEL; }
int weight_planes(void) { return PLANES; }
int word_depth(dtype type) { return depth_of(type); }
int64_t linear_scratch_bytes(void) { return (2 * BLOCK_ROWS + WIDE_STEPS) * PANEL * sizeof(float); }

static int64_t rounds_of(const matrix *m) { return ceil_div(m->inputs, PLANES * depth_of(m->type)); }
static int64_t operand_stride(const matrix *m) { return round_up(m->inputs, 16) / depth_of(m->type) + 16; }

// A row that is quantized to int16 stores its quantization scale in the padding after its end.
static float *quant_scale_of(const linear_arguments *a, int64_t row) {
    return a->operand + (row + 1) * operand_stride(&a->matrix) - 1;
}

int64_t operand_floats(const matrix *m) {
    if (m->type == MINIFLOATS) return minifloat_operand_floats(m);
    return m->type == GROUPED ? grouped_operand_floats(m) : operand_stride(m);
}

// Quantizes a row of activations to int16, with the finest scale at which the values fit in int16 and any sum
// of products with int8 weights fits in int32. That is precise enough even when a few channels have huge
// outliers, which in int8 would round the other channels to zero.
static void quantize_row(const linear_arguments *a, int64_t row, float scale) {
    const int64_t n = a->matrix.inputs;
    const float *x = a->x + row * n;
    vec largest = {0}, total = {0};
    EACH_PART(i, left, n, {
        vec size = vec_abs(normalised(a, x, scale, i, left));
        largest = vec_max(size, largest);
        total += size;
    });
    const float quant_scale =
        MAX(MAX(vec_reduce_max(largest) / 32000, vec_sum(total) * (127 / 0x1.ep30f)), 0x1p-100f);
    int16_t *operand = (int16_t *)(a->operand + row * operand_stride(&a->matrix));
    EACH_PART(i, left, n, {
        // Adding 0x1.8p23 rounds to an integer, which ends up in the low bits.
        vec shifted = normalised(a, x, scale, i, left) * (1 / quant_scale) + 0x1.8p23f;
        hvec quantized = __builtin_convertvector((uvec)shifted, hvec);
        memcpy(operand + i, &quantized, sizeof quantized);
    });
    *quant_scale_of(a, row) = quant_scale;
}

void prepare_row(const linear_arguments *a, int64_t row) {
    const int64_t n = a->matrix.inputs;
    const dtype type = a->matrix.type;
    const float *x = a->x + row * n;
    float scale = a->norm ? inverse_rms(x, n, (float)a->eps) : 1;
    if (type == GROUPED) return prepare_grouped_row(a, row, scale);
    if (type == MINIFLOATS) return prepare_minifloat_row(a, row, scale);
    float *operand = a->operand + row * operand_stride(&a->matrix);
    memset(operand + (rounds_of(&a->matrix) - 1) * PLANES, 0, PLANES * sizeof(float));  // the padding
    if (type == I8) quantize_row(a, row, scale);
    else EACH_PART(i, left, n, store_operand(type, operand, i, normalised(a, x, scale, i, left)));
}

// An input block: some consecutive rounds of a panel, with one tile's inputs and sums.
typedef struct {
    const float *x;
    float *sums;
    const char *weights, *ahead;
    int64_t rounds, resume, x_stride, plane_bytes;
    int64_t step_stride, round_stride, ahead_stride;  // bytes
} input_block;

INLINE void add_rounds(int rows, dtype type, const input_block *s, int prefetches) {
    tile t;
    tile_start(rows, &t, s->sums, PANEL, (int)s->resume);
    for (int64_t round = 0; round < s->rounds; round++) {
        columns w = packed_columns(s->weights + round * s->round_stride, type, s->step_stride);
        columns ahead = {.stride = s->plane_bytes};
        EACH_VEC(v) ahead.at[v] = s->ahead + round * s->ahead_stride + v * 64;
        tile_add(rows, type, &t, s->x + round * PLANES, s->x_stride, w, PLANES, prefetches, ahead);
    }
    tile_store(rows, &t, s->sums, PANEL);
}

INLINE void multiply_tile(int rows, dtype type, const input_block *s) {
    if (type == F8) return;  // weights are never F8, so generate no code for it
    if (s->ahead_stride > 64) add_rounds(rows, type, s, (int)ceil_div(PANEL * word_bytes(type), 64));
    else add_rounds(rows, type, s, 1);
}

static void widen_input_block(dtype type, input_block *s, float *wide) {
    for (int64_t round = 0; round < s->rounds; round++) {
        columns w = packed_columns(s->weights + round * s->round_stride, type, s->step_stride);
        widen_columns(type, w, PLANES, wide + round * PLANES * PANEL);
    }
    s->weights = (const char *)wide;
    s->step_stride = PANEL * sizeof(float);
    s->round_stride = PLANES * s->step_stride;
}

static void multiply_panel(const linear_arguments *a, int64_t panel, span block, float *sums, int adds) {
    const matrix *m = &a->matrix;
    const int64_t rounds = rounds_of(m), step_bytes = PANEL * word_bytes(m->type);
    const int64_t rows = block.stop - block.start, tiles = ceil_div(rows, TILE_ROWS);
    float *wide = worth_widening(m->type, rows) ? sums + BLOCK_ROWS * PANEL : NULL;
    const int64_t max_rounds = (wide ? WIDE_STEPS : INPUT_BLOCK_BYTES / step_bytes) / PLANES;
    const int64_t block_rounds = ceil_div(rounds, ceil_div(rounds, max_rounds));
    for (int64_t round = 0; round < rounds; round += block_rounds) {
        input_block s = {
            .weights = m->weights + (panel * rounds + round) * step_bytes,
            .rounds = MIN(block_rounds, rounds - round),
            .resume = adds || round > 0,
            .x_stride = operand_stride(m),
            .plane_bytes = m->plane_bytes,
            .step_stride = m->plane_bytes,
            .round_stride = step_bytes,
            .ahead_stride = ceil_div(step_bytes, tiles),
        };
        // With several tiles, each prefetches a part of the next input block. A single tile prefetches just
        // ahead of its own reads.
        s.ahead = s.weights + (tiles > 1 ? s.rounds * step_bytes : MAX(TILE_AHEAD_BYTES / PLANES, 1024));
        if (wide) widen_input_block(m->type, &s, wide);
        for (int64_t i = 0; i < tiles; i++, s.ahead += s.rounds * s.ahead_stride) {
            int64_t first = rows * i / tiles, count = rows * (i + 1) / tiles - first;
            s.x = a->operand + (block.start + first) * s.x_stride + round * PLANES;
            s.sums = sums + first * PANEL;
            SPECIALISED(multiply_tile, count, wide ? F32 : m->type, &s)
        }
    }
}

#if defined(__AMX_BF16__)
INLINE void prefetch_step(const char *panel, int64_t plane_bytes, uint64_t step) {
    const char *words = panel + step % PLANES * plane_bytes + step / PLANES * PANEL * 4;
    EACH_VEC(v) __builtin_prefetch(words + v * 64, 0, 2);
}

// The same as multiply_panel. While it multiplies one input block, it prefetches the next at an even pace.
static void multiply_panel_on_amx(const linear_arguments *a, int64_t panel, span block, float *sums, int adds) {
    const matrix *m = &a->matrix;
    const int64_t rounds = rounds_of(m), step_bytes = PANEL * 4, x_stride = operand_stride(m);
    const int64_t rows = block.stop - block.start, tiles = ceil_div(rows, AMX_ROWS);
    const int64_t block_rounds = ceil_div(rounds, ceil_div(rounds, tiles > 1 ? AMX_ROUNDS : AMX_FEW_ROUNDS));
    const int64_t pace = ceil_div(PLANES, PANEL / AMX_COLUMNS * tiles), plane_bytes = m->plane_bytes;
    const char *weights = m->weights + panel * rounds * step_bytes;
    int configured = 0;
    for (int64_t first = 0; first < rounds; first += block_rounds) {
        const int64_t stop = MIN(first + block_rounds, rounds);
        int64_t ahead = (first + block_rounds) * PLANES;  // a step
        for (int column = 0; column < PANEL; column += AMX_COLUMNS)
            for (int64_t row = 0; row < rows; row += AMX_ROWS) {
                const int count = (int)MIN(rows - row, AMX_ROWS);
                if (count != configured) amx_configure(configured = count, AMX_STEPS);
                const float *x = a->operand + (block.start + row) * x_stride;
                amx_start(count, sums + row * PANEL + column, PANEL, adds || first > 0);
                for (int64_t round = first; round < stop; round++) {
                    const char *w = weights + round * step_bytes + column * 4;
                    for (int64_t i = 0; i < pace; i++) prefetch_step(weights, plane_bytes, ahead++);
                    amx_add(count, x + round * PLANES, x_stride, w, w + 64, plane_bytes);
                }
                amx_store(count, sums + row * PANEL + column, PANEL);
            }
    }
    amx_release();
}
#endif

void compute_sums(const linear_arguments *a, int64_t panel, span block, float *sums, int adds) {
    if (a->matrix.type == GROUPED) return multiply_grouped_panel(a, panel, block, sums);
    if (a->matrix.type == MINIFLOATS) return multiply_minifloat_panel(a, panel, block, sums);
#if HAS_BF12
    if (is_bf12(&a->matrix)) {
        const int64_t stride = operand_stride(&a->matrix), rows = block.stop - block.start;
        return multiply_bf12_panel(&a->matrix, panel, a->operand + block.start * stride, stride, rows, sums);
    }
#elif defined(__AMX_BF16__)
    if (a->matrix.type == BF16) return multiply_panel_on_amx(a, panel, block, sums, adds);
#endif
    multiply_panel(a, panel, block, sums, adds);
}

void dequantize_sums(const linear_arguments *a, int64_t panel, span block, float *sums) {
    const float *scales = a->matrix.scales + panel * PANEL;
    for (int64_t row = block.start; row < block.stop; row++, sums += PANEL) {
        const float quant_scale = *quant_scale_of(a, row);
        EACH_VEC(v) {
            vec sum = __builtin_convertvector((ivec)vec_load(sums + v * LANES), vec);
            vec_store(sums + v * LANES, sum * quant_scale * vec_load(scales + v * LANES));
        }
    }
}

INLINE void finish_rows(const linear_arguments *a, int64_t panel, span block, const float *sums, int gated,
                        int64_t count) {
    const int64_t width = gated ? PANEL / 2 : PANEL, accumulate = a->accumulate;
    const int64_t stride = a->matrix.outputs + a->other_outputs;
    const float *bias = a->matrix.bias;
    const activation kind = a->matrix.activation;
    float *out = a->out + block.start * stride + panel * width;
    for (int64_t row = block.start; row < block.stop; row++, sums += PANEL, out += stride)
        EACH_PART(i, left, count, {
            vec v = vec_load(sums + i);
            if (bias) v += vec_load(bias + panel * PANEL + i);
            if (gated) {
                vec up = vec_load(sums + width + i);
                if (bias) up += vec_load(bias + panel * PANEL + width + i);
                if (kind == SWIGLU_OAI) up = vec_min(vec_all(7), vec_max(vec_all(-7), up)) + 1;
                v = activated(v, kind) * up;
            } else if (kind == RELU2) {
                v = activated(v, RELU2);
            }
            if (accumulate) v += vec_load_part(out + i, left, 0);
            vec_store_part(out + i, v, left);
        });
}

void finish_panel(const linear_arguments *a, int64_t panel, span block, const float *sums) {
    const int gated = (int)a->matrix.gated, width = gated ? PANEL / 2 : PANEL;
    const int64_t left = a->matrix.outputs - panel * width;
    if (left < width) finish_rows(a, panel, block, sums, gated, left);
    else if (gated) finish_rows(a, panel, block, sums, 1, PANEL / 2);
    else finish_rows(a, panel, block, sums, 0, PANEL);
}

static int64_t count_lookup_tasks(const context *c, const void *arguments) {
    return (void)arguments, count_row_tasks(c, 16);
}

// Reads embeddings out of a packed matrix, so that a tied LM head and embedding table are stored once.
static int look_up_rows(const context *c, const void *arguments, int64_t task) {
    const lookup_arguments *a = arguments;
    const matrix *m = &a->matrix;
    const int size = element_bytes(m->type), depth = depth_of(m->type), word = size * depth;
    const span rows = rows_of_task(c, task);
    for (int64_t row = rows.start; row < rows.stop; row++) {
        int64_t token = a->tokens[row];
        float *out = a->out + row * m->inputs;
        if (token < 0 || token >= m->outputs) {
            memset(out, 0, (size_t)m->inputs * sizeof(float));
            continue;
        }
        if (m->type == GROUPED || m->type == MINIFLOATS) {
            (m->type == GROUPED ? look_up_grouped : look_up_minifloats)(m, token, out);
            continue;
        }
#if HAS_BF12
        if (is_bf12(m)) {
            look_up_bf12(m, token, out);
            continue;
        }
#endif
        const char *column = m->weights + (token / PANEL * rounds_of(m) * PANEL + token % PANEL) * word;
        for (int64_t i = 0; i < m->inputs; i += LANES) {
            char elements[sizeof(vec)] = {0};
            for (int j = 0; j < LANES && i + j < m->inputs; j += depth) {
                int64_t step = (i + j) / depth;
                copy_word(elements + j * size,
                          column + step % PLANES * m->plane_bytes + step / PLANES * PANEL * word, word);
            }
            vec values = {0};
            if (m->type != I8) values = load_elements(m->type, elements);
            else for (int j = 0; j < LANES; j++) values[j] = (int8_t)elements[j] * m->scales[token];
            vec_store_part(out + i, values, m->inputs - i);
        }
    }
    return 1;
}

const kernel lookup = {count_lookup_tasks, look_up_rows};
