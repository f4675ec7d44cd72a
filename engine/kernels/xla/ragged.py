"""Attention on a TPU, by torch_xla's ragged paged attention kernel."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.devices.tpu import stored_kv
from kvbaton.engine.kernels.interface import Attention, CacheShape, Limits
from kvbaton.engine.kernels.static.cache import StaticCache
from kvbaton.engine.kernels.static.device import Device, padded
from kvbaton.engine.step import Batch, Ints


class RaggedCache(StaticCache):
    def __init__(
        self, device: Device, shape: CacheShape, limits: Limits, kernel: Callable[..., Tensor]
    ) -> None:
        super().__init__(
            device, shape, limits, *stored_kv(shape.heads, shape.head_size, shape.dtype.itemsize)
        )
        self._kernel = kernel

    def _plan(self, batch: Batch, rows: int) -> list[Ints]:
        """The kernel's kv_lens, page_indices, cu_q_lens and num_seqs."""
        chunks, most = len(batch.positions), self._limits.sequences
        pages = np.zeros((most, -(-self._limits.context // batch.block_size)), np.int32)
        for own, table in zip(pages, np.split(batch.tables, batch.table_starts[1:-1]), strict=False):
            own[: len(table)] = table
        return [
            padded(batch.positions + np.diff(batch.row_starts), most),
            pages,
            padded(batch.row_starts, most + 1, batch.row_starts[-1]),
            np.array([chunks], np.int32),
        ]

    def _attend(self, q: Tensor, attention: Attention, positions: Tensor, *plan: Tensor) -> Tensor:
        return self._device.program(self._call)(q, self.layers[attention.layer], attention.window, *plan)

    def _call(self, q: Tensor, layer: Tensor, window: int | None, *plan: Tensor) -> Tensor:
        pages, scale = layer.unflatten(0, (-1, self._shape.block_size)), self._shape.head_size**-0.5
        out = self._kernel(
            q.flatten(1, 2).to(layer.dtype), pages, *plan, sm_scale=scale, sliding_window=window
        )
        return torch.unflatten(out, 1, q.shape[1:3])
