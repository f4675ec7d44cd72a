"""The interface that a back end implements. Activations are [rows, width] tensors on its device.

The residual stream is float32. Rows past a batch's last chunk are padding, and affect no other row. A kernel
may return a buffer that it reuses: the result is valid until the next call of the same kernel on a matrix of
the same shape and activation.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from kvbaton.common.model.feed_forward import Activation, GatedActivation
from kvbaton.engine.kernels.specs import (
    AttentionSpec,
    CachedVector,
    CacheShape,
    ConvolutionSpec,
    ExpertWeights,
    HeadNorm,
    LoraWeights,
    QkNorm,
    RecurrenceSpec,
    RmsNorm,
    RouterSpec,
    StepLimits,
    WarmupShape,
)
from kvbaton.engine.kernels.weights import Weights
from kvbaton.engine.step import ForwardBatch, Ints, SamplingBatch, StepOutput

ForwardFn = Callable[[Tensor, ForwardBatch], Tensor]  # runs hidden states through all of a stage's layers
# Compiles a function of tensors for the device. Call it at each use, since it may then be within a program.
Jit = Callable[[Callable[..., Tensor]], Callable[..., Tensor]]
FIRST_PENDING_TOKEN = 1 << 30  # see `AsyncBackend`


class Linear(Protocol):
    """A matrix, with or without adapters. Only one with adapters needs the `batch`, to know each row's."""

    def project(self, x: Tensor, norm: RmsNorm | None = None, *, batch: ForwardBatch | None = None) -> Tensor:
        """norm(x) @ weights.T + bias; or for an activated matrix, activation(gate) * up."""

    def add_to(self, residual: Tensor, x: Tensor, batch: ForwardBatch | None = None) -> Tensor:
        """residual + project(x). It may overwrite `residual`."""


class Matrix(Linear, Protocol):
    """Weights of [outputs, inputs], in the form that the back end multiplies fastest."""

    def lookup(self, tokens: Ints) -> Tensor:
        """Embedding lookup: the weights' row for each token id, or zeros if the id is out of range."""

    def with_adapters(self, adapters: Sequence[LoraWeights | None]) -> Linear:
        """The first is adapter 1. None is for an adapter that leaves this matrix as it is."""


class Projection(Protocol):
    """What gives a block's output: its last matrix, or a whole mixture of experts."""

    def project(self, x: Tensor, *, batch: ForwardBatch | None = None) -> Tensor: ...

    def add_to(self, residual: Tensor, x: Tensor, batch: ForwardBatch | None = None) -> Tensor:
        """residual + project(x). It may overwrite `residual`, even if that is `x`."""


