"""A KV pool as one tensor for each layer, which is updated in place. Attention is a subclass's.

A layer is [slot, K and V of each head in turn, channel]. Padding goes to a spare block at the end.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvbaton.engine.kernels.interface import Attention, CacheShape, Limits
from kvbaton.engine.kernels.static.device import Device, bucket_of, buckets, padded
from kvbaton.engine.step import Batch, Ints

PIECE = 64  # tokens that a transfer copies at a time


@dataclass(frozen=True, slots=True)
class DeviceBatch(Batch):
    """`tokens` is padded to a bucket."""

    tensors: tuple[Tensor, ...]  # each row's position and slot, then whatever its attention needs

    @classmethod
    def of(cls, batch: Batch, rows: int, tensors: tuple[Tensor, ...]) -> "DeviceBatch":
        b, tokens = batch, padded(batch.tokens, rows)
        return cls(tokens, b.row_starts, b.positions, b.table_starts, b.tables, b.block_size, tensors)


def places(batch: Batch, rows: int, spare: int) -> Ints:
    """[(position, slot), rows]. A row of padding is at position 0, in the spare slot."""
    chunk = np.repeat(np.arange(len(batch.positions), dtype=np.int32), np.diff(batch.row_starts))
    positions = batch.positions[chunk] + np.arange(len(chunk)) - batch.row_starts[chunk]
    slots = slots_at(batch, chunk, positions)
    return np.stack([padded(positions, rows), padded(slots, rows, spare)]).astype(np.int32)


def slots_at(batch: Batch, chunk: Ints, positions: Ints) -> Ints:
    index, offset = np.divmod(positions, batch.block_size)
    slots: Ints = batch.tables[batch.table_starts[chunk] + index] * batch.block_size + offset
    return slots


class StaticCache(ABC):
    def __init__(self, device: Device, shape: CacheShape, limits: Limits, heads: int, width: int) -> None:
        """It stores `heads` heads of `width` channels, which may be more than the shape's."""
        self._device, self._shape, self._limits = device, shape, limits
        self._buckets = buckets(limits.rows)
        self.lock = threading.RLock()  # an update uses up the tensor that a transfer is about to read
        self.layers = [
            device.zeros(shape.slots + shape.block_size, 2 * heads, width, dtype=shape.dtype)
            for _ in range(shape.layers)
        ]
        spare, one = np.array([shape.slots], np.int32), range(1)
        wire = torch.zeros(1, 2, 1, 1, shape.head_size, dtype=shape.dtype)
        self.write(spare, one, one, wire)  # so that no transfer waits for a compiler
        self.read(spare, one, one, wire)

    @abstractmethod
    def _plan(self, batch: Batch, rows: int) -> list[Ints]:
        """What `_attend` needs to know of a step, in shapes that follow from `rows`."""

    @abstractmethod
    def _attend(self, q: Tensor, attention: Attention, positions: Tensor, *plan: Tensor) -> Tensor:
        """Both `q` and the result are [rows, KV head, query head among its own, channel]."""

    def prepare(self, batch: Batch) -> DeviceBatch:
        rows = bucket_of(len(batch.tokens), self._buckets)
        arrays = [*places(batch, rows, self._shape.slots), *self._plan(batch, rows)]
        return DeviceBatch.of(batch, rows, tuple(map(self._device.upload, arrays)))

    def attend(self, qkv: Tensor, attention: Attention, batch: Batch) -> Tensor:
        assert isinstance(batch, DeviceBatch)
        a, device, (positions, slots, *plan) = attention, self._device, batch.tensors
        spread, gather = map(device.resident, _grouping(a.head_starts, self.layers[0].shape[1] // 2))
        q_norm, k_norm = (device.resident(norm.weight) if norm else None for norm in (a.q_norm, a.k_norm))
        rotation, eps, heads = device.resident(a.rotation), a.q_norm.eps if a.q_norm else 0, self._shape.heads
        with self.lock:
            self.layers[a.layer], q = device.program(_rotate_and_store, 1)(
                self.layers[a.layer], qkv, positions, slots, rotation, spread, heads, q_norm, k_norm, eps
            )
            attended = self._attend(q, a, positions, *plan)
        return device.program(_ungroup)(attended, gather, self._shape.head_size)

    def read(self, slots: Ints, layers: range, heads: range, wire: Tensor) -> None:
        for tokens, piece in self._pieces(slots):
            with self.lock:
                parts = [self._device.program(_read)(self.layers[layer], piece) for layer in layers]
            for into, part in zip(wire[:, :, tokens], parts, strict=True):
                into.copy_(part.cpu()[:, : into.shape[1], heads.start : heads.stop, : into.shape[-1]])

    def write(self, slots: Ints, layers: range, heads: range, wire: Tensor) -> None:
        device, (_, stored, width) = self._device, self.layers[0].shape
        chosen = device.upload(np.isin(np.arange(stored) // 2, heads))
        for tokens, piece in self._pieces(slots):
            some = wire[:, :, tokens]
            margins = (0, width - some.shape[-1], heads.start, stored // 2 - heads.stop)
            whole = F.pad(some, (*margins, 0, PIECE - some.shape[2])).permute(0, 2, 3, 1, 4).flatten(2, 3)
            for layer, values in zip(layers, map(device.upload, whole), strict=True):
                with self.lock:
                    self.layers[layer] = device.program(_write, 1)(self.layers[layer], piece, values, chosen)
        device.wait()

    def _pieces(self, slots: Ints) -> Iterator[tuple[slice, Tensor]]:
        for start in range(0, len(slots), PIECE):
            tokens = slice(start, start + PIECE)
            yield tokens, self._device.upload(padded(slots[tokens], PIECE, self._shape.slots))


def normalise(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return x if weight is None else x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def finite(x: Tensor, dtype: torch.dtype) -> Tensor:
    limit = torch.finfo(dtype).max
    return torch.where(x.isnan(), 0, x.clamp(-limit, limit)).to(dtype)


@cache
def _grouping(head_starts: tuple[int, ...], stored_heads: int) -> tuple[Tensor, Tensor]:
    """Gives every stored KV head equally many query heads: which those are, and the way back."""
    groups = [range(start, stop) for start, stop in pairwise(head_starts)]
    size = max(map(len, groups))
    spread = torch.zeros(stored_heads, size, dtype=torch.int32)
    for head, group in enumerate(groups):
        spread[head, : len(group)] = torch.tensor(group)
    gather = [head * size + member for head, group in enumerate(groups) for member in range(len(group))]
    return spread, torch.tensor(gather, dtype=torch.int32)


def _rotate_and_store(
    layer: Tensor,
    qkv: Tensor,
    positions: Tensor,
    slots: Tensor,
    rotation: Tensor,
    spread: Tensor,
    heads: int,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    cos, sin = rotation.index_select(0, positions)[:, None].unbind(2)

    def rotate(x: Tensor) -> Tensor:
        low, high = x.chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

    size, (_, stored, width) = 2 * rotation.shape[-1], layer.shape
    by_head = qkv.float().unflatten(1, (-1, size))
    q, k, v = by_head.split([by_head.shape[1] - 2 * heads, heads, heads], dim=1)
    kv = finite(torch.stack([rotate(normalise(k, k_norm, eps)), v], 2).flatten(1, 2), layer.dtype)
    layer.index_put_((slots,), F.pad(kv, (0, width - size, 0, stored - 2 * heads)))
    q = F.pad(rotate(normalise(q, q_norm, eps)), (0, width - size))
    return layer, q.index_select(1, spread.flatten()).unflatten(1, spread.shape)


def _ungroup(attended: Tensor, gather: Tensor, head_size: int) -> Tensor:
    return attended.flatten(1, 2).index_select(1, gather)[:, :, :head_size].flatten(1).float()


def _read(layer: Tensor, slots: Tensor) -> Tensor:
    return torch.unflatten(layer.index_select(0, slots), 1, (-1, 2)).permute(2, 0, 1, 3)


def _write(layer: Tensor, slots: Tensor, values: Tensor, chosen: Tensor) -> Tensor:
    return layer.index_put_((slots,), torch.where(chosen[:, None], values, layer.index_select(0, slots)))
