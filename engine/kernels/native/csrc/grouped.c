// Matrix products with GROUPED weights. grouped_format.h defines run, depth and part.
//
// A run's products are summed exactly, as integers. Each run's sum is then scaled and added to a float total,
// in the order of the runs. So a row's result depends neither on the other rows nor on how the sum is found.
//
// A few rows are multiplied by the packed words. For many rows, each input block is unpacked once.
#include "grouped_format.h"

enum {
    BLOCK_INPUTS = 256,                 // whole groups, which stay in the L1 cache when they are unpacked
    AHEAD_BYTES = 8192 / GROUP_PLANES,  // of a prefetch, in each plane
    UNPACKED_ROWS = 20,                 // from this many rows on, unpacking pays
    WINOGRAD_ROWS = 4,                  // in a tile, whose registers then also hold two steps of weights
};

// An unpacked run is its steps, and then these. COLUMN_TERMS are Winograd's f(0, 0) - f(0, w), as int32.
enum { SCALES = 0, ZEROS = PANEL, COLUMN_TERMS = 2 * PANEL, UNPACKED_PARAMS = 3 * PANEL };

_Static_assert(BLOCK_INPUTS / 2 + BLOCK_INPUTS / MIN_GROUP_SIZE * UNPACKED_PARAMS / PANEL <= WIDE_STEPS,
               "an unpacked block must fit the scratch");

// Some consecutive runs of a panel, with one tile's activations and totals.
typedef struct {
    const float *x;
    float *totals, *unpacked;
    const char *weights, *params, *ahead;
    dtype param_type;
    int64_t runs, rounds_per_run, runs_per_group, x_stride;
    int64_t param_bytes, plane_bytes, ahead_stride;  // bytes
} input_block;

typedef struct {
    ivec sums[TILE_ROWS][TILE_VECS];
    const float *x[TILE_ROWS];
} integer_tile;

// Without these, GCC moves loads out of the loops and derives more addresses than it has registers for.
#define KEEP_ORDER() __asm__ volatile("" ::: "memory")
#define ADVANCE(pointer, by) __asm__ volatile("" : "=r"(pointer) : "0"(pointer + (by)))

INLINE ivec in_every_lane(const float *x) { return load_pair(x) + (ivec){0}; }
INLINE ivec in_every_byte(int x) { return (ivec)((uint8_t)x * 0x1010101u + (uvec){0}); }

INLINE ivec part_of(int parts, product kind, const void *step, int v, int part) {
    const int bits = 32 / (parts * product_depth(kind));
    const uint32_t mask = ((1u << bits) - 1) * (kind == PAIRS ? 0x10001 : 0x1010101);
    const uvec words = (uvec)vec_load((const float *)step + v * LANES);
    return (ivec)(parts == 1 ? words : words >> bits * part & mask);
}

INLINE void prefetch_step(const void *step) {
    for (int at = 0; at < STEP_BYTES; at += 64) __builtin_prefetch((const char *)step + at);
}

// Stores the scales and zeros of a run as float32, and returns those of the next run.
INLINE const char *widen_params(const input_block *s, const char *params, int64_t *runs_left, float *to) {
    prefetch_step(params + AHEAD_BYTES);
    if (__builtin_expect(s->param_type == F16, 1))
        for (int i = 0; i < 2 * PANEL; i += LANES) vec_store(to + i, load_elements(F16, params + 2 * i));
    else if (s->param_type == BF16)
        for (int i = 0; i < 2 * PANEL; i += LANES) vec_store(to + i, load_elements(BF16, params + 2 * i));
    else memcpy(to, params, 2 * PANEL * sizeof(float));
    KEEP_ORDER();
    if (--*runs_left) return params;
    *runs_left = s->runs_per_group;
    return params + s->param_bytes;
}

// `at` is the step's first word of the activations.
INLINE void add_step(int rows, int parts, product kind, integer_tile *t, const void *step, int at) {
#pragma GCC unroll 4
    for (int part = 0; part < parts; part++) {
        ivec w[TILE_VECS];
        EACH_VEC(v) w[v] = part_of(parts, kind, step, v, part);
        EACH_ROW(r) EACH_VEC(v) {
            t->sums[r][v] = add_integers(kind, w[v], in_every_lane(t->x[r] + at + part), t->sums[r][v]);
        }
        if (rows > 2) KEEP_ORDER();
    }
}

// Adds Winograd's f(x, w). The unpacked weights include A and B.
INLINE void add_two_steps(int rows, product kind, integer_tile *t, const float *steps, int at) {
    ivec wa[TILE_VECS], wb[TILE_VECS];
    EACH_VEC(v) wa[v] = (ivec)vec_load(steps + v * LANES), wb[v] = (ivec)vec_load(steps + PANEL + v * LANES);
    EACH_ROW(r) {
        const ivec xa = in_every_lane(t->x[r] + at), xb = in_every_lane(t->x[r] + at + 1);
        EACH_VEC(v) {
            const ivec first = add_elements(kind, xa, wb[v]), second = add_elements(kind, xb, wa[v]);
            t->sums[r][v] = add_integers(kind, first, second, t->sums[r][v]);
        }
    }
    KEEP_ORDER();
}

