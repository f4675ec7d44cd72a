// What the files for GROUPED weights agree on. weights.h has the layout of the weights.
//
// Activations are quantized too. Here a "run" is the consecutive inputs that share an activation scale: a
// group, or an equal part of one. So a channel with huge values spoils only its own run.
//
// One instruction multiplies `depth` weights of each lane: 2 by int16 activations, or 4 by int8 ones. A word
// may hold more weights than that. It is then taken in `parts`, each of which is a shift and a mask, and has
// `depth` consecutive weights.
#pragma once

#include "grouped.h"

enum {
    GROUP_PLANES = MIN(PLANES, 4),  // so that the smallest group is whole rounds
    STEP_BYTES = PANEL * 4,
};

// In the operand, a run's activations are followed by these words. ROW_TERM is Winograd's -f(x, 0), as an int32.
enum { SCALE, MINUS_SUM, ROW_TERM, RUN_WORDS = ROW_TERM + HAS_SPARE_ADDERS };

INLINE product product_of(const matrix *m) {
    if (m->activation_bits == 16 || !QUAD_LIMIT) return PAIRS;
    return HAS_NARROW_QUADS && m->bits == 4 ? NARROW_QUADS : QUADS;
}

INLINE int product_depth(product kind) { return kind == PAIRS ? 2 : 4; }
INLINE int parts_of(const matrix *m) { return 32 / ((int)m->bits * product_depth(product_of(m))); }

// Winograd's inner product does two steps, a and b, with one multiplication and two additions:
//   f(x, w) = (xa + wb + A) * (xb + wa + B), and so  xa * wa + xb * wb = f(x, w) - f(x, 0) - f(0, w) + f(0, 0).
// A whole row or column shares each of the last three terms. It is exact, since the int32 sums wrap around.
// A weight must be narrower than an activation. For QUADS, A and B make one factor a uint8 and the other an int8.
INLINE int allows_winograd(int parts) { return HAS_SPARE_ADDERS && parts > 1; }
INLINE int winograd_a(product kind) { return kind == PAIRS ? 0 : 120; }
INLINE int winograd_b(product kind) { return kind == PAIRS ? 0 : -8; }

// With SIGNED_QUADS a weight that fills its byte is stored less this, and its zero point is lowered to match.
INLINE int weight_offset(int parts) { return SIGNED_QUADS && parts == 1 ? 128 : 0; }

INLINE int64_t run_inputs(const matrix *m) {
    return product_of(m) == NARROW_QUADS ? NARROW_INPUTS : m->group_size;
}

INLINE int64_t run_floats(const matrix *m) { return run_inputs(m) / product_depth(product_of(m)) + RUN_WORDS; }
INLINE int64_t rounds_in(const matrix *m, int64_t inputs) { return inputs * m->bits / (32 * GROUP_PLANES); }

INLINE const char *words_of(const matrix *m, int64_t panel, int64_t input) {
    return m->weights + rounds_in(m, panel * m->padded_inputs + input) * STEP_BYTES;
}

INLINE int64_t group_param_bytes(dtype type) { return 2 * PANEL * element_bytes(type); }

INLINE const char *params_of(const matrix *m, int64_t panel, int64_t input) {
    const int64_t group = (panel * m->padded_inputs + input) / m->group_size;
    return m->group_params + group * group_param_bytes(m->param_type);
}

// Calls `function(parts, kind, ...)` with both as constants, for the combinations that this variant has.
#define WITH_PARTS(function, parts, kind, ...)                                                   \
    if (kind == PAIRS && parts == 4) function(4, PAIRS, __VA_ARGS__);                            \
    else if (kind == PAIRS || !QUAD_LIMIT) function(2, PAIRS, __VA_ARGS__);                      \
    else if (parts == 2) function(2, HAS_NARROW_QUADS ? NARROW_QUADS : QUADS, __VA_ARGS__);      \
    else function(1, QUADS, __VA_ARGS__)
