// The softmax of attention, for one query.
#pragma once

#include "pool.h"
#include "tile.h"

INLINE float softmax_as(dtype type, float *scores, int64_t tokens, span visible, float scale, float sink) {
    for (int64_t i = 0; i < visible.start; i++) scores[i] = -INFINITY;
    for (int64_t i = visible.stop; i < tokens; i++) scores[i] = -INFINITY;
    vec maxima[TILE_VECS];
    EACH_VEC(v) maxima[v] = vec_all(-INFINITY);
    for (int64_t i = 0; i < tokens; i += PANEL)
        EACH_VEC(v) maxima[v] = vec_max(vec_load(scores + i + v * LANES), maxima[v]);
    EACH_VEC(v) maxima[0] = vec_max(maxima[v], maxima[0]);

    const float highest = vec_reduce_max(maxima[0]), in_base_2 = scale * (float)M_LOG2E;
    vec total = {0};
    for (int64_t i = 0; i < tokens; i += PANEL) {
        vec weights[TILE_VECS];
        EACH_VEC(v) weights[v] = vec_exp2_for(type, (vec_load(scores + i + v * LANES) - highest) * in_base_2);
        EACH_VEC(v) total += weights[v];
        EACH_VEC(v) store_operand(type, scores, i + v * LANES, weights[v]);
    }
    return vec_sum(total) + vec_exp(vec_all(sink - highest * scale))[0];
}

// Turns scores into unnormalised weights for values of `type`, in place, and returns their sum. `tokens` is a
// multiple of PANEL. A logit is a score times `scale`. `sink` is one more logit in the sum, or minus infinity.
INLINE float softmax_weights(dtype type, float *scores, int64_t tokens, span visible, float scale, float sink) {
    return depth_of(type) == 2 ? softmax_as(BF16, scores, tokens, visible, scale, sink)
                               : softmax_as(F32, scores, tokens, visible, scale, sink);
}
