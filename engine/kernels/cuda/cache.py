"""The KV cache on a GPU, in the layout of static/cache.py, and the launches of the attention kernels."""

from functools import cache

import numpy as np
import torch
import triton
from torch import Tensor

from kvbaton.engine.kernels.cuda.attention import attend_kernel, merge_kernel
from kvbaton.engine.kernels.cuda.device import CudaDevice
from kvbaton.engine.kernels.cuda.fused import PROGRAM_ELEMENTS, rotate_and_store_kernel
from kvbaton.engine.kernels.cuda.states import CudaStates
from kvbaton.engine.kernels.interface import (
    AttentionSpec,
    CacheShape,
    ConvolutionSpec,
    RecurrenceSpec,
    StepLimits,
)
from kvbaton.engine.kernels.static.cache import DeviceBatch, describe_step, for_table
from kvbaton.engine.kernels.static.device import padded
from kvbaton.engine.step import ForwardBatch, Ints

MAX_SPLITS = 32


def graph_sizes(limits: StepLimits) -> list[int]:
    """The decode batch sizes for which a CUDA graph is captured."""
    largest = min(limits.sequences, limits.rows, 512)
    return sorted({min(size, largest) for size in (1, 2, 4, 8, *range(16, largest + 16, 16))})


def is_decode_only(batch: DeviceBatch) -> bool:
    return len(batch.tensors[3]) == len(batch.tokens)


def _padded_chunks(batch: ForwardBatch) -> int:
    assert isinstance(batch, DeviceBatch)
    return len(batch.tokens if is_decode_only(batch) else batch.start_positions)


