// Rounds a checkpoint's weights to the GROUPED format, at load.
#include "vector.h"

enum { SEARCH_STEPS = 6 };

// A weight is taken to be value * scale + offset.
typedef struct {
    float scale, offset;
} grid;

INLINE vec nearest_values(vec weights, grid g, float highest) {
    const vec values = vec_round((weights - g.offset) * (1 / g.scale));
    return vec_min(vec_max(values, vec_all(0)), vec_all(highest));
}

// Clipping a group's extremes makes the steps finer for all its other weights. So it rounds to several
// narrower grids, fits a line to each one's values by least squares, and takes the line with the least error.
static grid best_grid(const float *weights, int64_t size, grid full, float highest) {
    vec total = {0};
    for (int64_t i = 0; i < size; i += LANES) total += vec_load(weights + i);
    const float mean = vec_sum(total) / (float)size;
    grid best = full;
    float most_explained = 0;
    for (int step = 0; step < SEARCH_STEPS; step++) {
        const float clipped = 0.4f * (float)step, scale = full.scale * highest / (highest + clipped);
        const grid tried = {scale, full.offset + scale * clipped / 2};
        vec values = {0}, squares = {0}, products = {0};
        for (int64_t i = 0; i < size; i += LANES) {
            const vec w = vec_load(weights + i), q = nearest_values(w, tried, highest);
            values += q;
            squares = vec_fma(q, q, squares);
            products = vec_fma(q, w - mean, products);
        }
        const float sum = vec_sum(values), covariance = vec_sum(products);
        const float slope = covariance / (vec_sum(squares) - sum * sum / (float)size);
        if (slope > 0 && slope < 2 * full.scale && slope * covariance > most_explained) {
            most_explained = slope * covariance;
            best = (grid){slope, mean - slope * sum / (float)size};
        }
    }
    return best;
}

INLINE float store_f16(uint16_t *to, float x) {
    const hvec h = to_f16(vec_all(x));
    *to = h[0];
    return from_f16(h)[0];
}

void quantize_groups(const float *weights, int64_t groups, int64_t size, int bits, uint8_t *values,
                     uint16_t *scales, uint16_t *zeros) {
    const float highest = (float)((1 << bits) - 1), least_scale = 0x1p-22f;
    for (int64_t group = 0; group < groups; group++, weights += size, values += size) {
        vec low = {0}, high = {0};  // the range includes 0, so that the zero point fits a float16
        for (int64_t i = 0; i < size; i += LANES)
            low = vec_min(vec_load(weights + i), low), high = vec_max(vec_load(weights + i), high);
        const float lowest = -vec_reduce_max(-low);
        grid g = {MAX((vec_reduce_max(high) - lowest) / highest, least_scale), lowest};
        if (bits == 4) g = best_grid(weights, size, g, highest);
        g.scale = store_f16(scales + group, MAX(g.scale, least_scale));
        g.offset = -g.scale * store_f16(zeros + group, -g.offset / g.scale);
        for (int64_t i = 0; i < size; i += LANES) {
            const vec q = nearest_values(vec_load(weights + i), g, highest);
            const bvec bytes = __builtin_convertvector(__builtin_convertvector(q, ivec), bvec);
            memcpy(values + i, &bytes, sizeof bytes);
        }
    }
}
