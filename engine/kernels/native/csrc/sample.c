// The sampler. It never sorts: top-k and top-p both search for the smallest weight to keep, and the token is
// then picked by walking the kept tokens in the order of their ids.
#include "pool.h"
#include "vector.h"

// The tokens that can still be sampled. `weights` is padded with zeros to a whole vector.
typedef struct {
    float *weights;  // probabilities relative to the most likely token's, so at most 1
    int32_t *ids;    // NULL until a token has been filtered out
    int32_t *id_buffer;
    int64_t count;
} candidates;

int64_t sample_scratch_bytes(int64_t vocabulary) { return 8 * round_up(vocabulary + 16, 16); }

static void keep_at_least(candidates *c, float threshold) {
    int64_t kept = 0;
    for (int64_t i = 0; i < c->count; i += LANES) {
        uint32_t lanes = lanes_at_least(vec_load(c->weights + i), vec_all(threshold));
        for (; lanes; lanes &= lanes - 1) {
            int64_t at = i + __builtin_ctz(lanes);
            c->id_buffer[kept] = c->ids ? c->ids[at] : (int32_t)at;
            c->weights[kept++] = c->weights[at];
        }
    }
    vec_store(c->weights + kept, (vec){0});
    c->ids = c->id_buffer;
    c->count = kept;
}

typedef struct {
    float count, mass;
} totals;

static totals totals_at_least(const candidates *c, float threshold) {
    vec count = {0}, mass = {0};
    for (int64_t i = 0; i < c->count; i += LANES) {
        vec weights = vec_load(c->weights + i);
        ivec kept = weights >= threshold;
        count += vec_select(kept, vec_all(1), (vec){0});
        mass += vec_select(kept, weights, (vec){0});
    }
    return (totals){vec_sum(count), vec_sum(mass)};
}

static float from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

// Keeps the most likely tokens that together reach `need`, and any that tie with the last of them. Positive
// floats are ordered like their bit patterns, so the search bisects the bit patterns.
static void keep_top(candidates *c, totals need) {
    uint32_t enough = 0x00800000, too_high = 0x3f800001;  // the smallest normal float; just over 1
    while (too_high - enough > 1) {
        uint32_t middle = enough + (too_high - enough) / 2;
        totals found = totals_at_least(c, from_bits(middle));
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

// The token at which the cumulative weight exceeds `uniform` times the total.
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

static int32_t argmax(const float *logits, int64_t n, float highest) {
    for (int64_t i = 0; i < n; i += LANES) {
        uint32_t lanes = lanes_at_least(vec_load_part(logits + i, n - i, NAN), vec_all(highest));
        if (lanes) return (int32_t)i + __builtin_ctz(lanes);
    }
    return 0;
}

static float logprob(const float *logits, int64_t n, int32_t token) {
    float highest = row_max(logits, n);
    vec total = {0};
    for (int64_t i = 0; i < n; i += LANES)
        total += vec_exp(vec_load_part(logits + i, n - i, -INFINITY) - highest);
    return logits[token] - highest - logf(vec_sum(total));
}

static void apply_mask(float *logits, int64_t n, const uint8_t *mask) {
    for (int64_t i = 0; i < n; i += 8)
        if (mask[i / 8] != 0xff)
            for (int j = 0; j < 8; j++)  // the scratch has room past the last token
                logits[i + j] = mask[i / 8] >> j & 1 ? logits[i + j] : -INFINITY;
}

static int32_t sample_row(const sample_arguments *a, const float *logits, const sampling_params *p,
                          char *scratch) {
    const int64_t n = a->vocabulary;
    const logit_adjustment *adjustments = a->adjustments;
    candidates c = {.weights = (float *)scratch, .count = n};
    c.id_buffer = (int32_t *)(scratch + sample_scratch_bytes(n) / 2);
    if (p->num_adjustments || p->mask_index >= 0) {
        logits = memcpy(c.weights, logits, (size_t)n * sizeof(float));
        for (const logit_adjustment *e = adjustments + p->first_adjustment;
             e < adjustments + p->first_adjustment + p->num_adjustments; e++) {
            float logit = c.weights[e->token];
            c.weights[e->token] = (logit > 0 ? logit / e->penalty : logit * e->penalty) + e->offset;
        }
        if (p->mask_index >= 0) apply_mask(c.weights, n, a->masks[p->mask_index]);
    }
    const float highest = row_max(logits, n);
    if (p->temperature == 0) return argmax(logits, n, highest);

    const float inverse_temp = (float)(1 / p->temperature);
    EACH_PART(i, left, n, {
        vec_store(c.weights + i,
                  vec_exp((vec_load_part(logits + i, left, -INFINITY) - highest) * inverse_temp));
    });
    if (p->top_k > 0 && p->top_k < n) keep_top(&c, (totals){.count = (float)p->top_k});
    if (p->top_p < 1)
        keep_top(&c, (totals){.mass = MAX((float)p->top_p * totals_at_least(&c, 0).mass, 1)});
    if (p->min_p > 0) keep_at_least(&c, MAX((float)p->min_p, 0x1p-126f));
    return pick(&c, p->uniform);
}

static int64_t count_tasks(const context *c, const void *arguments) { return (void)arguments, c->rows; }

static int run_task(const context *c, const void *arguments, int64_t row) {
    const sample_arguments *a = arguments;
    const float *logits = a->logits + row * a->vocabulary;
    a->tokens[row] = sample_row(a, logits, &a->params[row], c->scratch);
    a->logprobs[row] = a->params[row].wants_logprob ? logprob(logits, a->vocabulary, a->tokens[row]) : 0;
    return 1;
}

const kernel sample = {count_tasks, run_task};

// An insertion sort. Few logits reach the smallest of those so far, so most vectors take one comparison.
static int find_top_logits(const context *c, const void *arguments, int64_t row) {
    const top_logits_arguments *a = arguments;
    const int64_t n = a->vocabulary, last = a->count - 1;
    const float *logits = a->logits + row * n;
    float *ids = a->ids + row * a->count, *values = a->gaps + row * a->count;
    for (int64_t place = 0; place <= last; place++) ids[place] = (float)place, values[place] = -INFINITY;
    for (int64_t i = 0; i < n; i += LANES)
        for (uint32_t lanes = lanes_at_least(vec_load_part(logits + i, n - i, NAN), vec_all(values[last])); lanes;
             lanes &= lanes - 1) {
            const int64_t token = i + __builtin_ctz(lanes);
            int64_t place = last + 1;
            for (; place && logits[token] > values[place - 1]; place--)
                if (place <= last) ids[place] = ids[place - 1], values[place] = values[place - 1];
            if (place <= last) ids[place] = (float)token, values[place] = logits[token];
        }
    for (int64_t place = 0; place <= last; place++) values[place] -= logits[a->tokens[row]];
    return (void)c, 1;
}

const kernel top_logits = {count_tasks, find_top_logits};
