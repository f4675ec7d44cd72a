"""Attention on a TPU, by torch_xla's ragged paged attention kernel."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.devices.tpu import padded_kv_shape
from kvbaton.engine.kernels.specs import AttentionSpec, CacheShape, StepLimits
from kvbaton.engine.kernels.static.cache import StaticKvCache, lacks
from kvbaton.engine.kernels.static.device import TorchDevice, padded
from kvbaton.engine.step import ForwardBatch, Ints

# The kernel's own default tile is 128 pages, which wastes work on short contexts and can exceed the chip's
# vector memory (VMEM). These tiles fit the smallest, a v4's 16 MiB. No TPU has timed them.
TILE_QUERIES, TILE_KEYS, TILE_PAGES, TILE_KV_BYTES = 32, 512, 16, 2 << 20
VMEM_LIMITS = {4: 16 << 20, 5: 60 << 20, 6: 60 << 20}  # by generation. The default exceeds a v5p's VMEM.


class RaggedKvCache(StaticKvCache):
    def __init__(
        self, device: TorchDevice, shape: CacheShape, limits: StepLimits, kernel: Callable[..., Tensor]
    ) -> None:
        _, heads, head_size, *_ = shape.pages[0]
        super().__init__(device, shape, limits, *padded_kv_shape(heads, head_size, shape.dtype.itemsize))
        self._kernel = kernel

    def _metadata(self, batch: ForwardBatch, rows: int, table: int) -> list[Ints]:
        """The kernel's kv_lens, page_indices, cu_q_lens and num_seqs."""
        chunks, max_sequences = len(batch.start_positions), self._limits.sequences
        pages = np.zeros((max_sequences, -(-self._limits.max_model_len // batch.block_size)), np.int32)
        by_chunk = np.split(batch.block_tables[table], batch.table_starts[1:-1])
        for page_row, entries in zip(pages, by_chunk, strict=False):
            page_row[: len(entries)] = entries
        return [
            padded(batch.start_positions + np.diff(batch.row_starts), max_sequences),
            pages,
            padded(batch.row_starts, max_sequences + 1, batch.row_starts[-1]),
            np.array([chunks], np.int32),
        ]

    def _attend(self, q: Tensor, attention: AttentionSpec, positions: Tensor, *metadata: Tensor) -> Tensor:
        if attention.sinks is not None:
            raise lacks("attention sinks")
        return self._device.jit(self._call)(q, self.layers[attention.layer], attention.window, *metadata)

    def _call(self, q: Tensor, layer: Tensor, window: int | None, *metadata: Tensor) -> Tensor:
        pages, scale = layer.unflatten(0, (-1, self.shape.block_size)), self._page.head_size**-0.5
        block_size, page_bytes = self.shape.block_size, pages.shape[1:].numel() * layer.dtype.itemsize
        kv_lens, indices, row_starts, sequences = metadata
        tile_pages = min(TILE_PAGES, TILE_KEYS // block_size, TILE_KV_BYTES // page_bytes, indices.shape[1])
        if window:  # The kernel reads the blocks before the window too, so the padding block replaces them.
            oldest = kv_lens - (row_starts[1:] - row_starts[:-1]) + 1 - window
            ends = torch.arange(1, indices.shape[1] + 1, dtype=torch.int32, device=q.device) * block_size
            indices = indices.masked_fill(ends <= oldest[:, None], len(pages) - 1)
        # In float32 the kernel takes four KV heads at a time, and needs eight query heads with them.
        group = q.shape[2]
        if group == 1 and layer.dtype == torch.float32:
            q = q.repeat(1, 1, 2, 1)
        out = self._kernel(
            q.flatten(1, 2).to(layer.dtype),
            pages,
            *(kv_lens, indices, row_starts, sequences),
            sm_scale=scale,
            sliding_window=window,
            num_kv_pages_per_block=max(tile_pages, 1),
            num_queries_per_block=min(TILE_QUERIES, len(q)),
        )
        return torch.unflatten(out, 1, q.shape[1:3])[:, :, :group]
