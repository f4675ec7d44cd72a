"""The fused kernels between matrix products. Each makes one pass over memory, and computes in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvbaton.common.model.feed_forward import Activation, is_gated
from kvbaton.engine.kernels.cuda.device import CudaDevice
from kvbaton.engine.kernels.cuda.fp8 import to_fp8
from kvbaton.engine.kernels.specs import RmsNorm

PROGRAM_ELEMENTS = 4096  # roughly how many elements one Triton program handles


def prepare_rows(
    device: CudaDevice,
    x: Tensor,
    norm: RmsNorm | None,
    order: Tensor | None,
    input_scales: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Normalises, reorders and scales a matrix's inputs. See `GroupedWeights` for the last two."""
    (rows, inputs), weight = x.shape, norm and device.constant_on_device(norm.weight)
    out = x.new_empty(rows, inputs if order is None else len(order), dtype=dtype)
    block = triton.next_power_of_2(out.shape[1])
    height = max(PROGRAM_ELEMENTS // block, 1)
    device.launch(
        prepare_rows_kernel,
        (triton.cdiv(rows, height),),
        *(x, weight, order, input_scales, out, rows, norm.eps if norm else 0.0),
        *(inputs, out.shape[1], block, height),
        num_warps=8 if block <= 8192 else 16,
    )
    return out


def activate_and_multiply(device: CudaDevice, gate_up: Tensor, activation: Activation) -> Tensor:
    has_gate = is_gated(activation)
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // (1 + has_gate))
    arguments = gate_up, out, len(out), out.shape[1], PROGRAM_ELEMENTS, activation, has_gate
    device.launch(activation_kernel, (triton.cdiv(out.numel(), PROGRAM_ELEMENTS),), *arguments, num_warps=8)
    return out


@triton.jit(do_not_specialize=["rows"])
def prepare_rows_kernel(
    x: tl.tensor,
    norm: tl.tensor | None,
    order: tl.tensor | None,
    input_scales: tl.tensor | None,
    out: tl.tensor,
    rows: tl.int32,
    eps: tl.float32,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    row, column = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None], tl.arange(0, BLOCK)[None, :]
    source, exists = column, column < WIDTH
    if order is not None:
        source = tl.load(order + column, exists, -1)
        exists = source >= 0
    values = tl.load(x + row * INPUTS + source, (row < rows) & exists, 0.0).to(tl.float32)
    if norm is not None:
        weight = tl.load(norm + source, exists, 0.0)
        values = values * tl.rsqrt(tl.sum(values * values, 1)[:, None] / INPUTS + eps) * weight
    if input_scales is not None:
        values *= tl.load(input_scales + source, exists, 0.0)
    tl.store(out + row * WIDTH + column, values, (row < rows) & (column < WIDTH))


@triton.jit(do_not_specialize=["rows"])
def activation_kernel(
    gate_up: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < rows * WIDTH
    if GATED:
        source = gate_up + at + at // WIDTH * WIDTH
        gate, up = tl.load(source, inside).to(tl.float32), tl.load(source + WIDTH, inside).to(tl.float32)
        result = gated(gate, up, ACTIVATION)
    else:
        result = activate(tl.load(gate_up + at, inside).to(tl.float32), ACTIVATION)
    tl.store(out + at, result, inside)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "swigluoai":
        gate = tl.minimum(gate, 7.0)
        result = _times_sigmoid(gate, 1.702 * gate) * (tl.minimum(tl.maximum(up, -7.0), 7.0) + 1)
    else:
        result = activate(gate, ACTIVATION) * up
    return result


@triton.jit
def activate(gate: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """SiLU and GELU are the gate times a sigmoid. GELU's tanh form is that of a cubic."""
    if ACTIVATION == "relu2":
        result = tl.where(gate < 0, 0.0, gate * gate)
    elif ACTIVATION == "silu":
        result = _times_sigmoid(gate, gate)
    else:
        tl.static_assert(ACTIVATION == "gelu_pytorch_tanh", "the kernels lack the activation " + ACTIVATION)
        result = _times_sigmoid(gate, gate * (1.5957691216 + 0.0713548163 * gate * gate))
    return result


@triton.jit
def _times_sigmoid(x: tl.tensor, logit: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(tl.minimum(-logit, 88.0)))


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
    QUERY_LIMIT: tl.constexpr,  # the largest value of its dtype
    KV_LIMIT: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,  # 0 if `qkv` has only Q
    SLOT_STRIDE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HALF: tl.constexpr,
    HEADS: tl.constexpr,
    NORMED: tl.constexpr,
    V_NORMED: tl.constexpr,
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
        if V_NORMED:
            raw_low, raw_high = low * scale, high * scale
        low *= scale * _load_either(is_query, q_norm, k_norm, channel, channel < HEAD_SIZE // 2)
        high *= scale * _load_either(
            is_query, q_norm, k_norm, HEAD_SIZE // 2 + channel, channel < HEAD_SIZE // 2
        )
    angle = cos_sin + tl.load(positions + row, row < rows, 0) * HEAD_SIZE + channel
    cos, sin = tl.load(angle, inside, 0.0), tl.load(angle + HEAD_SIZE // 2, inside, 0.0)
    new_low = tl.where(is_value, raw_low, low * cos - high * sin)
    new_high = tl.where(is_value, raw_high, high * cos + low * sin)

    query = q + (row * QUERY_HEADS + head) * HEAD_SIZE + channel
    _store_finite(query, new_low, inside & is_query, QUERY_LIMIT)
    _store_finite(query + HEAD_SIZE // 2, new_high, inside & is_query, QUERY_LIMIT)
    kv_index = tl.where(is_value, 2 * (head - QUERY_HEADS - KV_HEADS) + 1, 2 * (head - QUERY_HEADS))
    slot = tl.load(slots + row, row < rows, 0).to(tl.int64)
    destination = layer + slot * SLOT_STRIDE + kv_index * HEAD_SIZE + channel
    _store_finite(destination, new_low, inside & (head >= QUERY_HEADS), KV_LIMIT)
    _store_finite(destination + HEAD_SIZE // 2, new_high, inside & (head >= QUERY_HEADS), KV_LIMIT)


@triton.jit
def _load_either(
    first: tl.tensor, one: tl.tensor, other: tl.tensor, at: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    return tl.where(first, tl.load(one + at, mask, 0.0), tl.load(other + at, mask, 0.0))


@triton.jit
def _store_finite(into: tl.tensor, x: tl.tensor, mask: tl.tensor, LIMIT: tl.constexpr) -> None:
    finite = tl.where(x == x, tl.minimum(tl.maximum(x, -LIMIT), LIMIT), 0.0)
    tl.store(into, to_fp8(finite) if into.dtype.element_ty == tl.uint8 else finite, mask)
