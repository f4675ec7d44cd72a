"""The Triton kernels that read a matrix's weights, in any format. weights.py describes the formats.

Quantized weights are widened in registers, a tile at a time, so they are read from memory as stored.
"""

import triton
import triton.language as tl

from kvbaton.engine.kernels.cuda.fp8 import from_e2m1, from_e8m0, from_fp8
from kvbaton.engine.kernels.cuda.fused import activate, gated


@triton.jit(do_not_specialize=["rows"])
def matmul_kernel(
    x: tl.tensor,  # [rows, INPUTS]
    out: tl.tensor,  # [rows, OUTPUTS]
    bias: tl.tensor | None,  # [HEIGHT], or [experts, HEIGHT]
    # These three are for a mixture of experts: see experts.py.
    chosen: tl.tensor | None,
    pair_lists: tl.tensor | None,
    pair_counts: tl.tensor | None,
    rows: tl.int32,
    values: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor | None,
    output_scales: tl.tensor | None,
    HEIGHT: tl.constexpr,  # of the weights: OUTPUTS, or twice that with a gate
    WORDS: tl.constexpr,  # in a row of `values`
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SCALE_INPUTS: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    SKIPPED: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ADD: tl.constexpr,  # add to `out`, instead of overwriting it
    PAIRS_PER_ROW: tl.constexpr,  # rows of `out` for each row of `x`
    TILE_ROWS: tl.constexpr,
    TILE_HEIGHT: tl.constexpr,
    TILE_WORDS: tl.constexpr,
) -> None:
    """A program multiplies TILE_HEIGHT rows of the weights by a tile of rows, or by all of one expert's."""
    item, lane = tl.program_id(0), tl.arange(0, TILE_HEIGHT)
    if pair_counts is not None:
        expert, start, stop = item, 0, tl.load(pair_counts + item)
    elif chosen is not None:
        expert = tl.load(chosen + item)
        start, stop = item, item + tl.where(expert >= 0, 1, 0)
    else:
        expert, start, stop = 0, item * TILE_ROWS, tl.minimum(item * TILE_ROWS + TILE_ROWS, rows)
    # With a gate, the first half of a tile is from the gate, and the second from the up projection.
    TILE_OUTPUTS: tl.constexpr = TILE_HEIGHT * OUTPUTS // HEIGHT
    first_output = tl.program_id(1) * TILE_OUTPUTS
    weight_row = expert * HEIGHT + first_output + lane % TILE_OUTPUTS + lane // TILE_OUTPUTS * OUTPUTS
    exists = (first_output + lane % TILE_OUTPUTS < OUTPUTS) | (OUTPUTS % TILE_OUTPUTS == 0)
    IS_EVEN: tl.constexpr = WORDS * 16 // BITS == INPUTS and WORDS % TILE_WORDS == 0  # no input is padding
    # On Hopper, the first operand of the fastest instruction may be in registers, but must have 64 rows.
    WEIGHTS_FIRST: tl.constexpr = TILE_HEIGHT >= 64
    # A minifloat times a float32 scale would be rounded to the inputs' dtype. With a byte scale it is exact.
    SCALES_SUMS: tl.constexpr = (
        output_scales is not None and SCALE_TYPE is None and TILE_WORDS <= SCALE_INPUTS
    )

    for first_row in range(start, stop, TILE_ROWS):
        row = first_row + tl.arange(0, TILE_ROWS)
        in_tile = row < stop
        if pair_lists is not None:
            row = tl.load(pair_lists + item * rows + row, in_tile, 0)
        x_rows = x + (row // PAIRS_PER_ROW).to(tl.int64)[:, None] * INPUTS
        sums = tl.zeros((TILE_HEIGHT, TILE_ROWS) if WEIGHTS_FIRST else (TILE_ROWS, TILE_HEIGHT), tl.float32)
        for first in range(0, WORDS, TILE_WORDS):
            words = _load_words(values, weight_row, exists, first, WORDS, TILE_WORDS)
            for part in tl.static_range(16 // BITS):
                first_column = _first_column(first, part, BITS, GROUP_SIZE)
                scale = _load_scales(
                    scales,
                    weight_row,
                    exists,
                    first_column,
                    WORDS * 16 // BITS,
                    SCALE_INPUTS,
                    SCALE_TYPE,
                    TILE_WORDS,
                )
                weights = _unpack(
                    words,
                    part,
                    1.0 if SCALES_SUMS else scale,
                    zeros,
                    weight_row,
                    exists,
                    first_column,
                    WORDS,
                    BITS,
                    GROUP_SIZE,
                )
                column = (
                    tl.multiple_of(first_column + tl.arange(0, TILE_WORDS), TILE_WORDS)[None, :] - SKIPPED
                )
                inside = in_tile[:, None] & (((column >= 0) & (column < INPUTS)) | IS_EVEN)
                inputs = tl.load(x_rows + column, inside, 0.0)
                if SCALES_SUMS:
                    products = _multiply(weights, inputs, tl.zeros_like(sums), WEIGHTS_FIRST)
                    sums += products * (scale if WEIGHTS_FIRST else tl.trans(scale))
                else:
                    sums = _multiply(weights, inputs, sums, WEIGHTS_FIRST)
        if not WEIGHTS_FIRST:
            sums = tl.trans(sums)
        if output_scales is not None:
            sums *= tl.load(output_scales + weight_row, exists, 0.0)[:, None]
        if bias is not None:
            sums += tl.load(bias + weight_row, exists, 0.0).to(tl.float32)[:, None]
        if HEIGHT != OUTPUTS:
            gate, up = tl.split(tl.permute(tl.reshape(sums, (2, TILE_OUTPUTS, TILE_ROWS)), (1, 2, 0)))
            result = gated(gate, up, ACTIVATION)
        elif ACTIVATION is not None:
            result = activate(sums, ACTIVATION)
        else:
            result = sums
        output = first_output + tl.arange(0, TILE_OUTPUTS)[:, None]
        into = out + row.to(tl.int64)[None, :] * OUTPUTS + output
        in_output = in_tile[None, :] & (output < OUTPUTS)
        if ADD:
            result += tl.load(into, in_output, 0.0)
        tl.store(into, result, in_output)


@triton.jit
def lookup_kernel(
    tokens: tl.tensor,
    sampled: tl.tensor,  # [samples, (token, logprob)] of the last step
    out: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor | None,
    output_scales: tl.tensor | None,
    HEIGHT: tl.constexpr,
    WORDS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SCALE_INPUTS: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    SKIPPED: tl.constexpr,
    INPUTS: tl.constexpr,
    FIRST_PENDING_TOKEN: tl.constexpr,
    TILE_WORDS: tl.constexpr,
) -> None:
    row, first = tl.program_id(0), tl.program_id(1) * TILE_WORDS
    token = tl.load(tokens + row + tl.arange(0, 1))
    is_pending = token >= FIRST_PENDING_TOKEN
    token = tl.where(is_pending, tl.load(sampled + 2 * (token - FIRST_PENDING_TOKEN), is_pending, 0), token)
    exists = (token >= 0) & (token < HEIGHT)
    words = _load_words(values, token, exists, first, WORDS, TILE_WORDS)
    for part in tl.static_range(16 // BITS):
        first_column = _first_column(first, part, BITS, GROUP_SIZE)
        scale = _load_scales(
            scales, token, exists, first_column, WORDS * 16 // BITS, SCALE_INPUTS, SCALE_TYPE, TILE_WORDS
        )
        weights = _unpack(words, part, scale, zeros, token, exists, first_column, WORDS, BITS, GROUP_SIZE)
        if output_scales is not None:
            weights *= tl.load(output_scales + token, exists, 0.0)[:, None]
        column = first_column + tl.arange(0, TILE_WORDS)[None, :] - SKIPPED
        tl.store(out + row * INPUTS + column, weights.to(tl.float32), (column >= 0) & (column < INPUTS))


@triton.jit
def _multiply(
    weights: tl.tensor, inputs: tl.tensor, sums: tl.tensor, WEIGHTS_FIRST: tl.constexpr
) -> tl.tensor:
    if WEIGHTS_FIRST:
        sums = tl.dot(weights.to(inputs.dtype), tl.trans(inputs), sums, input_precision="ieee")
    else:
        sums = tl.dot(inputs, tl.trans(weights.to(inputs.dtype)), sums, input_precision="ieee")
    return sums


@triton.jit
def _load_words(
    values: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,  # for each of `row`
    first: tl.tensor,
    WORDS: tl.constexpr,
    TILE_WORDS: tl.constexpr,
) -> tl.tensor:
    word = first + tl.arange(0, TILE_WORDS)[None, :]
    inside = exists[:, None] & ((word < WORDS) | (WORDS % TILE_WORDS == 0))
    return tl.load(values + row.to(tl.int64)[:, None] * WORDS + word, inside, 0.0)


@triton.jit
def _first_column(
    first: tl.tensor, PART: tl.constexpr, BITS: tl.constexpr, GROUP_SIZE: tl.constexpr
) -> tl.tensor:
    """The column of one part of the word `first`. That part of a whole tile of words is in one group."""
    if BITS < 16:
        first = (first // GROUP_SIZE * (16 // BITS) + PART) * GROUP_SIZE + first % GROUP_SIZE
    return first


@triton.jit
def _load_scales(
    scales: tl.tensor | None,
    row: tl.tensor,
    exists: tl.tensor,
    first_column: tl.tensor,
    COLUMNS: tl.constexpr,
    SCALE_INPUTS: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    TILE_WORDS: tl.constexpr,
) -> tl.tensor:
    """float32 [rows, 1], or [rows, TILE_WORDS] if a tile's row has several."""
    if scales is None:
        scale = 1.0
    else:
        COUNT: tl.constexpr = (TILE_WORDS + SCALE_INPUTS - 1) // SCALE_INPUTS
        at = row * ((COLUMNS + SCALE_INPUTS - 1) // SCALE_INPUTS) + first_column // SCALE_INPUTS
        scale = tl.load(scales + at[:, None] + tl.arange(0, COUNT)[None, :], exists[:, None], 0)
        if SCALE_TYPE == "e8m0":
            scale = from_e8m0(scale)
        elif SCALE_TYPE == "e4m3":
            scale = from_fp8(scale)
        scale = scale.to(tl.float32)
        if COUNT > 1:
            repeated = tl.broadcast_to(scale[:, :, None], (row.shape[0], COUNT, SCALE_INPUTS))
            scale = tl.reshape(repeated, (row.shape[0], TILE_WORDS))
    return scale


@triton.jit
def _unpack(
    words: tl.tensor,
    PART: tl.constexpr,
    scale: tl.tensor,
    zeros: tl.tensor | None,
    row: tl.tensor,
    exists: tl.tensor,
    first_column: tl.tensor,
    WORDS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
) -> tl.tensor:
    """One part of each word, as a weight."""
    if BITS == 16:
        weights = words
    elif zeros is not None:
        # Read as a float, a small integer is itself times 2**-149. A real conversion is much slower.
        tiny = (words.to(tl.int32) & ((2**BITS - 1) << (PART * BITS))).to(tl.float32, bitcast=True)
        at = row * (WORDS * 16 // BITS // GROUP_SIZE) + first_column // GROUP_SIZE
        offset = tl.load(zeros + at, exists, 0.0).to(tl.float32)[:, None] * scale
        weights = tiny * 2.0**100 * (scale * 2.0 ** (49 - PART * BITS)) - offset
    elif BITS == 8:
        weights = from_fp8(words >> (PART * BITS)).to(tl.float32) * scale
    else:
        weights = from_e2m1(words >> (PART * BITS)).to(tl.float32) * scale
    return weights
