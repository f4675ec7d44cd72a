"""The plain data that passes between the scheduler and a model runner.

A row is one token of a step: activations are [rows, width]. A sample is one token to be sampled.
"""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
NO_ADAPTERS: Ints = np.empty(0, np.int32)


class SampleParams(NamedTuple):
    """How to sample one token. The defaults pick the most likely one."""

    temperature: float = 0
    top_p: float = 1
    min_p: float = 0
    uniform: float = 0  # its random number, in [0, 1)
    top_k: int = 0
    wants_logprob: int = 0
    first_adjustment: int = 0  # with the next field, its range of `SamplingBatch.adjustments`
    num_adjustments: int = 0
    mask_index: int = -1  # its grammar mask in `SamplingBatch.masks`, or -1 for none


# The native sampler reads these two dtypes as the C structures in kernels.h.
SAMPLING_PARAMS = np.dtype(list(SampleParams.__annotations__.items()))
# An adjustment divides a positive logit by `penalty` or multiplies a negative one, then adds `offset`.
LOGIT_ADJUSTMENT = np.dtype([("token", "i4"), ("penalty", "f4"), ("offset", "f4")])


class StateBatch(NamedTuple):
    """Where a step reads and writes recurrent states. Each is named by the pages of its block."""

    loads: Ints  # [chunks, pages] the state before each chunk. A chunk at position 0 starts from zeros.
    saves: Ints  # [saves, pages] A chunk may have any number. One of them may overwrite what it loaded.
    save_rows: Ints  # [saves] the row after which each is written, in ascending order


@dataclass(frozen=True, slots=True)
class ForwardBatch:
    """One step's tokens: a chunk of consecutive positions from each sequence."""

    tokens: Ints  # [rows]
    row_starts: Ints  # [chunks + 1] each chunk's first row, then the end of the last chunk
    start_positions: Ints  # [chunks] the position of each chunk's first token in its sequence
    table_starts: Ints  # [chunks + 1] where each chunk's entries start in each of the `block_tables`
    # [tables, entries], C-contiguous: the page of each block of each chunk. A layer uses one of the tables.
    # The entry of a block that lies wholly before the window of its chunk's first query may name any page.
    block_tables: Ints
    block_size: int
    # [chunks] each chunk's LoRA adapter, from 1, or 0 for the base model. Empty if no chunk has one.
    adapters: Ints = field(default_factory=lambda: NO_ADAPTERS, kw_only=True)
    states: StateBatch | None = field(default=None, kw_only=True)  # if the model has recurrent layers

    def row_adapters(self) -> Ints:
        """[rows] each row's adapter."""
        if not len(self.adapters):
            return np.zeros(self.row_starts[-1], np.int32)
        return np.repeat(self.adapters, np.diff(self.row_starts))

    def from_rows_on(self, rows: Sequence[int]) -> tuple["ForwardBatch", list[int]]:
        """The chunks that have any of these ascending rows, each from its first such row to its end.

        The result has no states. It comes with the row of this batch that each of its rows was.
        """
        starts, ends = self.row_starts.tolist(), dict[int, range]()
        for row in rows:
            chunk = bisect(starts, row) - 1
            ends.setdefault(chunk, range(row, starts[chunk + 1]))
        chunks, kept = list(ends), [row for end in ends.values() for row in end]
        skipped = np.array([end.start - starts[chunk] for chunk, end in ends.items()], np.int32)
        batch = replace(
            self,
            tokens=self.tokens[kept],
            row_starts=np.array([0, *accumulate(map(len, ends.values()))], np.int32),
            start_positions=self.start_positions[chunks] + skipped,
            table_starts=self.table_starts[[*chunks, -1]],
            adapters=self.adapters[chunks] if len(self.adapters) else NO_ADAPTERS,
            states=None,
        )
        return batch, kept

    def tiles(self, selected: NDArray[np.bool_], height: int) -> Ints:
        """Splits the selected chunks into tiles of up to `height` rows.

        Returns [tiles, (chunk, first row, number of rows, first position)].
        """
        counts = np.where(selected, -(-np.diff(self.row_starts) // height), 0)
        chunk = np.repeat(np.arange(len(counts)), counts)
        offset = height * (np.arange(len(chunk)) - (np.cumsum(counts) - counts)[chunk])
        row = self.row_starts[chunk] + offset
        rows = np.minimum(self.row_starts[chunk + 1] - row, height)
        return np.stack([chunk, row, rows, self.start_positions[chunk] + offset], 1).astype(np.int32)


@dataclass(frozen=True, slots=True)
class SamplingBatch:
    """The tokens to sample in one step. Several samples may use the same row, one for each choice."""

    rows: Ints  # [samples] the row whose logits each sample uses, in ascending order
    params: NDArray[np.void]  # [samples] of SAMPLING_PARAMS
    adjustments: NDArray[np.void]  # of LOGIT_ADJUSTMENT, for all samples together
    masks: tuple[bytes, ...] = ()  # grammar masks: one bit for each token id, lowest bit first
    num_top_logprobs: int = 0  # the largest top_logprobs that any sample asks for

    def allowed(self, vocabulary: int) -> NDArray[np.bool_]:
        """[samples, vocabulary]: True where the sample's grammar mask, if any, allows the token."""
        bits = (
            np.unpackbits(np.frombuffer(m, np.uint8), count=vocabulary, bitorder="little") for m in self.masks
        )
        rows: NDArray[np.bool_] = np.stack([*bits, np.ones(vocabulary, np.uint8)]).view(bool)[
            self.params["mask_index"]
        ]
        return rows


@dataclass(frozen=True, slots=True)
class StepInput:
    batch: ForwardBatch
    sampling: SamplingBatch
    # If it was scheduled while the step before it ran: pairs of a row, and that step's sample for the row.
    pending_tokens: Sequence[Sequence[int]] = ()
    on_draft_model: bool = False  # only the rank that samples has that model

    def batch_after(self, previous_tokens: Sequence[int]) -> ForwardBatch:
        """Its batch, with the pending tokens filled in."""
        tokens = self.batch.tokens.copy()
        for row, sample in self.pending_tokens:
            tokens[row] = previous_tokens[sample]
        return replace(self.batch, tokens=tokens)


@dataclass(frozen=True, slots=True)
class StepOutput:
    tokens: list[int]  # [samples]
    logprobs: list[float]  # 0 where not asked for
    top_ids: list[int] = field(default_factory=list)  # [samples * num_top_logprobs], most likely first
    top_logprobs: list[float] = field(default_factory=list)
    seconds: float = 0  # that the rank which samples spent on the step
