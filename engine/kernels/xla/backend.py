"""The static back end on XLA, and XLA's own collectives."""

from collections.abc import Callable
from dataclasses import replace

import torch_xla.core.xla_model as xm
from torch import Tensor

from kvbaton.engine.kernels.communicators import gather_columns
from kvbaton.engine.kernels.interface import ForwardFn
from kvbaton.engine.kernels.specs import CacheShape, StepLimits
from kvbaton.engine.kernels.static.attention import PlainKvCache
from kvbaton.engine.kernels.static.backend import StaticBackend
from kvbaton.engine.kernels.static.cache import DeviceBatch, StaticKvCache
from kvbaton.engine.kernels.xla.device import XlaDevice
from kvbaton.engine.kernels.xla.ragged import RaggedKvCache
from kvbaton.engine.step import ForwardBatch


class XlaBackend(StaticBackend):
    _cache: StaticKvCache

    def __init__(self, device: XlaDevice, limits: StepLimits, ragged: Callable[..., Tensor] | None) -> None:
        super().__init__(device, limits)
        self._ragged, self.name = ragged, "xla ragged" if ragged else "xla"

    def kv_cache(self, shape: CacheShape) -> StaticKvCache:
        parts = self.device, shape, self.limits
        self._cache = RaggedKvCache(*parts, self._ragged) if self._ragged else PlainKvCache(*parts)
        return self._cache

    def compile(self, layers: ForwardFn) -> ForwardFn:
        """Compiles all layers into one program, but only with the ragged kernel and no recurrent layer.

        Plain attention makes more passes over a longer context, and a recurrent layer more for more chunks
        and saves. Each of their kernels stays a separate program.
        """
        return self.as_one_program(layers) if self._ragged and not self._cache.shape.state else layers

    def as_one_program(self, layers: ForwardFn) -> ForwardFn:
        cache, num_layers = self._cache, len(self._cache.layers)
        template: DeviceBatch

        def all_layers(*tensors: Tensor) -> tuple[Tensor, ...]:
            cache.layers, (hidden, *metadata) = list(tensors[:num_layers]), tensors[num_layers:]
            hidden = layers(hidden, replace(template, tensors=tuple(metadata)))
            return *cache.layers, hidden

        def run(hidden: Tensor, batch: ForwardBatch) -> Tensor:
            nonlocal template
            assert isinstance(batch, DeviceBatch)
            template = batch
            with cache.lock:
                *cache.layers, hidden = self.device.jit(all_layers, num_layers)(
                    *cache.layers, hidden, *batch.tensors
                )
            return hidden

        return run


class XlaCommunicator:
    name = "xla"
    compilable = True

    def __init__(self, device: XlaDevice) -> None:
        self._device = device

    def add_to(self, residual: Tensor, part: Tensor) -> Tensor:
        return self._device.jit(_add_to)(residual, part)

    def gather(self, local: Tensor, widths: tuple[int, ...]) -> Tensor:
        return self._device.jit(_gather)(local.to(self._device.device), widths)


def _add_to(residual: Tensor, part: Tensor) -> Tensor:
    total: Tensor = xm.all_reduce(xm.REDUCE_SUM, part)
    return residual + total


def _gather(local: Tensor, widths: tuple[int, ...]) -> Tensor:
    return gather_columns(lambda x: xm.all_gather(x[None]).unbind(0), local, widths)
