"""The KV cache on a GPU, in the layout of static/cache.py, and the launches of the attention kernels."""

from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from kvbaton.engine.kernels.cuda.attention import attend_kernel, index_scores_kernel, merge_kernel
from kvbaton.engine.kernels.cuda.device import CudaDevice
from kvbaton.engine.kernels.cuda.fused import PROGRAM_ELEMENTS, rotate_and_store_kernel
from kvbaton.engine.kernels.cuda.states import CudaStates
from kvbaton.engine.kernels.specs import (
    AttentionSpec,
    CachedVector,
    CacheShape,
    ConvolutionSpec,
    PageShape,
    RecurrenceSpec,
    StepLimits,
)
from kvbaton.engine.kernels.static.cache import DeviceBatch, clamp_finite, describe_step, for_table
from kvbaton.engine.kernels.static.device import padded
from kvbaton.engine.kernels.torch_ops import layers_of_pool, rotate, vector_to_store
from kvbaton.engine.step import ForwardBatch, Ints

MAX_SPLITS = 32
LATENT_GROUP = 16  # the heads of latent attention that one program takes


def graph_sizes(limits: StepLimits) -> list[int]:
    """The decode batch sizes for which a CUDA graph is captured."""
    largest = min(limits.sequences, limits.rows, 512)
    return sorted({min(size, largest) for size in (1, 2, 4, 8, *range(16, largest + 16, 16))})


def is_decode_only(batch: DeviceBatch) -> bool:
    return len(batch.tensors[3]) == len(batch.tokens)


def _padded_chunks(batch: ForwardBatch) -> int:
    assert isinstance(batch, DeviceBatch)
    return len(batch.tokens if is_decode_only(batch) else batch.start_positions)


def _padded_size(size: int) -> int:
    return max(int(triton.next_power_of_2(size)), 16)


