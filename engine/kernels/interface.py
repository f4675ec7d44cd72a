"""What a back end supplies. Activations are tensors of [rows, width] on its device.

The residual is float32. Rows past a batch's last chunk are padding, which affects no other row. A kernel
may return a buffer of its own, valid until the next call of the same kernel on a matrix of that shape.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from kvbaton.common.limits import MAX_TOP_LOGPROBS
from kvbaton.engine.step import Batch, Ints, SamplingBatch, StepOutput

Layers = Callable[[Tensor, Batch], Tensor]


@dataclass(frozen=True)
class Norm:
    """RMS normalisation."""

    weight: Tensor  # float32
    eps: float


@dataclass(frozen=True)
class Attention:
    """One layer's attention, apart from its projections."""

    layer: int  # in the cache
    head_starts: tuple[int, ...]  # [KV heads + 1] each KV head's first query head
    rotation: Tensor  # [positions, (cos, sin), head size / 2]
    window: int | None
    q_norm: Norm | None = None
    k_norm: Norm | None = None


@dataclass(frozen=True)
class CacheShape:
    layers: int
    heads: int
    head_size: int
    slots: int
    dtype: torch.dtype
    block_size: int = 16
    group: int = 1  # the most query heads that a KV head has


@dataclass(frozen=True)
class Limits:
    """The most that a step has of each."""

    rows: int
    draws: int
    sequences: int
    context: int  # tokens in a sequence


@dataclass(frozen=True)
class WarmupShape:
    """A step to run before serving, so that no request waits for a compiler."""

    rows: int
    prompt: bool  # else streams alone
    draws: int


class Matrix(Protocol):
    """Weights of [outputs, inputs], in the form that the back end multiplies fastest."""

    def lookup(self, tokens: Ints) -> Tensor:
        """The weights' rows, as embeddings; zeros for an id outside them."""

    def project(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        """norm(x) @ weights.T + bias; or for a gated matrix, silu(gate) * up."""

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        """residual + project(x). It may overwrite `residual`."""


class KvCache(Protocol):
    def prepare(self, batch: Batch) -> Batch:
        """Once a step: the batch as `attend` takes it, perhaps with its tokens padded."""

    def attend(self, qkv: Tensor, attention: Attention, batch: Batch) -> Tensor:
        """Rotates Q and K, stores K and V, and attends to them as stored. It may overwrite `qkv`."""

    def read(self, slots: Ints, layers: range, heads: range, wire: Tensor) -> None:
        """Fills wire[layer, (K, V), token, head, channel], which has the cache's dtype."""

    def write(self, slots: Ints, layers: range, heads: range, wire: Tensor) -> None:
        """The reverse of `read`. Both may run beside a step that uses other slots."""


class Communicator(Protocol):
    """Joins the results of a stage's ranks. All of them make the same calls in the same order."""

    name: str
    compilable: bool  # it may be a part of what the back end compiles

    def add_to(self, residual: Tensor, part: Tensor) -> Tensor:
        """residual + the sum of every rank's part, taken in their order. It may overwrite `residual`."""

    def gather(self, own: Tensor, widths: tuple[int, ...]) -> Tensor:
        """The ranks' columns side by side. Only the first rank may use the result."""


class Backend(Protocol):
    name: str

    def matrix(self, weights: Tensor, bias: Tensor | None = None) -> Matrix: ...

    def gated_matrix(self, gate: Tensor, up: Tensor) -> Matrix: ...

    def kv_cache(self, shape: CacheShape) -> KvCache: ...

    def upload(self, x: Tensor) -> Tensor: ...

    def select(self, hidden: Tensor, rows: Ints) -> Tensor:
        """Those rows, perhaps with padding."""

    def sample(self, logits: Tensor, draws: SamplingBatch) -> StepOutput:
        """One token from each row. This and the next are the only kernels that wait for the device."""

    def likeliest(self, logits: Tensor, tokens: Ints) -> Tensor:
        """The function of that name, with its result on the host."""

    def wait(self) -> None:
        """Returns once the kernels that were called have ended."""

    def warmup_shapes(self) -> list[WarmupShape]: ...

    def compile(self, layers: Layers) -> Layers:
        """The same function, made cheap to call. It must consist of this back end's kernels alone."""


class Runtime(Protocol):
    """A rank's open device."""

    @property
    def ordinal(self) -> int | None:
        """Its place among its stage's ranks, where the device's collectives dictate that."""

    def enter_thread(self) -> None:
        """Each thread calls it before it uses the device."""

    def free_memory(self) -> int | None:
        """Bytes; None if it has no memory but the host's."""

    def communicator(self, store: Any, ordinal: int, ranks: int) -> Communicator | None:
        """The device's own collectives, if it has any. `store` is a torch.distributed.Store."""

    def backend(self, limits: Limits) -> Backend: ...


class OnHost:
    """The part of a back end that is trivial on the CPU."""

    def upload(self, x: Tensor) -> Tensor:
        return x

    def select(self, hidden: Tensor, rows: Ints) -> Tensor:
        return hidden.index_select(0, torch.from_numpy(rows))

    def likeliest(self, logits: Tensor, tokens: Ints) -> Tensor:
        return likeliest(logits, torch.from_numpy(tokens))

    def wait(self) -> None:
        pass

    def warmup_shapes(self) -> list[WarmupShape]:
        return []


def likeliest(logits: Tensor, tokens: Tensor) -> Tensor:
    """[(id, its logit's lead over that of the row's token), rows, MAX_TOP_LOGPROBS]"""
    top = logits.float().topk(min(MAX_TOP_LOGPROBS, logits.shape[1]))
    return torch.stack([top.indices.float(), top.values - logits.gather(1, tokens[:, None].long())])


def quantize(weights: Tensor) -> tuple[Tensor, Tensor]:
    """int8 weights, and the float32 scale of each output as [outputs, 1]."""
    scales = weights.abs().amax(1, keepdim=True).float().clamp_min(1e-30) / 127
    whole = torch.empty(weights.shape, dtype=torch.int8)
    for into, some, scale in zip(whole.split(1024), weights.split(1024), scales.split(1024), strict=True):
        into.copy_((some / scale).round_())  # a little at a time: a vocabulary in float32 is gigabytes
    return whole, scales


def saturate(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts to `dtype`, keeping every value finite as the cache requires."""
    if x.dtype == dtype:
        return x
    limit = torch.finfo(dtype).max
    return x.float().clamp(-limit, limit).to(dtype)