class KvCache(Protocol):
    shape: CacheShape

    def prepare(self, batch: ForwardBatch) -> ForwardBatch:
        """Called once per step. Returns the batch in the form that `attend` takes, possibly padded."""

    def attend(self, qkv: Tensor, attention: AttentionSpec, batch: ForwardBatch) -> Tensor:
        """Applies RoPE to Q and K, stores K and V, and attends to the stored (rounded) values.

        It may overwrite `qkv`.
        """

    def store_vector(self, x: Tensor, vector: CachedVector, batch: ForwardBatch) -> None:
        """Normalises, rotates and stores each row. It may overwrite `x`."""

    def select_tokens(
        self, q: Tensor, weights: Tensor, key: CachedVector, top_k: int, batch: ForwardBatch
    ) -> Tensor:
        """The positions that each row will attend to, in a form that only `attend_latent` reads.

        `q` has some heads for each row, which are rotated as `key` was, and `weights` has a weight for each.
        A position's score is their weighted sum of relu(q . key). It may overwrite `q`.
        """

    def attend_latent(
        self,
        q: Tensor,
        q_rope: Tensor,
        latent: CachedVector,
        scale: float,
        selected: Tensor | None,
        batch: ForwardBatch,
    ) -> Tensor:
        """Each head's weighted sum of the stored vectors' channels that are not rotated.

        `q` has each head's query for those channels, and `q_rope` for the others, which it rotates. A score
        is `scale` times their product with the stored vector.
        """

    def recur(
        self, qkvz: Tensor, scalars: Tensor, recurrence: RecurrenceSpec, batch: ForwardBatch
    ) -> tuple[Tensor, Tensor]:
        """Runs a recurrent layer's convolution, recurrence and gate, from and to the batch's `states`.

        `qkvz` has q and k for each key head and v and z for each head. `scalars` has each head's a, and then
        any b. Returns the gated output, and [rows, num_squares] for its norm: each head's sum of squares,
        taken before the gate for the delta rule and after it for Mamba-2, with 0 for other ranks' heads.
        """

    def convolve(self, bcx: Tensor, convolution: ConvolutionSpec, batch: ForwardBatch) -> Tensor:
        """c * convolution(b * x), from and to the batch's `states`."""

    def read(self, slots: Ints, layers: range, heads: range, wire: Tensor, table: int = 0) -> None:
        """Copies KV out to `wire`, a host tensor in the cache's dtype and in the layout of transfers.

        That wire layout is [layer, plane, token, head, channel]. The pages have the shape of `table`.
        """

    def write(self, slots: Ints, layers: range, heads: range, wire: Tensor, table: int = 0) -> None:
        """The reverse of `read`. Both may run concurrently with a step that uses other slots."""

    def read_state(self, slots: Ints, layers: range, wire: Tensor) -> None:
        """As `read`, to float32 [layer, slot, STATE_ROW]. A slot is page * `page_rows` + a row of it."""

    def write_state(self, slots: Ints, layers: range, wire: Tensor) -> None: ...


@runtime_checkable
class StoringCache(Protocol):
    """A KV cache that can store without attending, and whose kernels also take part of a prepared batch."""

    def store(self, qkv: Tensor, attention: AttentionSpec, batch: ForwardBatch) -> None:
        """Stores the K and V that `attend` would. It may overwrite `qkv`."""


@runtime_checkable
class PinningCache(Protocol):
    """A KV cache whose device can copy straight into pinned host memory."""

    def pin(self, host: Tensor) -> None:
        """Pins memory that exists already, for as long as the cache does."""


class Communicator(Protocol):
    """The collectives among a stage's ranks. All ranks must make the same calls in the same order."""

    name: str
    compilable: bool  # whether its calls may be inside the function passed to `Backend.compile`

    def add_to(self, residual: Tensor, part: Tensor) -> Tensor:
        """All-reduce: residual + every rank's `part`. It may overwrite `residual`.

        The parts are summed in rank order, except by a device's own collectives.
        """

    def gather(self, local: Tensor, widths: tuple[int, ...]) -> Tensor:
        """Concatenates every rank's columns. Only TP rank 0 may use the result."""


