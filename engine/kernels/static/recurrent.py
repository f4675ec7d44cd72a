"""The recurrent mixers in passes whose shapes depend only on the bucket.

A pass takes one tile from each of a few chunks, and carries their states to the next pass. A tile ends
wherever a state is saved. Long chunks run alone in tall tiles. Short ones share passes, token by token.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvbaton.common.model.cache import STATE_ROW_BYTES
from kvbaton.engine.kernels import recurrent
from kvbaton.engine.kernels.specs import ConvolutionSpec, RecurrenceSpec
from kvbaton.engine.kernels.static.device import TorchDevice, padded, take
from kvbaton.engine.kernels.static.state_pages import StatePages
from kvbaton.engine.step import ForwardBatch

SHORT_ROWS = 8  # the most in a short chunk, such as one with a draft
# The short chunks of a pass, and their states in one layer. A pass holds a few copies of those.
CHUNKS_PER_PASS, STATE_BYTES_PER_PASS = 32, 32 << 20

_Kernel = Callable[..., tuple[Tensor, ...]]


class Pass(NamedTuple):
    loads: Tensor | None  # [tiles, pages]; None if it continues the chunks of the pass before
    rows: Tensor  # [tiles, height]
    saves: list[Tensor]  # each as `loads`


class StaticRecurrence:
    def __init__(self, device: TorchDevice, pages: StatePages) -> None:
        self._device, self.pages = device, pages
        state_bytes = pages.layout.heads * pages.layout.head_rows * STATE_ROW_BYTES
        self._chunks_per_pass = min(max(STATE_BYTES_PER_PASS // state_bytes, 1), CHUNKS_PER_PASS)

    def plan(self, batch: ForwardBatch, rows: int) -> list[Pass]:
        """`rows` is the bucket. Every layer makes the same passes."""
        lengths, count = np.diff(batch.row_starts), min(rows, self._chunks_per_pass)
        # With more rows than there are chunks to share its passes, a chunk is faster alone.
        limit, order = min(len(lengths), SHORT_ROWS), lengths.argsort().tolist()
        short, passes = [chunk for chunk in order if lengths[chunk] <= limit], list[Pass]()
        for first in range(0, len(short), count):
            passes += self._passes(batch, short[first : first + count], count, 1, rows)
        for chunk in order[len(short) :]:
            passes += self._passes(batch, [chunk], 1, min(rows, recurrent.TILE_ROWS), rows)
        return passes

    def recur(
        self, qkvz: Tensor, scalars: Tensor, spec: RecurrenceSpec, passes: Sequence[Pass]
    ) -> tuple[Tensor, Tensor]:
        arguments = recurrent.recurrence_arguments(spec)
        widths = len(spec.decay) * spec.value_size, spec.num_squares
        out, squares = self._run(
            recurrent.recur, [qkvz, scalars], arguments, widths, spec.convolution, passes
        )
        return out, squares

    def convolve(self, bcx: Tensor, spec: ConvolutionSpec, passes: Sequence[Pass]) -> Tensor:
        arguments, widths = (spec.weights, spec.bias), (spec.bias.numel(),)
        return self._run(recurrent.convolve, [bcx], arguments, widths, spec, passes)[0]

    def _passes(
        self, batch: ForwardBatch, chunks: list[int], count: int, height: int, padding_row: int
    ) -> Iterator[Pass]:
        """A chunk that has ended gets empty tiles. One with nothing to load or save gets the padding page."""
        states, num_pages = batch.states, self.pages.layout.pages
        assert states
        no_block = np.full(num_pages, self.pages.padding_page, np.int32)

        def upload(blocks: Sequence[Any]) -> Tensor:
            return self._device.upload(padded(np.array(blocks), count, no_block))

        loads = [states.loads[c, :num_pages] if batch.start_positions[c] else no_block for c in chunks]
        by_chunk = (recurrent.tiles_of(batch, chunk, height) for chunk in chunks)
        for number, tiles in enumerate(zip_longest(*by_chunk, fillvalue=(0, 0))):
            first, end = padded(np.array(tiles), count).T[:, :, None]
            rows = np.where(first + np.arange(height) < end, first + np.arange(height), padding_row)
            saves = (states.saves[states.save_rows == stop - 1, :num_pages] for _, stop in tiles)
            yield Pass(
                None if number else upload(loads),
                self._device.upload(rows.astype(np.int32)),
                [upload(blocks) for blocks in zip_longest(*saves, fillvalue=no_block)],
            )

    def _run(
        self,
        kernel: _Kernel,
        inputs: list[Tensor],
        arguments: Sequence[object],
        widths: tuple[int, ...],
        place: ConvolutionSpec,
        passes: Sequence[Pass],
    ) -> Sequence[Tensor]:
        """`widths` are those of the kernel's outputs."""
        device = self._device
        constants = [device.constant_on_device(a) if isinstance(a, Tensor) else a for a in arguments]
        out = device.jit(_initial_outputs)(inputs[0], sum(widths))
        for loads, rows, saves in passes:
            if loads is not None:
                state = self.pages.load(loads, place)
            out, state = device.jit(_run_pass, 1)(out, state, rows, kernel, len(inputs), *inputs, *constants)
            for blocks in saves:
                self.pages.save(blocks, place, state)
        return device.jit(_split_outputs)(out, widths)


def _initial_outputs(x: Tensor, width: int) -> Tensor:
    """For each row, and for a padding row."""
    return x.new_zeros(len(x) + 1, width, dtype=torch.float32)


def _run_pass(
    out: Tensor, state: Tensor, rows: Tensor, kernel: _Kernel, num_inputs: int, *arguments: Any
) -> tuple[Tensor, Tensor]:
    padding_row = len(out) - 1
    tiles = [take(x, rows.clamp_max(padding_row - 1)) for x in arguments[:num_inputs]]
    state, *results = kernel(state, (rows < padding_row).sum(1), *tiles, *arguments[num_inputs:])
    return out.index_put_((rows.flatten(),), torch.cat(results, 2).flatten(0, 1)), state


def _split_outputs(out: Tensor, widths: tuple[int, ...]) -> Sequence[Tensor]:
    return out[:-1].split_with_sizes(widths, 1)
