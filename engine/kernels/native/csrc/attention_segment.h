// The attention of some queries to one segment of one KV head.
#pragma once

#include "attention_plan.h"

typedef struct {
    const attention_arguments *a;
    const batch *batch;
    int64_t head, chunk;  // the first query's chunk. The others have the same blocks in this segment.
    int64_t segment, queries;
    const span *visible;  // [queries] positions
    span seen;            // covers them all
    const float *q;       // [queries][query_floats]
    float *scores;        // [queries][SCORE_STRIDE] of scratch
    float *partials;      // [queries][partial_floats] gets the results
} segment_work;

enum { SCORE_STRIDE = SEGMENT_TOKENS + 16 };  // an odd number of cache lines avoids cache set conflicts

INLINE int64_t query_floats(int64_t head_size) { return round_up(head_size, 16) + 16; }

// A logit is a score times this.
INLINE float score_scale(const kv_cache *cache) { return kv_factor(cache) / sqrtf((float)cache->head_size); }

void attend_to_segment(const segment_work *);
