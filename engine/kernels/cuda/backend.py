"""The kernel interface on a card. Between a norm and the next sum, activations have the weights' type."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kvbaton.engine.kernels.cuda import fused
from kvbaton.engine.kernels.cuda.cache import CudaCache, graph_sizes, streams_only
from kvbaton.engine.kernels.cuda.device import CudaDevice
from kvbaton.engine.kernels.interface import CacheShape, Layers, Limits, Norm, WarmupShape
from kvbaton.engine.kernels.static.backend import StaticBackend, StaticMatrix
from kvbaton.engine.kernels.static.cache import DeviceBatch
from kvbaton.engine.step import Batch, Ints


@dataclass(frozen=True)
class CudaMatrix(StaticMatrix):
    def project(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        if norm:
            normalised = torch.empty_like(x, dtype=self.weights.dtype)
            x = fused.normalise(x, self.device.resident(norm.weight), norm.eps, normalised)
        out = F.linear(x.to(self.weights.dtype), self.weights, self.bias)
        return fused.activate(out) if self.gated else out

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return residual.add_(self.project(x))


class CudaBackend(StaticBackend):
    name = "triton"

    def __init__(self, card: CudaDevice, limits: Limits) -> None:
        super().__init__(card, limits)
        self._card = card

    def matrix(self, weights: Tensor, bias: Tensor | None = None) -> CudaMatrix:
        card = self._card
        return CudaMatrix(
            card, card.upload(weights), None if bias is None else card.upload(bias.to(weights.dtype))
        )

    def gated_matrix(self, gate: Tensor, up: Tensor) -> CudaMatrix:
        return CudaMatrix(self._card, self._card.upload(torch.cat([gate, up])), gated=True)

    def kv_cache(self, shape: CacheShape) -> CudaCache:
        return CudaCache(self._card, shape, self.limits)

    def select(self, hidden: Tensor, rows: Ints) -> Tensor:
        return hidden.index_select(0, self._card.upload(rows))

    def compile(self, layers: Layers) -> Layers:
        """Launching a decode step's few hundred kernels takes longer than running them, so it is a graph."""
        sizes, graphs = graph_sizes(self.limits), dict[int, tuple[Tensor, Callable[[], None]]]()

        def run(x: Tensor, batch: Batch) -> Tensor:
            assert isinstance(batch, DeviceBatch)
            if len(x) not in sizes or not streams_only(batch):
                return layers(x, batch)
            if len(x) not in graphs:
                own = layers(x.clone(), batch)  # compiles and uploads, which a recording cannot
                graphs[len(x)] = own, self._card.record(lambda: own.copy_(layers(own, batch)))
            own, replay = graphs[len(x)]
            own.copy_(x)
            replay()
            return own

        return run

    def warmup_shapes(self) -> list[WarmupShape]:
        """The largest first, so that the smaller graphs fit in its memory."""
        largest = WarmupShape(self.limits.rows, prompt=self.limits.rows > 1, draws=self.limits.draws)
        return [
            largest,
            *(WarmupShape(size, prompt=False, draws=1) for size in reversed(graph_sizes(self.limits))),
        ]