INLINE void end_run(int rows, int parts, product kind, integer_tile *t, const float *params, float *totals) {
    EACH_VEC(v) {
        const vec scales = vec_load(params + SCALES + v * LANES);
        const vec zeros = vec_load(params + ZEROS + v * LANES) - (float)weight_offset(parts);
        EACH_ROW(r) {
            vec sum = __builtin_convertvector(int32_sums(kind, t->sums[r][v]), vec);
            sum = vec_fma(zeros, vec_all(t->x[r][MINUS_SUM]), sum) * scales;
            float *total = totals + r * PANEL + v * LANES;
            vec_store(total, vec_fma(sum, vec_all(t->x[r][SCALE]), vec_load(total)));
        }
    }
    KEEP_ORDER();
    EACH_ROW(r) ADVANCE(t->x[r], RUN_WORDS);
}

// Each plane has load instructions of its own. One that went from plane to plane would make the CPU's stride
// prefetcher read on past the last plane, which takes 40% of the bandwidth on Zen 5.
INLINE void add_packed_runs(int rows, int parts, product kind, const input_block *s) {
    const char *weights = s->weights, *ahead = s->ahead, *params = s->params;
    const int64_t plane_bytes = s->plane_bytes;
    integer_tile t;
    EACH_ROW(r) t.x[r] = s->x + r * s->x_stride;
    for (int64_t run = 0, runs_left = s->runs_per_group; run < s->runs; run++) {
        params = widen_params(s, params, &runs_left, s->unpacked);
        EACH_ROW(r) EACH_VEC(v) t.sums[r][v] = (ivec){0};
        int64_t rounds = s->rounds_per_run;
        do {
#pragma GCC unroll 4
            for (int plane = 0; plane < GROUP_PLANES; plane++) {
                prefetch_step(ahead);
                add_step(rows, parts, kind, &t, weights, plane * parts);
                ADVANCE(ahead, plane_bytes);
                ADVANCE(weights, plane_bytes);
            }
            ADVANCE(ahead, s->ahead_stride - GROUP_PLANES * plane_bytes);
            ADVANCE(weights, STEP_BYTES - GROUP_PLANES * plane_bytes);
            EACH_ROW(r) ADVANCE(t.x[r], GROUP_PLANES * parts);
        } while (--rounds);
        end_run(rows, parts, kind, &t, s->unpacked, s->totals);
    }
}

// Gives each part a step of its own. For Winograd's product, the even ones are step a and the odd ones step b.
INLINE void unpack_step(int parts, product kind, const char *step, float *to, ivec *column_terms) {
    const ivec a = in_every_byte(winograd_a(kind)), b = in_every_byte(winograd_b(kind));
    EACH_VEC(v) {
        ivec w[4];
        for (int part = 0; part < parts; part++) w[part] = part_of(parts, kind, step, v, part);
        for (int part = 0; allows_winograd(parts) && part < parts; part += 2) {
            w[part] = add_elements(kind, w[part], b);
            w[part + 1] = add_elements(kind, w[part + 1], a);
            column_terms[v] = add_integers(kind, w[part + 1], w[part], column_terms[v]);
        }
        for (int part = 0; part < parts; part++) vec_store(to + part * PANEL + v * LANES, (vec)w[part]);
    }
}

INLINE void unpack_runs(int parts, product kind, const input_block *block) {
    const input_block s = *block;
    const int64_t pairs = s.rounds_per_run * GROUP_PLANES * parts * product_depth(kind) / 2;
    const int32_t constant_term = (int32_t)pairs * winograd_a(kind) * winograd_b(kind);
    const char *weights = s.weights, *params = s.params;
    float *to = s.unpacked;
    for (int64_t run = 0, runs_left = s.runs_per_group; run < s.runs; run++, to += UNPACKED_PARAMS) {
        ivec terms[TILE_VECS] = {0};
        for (int64_t round = 0; round < s.rounds_per_run; round++, weights += STEP_BYTES)
#pragma GCC unroll 4
            for (int plane = 0; plane < GROUP_PLANES; plane++, to += parts * PANEL)
                unpack_step(parts, kind, weights + plane * s.plane_bytes, to, terms);
        params = widen_params(&s, params, &runs_left, to);
        if (allows_winograd(parts))
            EACH_VEC(v) vec_store(to + COLUMN_TERMS + v * LANES, (vec)(constant_term - terms[v]));
    }
}

