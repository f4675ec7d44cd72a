// Rounds a checkpoint's weights to the GROUPED format, at load. Each lane finds the grid of one group.
#include "vector.h"

enum { SEARCH_STEPS = 6 };

// A weight is taken to be value * scale + offset.
typedef struct {
    vec scale, offset;
} grid;

INLINE vec nearest_values(vec weights, vec inverse_scale, vec offset, float highest) {
    return vec_min(vec_max(vec_round((weights - offset) * inverse_scale), vec_all(0)), vec_all(highest));
}

// Clipping a group's extremes makes the steps finer for all its other weights. So it rounds to several
// narrower grids, fits a line to each one's values by least squares, and takes the line with the least error.
static grid best_grids(const vec *weights, int64_t size, grid full, float highest) {
    vec total = {0}, most_explained = {0};
    for (int64_t i = 0; i < size; i++) total += weights[i];
    const vec mean = total / (float)size;
    grid best = full;
    for (int step = 0; step < SEARCH_STEPS; step++) {
        const float clipped = 0.4f * (float)step;
        const vec scale = full.scale * highest / (highest + clipped), offset = full.offset + scale * clipped / 2;
        vec sum = {0}, squares = {0}, covariance = {0};
        for (int64_t i = 0; i < size; i++) {
            const vec q = nearest_values(weights[i], 1 / scale, offset, highest);
            sum += q;
            squares = vec_fma(q, q, squares);
            covariance = vec_fma(q, weights[i] - mean, covariance);
        }
        const vec slope = covariance / (squares - sum * sum / (float)size);
        const ivec is_better = (slope > 0) & (slope < 2 * full.scale) & (slope * covariance > most_explained);
        most_explained = vec_select(is_better, slope * covariance, most_explained);
        best.scale = vec_select(is_better, slope, best.scale);
        best.offset = vec_select(is_better, mean - slope * sum / (float)size, best.offset);
    }
    return best;
}

// Stores the first `count` lanes, and returns all as they were rounded.
INLINE vec store_f16(uint16_t *to, vec v, int64_t count) {
    const hvec h = to_f16(v);
    memcpy(to, &h, (size_t)count * sizeof *to);
    return from_f16(h);
}

// `weights` has each group's weights in its lane.
static grid store_grids(const quantize_arguments *a, const vec *weights, int64_t first, int64_t count) {
    const float highest = (float)((1 << a->bits) - 1);
    const vec least_scale = vec_all(0x1p-22f);
    vec low = {0}, high = {0};  // the range includes 0, so that the zero point fits a float16
    for (int64_t i = 0; i < a->group_size; i++) low = vec_min(weights[i], low), high = vec_max(weights[i], high);
    grid g = {vec_max((high - low) / highest, least_scale), low};
    if (a->bits == 4) g = best_grids(weights, a->group_size, g, highest);
    g.scale = store_f16(a->scales + first, vec_max(g.scale, least_scale), count);
    g.offset = -g.scale * store_f16(a->zeros + first, -g.offset / g.scale, count);
    return g;
}

// A row's last group is padded with zeros.
static void load_group(const quantize_arguments *a, int64_t output, int64_t start, float *to) {
    const int bytes = element_bytes(a->type);
    const char *row = a->weights + output * a->inputs * bytes;
    for (int64_t i = start; i < start + a->group_size; i += LANES, to += LANES) {
        const int64_t left = a->inputs - i;
        char last[sizeof(vec)] = {0};
        if (0 < left && left < LANES) memcpy(last, row + i * bytes, (size_t)(left * bytes));
        const vec v = load_elements(a->type, left < LANES ? last : row + i * bytes);
        vec_store(to, a->input_scales ? v / vec_load_part(a->input_scales + i, left, 1) : v);
    }
}

void quantize_groups(const quantize_arguments *arguments) {
    const quantize_arguments a = *arguments;
    const int64_t size = a.group_size, row_groups = ceil_div(a.inputs, size), groups = a.outputs * row_groups;
    float by_group[LANES][MAX_GROUP_SIZE] = {0};
    vec by_lane[MAX_GROUP_SIZE];
    for (int64_t first = 0; first < groups; first += LANES) {
        const int64_t count = MIN(LANES, groups - first);
        for (int64_t i = 0; i < count; i++)
            load_group(&a, (first + i) / row_groups, (first + i) % row_groups * size, by_group[i]);
        for (int64_t i = 0; i < size; i++)
            for (int lane = 0; lane < LANES; lane++) ((float *)&by_lane[i])[lane] = by_group[lane][i];
        const grid g = store_grids(&a, by_lane, first, count);
        const vec inverse = 1 / g.scale;
        for (int64_t lane = 0; lane < count; lane++)
            for (int64_t i = 0; i < size; i += LANES) {
                const vec w = vec_load(by_group[lane] + i), offset = vec_all(g.offset[lane]);
                const vec q = nearest_values(w, vec_all(inverse[lane]), offset, (1 << a.bits) - 1);
                const bvec bytes = __builtin_convertvector(__builtin_convertvector(q, ivec), bvec);
                memcpy(a.values + (first + lane) * size + i, &bytes, sizeof bytes);
            }
    }
}
