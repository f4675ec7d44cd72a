"""The fused kernels between matrix products. Each makes one pass over memory, and computes in float32."""

import triton
import triton.language as tl
from torch import Tensor

PROGRAM_ELEMENTS = 4096  # roughly how many elements one Triton program handles


def rms_norm(x: Tensor, weight: Tensor, eps: float, out: Tensor) -> Tensor:
    rows, width = x.shape
    block = triton.next_power_of_2(width)
    height = max(PROGRAM_ELEMENTS // block, 1)
    rms_norm_kernel[(triton.cdiv(rows, height),)](
        x, weight, out, rows, eps, width, block, height, num_warps=8
    )
    return out


def activate_and_multiply(gate_up: Tensor, gelu: bool) -> Tensor:
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    activation_kernel[(triton.cdiv(out.numel(), PROGRAM_ELEMENTS),)](
        gate_up, out, len(out), out.shape[1], PROGRAM_ELEMENTS, gelu, num_warps=8
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def rms_norm_kernel(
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
def activation_kernel(
    gate_up: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    GELU: tl.constexpr,
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, source = at < rows * WIDTH, gate_up + at + at // WIDTH * WIDTH
    gate, up = tl.load(source, inside).to(tl.float32), tl.load(source + WIDTH, inside).to(tl.float32)
    # Both activations are the gate times a sigmoid. GELU's tanh form is that of a cubic.
    inner = gate * (1.5957691216 + 0.0713548163 * gate * gate) if GELU else gate
    tl.store(out + at, gate / (1 + tl.exp(tl.minimum(-inner, 88.0))) * up, inside)


@triton.jit(do_not_specialize=["rows"])
def rotate_and_store_kernel(
    qkv: tl.tensor,
    q: tl.tensor,
    layer: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    rows: tl.int32,
    eps: tl.float32,
    LIMIT: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HALF: tl.constexpr,
    HEADS: tl.constexpr,
    NORMED: tl.constexpr,
) -> None:
    """A program handles HEADS consecutive heads of `qkv`, whether they are Q, K or V heads."""
    item, channel = tl.program_id(0) * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, HALF)[None, :]
    row, head = item // (QUERY_HEADS + 2 * KV_HEADS), item % (QUERY_HEADS + 2 * KV_HEADS)
    is_query, is_value = head < QUERY_HEADS, head >= QUERY_HEADS + KV_HEADS
    inside = (row < rows) & (channel < HEAD_SIZE // 2)
    raw_low = tl.load(qkv + item * HEAD_SIZE + channel, inside, 0.0).to(tl.float32)
    raw_high = tl.load(qkv + item * HEAD_SIZE + HEAD_SIZE // 2 + channel, inside, 0.0).to(tl.float32)

    low, high = raw_low, raw_high
    if NORMED:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / HEAD_SIZE + eps)
        low *= scale * _load_either(is_query, q_norm, k_norm, channel, channel < HEAD_SIZE // 2)
        high *= scale * _load_either(
            is_query, q_norm, k_norm, HEAD_SIZE // 2 + channel, channel < HEAD_SIZE // 2
        )
    angle = cos_sin + tl.load(positions + row, row < rows, 0) * HEAD_SIZE + channel
    cos, sin = tl.load(angle, inside, 0.0), tl.load(angle + HEAD_SIZE // 2, inside, 0.0)
    new_low = _clamp_finite(tl.where(is_value, raw_low, low * cos - high * sin), LIMIT)
    new_high = _clamp_finite(tl.where(is_value, raw_high, high * cos + low * sin), LIMIT)

    query = q + (row * QUERY_HEADS + head) * HEAD_SIZE + channel
    tl.store(query, new_low, inside & is_query)
    tl.store(query + HEAD_SIZE // 2, new_high, inside & is_query)
    kv_index = tl.where(is_value, 2 * (head - QUERY_HEADS - KV_HEADS) + 1, 2 * (head - QUERY_HEADS))
    slot = tl.load(slots + row, row < rows, 0).to(tl.int64)
    destination = layer + (slot * 2 * KV_HEADS + kv_index) * HEAD_SIZE + channel
    tl.store(destination, new_low, inside & (head >= QUERY_HEADS))
    tl.store(destination + HEAD_SIZE // 2, new_high, inside & (head >= QUERY_HEADS))


@triton.jit
def _load_either(
    first: tl.tensor, one: tl.tensor, other: tl.tensor, at: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    return tl.where(first, tl.load(one + at, mask, 0.0), tl.load(other + at, mask, 0.0))


@triton.jit
def _clamp_finite(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    return tl.where(x == x, tl.minimum(tl.maximum(x, -LIMIT), LIMIT), 0.0)
