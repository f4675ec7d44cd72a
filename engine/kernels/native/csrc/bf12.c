// Packs bfloat16 weights into 12 bits, and multiplies by them. Each step is unpacked in registers to the words
// that it would have in 16 bits, so the sums are the same to the last bit.
#include "bf12.h"

int has_bf12(void) { return HAS_BF12; }

#if HAS_BF12
enum {
    STEP_BYTES = 3 * sizeof(vec),
    WINDOW = 8,        // the magnitudes that a code can stand for, with either sign
    MAGNITUDES = 128,  // those of a high byte, which is a sign and 7 bits of exponent
    BLOCK_STEPS = INPUT_BLOCK_BYTES / STEP_BYTES,
};

// The high byte that each code stands for, in every 16 bytes.
INLINE __m512i high_bytes(const matrix *m) {
    const __m512i from_zero = _mm512_set4_epi32(0x87868584, 0x83828180, 0x07060504, 0x03020100);
    return _mm512_add_epi8(from_zero, _mm512_set1_epi8((char)m->window_start));
}

INLINE void unpack_words(__m512i table, const char *step, vec words[TILE_VECS]) {
    const uvec codes = (uvec)vec_load(step + 2 * sizeof(vec));
    for (int half = 0; half < 2; half++) {
        const __m512i low = _mm512_loadu_si512(step + half * sizeof(vec));
        const __m512i high = _mm512_shuffle_epi8(table, (__m512i)(codes >> 4 * half & 0x0f0f0f0f));
        words[2 * half] = (vec)_mm512_unpacklo_epi8(low, high);
        words[2 * half + 1] = (vec)_mm512_unpackhi_epi8(low, high);
    }
}

// The inverse of unpack_words, for weights within the window.
INLINE void pack_words(int window_start, const vec words[TILE_VECS], vec step[3]) {
    uvec codes = {0};
    for (int half = 0; half < 2; half++) {
        const uvec a = (uvec)words[2 * half], b = (uvec)words[2 * half + 1];
        step[half] = (vec)_mm512_packus_epi16((__m512i)(a & 0x00ff00ff), (__m512i)(b & 0x00ff00ff));
        const __m512i high = _mm512_packus_epi16((__m512i)(a >> 8 & 0x00ff00ff), (__m512i)(b >> 8 & 0x00ff00ff));
        const uvec offsets = (uvec)_mm512_sub_epi8(high, _mm512_set1_epi8((char)window_start));
        codes |= ((offsets & 0x07070707) | ((uvec)high >> 4 & 0x08080808)) << 4 * half;
    }
    step[2] = (vec)codes;
}

// Reads a matrix's steps in order.
typedef struct {
    const char *weights, *rest;
    const int32_t *exception;  // the next one
    int64_t step;              // counted from the matrix's first
} reader;

INLINE reader read_panel(const matrix *m, int64_t panel) {
    const int64_t step = panel * (m->inputs / 2), first = m->first_exceptions[panel];
    return (reader){m->weights + step * STEP_BYTES, m->rests + first * sizeof(vec), m->exceptions + first, step};
}

INLINE void read_step(__m512i table, reader *r, vec words[TILE_VECS]) {
    if (__builtin_expect(r->step == *r->exception, 0)) {
        EACH_VEC(v) words[v] = vec_load(v < 3 ? r->weights + v * sizeof(vec) : r->rest);
        r->exception++, r->rest += sizeof(vec);
        // These are read too seldom for the CPU to prefetch them.
        __builtin_prefetch(r->exception + 16), __builtin_prefetch(r->rest + 2 * sizeof(vec));
    } else {
        unpack_words(table, r->weights, words);
    }
    r->step++, r->weights += STEP_BYTES;
}

// Some consecutive steps of a panel, with one tile's inputs and sums.
typedef struct {
    const float *x;
    float *sums;
    const char *ahead;
    int64_t steps, resume, x_stride, ahead_stride;
} input_block;

INLINE void add_steps(int rows, __m512i table, reader *from, const input_block *s, int prefetches) {
    reader r = *from;
    tile t;
    tile_start(rows, &t, s->sums, PANEL, (int)s->resume);
    for (int64_t step = 0; step < s->steps; step++) {
        vec words[TILE_VECS];
        for (int i = 0; i < prefetches; i++) __builtin_prefetch(s->ahead + step * s->ahead_stride + i * 64);
        read_step(table, &r, words);
        EACH_ROW(row) EACH_VEC(v) {
            t.sums[row][v] = multiply_add(BF16, words[v], s->x + row * s->x_stride + step, t.sums[row][v]);
        }
    }
    tile_store(rows, &t, s->sums, PANEL);
    *from = r;
}

INLINE void multiply_tile(int rows, dtype type, __m512i table, reader *r, const input_block *s) {
    (void)type;
    if (s->ahead_stride > 64) add_steps(rows, table, r, s, STEP_BYTES / 64);
    else add_steps(rows, table, r, s, 1);
}

