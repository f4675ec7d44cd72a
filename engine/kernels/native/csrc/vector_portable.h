// The vector layer in GCC's generic vectors, for any CPU. Only vector.h includes it.
#pragma once

INLINE vec vec_fma(vec a, vec b, vec c) { return a * b + c; }
INLINE vec vec_max(vec a, vec b) { return vec_select(a > b, a, b); }
INLINE vec vec_min(vec a, vec b) { return vec_select(a < b, a, b); }
INLINE uvec widen(hvec h) { return __builtin_convertvector(h, uvec); }
INLINE vec from_bf16(hvec h) { return (vec)(widen(h) << 16); }

INLINE uint32_t lanes_at_least(vec a, vec b) {
    ivec bits = (a >= b) & (ivec){1, 2, 4, 8};
    return (uint32_t)(bits[0] | bits[1] | bits[2] | bits[3]);
}

INLINE ivec widen_pairs(hvec h) {
    const uvec both = widen(h);
    return (ivec)((uvec)((ivec)(both << 24) >> 8) >> 16 | ((uvec)((ivec)(both << 16) >> 8) & 0xffff0000));
}

INLINE hvec load_int8s(const void *from) {
    hvec h;
    for (int i = 0; i < LANES; i++) h[i] = (uint16_t)((const int8_t *)from)[i];
    return h;
}

INLINE uvec load_uint8s(const void *from) {
    uvec u;
    for (int i = 0; i < LANES; i++) u[i] = ((const uint8_t *)from)[i];
    return u;
}

// Finite values only. The product moves the exponent from float16's bias to float32's.
INLINE vec from_f16(hvec h) {
    uvec bits = widen(h);
    return (vec)((bits & 0x7fff) << 13 | (bits & 0x8000) << 16) * 0x1p112f;
}

INLINE hvec to_f16(vec v) {
    uvec size = (uvec)v & 0x7fffffff;
    uvec normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    // After adding 0.5, a float32's last bit is worth 2^-24, which is the spacing of float16's subnormals.
    uvec subnormal = (uvec)((vec)size + 0.5f) - (uvec)vec_all(0.5f);
    uvec bits = (uvec)vec_select((vec)size < 0x1p-14f, (vec)subnormal, (vec)normal);
    return __builtin_convertvector(bits | ((uvec)v >> 16 & 0x8000), hvec);
}

INLINE vec from_e2m1(uvec bits) {
    const vec if_normal = (vec)(((bits & 7) << 22) + (126u << 23));
    return (vec)((uvec)vec_min(if_normal, if_normal + if_normal - 1) | (bits & 8) << 28);
}
