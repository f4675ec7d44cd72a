"""Paged attention in plain operations, whose shapes depend on neither the contexts nor the pool.

A pass takes a few tiles of queries past one stretch of keys each, and folds the result into a running
softmax. A longer context only means more passes.
"""

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.kernels.interface import Attention, CacheShape, Limits
from kvbaton.engine.kernels.static.cache import StaticCache, slots_at
from kvbaton.engine.kernels.static.device import Device, padded
from kvbaton.engine.step import Batch, Ints

KEYS = 256  # in a stretch
STREAMS, PROMPT_ROWS = 32, 128  # the most in a pass: so many tiles of one row, or one tile of so many


class PlainCache(StaticCache):
    def __init__(self, device: Device, shape: CacheShape, limits: Limits) -> None:
        super().__init__(device, shape, limits, shape.heads, shape.head_size)

    def _plan(self, batch: Batch, rows: int) -> list[Ints]:
        lengths = np.diff(batch.row_starts)
        passes = _passes(batch, batch.tiles(lengths == 1, 1), min(rows, STREAMS), 1, rows)
        height = min(rows, PROMPT_ROWS)
        return passes + _passes(batch, batch.tiles(lengths > 1, height), 1, height, rows)

    def _attend(self, q: Tensor, attention: Attention, positions: Tensor, *plan: Tensor) -> Tensor:
        program, window = self._device.program, attention.window or len(attention.rotation)
        running = program(_begin)(q)
        for tiles in plan:
            running = program(_fold, 1)(running, self.layers[attention.layer], q, positions, tiles, window)
        return program(_end)(running)


def _passes(batch: Batch, tiles: Ints, count: int, height: int, spare_row: int) -> list[Ints]:
    """Each is [tile, its first key's position + its keys' slots + its rows]. No row comes twice in one."""
    chunk, row, length, position = tiles.T[:, :, None]
    rows = np.where(np.arange(height) < length, row + np.arange(height), spare_row)
    idle, last = np.r_[0, np.zeros(KEYS), np.full(height, spare_row)], position + length - 1
    passes = []
    for first in range(0, int(last.max(initial=-1)) + 1, KEYS):
        going = last[:, 0] >= first
        # Keys past the end, which are masked, repeat the last: another request's might not be finite.
        slots = slots_at(batch, chunk[going], np.minimum(first + np.arange(KEYS), last[going]))
        table = np.hstack([np.full((len(slots), 1), first), slots, rows[going]]).astype(np.int32)
        passes += [padded(table[start : start + count], count, idle) for start in range(0, len(table), count)]
    return passes


def _begin(q: Tensor) -> Tensor:
    """For each query, and a spare row: the weighted values, the sum of the weights and the top score."""
    rows, heads, group, size = q.shape
    nothing = q.new_zeros(rows + 1, heads, group, size + 1)
    return torch.cat([nothing, q.new_full((rows + 1, heads, group, 1), -1e30)], -1)


def _fold(running: Tensor, layer: Tensor, q: Tensor, positions: Tensor, tiles: Tensor, window: int) -> Tensor:
    first, slots, rows = tiles[:, :1], tiles[:, 1 : 1 + KEYS], tiles[:, 1 + KEYS :]

    def take(source: Tensor, index: Tensor) -> Tensor:
        return torch.unflatten(source.index_select(0, index.flatten()), 0, index.shape)

    inside = rows.clamp_max(len(q) - 1)
    k, v = take(layer, slots).float().unflatten(2, (-1, 2)).unbind(3)  # [tile, key, head, channel]
    scores = torch.einsum("tqhgc,tkhc->tqhgk", take(q, inside) * q.shape[-1] ** -0.5, k)
    keys = first + torch.arange(KEYS, dtype=torch.int32, device=q.device)
    distance = (take(positions, inside)[:, :, None] - keys[:, None])[:, :, None, None]
    scores = torch.where((distance >= 0) & (distance < window), scores, -torch.inf)

    before = take(running, rows)
    peak = torch.maximum(before[..., -1:], scores.amax(-1, keepdim=True))
    weights = (scores - peak).exp()
    added = torch.cat([torch.einsum("tqhgk,tkhc->tqhgc", weights, v), weights.sum(-1, keepdim=True)], -1)
    sums = before[..., :-1] * (before[..., -1:] - peak).exp() + added
    return running.index_put_((rows.flatten(),), torch.cat([sums, peak], -1).flatten(0, 1))


def _end(running: Tensor) -> Tensor:
    return running[:-1, ..., :-2] / running[:-1, ..., -2:-1].clamp_min(1e-30)
