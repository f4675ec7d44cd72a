"""The cache specification: what a model's layers store, and for how long.

It is the only source of KV's shapes and sizes. Layers that store the same form a part. A block is
`block_size` tokens of one part. All parts draw on one pool of equal pages, so a part with more layers takes
more pages for a block. Where there is only one part, a block is one page. Parts may differ in their heads,
and then a page has room for more layers of one than of another.

Recurrent layers store no KV, but one state for the whole sequence. They form a last part, whose block is one
such state. It takes pages of the same pool, which then hold rows of floats in place of KV.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

from kvbaton.common.errors import KvbatonError

DTYPE_BYTES: dict[str, int] = {"bfloat16": 2, "float16": 2, "float32": 4, "fp8": 1}  # fp8 is only for KV
MAX_PADDING = 1.1  # the most memory that a part's pages may take, as a multiple of what its layers fill
STATE_ROW = 64  # float32 values. State is placed in pages, and moved, in rows of this length.
STATE_ROW_BYTES = STATE_ROW * DTYPE_BYTES["float32"]
STATES_HELD = 2  # by a sequence at most: its own, and a snapshot that it starts from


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
    planes: int = 2  # 1 for latent attention, which stores one vector in place of K and V

    @property
    def values(self) -> int:
        """For one token."""
        return self.planes * self.heads * self.head_size


@dataclass(frozen=True)
class LayerState:
    """What one recurrent layer stores: for the whole sequence, so many float32 values in each head."""

    heads: int
    floats: int

    @property
    def rows(self) -> int:
        return -(-self.floats // STATE_ROW)


@dataclass(frozen=True)
class KvSlice:
    """Some layers and heads of one part. They are numbered within the whole part, not within a rank."""

    part: int
    layers: range
    heads: range
    head_size: int
    state_rows: int = 0  # of each head, if it is of the state. A transfer moves those as it would tokens.
    planes: int = 2  # K and V. Latents and state have one.

    def __and__(self, other: "KvSlice") -> "KvSlice":
        layers = _overlap(self.layers, other.layers) if self.part == other.part else range(0)
        return replace(self, layers=layers, heads=_overlap(self.heads, other.heads))

    def __len__(self) -> int:
        return len(self.layers) * len(self.heads)

    def shape(self, tokens: int) -> tuple[int, int, int, int, int]:
        """In a transfer and on disk: [layer, plane, token, head, channel]."""
        return len(self.layers), self.planes, tokens, len(self.heads), self.head_size

    def dtype(self, kv_dtype: str) -> str:
        return "float32" if self.state_rows else kv_dtype

    def token_bytes(self, kv_dtype: str) -> int:
        return math.prod(self.shape(1)) * DTYPE_BYTES[self.dtype(kv_dtype)]


@dataclass(frozen=True)
class CachePart:
    index: int
    layers: tuple[int, ...]  # their numbers in the model
    stores: LayerCache
    pages: int  # for each block. A step has a block table for each of them.

    @property
    def whole(self) -> KvSlice:
        layers, stores = range(len(self.layers)), self.stores
        return KvSlice(self.index, layers, range(stores.heads), stores.head_size, planes=stores.planes)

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
class StatePart:
    """In the prefix cache, its block for some tokens is a snapshot: the state after the last of them."""

    index: int
    layers: tuple[int, ...]  # their numbers in the model
    stores: LayerState
    groups: int  # A page has room for only some layers, so they are divided into groups that share pages.
    pages: int = 0  # for each block. That depends on the group's layout, so sizing sets it.

    @property
    def whole(self) -> KvSlice:
        heads = range(self.stores.heads)
        return KvSlice(self.index, range(len(self.layers)), heads, STATE_ROW, self.stores.rows, planes=1)

    @property
    def bytes(self) -> int:
        return self.stores.rows * self.whole.token_bytes("float32")

    def first_block(self, position: int, block_size: int) -> int:
        return max(position // block_size - 1, 0)


Part = CachePart | StatePart


@dataclass(frozen=True)
class CacheSpec:
    parts: tuple[CachePart, ...]  # of KV. Those that keep most come first.
    state: StatePart | None = None

    @classmethod
    def of(cls, layers: Mapping[int, LayerCache | LayerState | None]) -> Self:
        """From what each layer stores, by its number. Some layer must store KV, and all state be alike."""

        def members(kind: LayerCache | LayerState) -> tuple[int, ...]:
            return tuple(number for number in layers if layers[number] == kind)

        kinds = [kind for kind in dict.fromkeys(layers.values()) if isinstance(kind, LayerCache)]
        kinds.sort(key=lambda kind: kind.keeps.first_needed(2**62))
        size = _page_values([(len(members(kind)), kind.values) for kind in kinds])
        parts = tuple(
            CachePart(index, members(kind), kind, _pages(len(members(kind)), kind.values, size))
            for index, kind in enumerate(kinds)
        )
        if not (states := {kind for kind in layers.values() if isinstance(kind, LayerState)}):
            return cls(parts)
        (state,) = states
        groups = _pages(len(members(state)), kinds[0].values, size)
        return cls(parts, StatePart(len(parts), members(state), state, groups))

    @property
    def has_one_shape(self) -> bool:
        return len({replace(part.stores, keeps=KeepAll()) for part in self.parts}) == 1

    def for_ranks(self, held: list[tuple[int, int]]) -> Self:
        """With pages that suit ranks which hold at most so many layers and heads of each part of KV."""
        if self.state:
            return self
        sizes = [
            (layers, replace(part.stores, heads=heads).values)
            for part, (layers, heads) in zip(self.parts, held, strict=True)
        ]
        page = _page_values(sizes)
        return replace(
            self,
            parts=tuple(
                replace(part, pages=_pages(*size, page)) for part, size in zip(self.parts, sizes, strict=True)
            ),
        )

    def with_state_pages(self, pages: int) -> Self:
        return replace(self, state=replace(self.state, pages=pages)) if self.state else self

    @cached_property
    def without_state(self) -> Self:
        return replace(self, state=None)

    @cached_property
    def all_parts(self) -> tuple[Part, ...]:
        return (*self.parts, self.state) if self.state else self.parts

    @cached_property
    def state_pages(self) -> int:
        return self.state.pages if self.state else 0

    @cached_property
    def pages_per_block(self) -> int:
        """For a block of every part of KV. That is the unit of --kv-blocks and of the status."""
        return sum(part.pages for part in self.parts)

    def state_tokens(self, block_size: int) -> int:
        """How many tokens' KV is as large as a state."""
        return self.state_pages * block_size // self.pages_per_block

    def tables_of(self, part: CachePart) -> slice:
        """Its rows among a step's block tables."""
        start = sum(each.pages for each in self.parts[: part.index])
        return slice(start, start + part.pages)

    def most_pages(self, length: int, block_size: int, step_tokens: int) -> int:
        """As `CachePart.most_blocks`. A pool of this size can serve such a sequence."""
        kv = sum(part.pages * part.most_blocks(length, block_size, step_tokens) for part in self.parts)
        return kv + STATES_HELD * self.state_pages

    def longest_sequence(self, num_blocks: int, block_size: int, step_tokens: int, limit: int) -> int:
        """In tokens, up to `limit`, for a pool with so many blocks of every part."""
        pages = partial(self.most_pages, block_size=block_size, step_tokens=step_tokens)
        return bisect_right(range(1, limit + 1), num_blocks * self.pages_per_block, key=pages)

    def bytes_needed(self, length: int, dtype: str) -> int:
        """What a sequence of this length needs of the cache for its next token. A step reads that much."""
        kv = sum(part.tokens_needed(length) * part.whole.token_bytes(dtype) for part in self.parts)
        return kv + (self.state.bytes if self.state and length else 0)

    def for_draft_model(self, draft: "CacheSpec") -> "CacheSpec":
        """A draft model has memory of its own, addressed by the pages of our first part and our state."""
        if not draft.has_one_shape:
            raise KvbatonError("The layers of --draft-model differ in their KV's shape. Give another model.")
        layers = tuple(sorted(layer for part in draft.parts for layer in part.layers))
        stores = replace(draft.parts[0].stores, keeps=KeepAll())
        state = replace(draft.state, index=1) if draft.state else None
        return CacheSpec((CachePart(0, layers, stores, self.parts[0].pages),), state)


