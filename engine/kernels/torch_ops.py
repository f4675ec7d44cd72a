"""Small operations in plain torch that several back ends share."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from kvbaton.common.limits import MAX_TOP_LOGPROBS
from kvbaton.common.model.feed_forward import (
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    Activation,
    GatedActivation,
    is_gated,
)
from kvbaton.engine.kernels.specs import CacheShape, RmsNorm, WarmupShape
from kvbaton.engine.step import Ints

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "relu2": lambda up: up.relu().square(),
}


class CpuBackendMixin:
    """The `Backend` methods that are trivial on the CPU."""

    def deferred(self) -> AbstractContextManager[None]:
        return nullcontext()

    def upload(self, x: Tensor) -> Tensor:
        return x

    def select_rows(self, hidden: Tensor, rows: Ints) -> Tensor:
        return hidden.index_select(0, torch.from_numpy(rows))

    def top_logits(self, logits: Tensor, tokens: Ints) -> Tensor:
        return top_logits(logits, torch.from_numpy(tokens))

    def wait(self) -> None:
        pass

    def warmup_shapes(self) -> list[WarmupShape]:
        return []


def top_logits(logits: Tensor, tokens: Tensor) -> Tensor:
    """The largest logits of each row, as [(token id, gap), rows, MAX_TOP_LOGPROBS].

    A gap is that logit minus the logit of the row's entry in `tokens`.
    """
    top = logits.float().topk(min(MAX_TOP_LOGPROBS, logits.shape[1]))
    return torch.stack([top.indices.float(), top.values - logits.gather(1, tokens[:, None].long())])


def activate_and_multiply(gate_up: Tensor, activation: Activation) -> Tensor:
    if not is_gated(activation):
        return _ACTIVATIONS[activation](gate_up)
    gate, up = gate_up.chunk(2, dim=-1)
    if activation == "swigluoai":
        gate, up = gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
        return gate * (SWIGLU_ALPHA * gate).sigmoid() * (up + 1)
    return _ACTIVATIONS[activation](gate) * up


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = torch.float8_e4m3fn if name == "fp8" else getattr(torch, name)
    return dtype


def dtype_name(dtype: torch.dtype) -> str:
    return "fp8" if dtype == torch.float8_e4m3fn else str(dtype).removeprefix("torch.")


def gate(x: Tensor, logits: Tensor, activation: GatedActivation | None = None) -> Tensor:
    return x * (_ACTIVATIONS[activation] if activation else torch.sigmoid)(logits.float()).to(x.dtype)


def soft_cap(x: Tensor, cap: float) -> Tensor:
    return (x.float() / cap).tanh() * cap


def join_columns(columns: tuple[range, ...], *tensors: Tensor) -> Tensor:
    return torch.cat([x[:, own.start : own.stop].float() for x, own in zip(tensors, columns, strict=True)], 1)


def multiply_heads(weights: Tensor, x: Tensor) -> Tensor:
    """`weights` are [heads, outputs, inputs]."""
    by_head = saturate(torch.unflatten(x, 1, (len(weights), -1)), weights.dtype)
    return torch.einsum("rhi,hoi->rho", by_head, weights).flatten(1)


def rms_norm(x: Tensor, norm: RmsNorm | None) -> Tensor:
    return x if norm is None else F.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)


def rotate(x: Tensor, cos_sin: Tensor) -> Tensor:
    """RoPE on the last channels of [rows, heads, channels]. `cos_sin` is [rows, (cos, sin), pairs]."""
    (cos, sin), pairs = cos_sin[:, None].unbind(2), cos_sin.shape[2]
    rest, low, high = x.split([x.shape[2] - 2 * pairs, pairs, pairs], dim=2)
    return torch.cat([rest, low * cos - high * sin, high * cos + low * sin], dim=2)


def vector_to_store(x: Tensor, cos_sin: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """The arithmetic of `KvCache.store_vector`, with each row's `cos_sin`."""
    first, rest = x.float().split([len(weight), x.shape[1] - len(weight)], dim=1)
    size = weight.shape
    first = (
        F.rms_norm(first, size, weight, eps) if bias is None else F.layer_norm(first, size, weight, bias, eps)
    )
    return rotate(torch.cat([first, rest], 1)[:, None], cos_sin)[:, 0]


def layers_of_pool(shape: CacheShape, slots: int, allocate: Callable[..., Tensor]) -> list[Tensor]:
    """Allocates a pool, and views it for each block table as [layer, slot, a layer's values].

    Pages of different shapes must take the same memory, so a slot's layers are then adjacent.
    """
    if shape.has_one_shape:
        return [allocate(shape.pages[0].layers, slots, shape.pages[0].layer_values)] * shape.tables
    pool = allocate(slots, shape.slot_values)
    by_slot = (
        pool[:, : page.layers * page.layer_values].view(slots, page.layers, -1) for page in shape.pages
    )
    return [each.transpose(0, 1) for each in by_slot]


def saturate(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts to `dtype`, clamping to its range because the KV cache must hold only finite values."""
    if x.dtype == dtype:
        return x
    limit = torch.finfo(dtype).max
    return x.float().clamp(-limit, limit).to(dtype)
