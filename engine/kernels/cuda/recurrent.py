"""The Triton kernels of the recurrent mixers. common/model/recurrent.py has the formulas.

The kernels of flash-linear-attention, mamba-ssm and causal-conv1d do not fit: they need each state in one
piece of memory, and cannot write it to other pages after any row of a chunk.

A save may overwrite the state that its chunk loaded. So each value of a state belongs to one program, which
takes the whole chunk, and whose threads all finish loading before any of them saves.

`chunks` is [chunks, (first row, end row, loaded block or -1, first saved block, end of saved blocks)], with
no rows and no blocks for padding. `blocks` is [blocks, (the row after which it is saved, its pages...)].
"""

import triton
import triton.language as tl

from kvbaton.engine.kernels import recurrent
from kvbaton.engine.kernels.cuda.fused import activate

UNIT_LENGTH_EPS = tl.constexpr(recurrent.UNIT_LENGTH_EPS)


@triton.jit(do_not_specialize=["first_page"])
def convolve_kernel(
    pool: tl.tensor,  # float32: one layer's place in every page
    chunks: tl.tensor,
    blocks: tl.tensor,
    first_page: tl.int32,  # of the layer's group, within a block
    BLOCK_PAGES: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PAGE_FLOATS: tl.constexpr,  # that hold state
    HEAD_FLOATS: tl.constexpr,
    x: tl.tensor,  # qkvz, or bcx if there are no `key_heads`
    out: tl.tensor,  # [rows, HEADS, CHANNELS]
    weights: tl.tensor,
    bias: tl.tensor,
    key_heads: tl.tensor | None,
    WIDTH: tl.constexpr,  # of x
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEY_SIZE: tl.constexpr,  # 0 for bcx
    TAPS: tl.constexpr,
    PADDED_TAPS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    chunk, head = chunks + 5 * tl.program_id(0), tl.program_id(1)
    start, stop, loaded = tl.load(chunk), tl.load(chunk + 1), tl.load(chunk + 2)
    channel = tl.program_id(2) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    exists, value_size = channel < CHANNELS, CHANNELS - 2 * KEY_SIZE
    column = head * CHANNELS + channel
    if key_heads is not None:
        keys = WIDTH // 2 - HEADS * value_size
        of_key = channel // KEY_SIZE * keys + tl.load(key_heads + head) * KEY_SIZE + channel % KEY_SIZE
        column = tl.where(channel < 2 * KEY_SIZE, of_key, 2 * (keys - KEY_SIZE) + head * value_size + channel)
    history = head * HEAD_FLOATS + KEY_SIZE * value_size + channel  # its oldest input, within the state
    loaded_pages = blocks + loaded * (1 + BLOCK_PAGES) + 1 + first_page

    for first in range(start, stop, TILE_ROWS):
        row = first + tl.arange(0, TILE_ROWS)[:, None]
        inside = (row < stop) & exists
        total = tl.zeros((TILE_ROWS, TILE_CHANNELS), tl.float32) + tl.load(
            bias + head * CHANNELS + channel, exists
        )
        for tap in tl.static_range(TAPS):
            source = row + tap - (TAPS - 1)
            seen = _load_inputs(x + source * WIDTH + column, inside & (source >= start), WIDTH, KEY_SIZE)
            if first + tap - (TAPS - 1) < start:
                is_old, at = (
                    inside & (source < start) & (loaded >= 0),
                    history + (row + tap - start) * CHANNELS,
                )
                seen += tl.load(
                    _in_state(pool, loaded_pages, at, is_old, PAGE_STRIDE, PAGE_FLOATS), is_old, 0.0
                )
            total += seen * tl.load(weights + (head * TAPS + tap) * CHANNELS + channel, exists)
        if key_heads is None:
            total *= tl.load(x + row * WIDTH + WIDTH // 3 + column, inside).to(tl.float32)
        else:
            total = activate(total, "silu")
        tl.store(out + (row * HEADS + head) * CHANNELS + channel, total, inside)

    age = tl.arange(0, PADDED_TAPS)[:, None]
    kept, place = (age < TAPS - 1) & exists, history + age * CHANNELS
    was_kept = kept & (loaded >= 0)
    old = tl.load(_in_state(pool, loaded_pages, place, was_kept, PAGE_STRIDE, PAGE_FLOATS), was_kept, 0.0)
    tl.debug_barrier()
    for saved in range(tl.load(chunk + 3), tl.load(chunk + 4)):
        block = blocks + saved * (1 + BLOCK_PAGES)
        offset = tl.load(block) + 1 - start + age  # within the old inputs followed by the chunk's
        inputs = x + (start + offset - (TAPS - 1)) * WIDTH + column
        new = _load_inputs(inputs, kept & (offset >= TAPS - 1), WIDTH, KEY_SIZE)
        for each in tl.static_range(1, TAPS - 1):
            new = tl.where(offset == each, tl.sum(tl.where(age == each, old, 0.0), 0)[None, :], new)
        tl.store(_in_state(pool, block + 1 + first_page, place, kept, PAGE_STRIDE, PAGE_FLOATS), new, kept)


@triton.jit(do_not_specialize=["first_page"])
def recur_kernel(
    pool: tl.tensor,
    chunks: tl.tensor,
    blocks: tl.tensor,
    first_page: tl.int32,
    BLOCK_PAGES: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    PAGE_FLOATS: tl.constexpr,
    HEAD_FLOATS: tl.constexpr,
    qkv: tl.tensor,  # from `convolve_kernel`
    scalars: tl.tensor,
    out: tl.tensor,  # [rows, HEADS, VALUE_SIZE], before the gate
    decay: tl.tensor,
    step_bias: tl.tensor,
    skip: tl.tensor | None,
    min_step: tl.float32,
    max_step: tl.float32,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_KEY_SIZE: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """A program keeps some columns of one head's matrix in registers, and takes the tokens in order."""
    chunk, head = chunks + 5 * tl.program_id(0), tl.program_id(1)
    start, stop, loaded = tl.load(chunk), tl.load(chunk + 1), tl.load(chunk + 2)
    key = tl.arange(0, PADDED_KEY_SIZE)[:, None]
    column = tl.program_id(2) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    has_key, has_column = key < KEY_SIZE, column < VALUE_SIZE
    place, exists = head * HEAD_FLOATS + key * VALUE_SIZE + column, has_key & has_column
    pages, is_old = blocks + loaded * (1 + BLOCK_PAGES) + 1 + first_page, exists & (loaded >= 0)
    matrix = tl.load(_in_state(pool, pages, place, is_old, PAGE_STRIDE, PAGE_FLOATS), is_old, 0.0)
    tl.debug_barrier()

    rate, shift, end_of_saves = tl.load(decay + head), tl.load(step_bias + head), tl.load(chunk + 4)
    for saved in range(tl.load(chunk + 3), end_of_saves + 1):  # the last round has the rows after all saves
        block = blocks + saved * (1 + BLOCK_PAGES)
        end = tl.load(block, saved < end_of_saves, stop - 1) + 1
        for row in range(start, end):
            item = row * HEADS + head
            inputs = qkv + item * (2 * KEY_SIZE + VALUE_SIZE)
            q, k = tl.load(inputs + key, has_key, 0.0), tl.load(inputs + KEY_SIZE + key, has_key, 0.0)
            v = tl.load(inputs + 2 * KEY_SIZE + column, has_column, 0.0)
            a = scalars + item
            if skip is None:
                a += row * HEADS
            step = tl.minimum(tl.maximum(_softplus(tl.load(a).to(tl.float32) + shift), min_step), max_step)
            matrix *= tl.exp(rate * step)
            if skip is None:
                k *= tl.rsqrt(tl.sum(k * k) + UNIT_LENGTH_EPS)
                strength = 1 / (1 + tl.exp(tl.minimum(-tl.load(a + HEADS).to(tl.float32), 88.0)))
                matrix += k * (strength * (v - tl.sum(k * matrix, 0)[None, :]))
                y = tl.sum(q * matrix, 0)[None, :] * tl.rsqrt((tl.sum(q * q) + UNIT_LENGTH_EPS) * KEY_SIZE)
            else:
                matrix += k * (step * v)
                y = tl.sum(q * matrix, 0)[None, :] + tl.load(skip + head) * v
            tl.store(out + item * VALUE_SIZE + column, y, has_column)
        start = end
        if saved < end_of_saves:
            into = _in_state(pool, block + 1 + first_page, place, exists, PAGE_STRIDE, PAGE_FLOATS)
            tl.store(into, matrix, exists)


@triton.jit(do_not_specialize=["rows"])
def gate_heads_kernel(
    x: tl.tensor,  # [rows, HEADS, HEAD_SIZE], updated in place
    squares: tl.tensor,
    rows: tl.int32,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    FIRST_HEAD: tl.constexpr,
    NUM_SQUARES: tl.constexpr,
    qkvz: tl.tensor,
    WIDTH: tl.constexpr,
    IS_DELTA: tl.constexpr,
) -> None:
    row, head = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None], tl.program_id(1)
    channel = tl.arange(0, PADDED_SIZE)[None, :]
    at, inside = x + (row * HEADS + head) * HEAD_SIZE + channel, (row < rows) & (channel < HEAD_SIZE)
    z = tl.load(qkvz + (row + 1) * WIDTH + (head - HEADS) * HEAD_SIZE + channel, inside, 0.0)
    values = tl.load(at, inside, 0.0)
    gated = values * activate(z.to(tl.float32), "silu")
    tl.store(at, gated, inside)
    measured = values if IS_DELTA else gated
    tl.store(
        squares + row * NUM_SQUARES + FIRST_HEAD + head, tl.sum(measured * measured, 1)[:, None], row < rows
    )


@triton.jit(do_not_specialize=["rows"])
def normalize_heads_kernel(
    x: tl.tensor,  # as in `gate_heads_kernel`
    squares: tl.tensor,
    rows: tl.int32,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    FIRST_HEAD: tl.constexpr,
    NUM_SQUARES: tl.constexpr,
    weight: tl.tensor,
    eps: tl.float32,
    GROUP_HEADS: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
) -> None:
    row, head = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None], tl.program_id(1)
    channel, member = tl.arange(0, PADDED_SIZE)[None, :], tl.arange(0, PADDED_GROUP)[None, :]
    group = squares + row * NUM_SQUARES + (FIRST_HEAD + head) // GROUP_HEADS * GROUP_HEADS
    total = tl.sum(tl.load(group + member, (row < rows) & (member < GROUP_HEADS), 0.0), 1)[:, None]
    at, inside = x + (row * HEADS + head) * HEAD_SIZE + channel, (row < rows) & (channel < HEAD_SIZE)
    weights = tl.load(weight + head * HEAD_SIZE + channel, channel < HEAD_SIZE)
    tl.store(at, tl.load(at, inside) * tl.rsqrt(total / (GROUP_HEADS * HEAD_SIZE) + eps) * weights, inside)


@triton.jit
def _in_state(
    pool: tl.tensor,
    pages: tl.tensor,
    place: tl.tensor,
    mask: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    PAGE_FLOATS: tl.constexpr,
) -> tl.tensor:
    """The addresses of these places within one layer's state."""
    page = tl.load(pages + place // PAGE_FLOATS, mask, 0).to(tl.int64)
    return pool + page * PAGE_STRIDE + place % PAGE_FLOATS


@triton.jit
def _load_inputs(at: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr, KEY_SIZE: tl.constexpr) -> tl.tensor:
    """Of a convolution. For bcx, `at` points to b, and the inputs are b * x."""
    inputs = tl.load(at, mask, 0.0).to(tl.float32)
    if KEY_SIZE == 0:
        inputs *= tl.load(at + 2 * WIDTH // 3, mask, 0.0).to(tl.float32)
    return inputs


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Where adding 1 would round most of `small` away, a series replaces the logarithm."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small / 3))
    return tl.maximum(x, 0.0) + tl.where(small < 0.02, series, tl.log(1 + small))
