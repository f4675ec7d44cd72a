"""The back end whose tensor shapes are padded to buckets."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kvbaton.common.model.feed_forward import Activation, GatedActivation
from kvbaton.engine.kernels.dense_adapters import DenseAdapters, stack_adapters
from kvbaton.engine.kernels.dense_experts import DenseExperts
from kvbaton.engine.kernels.interface import ForwardFn, KvCache, Linear
from kvbaton.engine.kernels.qk_norm import normalize_qk, qk_mean_squares
from kvbaton.engine.kernels.recurrent import normalize_heads
from kvbaton.engine.kernels.specs import (
    CacheShape,
    ExpertWeights,
    HeadNorm,
    LoraWeights,
    QkNorm,
    RmsNorm,
    RouterSpec,
    StepLimits,
    WarmupShape,
)
from kvbaton.engine.kernels.static.attention import PlainKvCache
from kvbaton.engine.kernels.static.cache import adapters_on_device, lacks, rms_norm
from kvbaton.engine.kernels.static.device import TorchDevice, bucket_of, buckets, padded
from kvbaton.engine.kernels.static.sampler import sample
from kvbaton.engine.kernels.torch_ops import activate_and_multiply, gate, join_columns, soft_cap, top_logits
from kvbaton.engine.kernels.weights import Weights, widen
from kvbaton.engine.step import ForwardBatch, Ints, SamplingBatch, StepOutput


@dataclass(frozen=True)
class StaticMatrix:
    device: TorchDevice
    weights: Tensor
    bias: Tensor | None = None
    activation: Activation | None = None  # if set, the weights are any gate and then an up projection

    def lookup(self, tokens: Ints) -> Tensor:
        return self.device.jit(_lookup)(self.weights, self.device.upload(tokens))

    def project(self, x: Tensor, norm: RmsNorm | None = None, *, batch: ForwardBatch | None = None) -> Tensor:
        weight, eps = (self.device.constant_on_device(norm.weight), norm.eps) if norm else (None, 0)
        return self.device.jit(_project)(x, self.weights, self.bias, weight, eps, self.activation)

    def add_to(self, residual: Tensor, x: Tensor, batch: ForwardBatch | None = None) -> Tensor:
        return self.device.jit(_add_to)(residual, x, self.weights, self.bias)

    def with_adapters(self, adapters: Sequence[LoraWeights | None]) -> DenseAdapters:
        device, (a, b, owners) = self.device, map(self.device.upload, stack_adapters(adapters))
        matrices = (
            replace(self, activation=None),
            self.activation,
            StaticMatrix(device, a),
            StaticMatrix(device, b),
        )
        return DenseAdapters(*matrices, owners, adapters_on_device, device.jit)


class StaticBackend:
    name = "static"

    def __init__(self, device: TorchDevice, limits: StepLimits) -> None:
        self.device, self.limits = device, limits
        self._sample_buckets = buckets(limits.samples, growth=4)

    def for_another_model(self, quantization: str) -> "StaticBackend":
        return self

    def matrix(self, weights: Weights, bias: Tensor | None = None, sensitive: bool = False) -> StaticMatrix:
        upload = self.device.upload
        return StaticMatrix(self.device, upload(widen(weights)), None if bias is None else upload(bias))

    def activated_matrix(self, gate_up: Sequence[Weights], activation: Activation = "silu") -> StaticMatrix:
        return StaticMatrix(
            self.device, self.device.upload(torch.cat(list(map(widen, gate_up)))), activation=activation
        )

    def head_matrices(self, weights: Tensor) -> Callable[[Tensor], Tensor]:
        raise lacks("latent attention")

    def experts(
        self,
        router: RouterSpec,
        experts: Iterable[ExpertWeights],
        activation: Activation,
        latent: Linear | None = None,
    ) -> DenseExperts:
        return DenseExperts(self, router, experts, activation, latent, self.device.jit)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return self.device.jit(_scale)(x, factor)

    def zeros_like(self, x: Tensor) -> Tensor:
        return self.scale(x, 0)

    def add_scaled(self, residual: Tensor, x: Tensor, factor: float, norm: RmsNorm | None) -> Tensor:
        weight, eps = (self.device.constant_on_device(norm.weight), norm.eps) if norm else (None, 0)
        return self.device.jit(_add_scaled)(residual, x, factor, weight, eps)

    def gate(self, x: Tensor, logits: Tensor, activation: GatedActivation | None = None) -> Tensor:
        return self.device.jit(gate)(x, logits, activation)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return self.device.jit(soft_cap)(x, cap)

    def join_columns(self, key: str, *parts: tuple[Tensor, range]) -> Tensor:
        tensors, columns = zip(*parts, strict=True)
        return self.device.jit(join_columns)(columns, *tensors)

    def normalize_heads(self, x: Tensor, squares: Tensor, norm: HeadNorm) -> Tensor:
        weight = self.device.constant_on_device(norm.norm.weight)
        return self.device.jit(normalize_heads)(x, squares, weight, *norm.constants)

    def qk_mean_squares(self, qkv: Tensor, norm: QkNorm) -> Tensor:
        return self.device.jit(qk_mean_squares)(qkv, *norm.constants)

    def normalize_qk(self, qkv: Tensor, mean_squares: Tensor, norm: QkNorm) -> Tensor:
        weight = self.device.constant_on_device(norm.norm.weight)
        return self.device.jit(normalize_qk)(qkv, mean_squares, weight, norm.norm.eps, norm.queries)

    def kv_cache(self, shape: CacheShape) -> KvCache:
        return PlainKvCache(self.device, shape, self.limits)

    def upload(self, x: Tensor) -> Tensor:
        return self.device.upload(x)

    def select_rows(self, hidden: Tensor, rows: Ints) -> Tensor:
        index = self.device.upload(padded(rows, bucket_of(len(rows), self._sample_buckets)))
        return self.device.jit(torch.index_select)(hidden, 0, index)

    def sample(self, logits: Tensor, sampling: SamplingBatch) -> StepOutput:
        return sample(self.device, logits, sampling)

    def top_logits(self, logits: Tensor, tokens: Ints) -> Tensor:
        return self.device.jit(top_logits)(logits, self.device.upload(padded(tokens, len(logits)))).cpu()

    def wait(self) -> None:
        self.device.wait()

    def deferred(self) -> AbstractContextManager[None]:
        return nullcontext()

    def compile(self, layers: ForwardFn) -> ForwardFn:
        return layers

    def warmup_shapes(self) -> list[WarmupShape]:
        greedy = [WarmupShape(1, False, samples, is_greedy=True) for samples in self._sample_buckets]
        return greedy + [
            WarmupShape(rows, has_prefill=rows > 1 and samples == self._sample_buckets[0], samples=samples)
            for rows in buckets(self.limits.rows)
            for samples in self._sample_buckets
        ]


def _lookup(weights: Tensor, tokens: Tensor) -> Tensor:
    clamped = tokens.clamp(0, len(weights) - 1)
    return torch.where((tokens == clamped)[:, None], weights.index_select(0, clamped).float(), 0)


def _project(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    norm: Tensor | None,
    eps: float,
    activation: Activation | None,
) -> Tensor:
    if weights.dtype == torch.float16 and weights.device.type == "xla":  # XLA would accumulate in float16 too
        weights = weights.float()
    limit = torch.finfo(weights.dtype).max
    out = F.linear(rms_norm(x, norm, eps).clamp(-limit, limit).to(weights.dtype), weights).float()
    if activation:
        return activate_and_multiply(out, activation)
    return out if bias is None else out + bias


def _add_to(residual: Tensor, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    return residual + _project(x, weights, bias, None, 0, None)


def _scale(x: Tensor, factor: float) -> Tensor:
    return x.float() * factor


def _add_scaled(residual: Tensor, x: Tensor, factor: float, norm: Tensor | None, eps: float) -> Tensor:
    return residual + rms_norm(x.float(), norm, eps) * factor
