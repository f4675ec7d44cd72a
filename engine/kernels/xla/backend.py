"""The static back end on XLA, and XLA's own collectives."""

from collections.abc import Callable
from dataclasses import replace

import torch_xla.core.xla_model as xm
from torch import Tensor

from kvbaton.engine.kernels.communicators import side_by_side
from kvbaton.engine.kernels.interface import CacheShape, Layers, Limits
from kvbaton.engine.kernels.static.attention import PlainCache
from kvbaton.engine.kernels.static.backend import StaticBackend
from kvbaton.engine.kernels.static.cache import DeviceBatch, StaticCache
from kvbaton.engine.kernels.xla.device import XlaDevice
from kvbaton.engine.kernels.xla.ragged import RaggedCache
from kvbaton.engine.step import Batch


class XlaBackend(StaticBackend):
    _cache: StaticCache

    def __init__(self, device: XlaDevice, limits: Limits, ragged: Callable[..., Tensor] | None) -> None:
        super().__init__(device, limits)
        self._ragged, self.name = ragged, "xla ragged" if ragged else "xla"

    def kv_cache(self, shape: CacheShape) -> StaticCache:
        parts = self.device, shape, self.limits
        self._cache = RaggedCache(*parts, self._ragged) if self._ragged else PlainCache(*parts)
        return self._cache

    def compile(self, layers: Layers) -> Layers:
        """Plain attention has more passes for a longer context, so its kernels stay programs of their own."""
        return self.as_one_program(layers) if self._ragged else layers

    def as_one_program(self, layers: Layers) -> Layers:
        cache, count = self._cache, len(self._cache.layers)
        template: DeviceBatch

        def whole(*tensors: Tensor) -> tuple[Tensor, ...]:
            cache.layers, (hidden, *plan) = list(tensors[:count]), tensors[count:]
            hidden = layers(hidden, replace(template, tensors=tuple(plan)))
            return *cache.layers, hidden

        def run(hidden: Tensor, batch: Batch) -> Tensor:
            nonlocal template
            assert isinstance(batch, DeviceBatch)
            template = batch
            with cache.lock:
                *cache.layers, hidden = self.device.program(whole, count)(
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
        return self._device.program(_add_to)(residual, part)

    def gather(self, own: Tensor, widths: tuple[int, ...]) -> Tensor:
        return self._device.program(_gather)(own.to(self._device.device), widths)


def _add_to(residual: Tensor, part: Tensor) -> Tensor:
    total: Tensor = xm.all_reduce(xm.REDUCE_SUM, part)
    return residual + total


def _gather(own: Tensor, widths: tuple[int, ...]) -> Tensor:
    return side_by_side(lambda x: xm.all_gather(x[None]).unbind(0), own, widths)
