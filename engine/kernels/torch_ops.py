"""Small operations in plain torch that several back ends share."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from kvbaton.common.limits import MAX_TOP_LOGPROBS
from kvbaton.common.model.feed_forward import Activation, is_gated
from kvbaton.engine.kernels.interface import WarmupShape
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
    return _ACTIVATIONS[activation](gate) * up


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = torch.float8_e4m3fn if name == "fp8" else getattr(torch, name)
    return dtype


def dtype_name(dtype: torch.dtype) -> str:
    return "fp8" if dtype == torch.float8_e4m3fn else str(dtype).removeprefix("torch.")


def gate(x: Tensor, logits: Tensor) -> Tensor:
    return x * logits.float().sigmoid().to(x.dtype)


def saturate(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts to `dtype`, clamping to its range because the KV cache must hold only finite values."""
    if x.dtype == dtype:
        return x
    limit = torch.finfo(dtype).max
    return x.float().clamp(-limit, limit).to(dtype)
