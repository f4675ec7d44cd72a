// The vector layer. Only the headers that it includes, integers.h, amx.h and bf12.c use the instructions of a
// specific CPU. The build compiles every kernel once for each variant, with that variant's flags and with
// -ffp-contract=off. So a multiply and an add are fused only by vec_fma, and inlining cannot change a result.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "kernels.h"

// A tile is TILE_VECS vectors wide: 4 where there are 32 registers, and 2 where there may be only 16.
#if defined(__AVX512F__)
enum { LANES = 16, TILE_VECS = 4 };
#elif defined(__AVX2__)
enum { LANES = 8, TILE_VECS = 2 };
#elif defined(USE_NEON)
enum { LANES = 4, TILE_VECS = 4 };
#else
enum { LANES = 4, TILE_VECS = 2 };
#endif

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef uint16_t hvec __attribute__((vector_size(2 * LANES)));
typedef uint8_t bvec __attribute__((vector_size(LANES)));

INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Subtracting zero keeps every value's bits, and compiles to a broadcast.
INLINE vec vec_all(float x) { return x - (vec){0}; }

INLINE vec vec_load(const void *from) {
    vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void vec_store(void *to, vec v) { memcpy(to, &v, sizeof v); }

// The `_part` forms touch only the first `n` lanes, for widths that LANES does not divide.
INLINE vec vec_load_part(const float *from, int64_t n, float rest) {
    if (n >= LANES) return vec_load(from);
    vec v = vec_all(rest);
    memcpy(&v, from, (size_t)MAX(n, 0) * sizeof(float));
    return v;
}

INLINE void vec_store_part(float *to, vec v, int64_t n) {
    if (n >= LANES) vec_store(to, v);
    else memcpy(to, &v, (size_t)MAX(n, 0) * sizeof(float));
}

// Runs the body for each vector of a row of `n` floats. `left` is the number of valid lanes, which is a
// compile-time constant in all iterations but the last.
#define EACH_PART(i, left, n, ...)                                                       \
    do {                                                                                 \
        int64_t i = 0;                                                                   \
        for (const int64_t left = LANES; i + LANES <= (n); i += LANES) { __VA_ARGS__; }  \
        const int64_t left = (n) - i;                                                    \
        if (left > 0) { __VA_ARGS__; }                                                   \
    } while (0)

INLINE vec vec_abs(vec v) { return (vec)((ivec)v & 0x7fffffff); }

// To the nearest whole number, for values under 2^22 in size.
INLINE vec vec_round(vec v) { return v + 0x1.8p23f - 0x1.8p23f; }

INLINE vec vec_select(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

INLINE int32_t load_pair(const float *x) {
    int32_t pair;
    memcpy(&pair, x, sizeof pair);
    return pair;
}

// Each instruction set's header defines these.
INLINE vec vec_fma(vec a, vec b, vec c);
INLINE vec vec_max(vec a, vec b);  // this and vec_min give `b` where either is NaN
INLINE vec vec_min(vec a, vec b);
INLINE uint32_t lanes_at_least(vec a, vec b);  // a bit for each lane
INLINE uvec widen(hvec h);
INLINE ivec widen_pairs(hvec h);  // each int8 to an int16
INLINE hvec load_int8s(const void *from);
INLINE uvec load_uint8s(const void *from);
INLINE vec from_f16(hvec h);
INLINE hvec to_f16(vec v);
INLINE vec from_bf16(hvec h);
INLINE vec from_e2m1(uvec bits);  // of the lowest 4 bits of each lane

#if defined(__AVX2__)
#include "vector_x86.h"
#elif defined(USE_NEON)
#include "vector_neon.h"
#else
#include "vector_portable.h"
#endif

// With HAS_BF16 two bfloat16 products go into each lane at once, so bfloat16 data is stored in pairs. The
// header then also defines to_bf16, add_bf16_pairs, e2m1_pairs and e4m3_pairs.
#if defined(HAS_BF16)
INLINE int depth_of(dtype type) { return type == BF16 || type == I8 ? 2 : 1; }
#else
INLINE int depth_of(dtype type) { return type == I8 ? 2 : 1; }

INLINE hvec to_bf16(vec v) {
    uvec bits = (uvec)v;
    return __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, hvec);
}
#endif

INLINE vec add_products(dtype type, vec w, const float *x, vec sum) {
#if defined(HAS_BF16)
    if (type == BF16) return add_bf16_pairs(w, x, sum);
#endif
    return (void)type, vec_fma(w, vec_all(*x), sum);
}

// A word is what one lane takes in one step of a product: depth_of(type) elements.
INLINE int element_bytes(dtype type) { return type == F32 ? 4 : type == F16 || type == BF16 ? 2 : 1; }
INLINE int word_bytes(dtype type) { return element_bytes(type) * depth_of(type); }

INLINE void copy_word(char *to, const char *from, int bytes) {
    if (bytes == 4) memcpy(to, from, 4);
    else if (bytes == 2) memcpy(to, from, 2);
    else *to = *from;
}

// F8's bits are moved to their places in a float16, whose exponent has another bias. So they are read as
// 1 / F8_FACTOR of their value, and attention corrects its results for that.
enum { F8_FACTOR = 256 };

INLINE vec load_f8(const void *from) { return from_f16(load_int8s(from) << 7 & 0xbf80); }

// For values up to 448 in size. It rounds to the nearest, and ties to even.
INLINE bvec to_f8(vec v) {
    uvec size = (uvec)v & 0x7fffffff;
    uvec normal = (size - (120u << 23) + 0x7ffff + (size >> 20 & 1)) >> 20;
    // After adding 2^14, a float32's last bit is worth 2^-9, which is the spacing of F8's subnormals.
    uvec subnormal = (uvec)((vec)size + 0x1p14f) - (uvec)vec_all(0x1p14f);
    uvec bits = (uvec)vec_select((vec)size < 0x1p-6f, (vec)subnormal, (vec)normal);
    return __builtin_convertvector(bits | ((uvec)v >> 24 & 0x80), bvec);
}

INLINE vec load_elements(dtype type, const void *from) {
    if (type == F32) return vec_load(from);
    if (type == F8) return load_f8(from);
    hvec h;
    memcpy(&h, from, sizeof h);
    return type == F16 ? from_f16(h) : from_bf16(h);
}

INLINE void store_elements(dtype type, void *to, vec v) {
    if (type == F32) {
        vec_store(to, v);
    } else if (type == F8) {
        bvec b = to_f8(v);
        memcpy(to, &b, sizeof b);
    } else {
        hvec h = type == F16 ? to_f16(v) : to_bf16(v);
        memcpy(to, &h, sizeof h);
    }
}

INLINE vec load_words(dtype type, const void *from) {
    if (type != I8) return depth_of(type) == 2 ? vec_load(from) : load_elements(type, from);
    hvec pairs;
    memcpy(&pairs, from, sizeof pairs);
    return (vec)widen_pairs(pairs);
}

// Each byte is a float32's exponent. So 0, which stands for 2^-127, is read as zero.
INLINE vec load_e8m0(const void *from) { return (vec)(load_uint8s(from) << 23); }

// These two give words for multiply_add with weights of `type`, which is F32 or BF16. Both hold every value.
// The first takes the e2m1 float at `part` of each lane. For pairs, it takes that of each half of the lane.
INLINE vec e2m1_words(dtype type, const void *from, int part) {
#if defined(HAS_BF16)
    if (type == BF16) return e2m1_pairs(from, part);
#endif
    return (void)type, from_e2m1((uvec)vec_load(from) >> 4 * part);
}

// As with load_f8, the result is 1 / F8_FACTOR of the value.
INLINE vec e4m3_words(dtype type, const void *from) {
#if defined(HAS_BF16)
    if (type == BF16) return e4m3_pairs(from);
#endif
    return (void)type, load_f8(from);
}

// Stores `v` at element `at` of an activation row, in the format that multiply_add needs for weights of
// `type`.
INLINE void store_operand(dtype type, float *row, int64_t at, vec v) {
    if (depth_of(type) == 2) store_elements(type, (uint16_t *)row + at, v);
    else vec_store(row + at, v);
}

INLINE float vec_sum(vec v) {
#pragma GCC unroll 4
    for (int half = LANES / 2; half; half /= 2)
#pragma GCC unroll 8
        for (int i = 0; i < half; i++) v[i] += v[i + half];
    return v[0];
}

INLINE float vec_reduce_max(vec v) {
#pragma GCC unroll 4
    for (int half = LANES / 2; half; half /= 2)
#pragma GCC unroll 8
        for (int i = 0; i < half; i++) v[i] = MAX(v[i], v[i + half]);
    return v[0];
}

// 2^x for x <= 126, as 2^n * 2^r with |r| <= 1/2. Exactly 1 at 0, and 0 below -125 and for NaN.
// The polynomial is a minimax fit, within 9e-08 of 2^r.
INLINE vec vec_exp2(vec x) {
    const float round_off = 0x1.8p23f;  // adding this leaves a whole number in the low bits
    vec shifted = x + round_off, r = x - (shifted - round_off);
    vec series = vec_fma(vec_all(1.326472708e-03f), r, vec_all(9.671512862e-03f));
    series = vec_fma(series, r, vec_all(5.550733746e-02f));
    series = vec_fma(series, r, vec_all(2.402224208e-01f));
    series = vec_fma(series, r, vec_all(6.931469776e-01f));
    series = vec_fma(series, r, vec_all(1.0f));
    return (vec)((x > -125.0f) & (ivec)((uvec)series + ((uvec)shifted << 23)));
}

// The same for x <= 0, when the result will be rounded to `type`. Beside bfloat16 products the softmax is
// much of attention's time, so it uses a fit that is only within 9e-05.
INLINE vec vec_exp2_for(dtype type, vec x) {
#if defined(__AVX512BF16__)
    if (type == BF16) return rough_exp2(x);
#endif
    return (void)type, vec_exp2(x);
}

INLINE vec vec_exp(vec x) { return vec_exp2(vec_min(vec_all(126.0f), x * (float)M_LOG2E)); }

INLINE vec vec_sigmoid(vec x) { return 1.0f / (1.0f + vec_exp(-x)); }

INLINE float row_max(const float *x, int64_t n) {
    vec highest = vec_all(-INFINITY);
    EACH_PART(i, left, n, highest = vec_max(vec_load_part(x + i, left, -INFINITY), highest));
    return vec_reduce_max(highest);
}

INLINE float sum_of_squares(const float *x, int64_t n) {
    vec squares = {0};
    EACH_PART(i, left, n, {
        vec v = vec_load_part(x + i, left, 0);
        squares = vec_fma(v, v, squares);
    });
    return vec_sum(squares);
}

// What RMS normalisation multiplies a row by, before its weights.
INLINE float inverse_rms(const float *x, int64_t n, float eps) {
    return 1.0f / sqrtf(sum_of_squares(x, n) / (float)n + eps);
}