class StateLayout(NamedTuple):
    """Where one rank keeps a state. A layer's rows lie head after head, and fill one page after another."""

    heads: int
    head_rows: int
    page_rows: int  # that fit one layer's place within a page
    groups: int

    @property
    def layer_pages(self) -> int:
        """Group g has so many of a block's pages, from g times this on."""
        return -(-self.heads * self.head_rows // self.page_rows)

    @property
    def pages(self) -> int:
        """The leading pages of a block that it uses. Another rank may need more."""
        return self.groups * self.layer_pages


@dataclass(frozen=True)
class RankCache:
    """One rank's share of the cache, and where each of its layers is within the pages."""

    spec: CacheSpec
    slices: tuple[KvSlice, ...]  # one for each part; empty if the rank has none of that part's layers

    @classmethod
    def of(cls, spec: CacheSpec, layers: range, heads: Mapping[int, range]) -> Self:
        """`layers` are the rank's, and `heads` has its KV heads for each part's index."""

        def slice_of(part: Part) -> KvSlice:
            start, stop = (sum(layer < end for layer in part.layers) for end in (layers.start, layers.stop))
            return replace(part.whole, layers=range(start, stop), heads=heads[part.index])

        return cls(spec, tuple(map(slice_of, spec.all_parts)))

    @cached_property
    def page_layers(self) -> tuple[int, ...]:
        """For each part, how many of its layers a page has room for."""
        return tuple(self._page_values // values for values in self._layer_values)

    @property
    def kv_slices(self) -> tuple[KvSlice, ...]:
        return self.slices[: len(self.spec.parts)]

    def state_layout(self, block_size: int, kv_dtype: str) -> StateLayout | None:
        """None if the rank has no recurrent layer."""
        if not ((part := self.spec.state) and (held := self.slices[part.index])):
            return None
        place_bytes = block_size * self._layer_values[part.index] * DTYPE_BYTES[kv_dtype]
        return StateLayout(len(held.heads), held.state_rows, place_bytes // STATE_ROW_BYTES, part.groups)

    def token_bytes(self, dtype: str) -> int:
        """Of one token's place in a page."""
        return self._page_values * DTYPE_BYTES[dtype]

    def locate(self, layer: int) -> tuple[int, int]:
        """For a layer's number in the model: its block table in a step, and its place within a page.

        A recurrent layer has a group in place of a table.
        """
        part = next(part for part in self.spec.all_parts if layer in part.layers)
        page, place = divmod(
            part.layers.index(layer) - self.slices[part.index].layers.start, self.page_layers[part.index]
        )
        return page + (self.spec.tables_of(part).start if isinstance(part, CachePart) else 0), place

    def by_page(self, kv_slice: KvSlice) -> Iterator[tuple[int, range]]:
        """Its layers in order: each of a block's pages, or groups, that has some, and their places there."""
        first, size = self.slices[kv_slice.part].layers.start, self.page_layers[kv_slice.part]
        for page in range(_groups(self.spec.all_parts[kv_slice.part])):
            start = first + page * size
            if layers := _overlap(kv_slice.layers, range(start, start + size)):
                yield page, range(layers.start - start, layers.stop - start)

    @cached_property
    def _layer_values(self) -> list[int]:
        """For each part, of one token in one layer's place. State takes the places of the first part."""
        kv = [math.prod(each.shape(1)[1:]) for each in self.kv_slices]
        return kv + kv[:1] * bool(self.spec.state)

    @cached_property
    def _page_values(self) -> int:
        """For one token. A page has room for a layer of any part, even in a stage that has none."""
        return max(
            max(-(-len(held.layers) // _groups(part)), 1) * values
            for part, held, values in zip(self.spec.all_parts, self.slices, self._layer_values, strict=True)
        )


def _groups(part: Part) -> int:
    """The groups of its layers that share pages. For KV, each takes one page of a block."""
    return part.groups if isinstance(part, StatePart) else part.pages


def _page_values(parts: list[tuple[int, int]]) -> int:
    """A page's size for one token. Each part is its number of layers, and the values of one.

    Pages are as large as they can be with little padding in any part, or failing that with the least.
    """

    def padding(size: int) -> float:
        return max(_pages(layers, values, size) * size / (layers * values) for layers, values in parts)

    sizes = {count * values for layers, values in parts for count in range(1, layers + 1)}
    usable = (size for size in sizes if all(size >= values for _, values in parts))
    return min(usable, key=lambda size: (max(padding(size), MAX_PADDING), -size))


def _pages(layers: int, values: int, page_values: int) -> int:
    return -(-layers // (page_values // values))


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))
