"""The KV pool on a card, in the static cache's layout, and the launches of attention over it."""

from functools import cache

import numpy as np
import torch
import triton
from torch import Tensor

from kvbaton.engine.kernels.cuda.attention import attend_kernel, merge_kernel
from kvbaton.engine.kernels.cuda.device import CudaDevice
from kvbaton.engine.kernels.cuda.fused import ELEMENTS, rotate_and_store_kernel
from kvbaton.engine.kernels.interface import Attention, CacheShape, Limits
from kvbaton.engine.kernels.static.cache import DeviceBatch, places
from kvbaton.engine.kernels.static.device import padded
from kvbaton.engine.step import Batch, Ints

MOST_SPLITS = 32


def graph_sizes(limits: Limits) -> list[int]:
    """The numbers of streams for which a step is recorded."""
    most = min(limits.sequences, limits.rows, 512)
    return sorted({min(size, most) for size in (1, 2, 4, 8, *range(16, most + 16, 16))})


def streams_only(batch: DeviceBatch) -> bool:
    return len(batch.tensors[2]) == len(batch.tokens)


class CudaCache:
    def __init__(self, card: CudaDevice, shape: CacheShape, limits: Limits) -> None:
        self._card, self._shape, self._sizes = card, shape, graph_sizes(limits)
        self._data = card.zeros(
            shape.layers, shape.slots + 1, 2 * shape.heads, shape.head_size, dtype=shape.dtype
        )
        self._width = max(triton.next_power_of_2(shape.head_size), 16)
        self._keys = min(max(8192 // (self._width * shape.dtype.itemsize), 16), 64)  # so two stages fit
        self._queries = max(64, triton.next_power_of_2(shape.group))  # in a prompt's tile
        # One buffer for all steps, since a graph reads where it was recorded.
        tables = limits.sequences * -(-limits.context // shape.block_size)
        self._plan = card.zeros(6 * limits.rows + 16 + tables, dtype=torch.int32)
        card.wait()

    def prepare(self, batch: Batch) -> DeviceBatch:
        """Its tensors are the positions, the slots, the streams' tiles, the prompts' and the block tables."""
        lengths, rows = np.diff(batch.row_starts), len(batch.tokens)
        streams, prompts = (
            batch.tiles(lengths == 1, 1),
            batch.tiles(lengths > 1, self._queries // self._shape.group),
        )
        for tiles in (streams, prompts):
            tiles[:, 0] = batch.table_starts[tiles[:, 0]]
        if not len(prompts):
            rows = next((size for size in self._sizes if size >= rows), rows)
            streams = padded(streams, rows)
        parts = [
            *places(batch, rows, self._shape.slots),
            streams,
            prompts[::-1],
            batch.tables,
        ]  # longest first
        # Each starts on 16 bytes, or Triton would compile its kernels again for the odd address.
        starts = np.cumsum([0, *(part.size + -part.size % 4 for part in parts)])
        whole = np.zeros(starts[-1], np.int32)
        for start, part in zip(starts, parts, strict=False):
            whole[start : start + part.size] = part.ravel()
        self._plan[: len(whole)].copy_(self._card.upload(whole))
        views = [
            self._plan[s : s + part.size].view(part.shape)
            for s, part in zip(starts, parts[:-1], strict=False)
        ]
        return DeviceBatch.of(batch, rows, (*views, self._plan[starts[-2] :]))

    def attend(self, qkv: Tensor, attention: Attention, batch: Batch) -> Tensor:
        assert isinstance(batch, DeviceBatch)
        a, shape, (positions, slots, streams, prompts, tables) = attention, self._shape, batch.tensors
        layer, heads, size = self._data[a.layer], a.head_starts[-1], shape.head_size
        q = self._rotate_and_store(qkv, a, positions, slots)
        out = torch.empty_like(q)
        head_starts, window = self._card.resident(_as_tensor(a.head_starts)), a.window or len(a.rotation)
        sizes = (shape.block_size, heads, shape.heads, size, self._width, shape.group)

        def launch(tiles: Tensor, into: Tensor, splits: int, queries: int) -> None:
            attend_kernel[(len(tiles), shape.heads, splits)](
                q,
                layer,
                into,
                tiles,
                tables,
                head_starts,
                window,
                *sizes,
                queries,
                self._keys,
                into is not out,
            )

        if len(prompts):
            launch(prompts, out, 1, self._queries)
        if len(streams):
            splits = min(-(-4 * self._card.processors // (len(streams) * shape.heads)), MOST_SPLITS)
            parts = q.new_empty(len(streams), heads, splits, size + 1, dtype=torch.float32)
            launch(streams, parts, splits, max(16, triton.next_power_of_2(shape.group)))
            merge_kernel[(len(streams), heads)](
                parts, out, streams, splits, heads, size, self._width, MOST_SPLITS
            )
        return out

    def read(self, slots: Ints, layers: range, heads: range, wire: Tensor) -> None:
        staged = self._card.pinned(wire)
        with self._card.beside_the_steps():
            chosen = self._part(layers, heads).index_select(2, self._card.upload(slots))
            staged.copy_(chosen, non_blocking=True)
        wire.copy_(staged)

    def write(self, slots: Ints, layers: range, heads: range, wire: Tensor) -> None:
        with self._card.beside_the_steps():
            self._part(layers, heads).index_copy_(2, self._card.upload(slots).long(), self._card.upload(wire))

    def _part(self, layers: range, heads: range) -> Tensor:
        """In the wire layout."""
        whole = torch.unflatten(self._data, 2, (-1, 2)).permute(0, 3, 1, 2, 4)
        return whole[layers.start : layers.stop, :, :, heads.start : heads.stop]

    def _rotate_and_store(self, qkv: Tensor, a: Attention, positions: Tensor, slots: Tensor) -> Tensor:
        shape, resident, half = self._shape, self._card.resident, self._width // 2
        q = qkv.new_empty(len(qkv), a.head_starts[-1] * shape.head_size, dtype=shape.dtype)
        norms = [resident(norm.weight if norm else a.rotation) for norm in (a.q_norm, a.k_norm)]
        heads = ELEMENTS // 8 // half
        rotate_and_store_kernel[(triton.cdiv(qkv.numel() // shape.head_size, heads),)](
            *(qkv, q, self._data[a.layer], resident(a.rotation), positions, slots, *norms, len(qkv)),
            *(a.q_norm.eps if a.q_norm else 0.0, torch.finfo(shape.dtype).max),
            *(a.head_starts[-1], shape.heads, shape.head_size, half, heads, bool(a.q_norm)),
        )
        return q


@cache
def _as_tensor(head_starts: tuple[int, ...]) -> Tensor:
    return torch.tensor(head_starts, dtype=torch.int32)