// It prefetches a line of each plane in a round, which covers the next block if there are four tiles.
INLINE void add_unpacked_runs(int rows, int parts, product kind, const input_block *s) {
    const int round_steps = GROUP_PLANES * parts, winograd = allows_winograd(parts);
    const int64_t steps = s->rounds_per_run * round_steps, next_tile = rows * s->x_stride;
    const float *words = s->unpacked;
    const char *ahead = s->ahead;
    integer_tile t;
    EACH_ROW(r) t.x[r] = s->x + r * s->x_stride, prefetch_step(s->totals + r * PANEL);
    for (int64_t run = s->runs; run; run--) {
        const float *params = words + steps * PANEL;
        EACH_ROW(r) EACH_VEC(v) {
            const uvec column_terms = (uvec)vec_load(params + COLUMN_TERMS + v * LANES);
            t.sums[r][v] = winograd ? (ivec)(column_terms + load_pair(t.x[r] + steps + ROW_TERM)) : (ivec){0};
        }
        do {
            EACH_ROW(r) __builtin_prefetch(t.x[r] + next_tile);
            for (int plane = 0; plane < GROUP_PLANES; plane++)
                __builtin_prefetch(ahead + plane * s->plane_bytes, 0, 2);
            ADVANCE(ahead, s->ahead_stride);
#pragma GCC unroll 16
            for (int step = 0; step < round_steps; step += 1 + winograd) {
                if (winograd) add_two_steps(rows, kind, &t, words + step * PANEL, step);
                else add_step(rows, 1, kind, &t, words + step * PANEL, step);
            }
            EACH_ROW(r) ADVANCE(t.x[r], round_steps);
            ADVANCE(words, round_steps * PANEL);
        } while (words < params);
        end_run(rows, parts, kind, &t, words, s->totals);
        ADVANCE(words, UNPACKED_PARAMS);
    }
}

INLINE void add_packed_tile(int parts, product kind, int64_t rows, const input_block *s) {
    switch (rows) {
    case 1: return add_packed_runs(1, parts, kind, s);
    case 2: return add_packed_runs(2, parts, kind, s);
    case 3: return add_packed_runs(3, parts, kind, s);
    case 4: return add_packed_runs(4, parts, kind, s);
    case 5: return add_packed_runs(5, parts, kind, s);
    default: return add_packed_runs(6, parts, kind, s);
    }
}

INLINE int unpacked_tile_rows(int parts) { return allows_winograd(parts) ? WINOGRAD_ROWS : TILE_ROWS; }

_Static_assert(UNPACKED_ROWS >= (TILE_ROWS - 1) * (TILE_ROWS - 2), "no tile may be more than one row short");

INLINE void add_unpacked_tile(int parts, product kind, int64_t rows, const input_block *s) {
    if (rows == unpacked_tile_rows(parts)) add_unpacked_runs(unpacked_tile_rows(parts), parts, kind, s);
    else add_unpacked_runs(unpacked_tile_rows(parts) - 1, parts, kind, s);
}

// These are not inlined, so that each has all the registers.
__attribute__((noinline))
static void multiply_packed(int parts, product kind, int64_t rows, const input_block *s) {
    WITH_PARTS(add_packed_tile, parts, kind, rows, s);
}

__attribute__((noinline))
static void multiply_unpacked(int parts, product kind, int64_t rows, const input_block *s) {
    WITH_PARTS(add_unpacked_tile, parts, kind, rows, s);
}

void multiply_grouped_panel(const linear_arguments *a, int64_t panel, span block, float *sums) {
    const matrix *m = &a->matrix;
    const product kind = product_of(m);
    const int parts = parts_of(m);
    const int64_t rows = block.stop - block.start, run = run_inputs(m);
    const int unpacks = rows >= (parts > 1 ? UNPACKED_ROWS : 2 * UNPACKED_ROWS);  // one part gains less
    const int64_t tiles = ceil_div(rows, unpacks ? unpacked_tile_rows(parts) : TILE_ROWS);
    const int64_t height = rows / tiles, taller_tiles = rows % tiles;
    const int64_t block_inputs = tiles > 1 ? BLOCK_INPUTS : m->padded_inputs;
    input_block s = {
        .unpacked = sums + BLOCK_ROWS * PANEL,
        .param_type = m->param_type,
        .param_bytes = group_param_bytes(m->param_type),
        .rounds_per_run = rounds_in(m, run),
        .runs_per_group = m->group_size / run,
        .x_stride = grouped_operand_floats(m),
        .plane_bytes = m->plane_bytes,
        .ahead_stride = ceil_div(STEP_BYTES, tiles),
    };
    memset(sums, 0, (size_t)rows * PANEL * sizeof(float));
    for (int64_t start = 0; start < m->padded_inputs; start += block_inputs) {
        const int64_t inputs = MIN(block_inputs, m->padded_inputs - start);
        s.x = a->operand + block.start * s.x_stride + start / run * run_floats(m);
        s.totals = sums, s.runs = inputs / run;
        s.weights = words_of(m, panel, start), s.params = params_of(m, panel, start);
        // Each tile prefetches its share of a later block.
        s.ahead = s.weights + MAX(tiles > 1 ? rounds_in(m, BLOCK_INPUTS) * STEP_BYTES : 0, AHEAD_BYTES);
        if (unpacks) { WITH_PARTS(unpack_runs, parts, kind, &s); }
        for (int64_t i = 0; i < tiles; i++, s.ahead += rounds_in(m, inputs) * s.ahead_stride) {
            const int64_t count = height + (i < taller_tiles);
            (unpacks ? multiply_unpacked : multiply_packed)(parts, kind, count, &s);
            s.x += count * s.x_stride, s.totals += count * PANEL;
        }
    }
}
