// The part of the vector layer that multiplies integers.
#pragma once

#include "vector.h"

// The exact integer products of each lane of `w` and of `x`, added to that lane of `sum`.
typedef enum {
    PAIRS,         // two int16 by two int16
    QUADS,         // four uint8 by four int8, which may be at most QUAD_LIMIT in size
    NARROW_QUADS,  // the same, for w under 16 and any x, into two int16 sums that hold NARROW_INPUTS inputs
} product;

enum { NARROW_INPUTS = 32 };

#if defined(USE_NEON)
enum { SIGNED_QUADS = 1 };  // `w` is int8 too
#else
enum { SIGNED_QUADS = 0 };
#endif

// They are in assembly because, with intrinsics, GCC reorders the sums and runs out of registers.
#if defined(__AVX512VNNI__)
enum { QUAD_LIMIT = 127, HAS_NARROW_QUADS = 0 };

INLINE ivec add_integers(product kind, ivec w, ivec x, ivec sum) {
    if (kind == PAIRS) __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
    else __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
    return sum;
}
#elif defined(__AVX2__)
enum { QUAD_LIMIT = 64, HAS_NARROW_QUADS = 1 };  // so that two products fit an int16

INLINE ivec add_integers(product kind, ivec w, ivec x, ivec sum) {
    static const int32_t ones[LANES] = {[0 ... LANES - 1] = 0x10001};
    ivec t;
    if (kind == PAIRS) __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(t) : "v"(w), "v"(x));
    else if (kind == NARROW_QUADS)
        __asm__("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+v"(sum), "=&v"(t) : "v"(w), "v"(x));
    else
        __asm__("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
                : "+v"(sum), "=&v"(t)
                : "v"(w), "v"(x), "m"(ones));
    return sum;
}
#elif defined(USE_NEON)
#if defined(__ARM_FEATURE_DOTPROD)
enum { QUAD_LIMIT = 127, HAS_NARROW_QUADS = 0 };
#else
enum { QUAD_LIMIT = 0, HAS_NARROW_QUADS = 0 };
#endif

// The rows of a tile share the shuffle. It is a macro, because `sum` may be of either vector type.
#define ADD_PAIRS(sum, w, word)                                                                      \
    do {                                                                                             \
        const uint8x16_t even_then_odd = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};     \
        const uint8x16_t halves = vqtbl1q_u8((uint8x16_t)w, even_then_odd);                          \
        __asm__("smlal %0.4s, %1.4h, %2.h[0]" : "+w"(sum) : "w"(halves), "x"(word));                 \
        __asm__("smlal2 %0.4s, %1.8h, %2.h[1]" : "+w"(sum) : "w"(halves), "x"(word));                \
    } while (0)

// Only the first lane of `x` is read, as all are equal. So its load needs no vector pipe to fill the others.
INLINE ivec add_integers(product kind, ivec w, ivec x, ivec sum) {
    const float word = ((vec)x)[0];
    if (QUAD_LIMIT && kind == QUADS) __asm__("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(w), "w"(word));
    else ADD_PAIRS(sum, w, word);
    return sum;
}
#else
enum { QUAD_LIMIT = 0, HAS_NARROW_QUADS = 0 };  // it has only PAIRS

INLINE ivec add_integers(product kind, ivec w, ivec x, ivec sum) {
    (void)kind;
    return sum + ((ivec)((uvec)w << 16) >> 16) * ((ivec)((uvec)x << 16) >> 16) + (w >> 16) * (x >> 16);
}
#endif

// PAIRS, for a tile that keeps the sums in float vectors.
INLINE vec add_pairs_in_floats(vec w, const float *x, vec sum) {
#if defined(USE_NEON)
    ADD_PAIRS(sum, w, *x);  // with casts, GCC copies and spills the sums in every step
    return sum;
#else
    return (vec)add_integers(PAIRS, (ivec)w, load_pair(x) + (ivec){0}, (ivec)sum);
#endif
}

INLINE ivec int32_sums(product kind, ivec sum) {
    return kind == NARROW_QUADS ? add_integers(PAIRS, sum, 0x10001 + (ivec){0}, (ivec){0}) : sum;
}

// Stores the lanes as the int16 or the int8 that `kind` multiplies.
INLINE void store_narrowed(product kind, void *to, ivec v) {
    const hvec halves = __builtin_convertvector(v, hvec);
    const bvec bytes = __builtin_convertvector(halves, bvec);
    if (kind == PAIRS) memcpy(to, &halves, sizeof halves);
    else memcpy(to, &bytes, sizeof bytes);
}

// Adds each int16 or each byte, whichever `kind` multiplies. The sums wrap around.
INLINE ivec add_elements(product kind, ivec a, ivec b) {
    typedef uint16_t halves __attribute__((vector_size(sizeof a)));
    typedef uint8_t bytes __attribute__((vector_size(sizeof a)));
    return kind == PAIRS ? (ivec)((halves)a + (halves)b) : (ivec)((bytes)a + (bytes)b);
}

// Whether twice as many vector pipes add integers as multiply them, as on AMD's CPUs with AVX-512.
#if defined(__AVX512BF16__) && !defined(__AMX_BF16__)
enum { HAS_SPARE_ADDERS = 1 };
#else
enum { HAS_SPARE_ADDERS = 0 };
#endif
