// The vector layer on AVX2 and AVX-512. Only vector.h includes it.
#pragma once

#include <immintrin.h>

#if defined(__AVX512F__)
INLINE vec vec_fma(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec vec_max(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec vec_min(vec a, vec b) { return _mm512_min_ps(a, b); }
INLINE uint32_t lanes_at_least(vec a, vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }
INLINE uvec widen(hvec h) { return (uvec)_mm512_cvtepu16_epi32((__m256i)h); }
INLINE ivec widen_pairs(hvec h) { return (ivec)_mm512_cvtepi8_epi16((__m256i)h); }
INLINE hvec load_int8s(const void *from) { return (hvec)_mm256_cvtepi8_epi16(_mm_loadu_si128(from)); }
INLINE uvec load_uint8s(const void *from) { return (uvec)_mm512_cvtepu8_epi32(_mm_loadu_si128(from)); }
INLINE vec from_f16(hvec h) { return _mm512_cvtph_ps((__m256i)h); }
INLINE hvec to_f16(vec v) { return (hvec)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }

INLINE vec from_e2m1(uvec bits) {
    const vec values = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
    return _mm512_permutexvar_ps((__m512i)bits, values);
}
#else
INLINE vec vec_fma(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec vec_max(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec vec_min(vec a, vec b) { return _mm256_min_ps(a, b); }
INLINE uint32_t lanes_at_least(vec a, vec b) { return (uint32_t)_mm256_movemask_ps((vec)(a >= b)); }
INLINE uvec widen(hvec h) { return (uvec)_mm256_cvtepu16_epi32((__m128i)h); }
INLINE ivec widen_pairs(hvec h) { return (ivec)_mm256_cvtepi8_epi16((__m128i)h); }
INLINE hvec load_int8s(const void *from) { return (hvec)_mm_cvtepi8_epi16(_mm_loadl_epi64(from)); }
INLINE uvec load_uint8s(const void *from) { return (uvec)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from)); }
INLINE vec from_f16(hvec h) { return _mm256_cvtph_ps((__m128i)h); }
INLINE hvec to_f16(vec v) { return (hvec)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }

INLINE vec from_e2m1(uvec bits) {
    // The shifted bits have the sign, but also the magnitude's code, which the table's entries cancel.
    const uvec sizes = (uvec)(vec){0, 0.5, 1, 1.5, 2, 3, 4, 6} ^ (uvec){0, 1, 2, 3, 4, 5, 6, 7} << 28;
    return (vec)((uvec)_mm256_permutevar8x32_ps((vec)sizes, (__m256i)bits) ^ bits << 28);
}
#endif

INLINE vec from_bf16(hvec h) { return (vec)(widen(h) << 16); }

#if defined(__AVX512BF16__)
#define HAS_BF16

INLINE hvec to_bf16(vec v) { return (hvec)_mm512_cvtneps_pbh(v); }

INLINE vec add_bf16_pairs(vec w, const float *x, vec sum) {
    return _mm512_dpbf16_ps(sum, (__m512bh)w, (__m512bh)_mm512_set1_epi32(load_pair(x)));
}

INLINE vec e2m1_pairs(const void *from, int part) {
    const uvec bits = (uvec)vec_load(from) >> 4 * part;
    // The lookup goes by 5 bits, so the table has the 16 values twice.
#define E2M1_PAIRS 0x3f000000, 0x3fc03f80, 0x40404000, 0x40c04080, 0xbf008000, 0xbfc0bf80, 0xc040c000, 0xc0c0c080
    const uvec values = {E2M1_PAIRS, E2M1_PAIRS};
    return (vec)_mm512_permutexvar_epi16((__m512i)bits, (__m512i)values);
}

INLINE vec e4m3_pairs(const void *from) {
    const __m512i bytes = _mm512_cvtepi8_epi16(_mm256_loadu_si256(from));
    const __m512i if_normal = (__m512i)(((uvec)_mm512_slli_epi16(bytes, 4) & 0x87f087f0) | 0x38003800);
    // How much too large that is for each of the 8 subnormal magnitudes, as an integer.
    const uvec excess = {0x01103800, 0x007000a0, 0x00300040, 0x00100020};
    const __mmask32 is_subnormal = _mm512_testn_epi16_mask(bytes, _mm512_set1_epi16(0x78));
    const __m512i too_much = _mm512_maskz_permutexvar_epi16(is_subnormal, bytes, (__m512i)excess);
    return (vec)_mm512_sub_epi16(if_normal, too_much);
}

INLINE vec rough_exp2(vec x) {
    vec r = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);  // x - floor(x)
    vec series = vec_fma(vec_fma(vec_all(0.07706704f), r, vec_all(0.22764499f)), r, vec_all(0.69511679f));
    return _mm512_maskz_scalef_ps(lanes_at_least(x, vec_all(-125)), vec_fma(series, r, vec_all(1)), x);
}
#endif
