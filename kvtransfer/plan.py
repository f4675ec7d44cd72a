"""Pure functions that work out which source rank sends which slice of the KV.

Layers and heads are numbered as in the whole cache part, so the two groups may differ in TP and PP size.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kvbaton.common.model.cache import KvSlice
from kvbaton.protos.v1.transfer_pb2 import Range, Slice

Slots = NDArray[np.int32]  # [tokens, pages]: each token's slot in each page of its block


def to_message(kv_slice: KvSlice) -> Slice:
    layers, heads = (Range(start=r.start, stop=r.stop) for r in (kv_slice.layers, kv_slice.heads))
    sizes = {"head_size": kv_slice.head_size, "state_rows": kv_slice.state_rows, "planes": kv_slice.planes}
    return Slice(part=kv_slice.part, layers=layers, heads=heads, **sizes)


def from_message(message: Slice) -> KvSlice:
    layers, heads = (range(r.start, r.stop) for r in (message.layers, message.heads))
    return KvSlice(message.part, layers, heads, message.head_size, message.state_rows, message.planes)


def plan(wanted: KvSlice, sources: Sequence[KvSlice]) -> list[tuple[int, KvSlice]]:
    """Pairs of a source's index and the slice to read from it. They cover `wanted` exactly once.

    The sources are a group's ranks, stage by stage and in head order. A head that several of them
    hold is taken from the first.
    """
    reads: list[tuple[int, KvSlice]] = []
    next_head: dict[range, int] = {}
    for index, source in enumerate(sources):
        missing = range(next_head.get(source.layers, wanted.heads.start), wanted.heads.stop)
        if kv_slice := source & replace(wanted, heads=missing):
            reads.append((index, kv_slice))
            next_head[source.layers] = kv_slice.heads.stop
    if sum(len(kv_slice) for _, kv_slice in reads) != len(wanted):
        raise ValueError(f"the source's ranks do not hold all of {wanted}")
    return reads


def slot_mapping(tables: ArrayLike, block_size: int, tokens: range) -> Slots:
    """The slots of these token positions, given one part's block tables as [pages, block number]."""
    number, offset = np.divmod(np.arange(tokens.start, tokens.stop, dtype=np.int32), block_size)
    slots: Slots = np.asarray(tables, np.int32).T[number] * block_size + offset[:, None]
    return slots


def state_slots(pages: Sequence[int], rows: int) -> Slots:
    """A state is moved as one block, with its rows in place of tokens."""
    return slot_mapping(np.reshape(pages, (-1, 1)), rows, range(rows))


def split(slots: Slots, token_bytes: int, max_bytes: int, unit: int = 16) -> Iterator[Slots]:
    """Splits slots into pieces, of a multiple of `unit` tokens if possible. Whole pages copy fastest."""
    tokens = max(max_bytes // token_bytes, 1)
    tokens -= tokens % unit if tokens > unit else 0
    return (slots[start : start + tokens] for start in range(0, len(slots), tokens))
