"""Paged attention in plain torch operations, whose shapes depend on neither context length nor cache size.

In one pass, a few tiles of queries each attend to KEYS_PER_PASS keys, and the result is accumulated in an
online softmax. A longer context only means more passes.
"""

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.kernels.specs import AttentionSpec, CacheShape, StepLimits
from kvbaton.engine.kernels.static.cache import StaticKvCache, grouping_indices, slots_at
from kvbaton.engine.kernels.static.device import TorchDevice, padded, take
from kvbaton.engine.step import ForwardBatch, Ints

KEYS_PER_PASS = 256
# A pass takes up to DECODES_PER_PASS tiles of one row, or one tile of up to PREFILL_ROWS_PER_PASS rows.
DECODES_PER_PASS, PREFILL_ROWS_PER_PASS = 32, 128


class PlainKvCache(StaticKvCache):
    def __init__(self, device: TorchDevice, shape: CacheShape, limits: StepLimits) -> None:
        super().__init__(device, shape, limits, shape.pages[0].heads, shape.pages[0].head_size)

    def _metadata(self, batch: ForwardBatch, rows: int, table: int) -> list[Ints]:
        lengths = np.diff(batch.row_starts)
        passes = _passes(batch, table, batch.tiles(lengths == 1, 1), min(rows, DECODES_PER_PASS), 1, rows)
        height = min(rows, PREFILL_ROWS_PER_PASS)
        return passes + _passes(batch, table, batch.tiles(lengths > 1, height), 1, height, rows)

    def _attend(self, q: Tensor, attention: AttentionSpec, positions: Tensor, *metadata: Tensor) -> Tensor:
        jit, window = self._device.jit, attention.window or len(attention.cos_sin)
        sinks, by_kv_head = attention.sinks, grouping_indices(attention.head_starts, q.shape[1])[0]
        state = jit(_initial_state)(
            q, *map(self._device.constant_on_device, () if sinks is None else (sinks, by_kv_head))
        )
        for tiles in metadata:
            state = jit(_accumulate, 1)(state, self.layers[attention.layer], q, positions, tiles, window)
        return jit(_finalise)(state)


def _passes(
    batch: ForwardBatch, table: int, tiles: Ints, count: int, height: int, padding_row: int
) -> list[Ints]:
    """One array for each pass. No row appears twice in a pass, except the padding row.

    The array has a line for each tile: the position of its first key, the slots of its keys, and its rows.
    """
    chunk, row, length, position = tiles.T[:, :, None]
    rows = np.where(np.arange(height) < length, row + np.arange(height), padding_row)
    padding_tile = np.r_[0, np.zeros(KEYS_PER_PASS), np.full(height, padding_row)]
    last = position + length - 1
    passes = []
    for first in range(0, int(last.max(initial=-1)) + 1, KEYS_PER_PASS):
        active = last[:, 0] >= first
        # Keys past the sequence's end are masked. They repeat its last slot, because another request's values
        # might not be finite.
        keys = np.minimum(first + np.arange(KEYS_PER_PASS), last[active])
        slots = slots_at(batch, table, chunk[active], keys)
        lines = np.hstack([np.full((len(slots), 1), first), slots, rows[active]]).astype(np.int32)
        passes += [
            padded(lines[start : start + count], count, padding_tile) for start in range(0, len(lines), count)
        ]
    return passes


def _initial_state(q: Tensor, sinks: Tensor | None = None, by_kv_head: Tensor | None = None) -> Tensor:
    """The softmax state of each query and of a padding row: weighted values, sum of weights, max score."""
    rows, heads, group, size = q.shape
    zeros, ones = q.new_zeros(rows + 1, heads, group, size), q.new_ones(rows + 1, heads, group, 1)
    if sinks is None or by_kv_head is None:
        return torch.cat([zeros, 0 * ones, -1e30 * ones], -1)
    return torch.cat([zeros, ones, take(sinks, by_kv_head)[..., None] * ones], -1)


def _accumulate(
    state: Tensor, layer: Tensor, q: Tensor, positions: Tensor, tiles: Tensor, window: int
) -> Tensor:
    first, slots, rows = tiles[:, :1], tiles[:, 1 : 1 + KEYS_PER_PASS], tiles[:, 1 + KEYS_PER_PASS :]

    clamped_rows = rows.clamp_max(len(q) - 1)
    keys = first + torch.arange(KEYS_PER_PASS, dtype=torch.int32, device=q.device)
    distance = take(positions, clamped_rows)[:, :, None] - keys[:, None]  # [tile, query, key]
    # The sequence may not own the slots before a tile's window. The last slot replaces them: it holds zeros.
    slots = slots.masked_fill(distance[:, 0] >= window, len(layer) - 1)
    k, v = take(layer, slots).float().unflatten(2, (-1, 2)).unbind(3)  # [tile, key, head, channel]
    scores = torch.einsum("tqhgc,tkhc->tqhgk", take(q, clamped_rows) * q.shape[-1] ** -0.5, k)
    distance = distance[:, :, None, None]
    scores = torch.where((distance >= 0) & (distance < window), scores, -torch.inf)

    before = take(state, rows)
    max_score = torch.maximum(before[..., -1:], scores.amax(-1, keepdim=True))
    weights = (scores - max_score).exp()
    added = torch.cat([torch.einsum("tqhgk,tkhc->tqhgc", weights, v), weights.sum(-1, keepdim=True)], -1)
    sums = before[..., :-1] * (before[..., -1:] - max_score).exp() + added
    return state.index_put_((rows.flatten(),), torch.cat([sums, max_score], -1).flatten(0, 1))


def _finalise(state: Tensor) -> Tensor:
    return state[:-1, ..., :-2] / state[:-1, ..., -2:-1].clamp_min(1e-30)
