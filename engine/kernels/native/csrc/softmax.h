// The softmax of attention, for one query.
#pragma once

#include "pool.h"
#include "tile.h"

// Masks the scores that are not visible, and returns the highest, or minus infinity if none is visible.
// `tokens` is a multiple of PANEL.
INLINE float mask_scores(float *scores, int64_t tokens, span visible) {
    for (int64_t i = 0; i < MIN(visible.start, tokens); i++) scores[i] = -INFINITY;
    for (int64_t i = MAX(visible.stop, 0); i < tokens; i++) scores[i] = -INFINITY;
    vec maxima[TILE_VECS];
    EACH_VEC(v) maxima[v] = vec_all(-INFINITY);
    for (int64_t i = 0; i < tokens; i += PANEL)
        EACH_VEC(v) maxima[v] = vec_max(vec_load(scores + i + v * LANES), maxima[v]);
    EACH_VEC(v) maxima[0] = vec_max(maxima[v], maxima[0]);
    return vec_reduce_max(maxima[0]);
}

INLINE vec softmax_as(dtype type, float *scores, int64_t tokens, float highest, float scale) {
    const float in_base_2 = scale * (float)M_LOG2E;
    vec totals = {0};
    for (int64_t i = 0; i < tokens; i += PANEL) {
        vec weights[TILE_VECS];
        EACH_VEC(v) weights[v] = vec_exp2_for(type, (vec_load(scores + i + v * LANES) - highest) * in_base_2);
        EACH_VEC(v) totals += weights[v];
        EACH_VEC(v) store_operand(type, scores, i + v * LANES, weights[v]);
    }
    return totals;
}

// Turns masked scores into weights for values of `type`, in place, so that `highest` weighs 1. The lanes of the
// result add up to the weights' sum. A logit is a score times `scale`.
INLINE vec softmax_weights(dtype type, float *scores, int64_t tokens, float highest, float scale) {
    return depth_of(type) == 2 ? softmax_as(BF16, scores, tokens, highest, scale)
                               : softmax_as(F32, scores, tokens, highest, scale);
}
