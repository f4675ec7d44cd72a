"""The operations between the products, each one pass over its memory. Arithmetic is in float32."""

import triton
import triton.language as tl
from torch import Tensor

ELEMENTS = 4096  # that a program takes, roughly


def normalise(x: Tensor, weight: Tensor, eps: float, out: Tensor) -> Tensor:
    rows, width = x.shape
    block = triton.next_power_of_2(width)
    height = max(ELEMENTS // block, 1)
    normalise_kernel[(triton.cdiv(rows, height),)](
        x, weight, out, rows, eps, width, block, height, num_warps=8
    )
    return out


def activate(gate_up: Tensor) -> Tensor:
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    activate_kernel[(triton.cdiv(out.numel(), ELEMENTS),)](
        gate_up, out, len(out), out.shape[1], ELEMENTS, num_warps=8
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def normalise_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    eps: tl.float32,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    row, column = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < WIDTH)
    values = tl.load(x + row * WIDTH + column, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + eps)
    tl.store(out + row * WIDTH + column, values * scale * tl.load(weight + column, column < WIDTH), inside)


@triton.jit(do_not_specialize=["rows"])
def activate_kernel(
    gate_up: tl.tensor, out: tl.tensor, rows: tl.int32, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, source = at < rows * WIDTH, gate_up + at + at // WIDTH * WIDTH
    gate, up = tl.load(source, inside).to(tl.float32), tl.load(source + WIDTH, inside).to(tl.float32)
    tl.store(out + at, gate / (1 + tl.exp(tl.minimum(-gate, 88.0))) * up, inside)


@triton.jit(do_not_specialize=["rows"])
def rotate_and_store_kernel(
    qkv: tl.tensor,
    q: tl.tensor,
    layer: tl.tensor,
    rotation: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    rows: tl.int32,
    eps: tl.float32,
    LIMIT: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    HEADS: tl.constexpr,
    NORMED: tl.constexpr,
) -> None:
    """A program takes HEADS heads of `qkv`, of any kind."""
    item, channel = tl.program_id(0) * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, HALF)[None, :]
    row, head = item // (QUERY_HEADS + 2 * KV_HEADS), item % (QUERY_HEADS + 2 * KV_HEADS)
    is_query, is_value = head < QUERY_HEADS, head >= QUERY_HEADS + KV_HEADS
    inside = (row < rows) & (channel < SIZE // 2)
    plain_low = tl.load(qkv + item * SIZE + channel, inside, 0.0).to(tl.float32)
    plain_high = tl.load(qkv + item * SIZE + SIZE // 2 + channel, inside, 0.0).to(tl.float32)

    low, high = plain_low, plain_high
    if NORMED:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / SIZE + eps)
        low *= scale * _either(is_query, q_norm, k_norm, channel, channel < SIZE // 2)
        high *= scale * _either(is_query, q_norm, k_norm, SIZE // 2 + channel, channel < SIZE // 2)
    angle = rotation + tl.load(positions + row, row < rows, 0) * SIZE + channel
    cos, sin = tl.load(angle, inside, 0.0), tl.load(angle + SIZE // 2, inside, 0.0)
    new_low = _finite(tl.where(is_value, plain_low, low * cos - high * sin), LIMIT)
    new_high = _finite(tl.where(is_value, plain_high, high * cos + low * sin), LIMIT)

    query = q + (row * QUERY_HEADS + head) * SIZE + channel
    tl.store(query, new_low, inside & is_query)
    tl.store(query + SIZE // 2, new_high, inside & is_query)
    stored = tl.where(is_value, 2 * (head - QUERY_HEADS - KV_HEADS) + 1, 2 * (head - QUERY_HEADS))
    slot = tl.load(slots + row, row < rows, 0).to(tl.int64)
    place = layer + (slot * 2 * KV_HEADS + stored) * SIZE + channel
    tl.store(place, new_low, inside & (head >= QUERY_HEADS))
    tl.store(place + SIZE // 2, new_high, inside & (head >= QUERY_HEADS))


@triton.jit
def _either(first: tl.tensor, one: tl.tensor, other: tl.tensor, at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.where(first, tl.load(one + at, mask, 0.0), tl.load(other + at, mask, 0.0))


@triton.jit
def _finite(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    return tl.where(x == x, tl.minimum(tl.maximum(x, -LIMIT), LIMIT), 0.0)
