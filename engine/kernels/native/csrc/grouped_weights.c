// Puts the values of GROUPED weights into their words, and reads them back.
#include "grouped_format.h"

int group_planes(void) { return GROUP_PLANES; }

// The lowest bit of a word's weight `i`.
INLINE int place_in_word(int parts, product kind, int i) {
    const int depth = product_depth(kind);
    return (i % depth * parts + i / depth) * (32 / (parts * depth));
}

// Subtracts weight_offset from each byte, or adds it back.
INLINE uint32_t flip_offset(int parts, uint32_t word) { return word ^ weight_offset(parts) * 0x1010101u; }

INLINE uint32_t *word_at(const matrix *m, const char *words, uint64_t step) {
    return (uint32_t *)(words + step % GROUP_PLANES * m->plane_bytes + step / GROUP_PLANES * STEP_BYTES);
}

// It takes a few rounds at a time, so that the lines that it fills stay in the cache.
INLINE void pack_columns(int parts, product kind, const matrix *m, const uint8_t *values, const char *words,
                         int64_t columns) {
    enum { BLOCK_STEPS = 32 };
    const int per_word = parts * product_depth(kind);
    const int64_t steps = m->padded_inputs / per_word;
    for (int64_t first = 0; first < steps; first += BLOCK_STEPS) {
        const int64_t count = MIN(BLOCK_STEPS, steps - first);
        uint32_t block[PANEL][BLOCK_STEPS];
        for (int64_t column = 0; column < columns; column++)
            for (int64_t step = 0; step < count; step++) {
                const uint8_t *from = values + (column * steps + first + step) * per_word;
                uint32_t word = 0;
#pragma GCC unroll 8
                for (int i = 0; i < per_word; i++) word |= (uint32_t)from[i] << place_in_word(parts, kind, i);
                block[column][step] = flip_offset(parts, word);
            }
        for (int64_t step = 0; step < count; step++) {
            uint32_t *to = word_at(m, words, first + step);
            for (int64_t column = 0; column < columns; column++) to[column] = block[column][step];
        }
    }
}

void pack_groups(const matrix *m, int part, const uint8_t *values) {
    const int64_t width = m->gated ? PANEL / 2 : PANEL;
    for (int64_t first = 0; first < m->outputs; first += width, values += width * m->padded_inputs) {
        const char *words = words_of(m, first / width, 0) + part * width * 4;
        WITH_PARTS(pack_columns, parts_of(m), product_of(m), m, values, words, MIN(width, m->outputs - first));
    }
}

static float param_at(dtype type, const char *params, int i) {
    return load_elements(type, params + i / LANES * LANES * element_bytes(type))[i % LANES];
}

INLINE void read_column(int parts, product kind, const matrix *m, int64_t panel, int column, float *to) {
    const int per_word = parts * product_depth(kind);
    const char *words = words_of(m, panel, 0);
    for (int64_t start = 0; start < m->padded_inputs; start += m->group_size) {
        const char *params = params_of(m, panel, start);
        const float scale = param_at(m->param_type, params, column);
        const float zero = param_at(m->param_type, params, PANEL + column);
        for (int64_t i = start; i < start + m->group_size; i++) {
            const uint32_t word = flip_offset(parts, word_at(m, words, i / per_word)[column]);
            const uint32_t value = word >> place_in_word(parts, kind, i % per_word) & ((1u << m->bits) - 1);
            const int64_t input = m->order ? m->order[i] : i;
            if (input < 0 || input >= m->inputs) continue;
            to[input] = ((float)value - zero) * scale;
            if (m->input_scales) to[input] *= m->input_scales[input];
        }
    }
}

void look_up_grouped(const matrix *m, int64_t output, float *to) {
    WITH_PARTS(read_column, parts_of(m), product_of(m), m, output / PANEL, output % PANEL, to);
}