class Backend(Protocol):
    name: str

    def for_another_model(self, quantization: str) -> "Backend":
        """A back end on the same device and threads, for a draft model."""

    def matrix(self, weights: Weights, bias: Tensor | None = None, sensitive: bool = False) -> Matrix:
        """A back end that quantizes keeps more bits of a `sensitive` matrix. Any other widens them all."""

    def activated_matrix(self, gate_up: Sequence[Weights], activation: Activation = "silu") -> Matrix:
        """Of a gate and an up projection. An activation that has no gate takes only the second."""

    def head_matrices(self, weights: Tensor) -> Callable[[Tensor], Tensor]:
        """Of [heads, outputs, inputs]. The function multiplies each head of a row by its own matrix."""

    def experts(
        self,
        router: RouterSpec,
        experts: Iterable[ExpertWeights],
        activation: Activation,
        latent: Linear | None = None,
    ) -> Projection:
        """With `latent`, the experts take latent(norm(x)) in place of norm(x), and return that width."""

    def scale(self, x: Tensor, factor: float) -> Tensor:
        """x * factor, in float32. A buffer is reused only for the same factor."""

    def zeros_like(self, x: Tensor) -> Tensor:
        """New float32 zeros, made on the device. `x` must be finite."""

    def add_scaled(self, residual: Tensor, x: Tensor, factor: float, norm: RmsNorm | None) -> Tensor:
        """residual + norm(x) * factor. It may overwrite `residual`."""

    def gate(self, x: Tensor, logits: Tensor, activation: GatedActivation | None = None) -> Tensor:
        """x * sigmoid(logits), or x * activation(logits). It may overwrite `x`.

        The logits are as wide as `x`, or one for each row.
        """

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """cap * tanh(x / cap). It may overwrite `x`."""

    def join_columns(self, key: str, *parts: tuple[Tensor, range]) -> Tensor:
        """A copy of these columns of each tensor, side by side. A buffer is reused only for the same key."""

    def normalize_heads(self, x: Tensor, squares: Tensor, norm: HeadNorm) -> Tensor:
        """Takes what `KvCache.recur` returns, with all ranks' squares. It may overwrite `x`."""

    def qk_mean_squares(self, qkv: Tensor, norm: QkNorm) -> Tensor:
        """float32 [rows, (queries, keys)]: the rank's part of each mean of squares."""

    def normalize_qk(self, qkv: Tensor, mean_squares: Tensor, norm: QkNorm) -> Tensor:
        """Takes the sum of all ranks' `qk_mean_squares`, and leaves V as it is. It may overwrite `qkv`."""

    def kv_cache(self, shape: CacheShape) -> KvCache: ...

    def upload(self, x: Tensor) -> Tensor: ...

    def select_rows(self, hidden: Tensor, rows: Ints) -> Tensor:
        """The given rows of `hidden`, possibly followed by padding."""

    def sample(self, logits: Tensor, sampling: SamplingBatch) -> StepOutput:
        """Samples one token from each row. Only this kernel and `top_logits` wait for the device."""

    def top_logits(self, logits: Tensor, tokens: Ints) -> Tensor:
        """Runs `torch_ops.top_logits` on the device, and returns the result on the host."""

    def wait(self) -> None:
        """Blocks until every kernel launched so far has finished."""

    def deferred(self) -> AbstractContextManager[None]:
        """Inside it, kernels may not run until `sample` or `wait`, so only kernels may read tensors."""

    def warmup_shapes(self) -> list[WarmupShape]: ...

    def compile(self, layers: ForwardFn) -> ForwardFn:
        """The same function with less launch overhead. It may call only this back end's kernels."""


@runtime_checkable
class AsyncBackend(Protocol):
    """A back end that can be given a step before the last one's tokens have reached the host."""

    def start_sampling(self, logits: Tensor, sampling: SamplingBatch) -> Callable[[], StepOutput]:
        """`sample`, but only the returned function waits.

        Until it next samples, `lookup` takes the id FIRST_PENDING_TOKEN + i for the token of sample i.
        """


class Runtime(Protocol):
    """A rank's initialised device, from which it gets its back end and collectives."""

    @property
    def ordinal(self) -> int | None:
        """Its rank within its stage, if the device's collectives dictate one."""

    def init_thread(self) -> None:
        """Each thread must call this before it uses the device."""

    def free_memory(self) -> int | None:
        """Free device memory in bytes; None if the device uses host memory."""

    def peak_memory(self, work: Callable[[], object]) -> int:
        """The most device memory that `work` takes at once, in bytes."""

    def release_memory(self) -> None:
        """Frees what it keeps for back ends that are no longer in use."""

    def communicator(self, store: Any, ordinal: int, ranks: int) -> Communicator | None:
        """The device's own collectives, if it has any. `store` is a torch.distributed.Store."""

    def backend(self, limits: StepLimits) -> Backend: ...
