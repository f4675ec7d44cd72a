// The vector layer on Arm's NEON. Only vector.h includes it.
#pragma once

#include <arm_neon.h>

INLINE vec vec_fma(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }

// Not FMAX or FMAXNM: the first gives NaN where `a` is NaN, and the second gives `a` where `b` is.
INLINE vec vec_max(vec a, vec b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
INLINE vec vec_min(vec a, vec b) { return vbslq_f32(vcltq_f32(a, b), a, b); }

INLINE uint32_t lanes_at_least(vec a, vec b) { return vaddvq_u32(vcgeq_f32(a, b) & (uint32x4_t){1, 2, 4, 8}); }
INLINE uvec widen(hvec h) { return vmovl_u16(h); }
INLINE ivec widen_pairs(hvec h) { return (ivec)vmovl_s8((int8x8_t)h); }
INLINE vec from_f16(hvec h) { return vcvt_f32_f16((float16x4_t)h); }
INLINE hvec to_f16(vec v) { return (hvec)vcvt_f16_f32(v); }
INLINE vec from_bf16(hvec h) { return (vec)vshll_n_u16(h, 16); }

// The bytes fill the first half of the result.
INLINE uint8x8_t load_four_bytes(const void *from) { return (uint8x8_t)(int32x2_t){load_pair(from), 0}; }
INLINE hvec load_int8s(const void *from) { return (hvec)vget_low_s16(vmovl_s8((int8x8_t)load_four_bytes(from))); }
INLINE uvec load_uint8s(const void *from) { return widen(vget_low_u16(vmovl_u8(load_four_bytes(from)))); }

// The bits go to their places in a float32, and the product moves the exponent to its bias. Before that 0.5 is
// subnormal, which does not slow Arm's cores.
INLINE vec from_e2m1(uvec bits) { return (vec)((uvec)((ivec)(bits << 28) >> 6) & 0x81c00000) * 0x1p126f; }

#if defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#define HAS_BF16

INLINE hvec to_bf16(vec v) { return (hvec)vcvt_bf16_f32(v); }

// BFDOT rounds to odd, and x86 to the nearest. Products that are zero still leave a sum as it is.
INLINE vec add_bf16_pairs(vec w, const float *x, vec sum) {
    return vbfdotq_lane_f32(sum, (bfloat16x8_t)w, (bfloat16x4_t)(int32x2_t){load_pair(x), 0}, 0);
}

INLINE vec e2m1_pairs(const void *from, int part) {
    const uint8x16x2_t low_and_high_bytes = {{
        {0x00, 0x00, 0x80, 0xc0, 0x00, 0x40, 0x80, 0xc0, 0x00, 0x00, 0x80, 0xc0, 0x00, 0x40, 0x80, 0xc0},
        {0x00, 0x3f, 0x3f, 0x3f, 0x40, 0x40, 0x40, 0x40, 0x80, 0xbf, 0xbf, 0xbf, 0xc0, 0xc0, 0xc0, 0xc0},
    }};
    const uint8x16_t bytes = vld1q_u8(from) >> part % 2 * 4;
    const uint8x16_t twice = part < 2 ? vtrn1q_u8(bytes, bytes) : vtrn2q_u8(bytes, bytes);
    return (vec)vqtbl2q_u8(low_and_high_bytes, vbslq_u8(vdupq_n_u8(15), twice, (uint8x16_t)vdupq_n_u16(16 << 8)));
}

// As load_f8 does. Each value is exact in the high half of its float32.
INLINE vec e4m3_pairs(const void *from) {
    const float16x8_t h = (float16x8_t)((uint16x8_t)vshll_n_s8(vld1_s8(from), 7) & 0xbf80);
    return (vec)vuzp2q_u16((uint16x8_t)vcvt_f32_f16(vget_low_f16(h)), (uint16x8_t)vcvt_high_f32_f16(h));
}
#endif
