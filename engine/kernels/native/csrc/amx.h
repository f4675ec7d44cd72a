// The bfloat16 tile on Intel's AMX: up to AMX_ROWS rows by AMX_COLUMNS columns. It reads the same words as
// tile.h does. AMX adds in another order than vectors do, so it is used for every number of rows, even one.
#pragma once

#include "vector.h"

enum { AMX_ROWS = 32, AMX_COLUMNS = 32, AMX_STEPS = 16 };  // the most steps that one amx_add takes

#if defined(__AMX_BF16__)
enum { HAS_AMX = 1 };

// Registers 0 to 3 hold the sums' four quarters, 4 and 5 the upper and lower rows of x, and 6 and 7 the left
// and right columns of w. Call this before the other functions, and whenever `rows` or `steps` changes.
INLINE void amx_configure(int rows, int steps) {
    const uint8_t upper = (uint8_t)MIN(rows, 16), lower = (uint8_t)MAX(rows - 16, 1);
    const uint16_t x_bytes = (uint16_t)(4 * steps);
    const struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } config = {
        .palette = 1,
        .row_bytes = {64, 64, 64, 64, x_bytes, x_bytes, 64, 64},
        .rows = {upper, upper, lower, lower, upper, lower, (uint8_t)steps, (uint8_t)steps},
    };
    // GCC's AMX intrinsics do not declare the memory that they read, so this also finishes earlier writes.
    __asm__ volatile("ldtilecfg %0" : : "m"(config) : "memory");
}

// Registers in use slow every context switch.
INLINE void amx_release(void) {
    _tile_release();
    __asm__ volatile("" : : : "memory");
}

INLINE void amx_start(int rows, const float *from, int64_t stride, int resume) {
    if (!resume) {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
        return;
    }
    _tile_loadd(0, from, 4 * stride);
    _tile_loadd(1, from + 16, 4 * stride);
    if (rows <= 16) return;
    _tile_loadd(2, from + 16 * stride, 4 * stride);
    _tile_loadd(3, from + 16 * stride + 16, 4 * stride);
}

INLINE void amx_store(int rows, float *to, int64_t stride) {
    _tile_stored(0, to, 4 * stride);
    _tile_stored(1, to + 16, 4 * stride);
    if (rows <= 16) return;
    _tile_stored(2, to + 16 * stride, 4 * stride);
    _tile_stored(3, to + 16 * stride + 16, 4 * stride);
}

// Adds x[row][step] * w[step][column]. `left` and `right` each have 16 columns, and `w_stride` is in bytes.
INLINE void amx_add(int rows, const float *x, int64_t x_stride, const char *left, const char *right,
                    int64_t w_stride) {
    _tile_loadd(6, left, w_stride);
    _tile_loadd(4, x, 4 * x_stride);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, right, w_stride);
    _tile_dpbf16ps(1, 4, 7);
    if (rows <= 16) return;
    _tile_loadd(5, x + 16 * x_stride, 4 * x_stride);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
}
#else
enum { HAS_AMX = 0 };
#endif
