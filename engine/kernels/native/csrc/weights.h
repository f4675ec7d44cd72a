// The first part of the library's interface: the types of values, and packed weights. kernels.h has the rest.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

// I8, GROUPED and MINIFLOATS are only for weights. F8, which is e4m3, is for KV and for scales. E8M0 is a scale
// that is only an exponent.
typedef enum { F32, F16, BF16, I8, F8, E8M0, GROUPED, MINIFLOATS } dtype;
typedef enum { SILU, GELU_TANH, SWIGLU_OAI, RELU2 } activation;  // RELU2 is for a matrix that is not gated

enum { MIN_GROUP_SIZE = 32, MAX_GROUP_SIZE = 128, SLAB_INPUTS = 8, BF12_INPUTS = 32 };

// Packed weights, laid out as weights[plane][panel][round][column][depth].
//   column  one output channel.
//   panel   the PANEL adjacent columns that one register tile computes (tile.h).
//   word    the `depth` (1 or 2) consecutive inputs of a column that one vector lane multiplies at once.
//   step    one word of each column: one iteration of the loop over the inputs. In matrix.c, tile.h and
//           attention.c, "step" always means this, and never a step of the scheduler.
//   plane   a separate region of memory. Step s is stored in plane s % PLANES, which is weight_planes().
//   round   PLANES consecutive steps, one from each plane.
// A thread thus reads PLANES sequential runs of memory at once, which gives more bandwidth than one run.
//
// GROUPED weights are unsigned integers, which stand for (value - zero) * scale. A word is then 32 bits of
// them, in the order of grouped_weights.c, and there are group_planes() planes.
//
// MINIFLOATS weights are e2m1 or e4m3 floats, which stand for value * its group's scale * its column's scale.
// They have one plane, as [panel][slab]. A `slab` is SLAB_INPUTS consecutive inputs of a panel. At 4 bits it has
// 32 bits of each column, with the first input in the lowest. At 8 bits it is [step][column][depth].
//
// BF16 weights whose `bits` are 12 have one plane, as [panel][step], and lose nothing. Nearly all weights of a
// matrix lie in a `window` of 16 adjacent exponents, so a code of 4 bits can stand for a weight's high byte. A
// step is then three vectors in place of four: two of low bytes and one of codes. A step with a weight outside
// the window is an `exception`. It has its first three vectors of words in that place, and the fourth in `rests`.
typedef struct {
    const char *weights;
    const float *bias;    // in packed column order, or NULL
    const float *scales;  // I8 and MINIFLOATS: each column's quantization scale, in the same order
    // Of `param_type`. GROUPED: [panel][group][scale, zero][column]. MINIFLOATS: [panel][group][column].
    const char *group_params;
    const int32_t *order;       // GROUPED only: the input of each weight of a column, or -1 for none; or NULL
    const float *input_scales;  // GROUPED only: a further factor for each input's weights, or NULL
    int64_t type, inputs, outputs;
    int64_t gated, activation;  // a gated panel is half gate, half up, and yields activation(gate) * up
    int64_t plane_bytes;
    int64_t bits, group_size, activation_bits, padded_inputs, param_type;  // GROUPED and MINIFLOATS
    int64_t skipped;  // MINIFLOATS only: the weights at the start of each column that are for no input
    // The others are only for BF16 in 12 bits.
    int64_t window_start;             // the window's lowest high byte
    const int32_t *exceptions;        // their steps, counted from the matrix's first; then -1
    const int32_t *first_exceptions;  // for each panel, the number of exceptions before it
    const char *rests;
} matrix;

EXPORT int panel_columns(void);
EXPORT int weight_planes(void);
EXPORT int group_planes(void);
EXPORT int word_depth(dtype);
EXPORT int64_t operand_floats(const matrix *);
EXPORT int64_t linear_scratch_bytes(void);

// Stores values[outputs][padded_inputs] as the weights of a GROUPED matrix, or as `part` 0 or 1 of a gated one.
EXPORT void pack_groups(const matrix *, int part, const uint8_t *values);

// The two after this exist only where it is true. They run on the calling thread. `parts` is the weights as
// [output][input], or the gate's and the up projection's, and the inputs must be a multiple of BF12_INPUTS.
EXPORT int has_bf12(void);
// Sets the window that gives the fewest exceptions, and returns their number.
EXPORT int64_t choose_bf12_window(matrix *, const uint16_t *const *parts);
// Fills in the memory that the matrix points to. It writes each byte once, and reads none.
EXPORT void pack_bf12(const matrix *, const uint16_t *const *parts);

typedef struct {
    const char *weights;        // [outputs][inputs] of `type`
    const float *input_scales;  // [inputs] by which the weights are first divided, or NULL
    uint8_t *values;            // [outputs][groups][group_size]
    uint16_t *scales, *zeros;   // [outputs][groups] of float16
    int64_t type, outputs, inputs, bits, group_size;
} quantize_arguments;

// It runs on the calling thread.
EXPORT void quantize_groups(const quantize_arguments *);
