"""The cache specification: what a model's layers store for each token, and for how long.

It is the only source of KV's shapes and sizes. Layers that store the same form a part. A block is
`block_size` tokens of one part. All parts draw on one pool of equal pages, so a part with more layers takes
more pages for a block. Where there is only one part, a block is one page.
"""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

DTYPE_BYTES: dict[str, int] = {"bfloat16": 2, "float16": 2, "float32": 4, "fp8": 1}  # fp8 is only for KV
MAX_PADDING = 1.1  # the most memory that a part's pages may take, as a multiple of what its layers fill


@dataclass(frozen=True)
class KeepAll:
    def first_needed(self, position: int) -> int:
        """The first position whose KV is needed to compute the token at `position`, or any later one."""
        return 0


@dataclass(frozen=True)
class KeepWindow:
    tokens: int  # that a query sees, its own included

    def first_needed(self, position: int) -> int:
        return max(position - self.tokens + 1, 0)


Keeps = KeepAll | KeepWindow


@dataclass(frozen=True)
class LayerCache:
    """What one layer stores: for each token, a K and a V of `head_size` channels in each head."""

    heads: int
    head_size: int
    keeps: Keeps = KeepAll()


@dataclass(frozen=True)
class KvSlice:
    """Some layers and heads of one part. They are numbered within the whole part, not within a rank."""

    part: int
    layers: range
    heads: range
    head_size: int

    def __and__(self, other: "KvSlice") -> "KvSlice":
        layers = _overlap(self.layers, other.layers) if self.part == other.part else range(0)
        return replace(self, layers=layers, heads=_overlap(self.heads, other.heads))

    def __len__(self) -> int:
        return len(self.layers) * len(self.heads)

    def shape(self, tokens: int) -> tuple[int, int, int, int, int]:
        """In a transfer and on disk: [layer, (K, V), token, head, channel]."""
        return len(self.layers), 2, tokens, len(self.heads), self.head_size

    def token_bytes(self, dtype: str) -> int:
        return 2 * len(self) * self.head_size * DTYPE_BYTES[dtype]


