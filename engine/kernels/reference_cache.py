"""The cache of reference.py, and the kernels that use it."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvbaton.common.model.cache import STATE_ROW
from kvbaton.engine.kernels import recurrent
from kvbaton.engine.kernels.specs import (
    AttentionSpec,
    CachedVector,
    CacheShape,
    ConvolutionSpec,
    RecurrenceSpec,
)
from kvbaton.engine.kernels.torch_ops import layers_of_pool, rms_norm, rotate, saturate, vector_to_store
from kvbaton.engine.step import ForwardBatch, Ints


class TorchKvCache:
    def __init__(self, shape: CacheShape) -> None:
        self.shape = shape
        self._layers = layers_of_pool(shape, shape.slots, partial(torch.empty, dtype=shape.dtype))

    def prepare(self, batch: ForwardBatch) -> ForwardBatch:
        return batch

    def attend(self, qkv: Tensor, attention: AttentionSpec, batch: ForwardBatch) -> Tensor:
        a, page, out = attention, self.shape.pages[attention.table], []
        keys, values = self._view(range(page.layers), range(page.heads), a.table)[a.layer]
        queries_per_kv, window = torch.tensor(a.head_starts).diff(), a.window or len(a.cos_sin)
        for rows, positions, slots in _chunks(batch, a.table, window):
            by_head = torch.unflatten(qkv[rows], 1, (-1, page.head_size))
            own, q, kv = (
                positions[-len(by_head) :],
                by_head[:, : a.head_starts[-1]],
                by_head[:, a.head_starts[-1] :],
            )
            if a.stores:
                k, v = kv.chunk(2, dim=1)
                v = F.rms_norm(v, v.shape[2:], eps=a.q_norm.eps) if a.v_norm and a.q_norm else v
                keys[slots[-len(own) :]] = saturate(rotate(rms_norm(k, a.k_norm), a.cos_sin[own]), keys.dtype)
                values[slots[-len(own) :]] = saturate(v, values.dtype)

            q, distance = rotate(rms_norm(q, a.q_norm), a.cos_sin[own]), own[:, None] - positions
            k, v = (x[slots].float().repeat_interleave(queries_per_kv, dim=1) for x in (keys, values))
            mask = (distance >= 0) & (distance < window)
            if a.sinks is not None:  # as one more position, whose key and value are zero
                k, v = (F.pad(x, (0, 0, 0, 0, 0, 1)) for x in (k, v))
                added = torch.where(mask, 0, -torch.inf).expand(len(a.sinks), -1, -1)
                mask = torch.cat([added, a.sinks[:, None, None].expand(-1, len(own), 1)], 2)
            q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))  # [1, heads, tokens, head size]
            out.append(F.scaled_dot_product_attention(q, k, v, mask)[0].transpose(0, 1).flatten(1))
        return torch.cat(out)

    def store_vector(self, x: Tensor, vector: CachedVector, batch: ForwardBatch) -> None:
        v, stored = vector, self._stored(vector)
        for rows, positions, slots in _chunks(batch, v.table, window=1):
            new = vector_to_store(x[rows], v.cos_sin[positions], v.norm.weight, v.bias, v.norm.eps)
            stored[slots] = saturate(new, stored.dtype)

    def select_tokens(
        self, q: Tensor, weights: Tensor, key: CachedVector, top_k: int, batch: ForwardBatch
    ) -> Tensor:
        """A row with fewer than `top_k` positions is filled up with its own."""
        out = []
        for rows, positions, slots in _chunks(batch, key.table, len(key.cos_sin)):
            own, keys = positions[-len(q[rows]) :], self._stored(key)[slots].float()
            heads = rotate(torch.unflatten(q[rows], 1, (weights.shape[1], -1)), key.cos_sin[own])
            scores = torch.einsum("rh,rhp->rp", weights[rows], (heads @ keys.T).relu())
            best = (
                scores.masked_fill(positions > own[:, None], -torch.inf).topk(min(top_k, len(slots))).indices
            )
            out.append(F.pad(best, (0, top_k - best.shape[1]), value=len(slots)).minimum(own[:, None]))
        return torch.cat(out)

    def attend_latent(
        self,
        q: Tensor,
        q_rope: Tensor,
        latent: CachedVector,
        scale: float,
        selected: Tensor | None,
        batch: ForwardBatch,
    ) -> Tensor:
        rank, out = len(latent.channels) - latent.rotated, []
        q = torch.cat(
            [torch.unflatten(q, 1, (-1, rank)), torch.unflatten(q_rope, 1, (-1, latent.rotated))], 2
        )
        for rows, positions, slots in _chunks(batch, latent.table, len(latent.cos_sin)):
            own, stored = positions[-len(q[rows]) :], self._stored(latent)[slots].float()
            visible = positions <= own[:, None]
            if selected is not None:
                visible = torch.zeros_like(visible).scatter_(1, selected[rows], True)
            scores = rotate(q[rows], latent.cos_sin[own]) @ stored.T * scale  # [rows, heads, positions]
            out.append(scores.masked_fill(~visible[:, None], -torch.inf).softmax(2) @ stored[:, :rank])
        return torch.cat(out).flatten(1)

    def recur(
        self, qkvz: Tensor, scalars: Tensor, recurrence: RecurrenceSpec, batch: ForwardBatch
    ) -> tuple[Tensor, Tensor]:
        arguments = recurrent.recurrence_arguments(recurrence)
        out, squares = self._run_tiles(
            recurrent.recur, [qkvz, scalars], arguments, recurrence.convolution, batch
        )
        return out, squares

    def convolve(self, bcx: Tensor, convolution: ConvolutionSpec, batch: ForwardBatch) -> Tensor:
        arguments = convolution.weights, convolution.bias
        return self._run_tiles(recurrent.convolve, [bcx], arguments, convolution, batch)[0]

    def read_state(self, slots: Ints, layers: range, wire: Tensor) -> None:
        wire.copy_(self._state_rows[self._state_index(slots, layers)])

    def write_state(self, slots: Ints, layers: range, wire: Tensor) -> None:
        self._state_rows[self._state_index(slots, layers)] = wire

    def read(self, slots: Ints, layers: range, heads: range, wire: Tensor, table: int = 0) -> None:
        wire.copy_(self._view(layers, heads, table)[:, :, torch.tensor(slots)])

    def write(self, slots: Ints, layers: range, heads: range, wire: Tensor, table: int = 0) -> None:
        self._view(layers, heads, table)[:, :, torch.tensor(slots)] = wire

    def _run_tiles(
        self,
        kernel: Callable[..., tuple[Tensor, ...]],
        inputs: list[Tensor],
        arguments: tuple[object, ...],
        place: ConvolutionSpec,
        batch: ForwardBatch,
    ) -> list[Tensor]:
        layout, states, outputs = self.shape.state, batch.states, []
        assert layout
        assert states
        state, layer = (
            torch.empty(1, layout.heads, layout.head_rows * STATE_ROW),
            range(place.layer, place.layer + 1),
        )

        def slots(pages: Ints) -> Ints:
            index, row = np.divmod(np.arange(layout.heads * layout.head_rows), layout.page_rows)
            found: Ints = pages[place.group * layout.layer_pages + index] * layout.page_rows + row
            return found

        for chunk in range(len(batch.start_positions)):
            state = torch.zeros_like(state)
            if batch.start_positions[chunk]:
                self.read_state(slots(states.loads[chunk]), layer, state.view(1, -1, STATE_ROW))
            for first, end in recurrent.tiles_of(batch, chunk, recurrent.TILE_ROWS):
                tile = (each[None, first:end] for each in inputs)
                state, *results = kernel(state, torch.tensor([end - first]), *tile, *arguments)
                outputs.append(results)
                for pages in states.saves[states.save_rows == end - 1]:
                    self.write_state(slots(pages), layer, state.view(1, -1, STATE_ROW))
        return [torch.cat(each, 1)[0] for each in zip(*outputs, strict=True)]

    @property
    def _state_rows(self) -> Tensor:
        return recurrent.as_state_rows(self._layers[0], self.shape)

    def _state_index(self, slots: Ints, layers: range) -> tuple[slice, Tensor, Tensor]:
        assert self.shape.state
        pages, rows = np.divmod(slots, self.shape.state.page_rows)
        return slice(layers.start, layers.stop), torch.tensor(pages), torch.tensor(rows)

    def _view(self, layers: range, heads: range, table: int) -> Tensor:
        """In the wire layout."""
        page = self.shape.pages[table]
        whole = torch.unflatten(self._layers[table], 2, (page.planes, page.heads, -1)).transpose(1, 2)
        return whole[layers.start : layers.stop, :, :, heads.start : heads.stop]

    def _stored(self, vector: CachedVector) -> Tensor:
        return self._layers[vector.table][vector.layer, :, vector.channels.start : vector.channels.stop]


def _chunks(batch: ForwardBatch, table: int, window: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each chunk's rows, the positions that any of them sees, and their slots. Its own are the last."""
    for chunk, start in enumerate(batch.start_positions.tolist()):
        first, end = batch.row_starts[chunk : chunk + 2].tolist()
        positions = torch.arange(max(start + 1 - window, 0), start + end - first)
        blocks = torch.tensor(
            batch.block_tables[table, batch.table_starts[chunk] : batch.table_starts[chunk + 1]]
        )
        slots = blocks[positions // batch.block_size] * batch.block_size + positions % batch.block_size
        yield slice(first, end), positions, slots
