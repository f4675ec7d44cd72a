"""A KV cache with one tensor for each layer, updated in place. Subclasses supply the attention.

A layer is [slot, (K, V) of each head, channel]. Padding rows write to an extra block at the end.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from typing import Any, NoReturn

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.config import Feature
from kvbaton.engine.kernels.specs import (
    AttentionSpec,
    CacheShape,
    ConvolutionSpec,
    RecurrenceSpec,
    StepLimits,
)
from kvbaton.engine.kernels.static.device import TorchDevice, bucket_of, buckets, padded
from kvbaton.engine.kernels.static.recurrent import Pass, StaticRecurrence
from kvbaton.engine.kernels.static.state_pages import StatePages
from kvbaton.engine.kernels.torch_ops import rotate
from kvbaton.engine.step import ForwardBatch, Ints

COPY_TOKENS = 128  # tokens that a transfer copies at a time


@dataclass(frozen=True, slots=True)
class DeviceBatch(ForwardBatch):
    """A batch with its attention metadata on the device. `tokens` is padded to a bucket."""

    tensors: tuple[Tensor, ...]  # as `describe_step` lists them
    passes: Sequence[Pass]  # of each recurrent layer

    @classmethod
    def of(
        cls, batch: ForwardBatch, rows: int, tensors: tuple[Tensor, ...], passes: Sequence[Pass] = ()
    ) -> "DeviceBatch":
        b, tokens = batch, padded(batch.tokens, rows)
        return cls(
            tokens,
            b.row_starts,
            b.start_positions,
            b.table_starts,
            b.block_tables,
            b.block_size,
            tensors,
            passes,
            states=b.states,
        )


def adapters_on_device(batch: ForwardBatch) -> Tensor:
    assert isinstance(batch, DeviceBatch)
    return batch.tensors[0]


def describe_step(
    batch: ForwardBatch, rows: int, shape: CacheShape, metadata: Callable[[int], list[Ints]]
) -> list[Ints]:
    """Each row's adapter and position. Then, for each block table, each row's slot and that table's metadata.

    A padding row has position 0 and the first slot past the cache's own.
    """
    chunk = np.repeat(np.arange(len(batch.start_positions), dtype=np.int32), np.diff(batch.row_starts))
    positions = batch.start_positions[chunk] + np.arange(len(chunk)) - batch.row_starts[chunk]
    arrays = [padded(batch.row_adapters(), rows), padded(positions, rows)]
    for table in range(shape.tables):
        arrays += [padded(slots_at(batch, table, chunk, positions), rows, shape.slots), *metadata(table)]
    return [array.astype(np.int32, copy=False) for array in arrays]


def for_table(described: Sequence[Tensor], table: int, shape: CacheShape) -> list[Tensor]:
    """From what `describe_step` listed: the positions, and one block table's slots and metadata."""
    _, positions, *rest = described
    each = len(rest) // shape.tables
    return [positions, *rest[table * each : (table + 1) * each]]


def slots_at(batch: ForwardBatch, table: int, chunk: Ints, positions: Ints) -> Ints:
    index, offset = np.divmod(positions, batch.block_size)
    slots: Ints = batch.block_tables[table, batch.table_starts[chunk] + index] * batch.block_size + offset
    return slots