@dataclass(frozen=True)
class CachePart:
    index: int
    layers: tuple[int, ...]  # their numbers in the model
    stores: LayerCache
    pages: int  # for each block. A step has a block table for each of them.

    @property
    def whole(self) -> KvSlice:
        return KvSlice(self.index, range(len(self.layers)), range(self.stores.heads), self.stores.head_size)

    def first_needed(self, position: int) -> int:
        return self.stores.keeps.first_needed(position)

    def first_block(self, position: int, block_size: int) -> int:
        """The first block that is needed to compute from `position` on."""
        return self.stores.keeps.first_needed(position) // block_size

    def tokens_needed(self, length: int) -> int:
        """How many tokens' KV a sequence of this length needs for its next token."""
        return length - self.first_needed(length)

    def most_blocks(self, length: int, block_size: int, step_tokens: int) -> int:
        """The most that a sequence holds at once, on its way to `length` in steps of up to `step_tokens`."""
        # It keeps what its last full block needed, and both ends may be partial blocks.
        sliding = -(-(self.tokens_needed(length) + step_tokens) // block_size) + 2
        return min(-(-length // block_size), sliding)


@dataclass(frozen=True)
class CacheSpec:
    parts: tuple[CachePart, ...]  # those that keep most come first

    @classmethod
    def of(cls, layers: Mapping[int, LayerCache]) -> Self:
        """From what each layer stores, by its number. A layer that stores nothing is left out."""
        kinds = sorted(dict.fromkeys(layers.values()), key=lambda kind: kind.keeps.first_needed(2**62))
        members = [tuple(number for number in layers if layers[number] == kind) for kind in kinds]
        pages = _pages_for_each_block([len(each) for each in members])
        return cls(tuple(map(CachePart, range(len(kinds)), members, kinds, pages)))

    @cached_property
    def pages_per_block(self) -> int:
        """For a block of every part. That is the unit of --kv-blocks and of the status."""
        return sum(part.pages for part in self.parts)

    def tables_of(self, part: CachePart) -> slice:
        """Its rows among a step's block tables."""
        start = sum(each.pages for each in self.parts[: part.index])
        return slice(start, start + part.pages)

    def most_pages(self, length: int, block_size: int, step_tokens: int) -> int:
        """As `CachePart.most_blocks`. A pool of this size can serve such a sequence."""
        return sum(part.pages * part.most_blocks(length, block_size, step_tokens) for part in self.parts)

    def longest_sequence(self, num_blocks: int, block_size: int, step_tokens: int, limit: int) -> int:
        """In tokens, up to `limit`, for a pool with so many blocks of every part."""
        pages = partial(self.most_pages, block_size=block_size, step_tokens=step_tokens)
        return bisect_right(range(1, limit + 1), num_blocks * self.pages_per_block, key=pages)

    def bytes_needed(self, length: int, dtype: str) -> int:
        """The KV that a sequence of this length needs for its next token. A step reads that much of it."""
        return sum(part.tokens_needed(length) * part.whole.token_bytes(dtype) for part in self.parts)

    def for_draft_model(self, draft: "CacheSpec") -> "CacheSpec":
        """A draft model has memory of its own, which it addresses by the block tables of our first part."""
        layers = tuple(sorted(layer for part in draft.parts for layer in part.layers))
        stores = replace(draft.parts[0].stores, keeps=KeepAll())
        return CacheSpec((CachePart(0, layers, stores, self.parts[0].pages),))


@dataclass(frozen=True)
class RankCache:
    """One rank's share of the cache, and where each of its layers is within the pages."""

    spec: CacheSpec
    slices: tuple[KvSlice, ...]  # one for each part; empty if the rank has none of that part's layers

    @classmethod
    def of(cls, spec: CacheSpec, layers: range, heads: Mapping[int, range]) -> Self:
        """`layers` are the rank's, and `heads` has its KV heads for each part's index."""

        def slice_of(part: CachePart) -> KvSlice:
            start, stop = (sum(layer < end for layer in part.layers) for end in (layers.start, layers.stop))
            return replace(part.whole, layers=range(start, stop), heads=heads[part.index])

        return cls(spec, tuple(map(slice_of, spec.parts)))

    @cached_property
    def page_layers(self) -> int:
        """How many layers a page has room for."""
        return max(-(-len(self.slices[part.index].layers) // part.pages) for part in self.spec.parts)

    def token_bytes(self, dtype: str) -> int:
        """Of one token's place in a page."""
        return max(replace(each, layers=range(self.page_layers)).token_bytes(dtype) for each in self.slices)

    def locate(self, layer: int) -> tuple[int, int]:
        """For a layer's number in the model: its block table in a step, and its place within a page."""
        part = next(part for part in self.spec.parts if layer in part.layers)
        page, place = divmod(
            part.layers.index(layer) - self.slices[part.index].layers.start, self.page_layers
        )
        return self.spec.tables_of(part).start + page, place

    def by_page(self, kv_slice: KvSlice) -> Iterator[tuple[int, range]]:
        """Its layers in order: each of a block's pages that has some, and their places within that page."""
        first, size = self.slices[kv_slice.part].layers.start, self.page_layers
        for page in range(self.spec.parts[kv_slice.part].pages):
            start = first + page * size
            if layers := _overlap(kv_slice.layers, range(start, start + size)):
                yield page, range(layers.start - start, layers.stop - start)


def _pages_for_each_block(layers: list[int]) -> list[int]:
    """For parts with so many layers. Pages are as large as they can be with little padding in any part."""
    size = next(
        size
        for size in range(max(layers), 0, -1)
        if all(-(-count // size) * size <= MAX_PADDING * count for count in layers)
    )
    return [-(-count // size) for count in layers]


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))
