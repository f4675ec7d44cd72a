// The sampler. It never sorts: top-k and top-p are both a search for the smallest weight to keep,
// and the draw walks the kept tokens in the order of their ids.
#include "pool.h"
#include "vector.h"

// The tokens still in the draw. `weights` is followed by zeros up to a whole vector.
typedef struct {
    float *weights;  // relative to the likeliest token, so at most 1
    int32_t *ids;    // NULL while it is every token
    int32_t *space_for_ids;
    int64_t count;
} candidates;

int64_t sample_scratch_bytes(int64_t vocabulary) { return 8 * round_up(vocabulary + 16, 16); }

static void keep_at_least(candidates *c, float floor) {
    int64_t kept = 0;
    for (int64_t i = 0; i < c->count; i += LANES) {
        uint32_t lanes = lanes_at_least(vec_load(c->weights + i), vec_all(floor));
        for (; lanes; lanes &= lanes - 1) {
            int64_t at = i + __builtin_ctz(lanes);
            c->space_for_ids[kept] = c->ids ? c->ids[at] : (int32_t)at;
            c->weights[kept++] = c->weights[at];
        }
    }
    vec_store(c->weights + kept, (vec){0});
    c->ids = c->space_for_ids;
    c->count = kept;
}

typedef struct {
    float count, mass;
} measure;

static measure measure_at_least(const candidates *c, float floor) {
    vec count = {0}, mass = {0};
    for (int64_t i = 0; i < c->count; i += LANES) {
        vec weights = vec_load(c->weights + i);
        ivec kept = weights >= floor;
        count += vec_select(kept, vec_all(1), (vec){0});
        mass += vec_select(kept, weights, (vec){0});
    }
    return (measure){vec_sum(count), vec_sum(mass)};
}

static float from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

// Keeps the heaviest tokens that together reach `need`, and any tied with the last of them.
// Positive floats are ordered as their bits are, so the search bisects the bits.
static void keep_heaviest(candidates *c, measure need) {
    uint32_t enough = 0x00800000, too_high = 0x3f800001;  // the least normal float; just over 1
    while (too_high - enough > 1) {
        uint32_t middle = enough + (too_high - enough) / 2;
        measure found = measure_at_least(c, from_bits(middle));
        if (found.count < need.count || found.mass < need.mass) {
            too_high = middle;
            continue;
        }
        enough = middle;
        if (found.count == need.count) break;
        if (found.count * 16 < (float)c->count) keep_at_least(c, from_bits(enough));
    }
    keep_at_least(c, from_bits(enough));
}

// The token at which the running weight passes `uniform` of the whole.
static int32_t pick(const candidates *c, double uniform) {
    double total = 0;
    for (int64_t i = 0; i < c->count; i += LANES) total += vec_sum(vec_load(c->weights + i));
    double left = uniform * total;
    int64_t start = 0, picked = 0;
    for (int64_t i = 0; i < c->count; i += LANES) {
        float mass = vec_sum(vec_load(c->weights + i));
        if (mass > 0) start = i;
        if (left < mass) break;
        left -= mass;
    }
    for (int64_t i = start; i < MIN(start + LANES, c->count) && left >= 0; i++) {
        if (c->weights[i] > 0) picked = i;
        left -= c->weights[i];
    }
    return c->ids && c->count ? c->ids[picked] : (int32_t)picked;
}

static int32_t first_peak(const float *logits, int64_t n, float peak) {
    for (int64_t i = 0; i < n; i += LANES) {
        uint32_t lanes = lanes_at_least(vec_load_part(logits + i, n - i, NAN), vec_all(peak));
        if (lanes) return (int32_t)i + __builtin_ctz(lanes);
    }
    return 0;
}

static float logprob(const float *logits, int64_t n, int32_t token) {
    float peak = row_peak(logits, n);
    vec total = {0};
    for (int64_t i = 0; i < n; i += LANES)
        total += vec_exp(vec_load_part(logits + i, n - i, -INFINITY) - peak);
    return logits[token] - peak - logf(vec_sum(total));
}

static void apply_mask(float *logits, int64_t n, const uint8_t *mask) {
    for (int64_t i = 0; i < n; i += 8)
        if (mask[i / 8] != 0xff)
            for (int j = 0; j < 8; j++)  // the scratch has room past the last token
                logits[i + j] = mask[i / 8] >> j & 1 ? logits[i + j] : -INFINITY;
}

static int32_t sample_row(const sample_arguments *a, const float *logits, const draw *d, char *scratch) {
    const int64_t n = a->vocabulary;
    const edit *edits = a->edits;
    candidates c = {.weights = (float *)scratch, .count = n};
    c.space_for_ids = (int32_t *)(scratch + sample_scratch_bytes(n) / 2);
    if (d->edits || d->mask >= 0) {
        logits = memcpy(c.weights, logits, (size_t)n * sizeof(float));
        for (const edit *e = edits + d->first_edit; e < edits + d->first_edit + d->edits; e++) {
            float logit = c.weights[e->token];
            c.weights[e->token] = (logit > 0 ? logit / e->penalty : logit * e->penalty) + e->offset;
        }
        if (d->mask >= 0) apply_mask(c.weights, n, a->masks[d->mask]);
    }
    const float peak = row_peak(logits, n);
    if (d->temperature == 0) return first_peak(logits, n, peak);

    const float sharpness = (float)(1 / d->temperature);
    EACH_PART(i, left, n, {
        vec_store(c.weights + i, vec_exp((vec_load_part(logits + i, left, -INFINITY) - peak) * sharpness));
    });
    if (d->top_k > 0 && d->top_k < n) keep_heaviest(&c, (measure){.count = (float)d->top_k});
    if (d->top_p < 1)
        keep_heaviest(&c, (measure){.mass = MAX((float)d->top_p * measure_at_least(&c, 0).mass, 1)});
    if (d->min_p > 0) keep_at_least(&c, MAX((float)d->min_p, 0x1p-126f));
    return pick(&c, d->uniform);
}

void sample(const context *c, const void *arguments) {
    const sample_arguments *a = arguments;
    for (int64_t row; (row = claim_task(c, c->rows)) >= 0;) {
        const float *logits = a->logits + row * a->vocabulary;
        a->tokens[row] = sample_row(a, logits, &a->draws[row], c->scratch);
        a->logprobs[row] = a->draws[row].wants_logprob ? logprob(logits, a->vocabulary, a->tokens[row]) : 0;
    }
}