def _tile_queries(page: PageShape) -> int:
    """Of a prefill. Wide heads have fewer, so that a tile fits in shared memory."""
    return max(min(64, 16384 // _padded_size(page.head_size)), _padded_size(page.queries_per_kv))


def _tile_rows(page: PageShape) -> int:
    return 1 if page.planes == 1 else _tile_queries(page) // page.queries_per_kv


class _TableStep(NamedTuple):
    """A step's tensors for one block table, and the shape of that table's pages."""

    positions: Tensor
    slots: Tensor
    decodes: Tensor  # these two are tiles
    prefills: Tensor
    block_tables: Tensor
    page: PageShape


class CudaKvCache:
    def __init__(self, device: CudaDevice, shape: CacheShape, limits: StepLimits) -> None:
        self._device, self.shape, self._graph_sizes = device, shape, graph_sizes(limits)
        self._is_fp8 = shape.dtype.itemsize == 1
        stored = torch.uint8 if self._is_fp8 else shape.dtype
        self._layers = layers_of_pool(shape, shape.slots + 1, partial(device.zeros, dtype=stored))
        # All steps share one buffer, because a CUDA graph reads the addresses that it was captured with.
        max_table_entries = limits.sequences * -(-limits.max_model_len // shape.block_size)
        for_each_table = 5 * limits.rows + 20 + max_table_entries
        self._metadata = device.zeros(2 * limits.rows + shape.tables * for_each_table, dtype=torch.int32)
        if shape.state:
            self._states = CudaStates(device, shape, limits, self._layers[0])
        device.wait()

    def prepare(self, batch: ForwardBatch) -> DeviceBatch:
        """A table's metadata is its decode tiles and prefill tiles. The last tensor is the block tables."""
        if self.shape.state:
            self._states.prepare(batch)
        lengths, rows = np.diff(batch.row_starts), len(batch.tokens)
        decodes = batch.tiles(lengths == 1, 1)
        prefills = {
            height: batch.tiles(lengths > 1, height) for height in set(map(_tile_rows, self.shape.pages))
        }
        for tiles in (decodes, *prefills.values()):
            tiles[:, 0] = batch.table_starts[tiles[:, 0]]
        if len(decodes) == len(lengths):
            rows = next((size for size in self._graph_sizes if size >= rows), rows)
            decodes = padded(decodes, rows)

        def tiles_in(table: int) -> list[Ints]:
            offset = np.array([table * batch.block_tables.shape[1], 0, 0, 0], np.int32)
            # A chunk's last tile has the longest context, so it starts first.
            return [decodes + offset, prefills[_tile_rows(self.shape.pages[table])][::-1] + offset]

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
        a, step, size = (
            attention,
            self._step(batch, attention.table),
            self.shape.pages[attention.table].head_size,
        )
        layer, q = self._layers[a.table][a.layer], self._rotate_and_store(qkv, a, step)
        sinks = None if a.sinks is None else self._device.constant_on_device(a.sinks)
        group = step.page.queries_per_kv
        return self._attend(
            q, layer, step, a.head_starts, group, a.window or len(a.cos_sin), size**-0.5, sinks
        )

    def store_vector(self, x: Tensor, vector: CachedVector, batch: ForwardBatch) -> None:
        v, step, on_device = vector, self._step(batch, vector.table), self._device.constant_on_device
        norm = on_device(v.norm.weight), None if v.bias is None else on_device(v.bias), v.norm.eps
        new = clamp_finite(vector_to_store(x, self._cos_sin(v, step), *norm), self.shape.dtype)
        stored = self._stored(v)
        stored.index_copy_(0, step.slots.long(), new.view(stored.dtype))

    def select_tokens(
        self, q: Tensor, weights: Tensor, key: CachedVector, top_k: int, batch: ForwardBatch
    ) -> Tensor:
        """The best come first, so that a row with fewer than `top_k` positions begins with its own."""
        assert isinstance(batch, DeviceBatch)
        step, stored, heads = self._step(batch, key.table), self._stored(key), weights.shape[1]
        longest = int((batch.start_positions + np.diff(batch.row_starts)).max())
        width = max(len(key.cos_sin) if is_decode_only(batch) else longest, top_k)  # a graph's is fixed
        scores = weights.new_full((len(q), width), -torch.inf)
        q, size = self._rotated(q, heads, key, step), len(key.channels)
        sizes = self.shape.block_size, stored.stride(0), heads, size, _padded_size(heads), _padded_size(size)
        for tiles in filter(len, (step.prefills, step.decodes)):
            arguments = (
                q,
                weights,
                stored,
                scores,
                tiles,
                step.block_tables,
                width,
                *sizes,
                self._tile_keys(size),
            )
            self._device.launch(index_scores_kernel, (len(tiles), self._splits(len(tiles))), *arguments)
        return scores.topk(top_k).indices.int()

    def attend_latent(
        self,
        q: Tensor,
        q_rope: Tensor,
        latent: CachedVector,
        scale: float,
        selected: Tensor | None,
        batch: ForwardBatch,
    ) -> Tensor:
        step, heads = self._step(batch, latent.table), q_rope.shape[1] // latent.rotated
        q_rope, groups = self._rotated(q_rope, heads, latent, step), (*range(0, heads, LATENT_GROUP), heads)
        q, stored, window = q.to(q_rope.dtype), self._stored(latent), len(latent.cos_sin)
        return self._attend(q, stored, step, groups, LATENT_GROUP, window, scale, None, q_rope, selected)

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

    def read(self, slots: Ints, layers: range, heads: range, wire: Tensor, table: int = 0) -> None:
        with self._device.on_copy_stream():
            selected = self._wire_view(layers, heads, table).index_select(2, self._device.upload(slots))
            wire.view(self._layers[0].dtype).copy_(selected, non_blocking=True)

    def write(self, slots: Ints, layers: range, heads: range, wire: Tensor, table: int = 0) -> None:
        with self._device.on_copy_stream():
            self._wire_view(layers, heads, table).index_copy_(
                2, self._device.upload(slots).long(), self._device.upload(wire.view(self._layers[0].dtype))
            )

    def _wire_view(self, layers: range, heads: range, table: int) -> Tensor:
        """A view of these layers and heads in the wire layout."""
        page = self.shape.pages[table]
        whole = torch.unflatten(self._layers[table], 2, (page.heads, page.planes, -1)).permute(0, 3, 1, 2, 4)
        return whole[layers.start : layers.stop, :, :, heads.start : heads.stop]

    def _step(self, batch: ForwardBatch, table: int) -> _TableStep:
        assert isinstance(batch, DeviceBatch)
        *described, block_tables = batch.tensors
        return _TableStep._make(
            [*for_table(described, table, self.shape), block_tables, self.shape.pages[table]]
        )

    def _tile_keys(self, size: int) -> int:
        """Few enough for two software pipeline stages to fit in shared memory."""
        return min(max(8192 // (_padded_size(size) * max(self.shape.dtype.itemsize, 2)), 16), 64)

    def _splits(self, programs: int) -> int:
        return min(-(-4 * self._device.num_sms // programs), MAX_SPLITS)

    def _attend(
        self,
        q: Tensor,
        layer: Tensor,
        step: _TableStep,
        head_starts: tuple[int, ...],
        group: int,
        window: int,
        scale: float,
        sinks: Tensor | None,
        q_rope: Tensor | None = None,
        selected: Tensor | None = None,
    ) -> Tensor:
        """`group` is the most heads between two of `head_starts`."""
        device, out, heads, groups = self._device, torch.empty_like(q), head_starts[-1], len(head_starts) - 1
        size, rope_size = q.shape[1] // heads, 0 if q_rope is None else q_rope.shape[1] // heads
        starts, for_one_row = device.constant_on_device(_as_tensor(head_starts)), _padded_size(group)

        def launch(tiles: Tensor, into: Tensor, splits: int, queries: int) -> None:
            device.launch(
                attend_kernel,
                (len(tiles), groups, splits),
                *(q, layer, into, tiles, step.block_tables, starts, sinks, q_rope, selected, window, scale),
                *(rope_size, _padded_size(rope_size), 0 if selected is None else selected.shape[1]),
                *(self.shape.block_size, layer.stride(0), heads, size, _padded_size(size), group, queries),
                *(self._tile_keys(size), into is not out),
                **({"num_stages": 1} if size > 256 else {}),  # more would not fit in shared memory
            )

        if len(step.prefills):
            launch(step.prefills, out, 1, _tile_queries(step.page) if q_rope is None else for_one_row)
        if len(decodes := step.decodes):
            splits = self._splits(len(decodes) * groups)
            parts = q.new_empty(len(decodes), heads, splits, size + 1, dtype=torch.float32)
            launch(decodes, parts, splits, for_one_row)
            arguments = parts, out, decodes, splits, heads, size, _padded_size(size), MAX_SPLITS
            device.launch(merge_kernel, (len(decodes), heads), *arguments)
        return out

    def _stored(self, vector: CachedVector) -> Tensor:
        return self._layers[vector.table][vector.layer, :, vector.channels.start : vector.channels.stop]

    def _cos_sin(self, vector: CachedVector, step: _TableStep) -> Tensor:
        return self._device.constant_on_device(vector.cos_sin).index_select(0, step.positions)

    def _rotated(self, q: Tensor, heads: int, vector: CachedVector, step: _TableStep) -> Tensor:
        rotated = rotate(torch.unflatten(q, 1, (heads, -1)), self._cos_sin(vector, step)).flatten(1)
        return clamp_finite(rotated, self._query_dtype(q))

    def _query_dtype(self, q: Tensor) -> torch.dtype:
        return q.dtype if self._is_fp8 else self.shape.dtype

    def _rotate_and_store(self, qkv: Tensor, a: AttentionSpec, step: _TableStep) -> Tensor:
        page, on_device, layer = (
            self.shape.pages[a.table],
            self._device.constant_on_device,
            self._layers[a.table][a.layer],
        )
        dtype, half = self._query_dtype(qkv), _padded_size(page.head_size) // 2
        q = qkv.new_empty(len(qkv), a.head_starts[-1] * page.head_size, dtype=dtype)
        norms = [on_device(norm.weight if norm else a.cos_sin) for norm in (a.q_norm, a.k_norm)]
        heads = PROGRAM_ELEMENTS // 8 // half
        self._device.launch(
            rotate_and_store_kernel,
            (triton.cdiv(qkv.numel() // page.head_size, heads),),
            *(qkv, q, layer, on_device(a.cos_sin), step.positions, step.slots, *norms, len(qkv)),
            *(a.q_norm.eps if a.q_norm else 0.0, torch.finfo(dtype).max, torch.finfo(self.shape.dtype).max),
            *(a.head_starts[-1], page.heads if a.stores else 0, layer.stride(0), page.head_size, half, heads),
            *(bool(a.q_norm), a.v_norm),
        )
        return q


@cache
def _as_tensor(head_starts: tuple[int, ...]) -> Tensor:
    return torch.tensor(head_starts, dtype=torch.int32)