class StaticKvCache(ABC):
    def __init__(
        self, device: TorchDevice, shape: CacheShape, limits: StepLimits, heads: int, width: int
    ) -> None:
        """It stores `heads` heads of `width` channels, which may be padded beyond those in `shape`."""
        if not shape.has_one_shape:
            raise lacks("KV of several shapes")
        self._device, self.shape, self._page, self._limits = device, shape, shape.pages[0], limits
        self._buckets = buckets(limits.rows)
        # An in-place update invalidates the layer's old tensor, which a transfer may be about to read.
        self.lock = threading.RLock()
        self.layers = [
            device.zeros(shape.slots + shape.block_size, 2 * heads, width, dtype=shape.dtype)
            for _ in range(self._page.layers)
        ]
        padding_slot, one = np.array([shape.slots], np.int32), range(1)
        wire = torch.zeros(1, 2, 1, 1, self._page.head_size, dtype=shape.dtype)
        self.write(padding_slot, one, one, wire)  # compiles both now, so that no transfer has to
        self.read(padding_slot, one, one, wire)
        if shape.state:
            self._recurrence = StaticRecurrence(device, StatePages(device, shape, self.layers, self.lock))

    @abstractmethod
    def _metadata(self, batch: ForwardBatch, rows: int, table: int) -> list[Ints]:
        """The attention metadata that `_attend` needs for a step, in shapes that depend only on `rows`."""

    @abstractmethod
    def _attend(self, q: Tensor, attention: AttentionSpec, positions: Tensor, *metadata: Tensor) -> Tensor:
        """Both `q` and the result are [rows, KV head, query head within that KV head, channel]."""

    def prepare(self, batch: ForwardBatch) -> DeviceBatch:
        rows = bucket_of(len(batch.tokens), self._buckets)
        arrays = describe_step(batch, rows, self.shape, partial(self._metadata, batch, rows))
        passes = self._recurrence.plan(batch, rows) if self.shape.state else ()
        return DeviceBatch.of(batch, rows, tuple(map(self._device.upload, arrays)), passes)

    def attend(self, qkv: Tensor, attention: AttentionSpec, batch: ForwardBatch) -> Tensor:
        assert isinstance(batch, DeviceBatch)
        a, device = attention, self._device
        positions, slots, *metadata = for_table(batch.tensors, a.table, self.shape)
        group_index, ungroup_index = map(
            device.constant_on_device, grouping_indices(a.head_starts, self.layers[0].shape[1] // 2)
        )
        q_norm, k_norm = (
            device.constant_on_device(norm.weight) if norm else None for norm in (a.q_norm, a.k_norm)
        )
        cos_sin = device.constant_on_device(a.cos_sin)
        eps = a.q_norm.eps if a.q_norm else 0
        for_queries = positions, cos_sin, group_index, self.layers[0].shape[2], q_norm, eps
        with self.lock:
            if a.stores:
                self.layers[a.layer], q = device.jit(_rotate_and_store, 1)(
                    self.layers[a.layer], qkv, slots, self._page.heads, k_norm, a.v_norm, *for_queries
                )
            else:
                q = device.jit(_queries)(qkv, *for_queries)
            attended = self._attend(q, a, positions, *metadata)
        return device.jit(_ungroup)(attended, ungroup_index, self._page.head_size)

    def store_vector(self, *_: object) -> NoReturn:
        raise lacks("latent attention")

    select_tokens = attend_latent = store_vector

    def recur(
        self, qkvz: Tensor, scalars: Tensor, recurrence: RecurrenceSpec, batch: ForwardBatch
    ) -> tuple[Tensor, Tensor]:
        assert isinstance(batch, DeviceBatch)
        return self._recurrence.recur(qkvz, scalars, recurrence, batch.passes)

    def convolve(self, bcx: Tensor, convolution: ConvolutionSpec, batch: ForwardBatch) -> Tensor:
        assert isinstance(batch, DeviceBatch)
        return self._recurrence.convolve(bcx, convolution, batch.passes)

    def read_state(self, slots: Ints, layers: range, wire: Tensor) -> None:
        self._recurrence.pages.read(slots, layers, wire)

    def write_state(self, slots: Ints, layers: range, wire: Tensor) -> None:
        self._recurrence.pages.write(slots, layers, wire)

    def read(self, slots: Ints, layers: range, heads: range, wire: Tensor, table: int = 0) -> None:
        """One program copies every layer and head, whichever are wanted, so that no transfer compiles."""
        for tokens, device_slots in self._slot_batches(slots):
            with self.lock:
                whole = self._device.jit(_read)(device_slots, *self.layers)
            into, wanted = wire[:, :, tokens], whole.cpu()[layers.start : layers.stop]
            into.copy_(wanted[:, :, : into.shape[2], heads.start : heads.stop, : into.shape[-1]])

    def write(self, slots: Ints, layers: range, heads: range, wire: Tensor, table: int = 0) -> None:
        """A layer at a time, because XLA's CPU device makes a float32 copy of all that a program updates."""
        device, (_, stored, width) = self._device, self.layers[0].shape
        wanted = device.upload(np.isin(np.arange(stored) // 2, heads))
        for tokens, device_slots in self._slot_batches(slots):
            part, values = wire[:, :, tokens], wire.new_zeros(len(layers), COPY_TOKENS, stored // 2, 2, width)
            into = values[:, : part.shape[2], heads.start : heads.stop]
            into[..., : part.shape[-1]] = part.permute(0, 2, 3, 1, 4)
            for index, new in zip(layers, map(device.upload, values.flatten(2, 3)), strict=True):
                with self.lock:
                    self.layers[index] = device.jit(_write, 1)(self.layers[index], device_slots, new, wanted)
        device.wait()

    def _slot_batches(self, slots: Ints) -> Iterator[tuple[slice, Tensor]]:
        for start in range(0, len(slots), COPY_TOKENS):
            tokens = slice(start, start + COPY_TOKENS)
            yield tokens, self._device.upload(padded(slots[tokens], COPY_TOKENS, self.shape.slots))


def lacks(feature: Feature) -> KvbatonError:
    """Start-up refuses a served model sooner, by its `Capabilities`. A draft model is refused by this."""
    return KvbatonError(f"The model has {feature}, which this back end lacks. Pass --device cpu or cuda.")


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return x if weight is None else x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def clamp_finite(x: Tensor, dtype: torch.dtype) -> Tensor:
    limit = torch.finfo(dtype).max
    return torch.where(x.isnan(), 0, x.clamp(-limit, limit)).to(dtype)


@cache
def grouping_indices(head_starts: tuple[int, ...], stored_heads: int) -> tuple[Tensor, Tensor]:
    """Indices that pad the query heads to an equal number for each stored KV head, and that undo this."""
    groups = [range(start, stop) for start, stop in pairwise(head_starts)]
    size = max(map(len, groups))
    group_index = torch.zeros(stored_heads, size, dtype=torch.int32)
    for head, group in enumerate(groups):
        group_index[head, : len(group)] = torch.tensor(group)
    ungroup_index = [head * size + i for head, group in enumerate(groups) for i in range(len(group))]
    return group_index, torch.tensor(ungroup_index, dtype=torch.int32)


def _queries(
    q: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    group_index: Tensor,
    width: int,
    norm: Tensor | None,
    eps: float,
) -> Tensor:
    size = 2 * cos_sin.shape[-1]
    by_head = rms_norm(q.float().unflatten(1, (-1, size)), norm, eps)
    rotated = F.pad(rotate(by_head, cos_sin.index_select(0, positions)), (0, width - size))
    return torch.unflatten(rotated.index_select(1, group_index.flatten()), 1, group_index.shape)


def _rotate_and_store(
    layer: Tensor,
    qkv: Tensor,
    slots: Tensor,
    heads: int,
    k_norm: Tensor | None,
    v_norm: bool,
    *for_queries: Any,
) -> tuple[Tensor, Tensor]:
    positions, cos_sin, _, width, _, eps = for_queries
    size = 2 * cos_sin.shape[-1]
    q, k, v = qkv.float().split([qkv.shape[1] - 2 * heads * size, heads * size, heads * size], dim=1)
    k = rotate(rms_norm(k.unflatten(1, (heads, size)), k_norm, eps), cos_sin.index_select(0, positions))
    v = rms_norm(v.unflatten(1, (heads, size)), v.new_ones(size) if v_norm else None, eps)
    kv = clamp_finite(torch.stack([k, v], 2).flatten(1, 2), layer.dtype)
    layer.index_put_((slots,), F.pad(kv, (0, width - size, 0, layer.shape[1] - 2 * heads)))
    return layer, _queries(q, *for_queries)


def _ungroup(attended: Tensor, ungroup_index: Tensor, head_size: int) -> Tensor:
    return attended.flatten(1, 2).index_select(1, ungroup_index)[:, :, :head_size].flatten(1).float()


def _read(slots: Tensor, *layers: Tensor) -> Tensor:
    selected = torch.stack([layer.index_select(0, slots) for layer in layers])
    return torch.unflatten(selected, 2, (-1, 2)).permute(0, 3, 1, 2, 4)


def _write(layer: Tensor, slots: Tensor, new: Tensor, wanted: Tensor) -> Tensor:
    return layer.index_put_((slots,), torch.where(wanted[:, None], new, layer.index_select(0, slots)))
