"""The mixer of a transformer: grouped-query attention over cached keys and values."""

from dataclasses import dataclass
from itertools import pairwise

from kvbaton.common.model.cache import KeepAll, KeepWindow, LayerCache
from kvbaton.common.model.matrices import (
    Channels,
    GroupedHeads,
    MatrixSlice,
    TpRank,
    column_parallel,
    count_parameters,
    row_parallel,
)
from kvbaton.common.model.rope import Rope, RopeTable


@dataclass(frozen=True)
class AttentionNames:
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    output: str = "self_attn.o_proj"
    qk_norms: tuple[str, ...] = ("self_attn.q_norm", "self_attn.k_norm")
    sinks: str = "self_attn.sinks"


@dataclass(frozen=True)
class Attention:
    hidden: int
    heads: int  # of queries
    kv_heads: int
    head_size: int
    rope: Rope | None  # None for no position embedding
    window: int | None = None  # the sliding window in tokens; None for full attention
    score_multiplier: float = 1.0  # beyond the usual 1 / sqrt(head size)
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False  # each head's query and key are normalised
    qk_norm_over_all_heads: bool = False  # in place of that, all queries are one vector, and so are all keys
    gated: bool = False  # each head's output is gated. The gate follows its query in the query projection.
    sinks: bool = False  # each head has a logit that takes part in its softmax, and has no value
    v_norm: bool = False  # each head's value is normalised, with no weights
    values_from_keys: bool = False  # the key projection also gives the values
    source_layer: int | None = None  # It has no keys and values of its own, and attends to that layer's.
    names: AttentionNames = AttentionNames()

    @property
    def cache(self) -> LayerCache | None:
        if self.source_layer is not None:
            return None
        return LayerCache(
            self.kv_heads, self.head_size, KeepWindow(self.window) if self.window else KeepAll()
        )

    @property
    def rope_table(self) -> RopeTable:
        return RopeTable(self.rope, self.head_size, self.score_multiplier)

    @property
    def pair_operations(self) -> int:
        """Floating-point operations for one query and one token that it attends to."""
        return 4 * self.heads * self.head_size

    def local_heads(self, tp: TpRank) -> range:
        return self._grouped.local_heads(tp)

    def cache_heads(self, tp: TpRank) -> range:
        """The KV heads that the rank's query heads read. A neighbouring rank may hold a copy of one."""
        return self._grouped.local_groups(tp)

    def copied_kv_heads(self, tp: TpRank) -> int:
        """1 if an earlier rank also holds the rank's first KV head, and else 0."""
        return int(self.local_heads(tp).start % self._grouped.group_size > 0)

    def head_starts(self, tp: TpRank) -> tuple[int, ...]:
        """[KV heads + 1]: the local index of each KV head's first query head, then the total."""
        local, group = self.local_heads(tp), self._grouped.group_size
        return *(max(head * group - local.start, 0) for head in self.cache_heads(tp)), len(local)

    def queries_per_kv(self, tp: TpRank) -> int:
        """The largest number of the rank's query heads that share one KV head."""
        return max(stop - start for start, stop in pairwise(self.head_starts(tp)))

    def matrices(self, tp: TpRank) -> list[MatrixSlice]:
        """Those of the query, key and value projections that it has, and the output projection."""
        local, size = self.local_heads(tp), self.head_size
        queries = Channels.of_heads(self.heads, local, 2 * size if self.gated else size)
        keys = Channels.of_heads(self.kv_heads, self.cache_heads(tp), size)
        count = 1 if self.source_layer is not None else 2 if self.values_from_keys else 3
        qkv = column_parallel(self.names.qkv[:count], (queries, keys, keys)[:count], self.hidden)
        return [
            *qkv,
            row_parallel(self.names.output, self.hidden, Channels.of_heads(self.heads, local, size)),
        ]

    def parameters(self, tp: TpRank) -> int:
        return count_parameters(self.matrices(tp))

    @property
    def _grouped(self) -> GroupedHeads:
        return GroupedHeads(self.heads, self.kv_heads)
