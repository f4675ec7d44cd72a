"""The plain data that passes between the scheduler and a runner."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]

# The native sampler reads these two as C structures.
SAMPLING_PARAMS = np.dtype(
    [(name, "f8") for name in ("temperature", "top_p", "min_p", "uniform")]
    + [(name, "i8") for name in ("top_k", "wants_logprob", "first_edit", "edits", "mask")]
)
# An edit divides a positive logit by `penalty` or multiplies a negative one, then adds `offset`.
LOGIT_ADJUSTMENT = np.dtype([("token", "i4"), ("penalty", "f4"), ("offset", "f4")])


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's tokens: a chunk of consecutive positions from each sequence."""

    tokens: Ints  # [rows]
    row_starts: Ints  # [chunks + 1]
    positions: Ints  # [chunks] of each chunk's first token
    table_starts: Ints  # [chunks + 1] into `tables`
    tables: Ints  # each sequence's blocks
    block_size: int

    def tiles(self, chosen: NDArray[np.bool_], height: int) -> Ints:
        """The chosen chunks in pieces of up to `height` rows: [tiles, (chunk, first row, rows, position)]."""
        counts = np.where(chosen, -(-np.diff(self.row_starts) // height), 0)
        chunk = np.repeat(np.arange(len(counts)), counts)
        offset = height * (np.arange(len(chunk)) - (np.cumsum(counts) - counts)[chunk])
        row = self.row_starts[chunk] + offset
        rows = np.minimum(self.row_starts[chunk + 1] - row, height)
        return np.stack([chunk, row, rows, self.positions[chunk] + offset], 1).astype(np.int32)


@dataclass(frozen=True, slots=True)
class SamplingBatch:
    """The tokens to sample. Several may come from one row."""

    rows: Ints  # [draws]
    settings: NDArray[np.void]  # [draws] of DRAW
    edits: NDArray[np.void]  # of EDIT
    masks: tuple[bytes, ...] = ()  # a bit for each token, lowest first. A draw has one's index, or -1.
    top: int = 0  # the most alternatives that any draw wants

    def allowed(self, vocabulary: int) -> NDArray[np.bool_]:
        """[draws, vocabulary]"""
        bits = (
            np.unpackbits(np.frombuffer(m, np.uint8), count=vocabulary, bitorder="little") for m in self.masks
        )
        rows: NDArray[np.bool_] = np.stack([*bits, np.ones(vocabulary, np.uint8)]).view(bool)[
            self.settings["mask"]
        ]
        return rows


@dataclass(frozen=True, slots=True)
class StepInput:
    batch: Batch
    draws: SamplingBatch


@dataclass(frozen=True, slots=True)
class StepOutput:
    tokens: list[int]  # [draws]
    logprobs: list[float]  # 0 where not asked for
    top_ids: list[int] = field(default_factory=list)  # [draws * top], each draw's likeliest first
    top_logprobs: list[float] = field(default_factory=list)