class CudaKvCache:
    def __init__(self, device: CudaDevice, shape: CacheShape, limits: StepLimits) -> None:
        self._device, self.shape, self._graph_sizes = device, shape, graph_sizes(limits)
        self._is_fp8 = shape.dtype.itemsize == 1
        stored = torch.uint8 if self._is_fp8 else shape.dtype
        self._data = device.zeros(
            shape.layers, shape.slots + 1, 2 * shape.heads, shape.head_size, dtype=stored
        )
        self._padded_size = max(triton.next_power_of_2(shape.head_size), 16)
        # Keys in a tile: few enough for two software pipeline stages to fit in shared memory.
        self._tile_keys = min(max(8192 // (self._padded_size * max(shape.dtype.itemsize, 2)), 16), 64)
        self._tile_queries = max(64, triton.next_power_of_2(shape.queries_per_kv))  # in a prefill tile
        # All steps share one buffer, because a CUDA graph reads the addresses that it was captured with.
        max_table_entries = limits.sequences * -(-limits.max_model_len // shape.block_size)
        for_each_table = 5 * limits.rows + 20 + max_table_entries
        self._metadata = device.zeros(2 * limits.rows + shape.tables * for_each_table, dtype=torch.int32)
        if shape.state:
            self._states = CudaStates(device, shape, limits, self._data)
        device.wait()

    def prepare(self, batch: ForwardBatch) -> DeviceBatch:
        """A table's metadata is its decode tiles and prefill tiles. The last tensor is the block tables."""
        if self.shape.state:
            self._states.prepare(batch)
        lengths, rows = np.diff(batch.row_starts), len(batch.tokens)
        decodes = batch.tiles(lengths == 1, 1)
        prefills = batch.tiles(lengths > 1, self._tile_queries // self.shape.queries_per_kv)
        for tiles in (decodes, prefills):
            tiles[:, 0] = batch.table_starts[tiles[:, 0]]
        if not len(prefills):
            rows = next((size for size in self._graph_sizes if size >= rows), rows)
            decodes = padded(decodes, rows)

        def tiles_in(table: int) -> list[Ints]:
            offset = np.array([table * batch.block_tables.shape[1], 0, 0, 0], np.int32)
            # A chunk's last tile has the longest context, so it starts first.
            return [decodes + offset, prefills[::-1] + offset]

        parts = [*describe_step(batch, rows, self.shape, tiles_in), batch.block_tables[: self.shape.tables]]
        # Each part is aligned to 16 bytes, or Triton would recompile its kernels for an unaligned address.
        starts = np.cumsum([0, *(part.size + -part.size % 4 for part in parts)])
        packed = np.zeros(starts[-1], np.int32)
        for start, part in zip(starts, parts, strict=False):
            packed[start : start + part.size] = part.ravel()
        self._metadata[: len(packed)].copy_(self._device.upload(packed))
        views = [
            self._metadata[s : s + part.size].view(part.shape)
            for s, part in zip(starts, parts[:-1], strict=False)
        ]
        return DeviceBatch.of(batch, rows, (*views, self._metadata[starts[-2] :]))

    def attend(self, qkv: Tensor, attention: AttentionSpec, batch: ForwardBatch) -> Tensor:
        assert isinstance(batch, DeviceBatch)
        a, shape = attention, self.shape
        *described, block_tables = batch.tensors
        positions, slots, decodes, prefills = for_table(described, a.table, shape)
        layer, heads, size = self._data[a.layer], a.head_starts[-1], shape.head_size
        q = self._rotate_and_store(qkv, a, positions, slots)
        out = torch.empty_like(q)
        head_starts = self._device.constant_on_device(_as_tensor(a.head_starts))
        window = a.window or len(a.cos_sin)
        sizes = (shape.block_size, heads, shape.heads, size, self._padded_size, shape.queries_per_kv)

        def launch(tiles: Tensor, into: Tensor, splits: int, queries: int) -> None:
            self._device.launch(
                attend_kernel,
                (len(tiles), shape.heads, splits),
                *(q, layer, into, tiles, block_tables, head_starts, window),
                *(*sizes, queries, self._tile_keys, into is not out),
            )

        if len(prefills):
            launch(prefills, out, 1, self._tile_queries)
        if len(decodes):
            splits = min(-(-4 * self._device.num_sms // (len(decodes) * shape.heads)), MAX_SPLITS)
            parts = q.new_empty(len(decodes), heads, splits, size + 1, dtype=torch.float32)
            launch(decodes, parts, splits, max(16, triton.next_power_of_2(shape.queries_per_kv)))
            arguments = parts, out, decodes, splits, heads, size, self._padded_size, MAX_SPLITS
            self._device.launch(merge_kernel, (len(decodes), heads), *arguments)
        return out

    def recur(
        self, qkvz: Tensor, scalars: Tensor, recurrence: RecurrenceSpec, batch: ForwardBatch
    ) -> tuple[Tensor, Tensor]:
        return self._states.recur(qkvz, scalars, recurrence, _padded_chunks(batch))

    def convolve(self, bcx: Tensor, convolution: ConvolutionSpec, batch: ForwardBatch) -> Tensor:
        return self._states.convolve(bcx, convolution, _padded_chunks(batch))

    def read_state(self, slots: Ints, layers: range, wire: Tensor) -> None:
        self._states.read(slots, layers, wire)

    def write_state(self, slots: Ints, layers: range, wire: Tensor) -> None:
        self._states.write(slots, layers, wire)

    def pin(self, host: Tensor) -> None:
        self._device.pin(host)

    def read(self, slots: Ints, layers: range, heads: range, wire: Tensor) -> None:
        with self._device.on_copy_stream():
            selected = self._wire_view(layers, heads).index_select(2, self._device.upload(slots))
            wire.view(self._data.dtype).copy_(selected, non_blocking=True)

    def write(self, slots: Ints, layers: range, heads: range, wire: Tensor) -> None:
        with self._device.on_copy_stream():
            self._wire_view(layers, heads).index_copy_(
                2, self._device.upload(slots).long(), self._device.upload(wire.view(self._data.dtype))
            )

    def _wire_view(self, layers: range, heads: range) -> Tensor:
        """A view of these layers and heads in the wire layout."""
        whole = torch.unflatten(self._data, 2, (-1, 2)).permute(0, 3, 1, 2, 4)
        return whole[layers.start : layers.stop, :, :, heads.start : heads.stop]

    def _rotate_and_store(self, qkv: Tensor, a: AttentionSpec, positions: Tensor, slots: Tensor) -> Tensor:
        shape, constant_on_device, half = self.shape, self._device.constant_on_device, self._padded_size // 2
        dtype = qkv.dtype if self._is_fp8 else shape.dtype
        q = qkv.new_empty(len(qkv), a.head_starts[-1] * shape.head_size, dtype=dtype)
        norms = [constant_on_device(norm.weight if norm else a.cos_sin) for norm in (a.q_norm, a.k_norm)]
        heads = PROGRAM_ELEMENTS // 8 // half
        self._device.launch(
            rotate_and_store_kernel,
            (triton.cdiv(qkv.numel() // shape.head_size, heads),),
            *(qkv, q, self._data[a.layer], constant_on_device(a.cos_sin), positions, slots, *norms, len(qkv)),
            *(a.q_norm.eps if a.q_norm else 0.0, torch.finfo(dtype).max, torch.finfo(shape.dtype).max),
            *(a.head_starts[-1], shape.heads, shape.head_size, half, heads, bool(a.q_norm)),
        )
        return q


@cache
def _as_tensor(head_starts: tuple[int, ...]) -> Tensor:
    return torch.tensor(head_starts, dtype=torch.int32)
