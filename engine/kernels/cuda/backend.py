"""The CUDA back end. From a norm to the next residual add, activations have the weights' dtype."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kvbaton.common.model_config import Activation
from kvbaton.engine.kernels.cuda import fused
from kvbaton.engine.kernels.cuda.cache import CudaKvCache, graph_sizes, is_decode_only
from kvbaton.engine.kernels.cuda.device import CudaDevice
from kvbaton.engine.kernels.interface import CacheShape, ForwardFn, RmsNorm, StepLimits, WarmupShape
from kvbaton.engine.kernels.static.backend import StaticBackend, StaticMatrix
from kvbaton.engine.kernels.static.cache import DeviceBatch
from kvbaton.engine.kernels.weights import Weights, widen
from kvbaton.engine.step import ForwardBatch, Ints


@dataclass(frozen=True)
class CudaMatrix(StaticMatrix):
    def project(self, x: Tensor, norm: RmsNorm | None = None, *, batch: ForwardBatch | None = None) -> Tensor:
        if norm:
            normalised = torch.empty_like(x, dtype=self.weights.dtype)
            x = fused.rms_norm(x, self.device.constant_on_device(norm.weight), norm.eps, normalised)
        out = F.linear(x.to(self.weights.dtype), self.weights, self.bias)
        return fused.activate_and_multiply(out, self.activation != "silu") if self.activation else out

    def add_to(self, residual: Tensor, x: Tensor, batch: ForwardBatch | None = None) -> Tensor:
        return residual.add_(self.project(x))


class CudaBackend(StaticBackend):
    name = "triton"

    def __init__(self, device: CudaDevice, limits: StepLimits) -> None:
        super().__init__(device, limits)
        self._cuda = device

    def matrix(self, weights: Weights, bias: Tensor | None = None, sensitive: bool = False) -> CudaMatrix:
        device = self._cuda
        return CudaMatrix(
            device,
            device.upload(widen(weights)),
            None if bias is None else device.upload(bias.to(weights.dtype)),
        )

    def gated_matrix(self, gate: Weights, up: Weights, activation: Activation = "silu") -> CudaMatrix:
        return CudaMatrix(
            self._cuda, self._cuda.upload(torch.cat([widen(gate), widen(up)])), activation=activation
        )

    def kv_cache(self, shape: CacheShape) -> CudaKvCache:
        return CudaKvCache(self._cuda, shape, self.limits)

    def select_rows(self, hidden: Tensor, rows: Ints) -> Tensor:
        return hidden.index_select(0, self._cuda.upload(rows))

    def compile(self, layers: ForwardFn) -> ForwardFn:
        """Decode steps replay a CUDA graph.

        Launching their few hundred kernels one by one would take longer than running them.
        """
        sizes, graphs = graph_sizes(self.limits), dict[int, tuple[Tensor, Callable[[], None]]]()

        def run(x: Tensor, batch: ForwardBatch) -> Tensor:
            assert isinstance(batch, DeviceBatch)
            if len(x) not in sizes or not is_decode_only(batch):
                return layers(x, batch)
            if len(x) not in graphs:
                buffer = layers(x.clone(), batch)  # an eager run compiles and uploads, which capture forbids
                graphs[len(x)] = buffer, self._cuda.capture_graph(lambda: buffer.copy_(layers(buffer, batch)))
            buffer, replay = graphs[len(x)]
            buffer.copy_(x)
            replay()
            return buffer

        return run

    def warmup_shapes(self) -> list[WarmupShape]:
        """The largest shape comes first, so that the smaller graphs can reuse its memory."""
        largest = WarmupShape(self.limits.rows, has_prefill=self.limits.rows > 1, samples=self.limits.samples)
        return [
            largest,
            *(WarmupShape(size, has_prefill=False, samples=1) for size in reversed(graph_sizes(self.limits))),
        ]