void multiply_bf12_panel(const matrix *m, int64_t panel, const float *x, int64_t x_stride, int64_t rows,
                         float *sums) {
    const int64_t steps = m->inputs / 2, tiles = ceil_div(rows, TILE_ROWS);
    const int64_t block_steps = ceil_div(steps, ceil_div(steps, BLOCK_STEPS));
    const __m512i table = high_bytes(m);
    reader r = read_panel(m, panel);
    for (int64_t step = 0; step < steps; step += block_steps) {
        const reader start = r;
        input_block s = {
            .steps = MIN(block_steps, steps - step),
            .resume = step > 0,
            .x_stride = x_stride,
            .ahead_stride = ceil_div(STEP_BYTES, tiles),
        };
        // As in multiply_panel.
        s.ahead = r.weights + (tiles > 1 ? s.steps * STEP_BYTES : TILE_AHEAD_BYTES);
        for (int64_t i = 0; i < tiles; i++, s.ahead += s.steps * s.ahead_stride) {
            const int64_t first = rows * i / tiles, count = rows * (i + 1) / tiles - first;
            s.x = x + first * x_stride + step;
            s.sums = sums + first * PANEL;
            r = start;
            SPECIALISED(multiply_tile, count, BF16, table, &r, &s)
        }
    }
}

void look_up_bf12(const matrix *m, int64_t output, float *to) {
    const __m512i table = high_bytes(m);
    reader r = read_panel(m, output / PANEL);
    for (int64_t i = 0; i < m->inputs; i += 2) {
        vec words[TILE_VECS];
        read_step(table, &r, words);
        const uint32_t word = (uint32_t)load_pair((const float *)words + output % PANEL);
        memcpy(to + i, (uint32_t[]){word << 16, word & 0xffff0000}, 2 * sizeof(float));
    }
}

// Where each column of a panel starts in the parts. The columns after the last output repeat it, since zeros
// would make every step an exception.
static void find_columns(const matrix *m, const uint16_t *const *parts, int64_t panel, const uint16_t **starts) {
    const int width = m->gated ? PANEL / 2 : PANEL;
    for (int i = 0; i < PANEL; i++)
        starts[i] = parts[i / width] + MIN(panel * width + i % width, m->outputs - 1) * m->inputs;
}

// A column's words of LANES steps. The CPU does not prefetch as many runs of memory as a panel has columns.
INLINE vec load_column(const uint16_t *column, int64_t input) {
    __builtin_prefetch(column + input + 8 * LANES, 0, 2);
    return vec_load(column + input);
}

int64_t choose_bf12_window(matrix *m, const uint16_t *const *parts) {
    int64_t fitting[MAGNITUDES - WINDOW + 1] = {0};  // the steps within the window that starts there
    for (int64_t panel = 0; panel < count_panels(m); panel++) {
        const uint16_t *starts[PANEL];
        find_columns(m, parts, panel, starts);
        for (int64_t input = 0; input < m->inputs; input += 2 * LANES) {
            __m512i least = _mm512_set1_epi16(-1), most = {0};
            for (int i = 0; i < PANEL; i++) {
                const __m512i magnitudes = (__m512i)((uvec)load_column(starts[i], input) >> 8 & 0x007f007f);
                least = _mm512_min_epu16(least, magnitudes), most = _mm512_max_epu16(most, magnitudes);
            }
            for (int step = 0; step < LANES; step++) {
                const int32_t low = ((ivec)least)[step], high = ((ivec)most)[step];
                const int first = MAX(high >> 16, high & 0xffff) - WINDOW + 1, last = MIN(low >> 16, low & 0xffff);
                for (int start = MAX(first, 0); start <= MIN(last, MAGNITUDES - WINDOW); start++) fitting[start]++;
            }
        }
    }
    m->window_start = 0;
    for (int start = 1; start <= MAGNITUDES - WINDOW; start++)
        if (fitting[start] > fitting[m->window_start]) m->window_start = start;
    return count_panels(m) * (m->inputs / 2) - fitting[m->window_start];
}

void pack_bf12(const matrix *m, const uint16_t *const *parts) {
    const __m512i table = high_bytes(m);
    int32_t *exceptions = (int32_t *)m->exceptions, count = 0, step = 0;
    for (int64_t panel = 0; panel < count_panels(m); panel++) {
        const uint16_t *starts[PANEL];
        find_columns(m, parts, panel, starts);
        ((int32_t *)m->first_exceptions)[panel] = count;
        for (int64_t input = 0; input < m->inputs; input += 2 * LANES) {
            vec squares[TILE_VECS][LANES];
            for (int v = 0; v < TILE_VECS; v++) {
                for (int i = 0; i < LANES; i++) squares[v][i] = load_column(starts[v * LANES + i], input);
                transpose(squares[v]);
            }
            for (int i = 0; i < LANES; i++, step++) {
                vec words[TILE_VECS], packed[3], unpacked[TILE_VECS];
                uvec errors = {0};
                EACH_VEC(v) words[v] = squares[v][i];
                pack_words((int)m->window_start, words, packed);
                unpack_words(table, (const char *)packed, unpacked);
                EACH_VEC(v) errors |= (uvec)words[v] ^ (uvec)unpacked[v];
                const int is_exception = _mm512_test_epi32_mask((__m512i)errors, (__m512i)errors);
                memcpy((char *)m->weights + (int64_t)step * STEP_BYTES, is_exception ? words : packed, STEP_BYTES);
                if (!is_exception) continue;
                vec_store((char *)m->rests + count * sizeof(vec), words[3]);
                exceptions[count++] = step;
            }
        }
    }
    exceptions[count] = -1;
}
#endif
