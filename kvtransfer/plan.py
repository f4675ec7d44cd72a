"""Pure functions that work out which source rank sends which slice of the KV.

Layers and heads are numbered as in the whole model, so the two groups may differ in TP and PP size.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from kvbaton.protos.v1.transfer_pb2 import KvEndpoint, PullRequest, Range

Slots = NDArray[np.int32]


@dataclass(frozen=True)
class KvSlice:
    """Some layers and KV heads of every token's KV."""

    layers: range
    heads: range

    @classmethod
    def of(cls, message: KvEndpoint | PullRequest) -> Self:
        return cls(*(range(span.start, span.stop) for span in (message.layers, message.heads)))

    def ranges(self) -> tuple[Range, Range]:
        layers, heads = (Range(start=r.start, stop=r.stop) for r in (self.layers, self.heads))
        return layers, heads

    def __and__(self, other: "KvSlice") -> "KvSlice":
        return KvSlice(_overlap(self.layers, other.layers), _overlap(self.heads, other.heads))

    def __len__(self) -> int:
        return len(self.layers) * len(self.heads)


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def plan(wanted: KvSlice, sources: Sequence[KvSlice]) -> list[tuple[int, KvSlice]]:
    """Pairs of a source's index and the slice to read from it. They cover `wanted` exactly once.

    The sources are a group's ranks, stage by stage and in head order. A head that several of them
    hold is taken from the first.
    """
    reads: list[tuple[int, KvSlice]] = []
    next_head: dict[range, int] = {}
    for index, source in enumerate(sources):
        missing = range(next_head.get(source.layers, wanted.heads.start), wanted.heads.stop)
        if kv_slice := source & KvSlice(wanted.layers, missing):
            reads.append((index, kv_slice))
            next_head[source.layers] = kv_slice.heads.stop
    if sum(len(kv_slice) for _, kv_slice in reads) != len(wanted):
        raise ValueError(f"the source's ranks do not hold all of {wanted}")
    return reads


def slot_mapping(blocks: Sequence[int], block_size: int, tokens: range) -> Slots:
    """The slot mapping: the KV cache slot of each of these token positions, given the block table."""
    index, offset = np.divmod(np.arange(tokens.start, tokens.stop), block_size)
    slots: Slots = (np.array(blocks, np.int64)[index] * block_size + offset).astype(np.int32)
    return slots


def split(slots: Slots, token_bytes: int, max_bytes: int, unit: int = 16) -> Iterator[Slots]:
    """Splits slots into pieces, of a multiple of `unit` tokens if possible. Whole pages copy fastest."""
    tokens = max(max_bytes // token_bytes, 1)
    tokens -= tokens % unit if tokens > unit else 0
    return (slots[start : start + tokens] for start in range(0, len(slots), tokens))
