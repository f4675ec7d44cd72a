"""The back end in plain torch: the tests' reference, and the CPU fallback if no C kernels were built."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvbaton.common.model.feed_forward import Activation, GatedActivation
from kvbaton.engine.kernels import qk_norm, recurrent
from kvbaton.engine.kernels.dense_adapters import DenseAdapters, stack_adapters
from kvbaton.engine.kernels.dense_experts import DenseExperts
from kvbaton.engine.kernels.interface import ForwardFn, Linear
from kvbaton.engine.kernels.reference_cache import TorchKvCache
from kvbaton.engine.kernels.specs import (
    CacheShape,
    ExpertWeights,
    HeadNorm,
    LoraWeights,
    QkNorm,
    RmsNorm,
    RouterSpec,
)
from kvbaton.engine.kernels.torch_ops import (
    CpuBackendMixin,
    activate_and_multiply,
    gate,
    join_columns,
    multiply_heads,
    rms_norm,
    saturate,
    soft_cap,
)
from kvbaton.engine.kernels.weights import Weights, widen
from kvbaton.engine.step import ForwardBatch, Ints, SamplingBatch, StepOutput


@dataclass(frozen=True)
class TorchMatrix:
    weights: Tensor
    bias: Tensor | None = None
    activation: Activation | None = None  # if set, the weights are any gate and then an up projection

    def lookup(self, tokens: Ints) -> Tensor:
        ids = torch.tensor(tokens)
        inside = (ids >= 0) & (ids < len(self.weights))
        return self.weights[ids * inside].float() * inside[:, None]

    def project(self, x: Tensor, norm: RmsNorm | None = None, *, batch: ForwardBatch | None = None) -> Tensor:
        out = F.linear(saturate(rms_norm(x, norm), self.weights.dtype), self.weights, self.bias).float()
        return activate_and_multiply(out, self.activation) if self.activation else out

    def add_to(self, residual: Tensor, x: Tensor, batch: ForwardBatch | None = None) -> Tensor:
        return residual + self.project(x)

    def with_adapters(self, adapters: Sequence[LoraWeights | None]) -> DenseAdapters:
        a, b, owners = stack_adapters(adapters)
        matrices = replace(self, activation=None), self.activation, TorchMatrix(a), TorchMatrix(b)
        return DenseAdapters(*matrices, owners, lambda batch: torch.from_numpy(batch.row_adapters()))


class TorchBackend(CpuBackendMixin):
    name = "torch"

    def for_another_model(self, quantization: str) -> "TorchBackend":
        return self

    def matrix(self, weights: Weights, bias: Tensor | None = None, sensitive: bool = False) -> TorchMatrix:
        return TorchMatrix(
            widen(weights).clone(), None if bias is None else bias.to(weights.dtype, copy=True)
        )

    def activated_matrix(self, gate_up: Sequence[Weights], activation: Activation = "silu") -> TorchMatrix:
        return TorchMatrix(torch.cat(list(map(widen, gate_up))), activation=activation)

    def head_matrices(self, weights: Tensor) -> Callable[[Tensor], Tensor]:
        own = weights.clone()
        return lambda x: multiply_heads(own, x).float()

    def experts(
        self,
        router: RouterSpec,
        experts: Iterable[ExpertWeights],
        activation: Activation,
        latent: Linear | None = None,
    ) -> DenseExperts:
        return DenseExperts(self, router, experts, activation, latent)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def zeros_like(self, x: Tensor) -> Tensor:
        return torch.zeros(x.shape)

    def add_scaled(self, residual: Tensor, x: Tensor, factor: float, norm: RmsNorm | None) -> Tensor:
        return residual + rms_norm(x, norm) * factor

    def gate(self, x: Tensor, logits: Tensor, activation: GatedActivation | None = None) -> Tensor:
        return gate(x, logits, activation)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return soft_cap(x, cap)

    def join_columns(self, key: str, *parts: tuple[Tensor, range]) -> Tensor:
        tensors, columns = zip(*parts, strict=True)
        return join_columns(columns, *tensors)

    def normalize_heads(self, x: Tensor, squares: Tensor, norm: HeadNorm) -> Tensor:
        return recurrent.normalize_heads(x, squares, norm.norm.weight, *norm.constants)

    def qk_mean_squares(self, qkv: Tensor, norm: QkNorm) -> Tensor:
        return qk_norm.qk_mean_squares(qkv, *norm.constants)

    def normalize_qk(self, qkv: Tensor, mean_squares: Tensor, norm: QkNorm) -> Tensor:
        return qk_norm.normalize_qk(qkv, mean_squares, norm.norm.weight, norm.norm.eps, norm.queries)

    def kv_cache(self, shape: CacheShape) -> TorchKvCache:
        return TorchKvCache(shape)

    def compile(self, layers: ForwardFn) -> ForwardFn:
        return layers

    def sample(self, logits: Tensor, sampling: SamplingBatch) -> StepOutput:
        sampled = StepOutput([], [])
        for row, params, allowed in zip(
            logits, sampling.params, sampling.allowed(logits.shape[1]), strict=True
        ):
            adjustments = sampling.adjustments[params["first_adjustment"] :][: params["num_adjustments"]]
            ids, penalty, offset = (
                torch.tensor(adjustments[name].copy()) for name in ("token", "penalty", "offset")
            )
            adjusted = row.nan_to_num()
            adjusted[ids] = (
                torch.where(adjusted[ids] > 0, adjusted[ids] / penalty, adjusted[ids] * penalty) + offset
            )
            adjusted[torch.from_numpy(~allowed)] = -torch.inf
            token = _sample_token(adjusted, params) if params["temperature"] else int(adjusted.argmax())
            sampled.tokens.append(token)
            sampled.logprobs.append(float(row.log_softmax(0)[token]) if params["wants_logprob"] else 0.0)
        return sampled


def _sample_token(logits: Tensor, params: np.void) -> int:
    weights = ((logits - logits.max()).double() / float(params["temperature"])).exp().nan_to_num()
    if 0 < params["top_k"] < len(weights):
        weights[weights < weights.topk(int(params["top_k"])).values[-1]] = 0
    if params["top_p"] < 1:
        descending = weights.sort(descending=True).values
        cumulative = descending.cumsum(0)
        weights[
            weights < descending[torch.searchsorted(cumulative, cumulative[-1] * float(params["top_p"]))]
        ] = 0
    weights[weights < float(params["min_p"])] = 0
    cumulative = weights.cumsum(0)
    return min(
        int(torch.searchsorted(cumulative, cumulative[-1] * float(params["uniform"]), right=True)),
        len(logits) - 1,
    )
