"""The CUDA back end. From a norm to the next residual add, activations have the weights' dtype."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kvbaton.common.model.feed_forward import Activation, GatedActivation
from kvbaton.engine.kernels.cuda import fused
from kvbaton.engine.kernels.cuda.cache import CudaKvCache, graph_sizes, is_decode_only
from kvbaton.engine.kernels.cuda.device import CudaDevice
from kvbaton.engine.kernels.cuda.experts import CudaExperts
from kvbaton.engine.kernels.cuda.matrix import TILE_ROWS, CudaMatrix
from kvbaton.engine.kernels.cuda.sampler import start_sampling
from kvbaton.engine.kernels.cuda.states import normalize_heads
from kvbaton.engine.kernels.cuda.weights import CudaWeights
from kvbaton.engine.kernels.interface import ForwardFn, Linear
from kvbaton.engine.kernels.qk_norm import normalize_qk, qk_mean_squares
from kvbaton.engine.kernels.specs import (
    CacheShape,
    ExpertWeights,
    HeadNorm,
    QkNorm,
    RmsNorm,
    RouterSpec,
    StepLimits,
    WarmupShape,
)
from kvbaton.engine.kernels.static.cache import DeviceBatch
from kvbaton.engine.kernels.torch_ops import gate, join_columns, multiply_heads, soft_cap, top_logits
from kvbaton.engine.kernels.weights import Weights, widen
from kvbaton.engine.step import ForwardBatch, Ints, SamplingBatch, StepOutput


class CudaBackend:
    name = "triton"

    def __init__(self, device: CudaDevice, limits: StepLimits, quantization: str = "none") -> None:
        self.device, self._limits, self._quantization = device, limits, quantization
        self._sampled = device.zeros(limits.samples, 2, dtype=torch.int32)

    def for_another_model(self, quantization: str) -> "CudaBackend":
        return CudaBackend(self.device, self._limits, quantization)

    def matrix(self, weights: Weights, bias: Tensor | None = None, sensitive: bool = False) -> CudaMatrix:
        loaded = CudaWeights.load(self.device, [weights], self._quantization, sensitive, is_expert=False)
        return CudaMatrix(
            self.device, loaded, self._sampled, None if bias is None else self.upload(bias.to(loaded.dtype))
        )

    def activated_matrix(self, gate_up: Sequence[Weights], activation: Activation = "silu") -> CudaMatrix:
        loaded = CudaWeights.load(self.device, gate_up, self._quantization, False, is_expert=False)
        return CudaMatrix(self.device, loaded, self._sampled, activation=activation)

    def head_matrices(self, weights: Tensor) -> Callable[[Tensor], Tensor]:
        return partial(multiply_heads, self.upload(weights.contiguous()))

    def experts(
        self,
        router: RouterSpec,
        experts: Iterable[ExpertWeights],
        activation: Activation,
        latent: Linear | None = None,
    ) -> CudaExperts:
        device, sampled, all_experts = self.device, self._sampled, list(experts)
        gate_up = self._load_experts([each.gate_up for each in all_experts])
        down = self._load_experts([[each.down] for each in all_experts])
        logits = CudaWeights.load(device, [router.weights], "none", False, is_expert=False)

        def stacked(biases: list[Tensor | None]) -> Tensor | None:
            given = [each for each in biases if each is not None]
            return self.upload(torch.stack(given)) if given else None

        logit_bias = None if router.logit_bias is None else self.upload(router.logit_bias.to(logits.dtype))
        return CudaExperts(
            router,
            CudaMatrix(device, logits, sampled, logit_bias),
            CudaMatrix(
                device, gate_up, sampled, stacked([each.gate_up_bias for each in all_experts]), activation
            ),
            CudaMatrix(device, down, sampled, stacked([each.down_bias for each in all_experts])),
            len(all_experts),
            latent,
        )

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x.float() * factor

    def zeros_like(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x, dtype=torch.float32)

    def add_scaled(self, residual: Tensor, x: Tensor, factor: float, norm: RmsNorm | None) -> Tensor:
        normed = fused.prepare_rows(self.device, x, norm, None, None, torch.float32) if norm else x
        return residual.add_(normed, alpha=factor)

    def gate(self, x: Tensor, logits: Tensor, activation: GatedActivation | None = None) -> Tensor:
        return gate(x, logits, activation)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return soft_cap(x, cap)

    def join_columns(self, key: str, *parts: tuple[Tensor, range]) -> Tensor:
        tensors, columns = zip(*parts, strict=True)
        return join_columns(columns, *tensors)

    def normalize_heads(self, x: Tensor, squares: Tensor, norm: HeadNorm) -> Tensor:
        return normalize_heads(self.device, x, squares, norm)

    def qk_mean_squares(self, qkv: Tensor, norm: QkNorm) -> Tensor:
        return qk_mean_squares(qkv, *norm.constants)

    def normalize_qk(self, qkv: Tensor, mean_squares: Tensor, norm: QkNorm) -> Tensor:
        weight = self.device.constant_on_device(norm.norm.weight)
        return normalize_qk(qkv, mean_squares, weight, norm.norm.eps, norm.queries)

    def kv_cache(self, shape: CacheShape) -> CudaKvCache:
        return CudaKvCache(self.device, shape, self._limits)

    def upload(self, x: Tensor) -> Tensor:
        return self.device.upload(x)

    def select_rows(self, hidden: Tensor, rows: Ints) -> Tensor:
        if np.array_equal(rows, np.arange(len(rows))):  # as in every decode step
            return hidden[: len(rows)]
        return hidden.index_select(0, self.device.upload(rows))

    def sample(self, logits: Tensor, sampling: SamplingBatch) -> StepOutput:
        return self.start_sampling(logits, sampling)()

    def start_sampling(self, logits: Tensor, sampling: SamplingBatch) -> Callable[[], StepOutput]:
        return start_sampling(self.device, logits, sampling, self._sampled)

    def top_logits(self, logits: Tensor, tokens: Ints) -> Tensor:
        return top_logits(logits, self.device.upload(tokens)).cpu()

    def wait(self) -> None:
        self.device.wait()

    def deferred(self) -> AbstractContextManager[None]:
        return nullcontext()

    def compile(self, layers: ForwardFn) -> ForwardFn:
        """Decode steps replay a CUDA graph.

        Launching their few hundred kernels one by one would take longer than running them.
        """
        sizes, graphs = graph_sizes(self._limits), dict[int, tuple[Tensor, Tensor, Callable[[], None]]]()

        def run(x: Tensor, batch: ForwardBatch) -> Tensor:
            assert isinstance(batch, DeviceBatch)
            if len(x) not in sizes or not is_decode_only(batch):
                return layers(x, batch)
            if len(x) not in graphs:
                # An eager run compiles and uploads, which capture forbids.
                inputs, out = torch.empty_like(x), layers(x.clone(), batch)
                graphs[len(x)] = (
                    inputs,
                    out,
                    self.device.capture_graph(lambda: out.copy_(layers(inputs, batch))),
                )
                return out  # a replay would advance recurrent states a second time
            buffer, result, replay = graphs[len(x)]
            buffer.copy_(x)
            replay()
            return result

        return run

    def warmup_shapes(self) -> list[WarmupShape]:
        """Each tile size, and then each graph. The largest come first, so that others reuse their memory."""
        limits = self._limits
        sizes = sorted({(min(n, limits.rows), min(n, limits.samples)) for n in (*TILE_ROWS, 1 << 30)})
        return [
            *(WarmupShape(rows, has_prefill=rows > 1, samples=samples) for rows, samples in reversed(sizes)),
            *(WarmupShape(size, has_prefill=False, samples=1) for size in reversed(graph_sizes(limits))),
        ]

    def _load_experts(self, experts: Sequence[Sequence[Weights]]) -> CudaWeights:
        """A checkpoint's experts are widened if their formats differ, since one kernel reads them all."""
        loaded = [CudaWeights.load(self.device, each, self._quantization, False, True) for each in experts]
        if len({(w.bits, w.group_size, w.zeros is None, w.values.shape) for w in loaded}) == 1:
            return CudaWeights.stack(loaded)
        return self._load_experts([list(map(widen, each)) for each in experts])
