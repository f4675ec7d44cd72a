"""The mixer of a transformer: grouped-query attention over cached keys and values."""

from dataclasses import dataclass
from itertools import pairwise

from kvbaton.common.model.cache import KeepAll, KeepWindow, LayerCache
from kvbaton.common.model.matrices import (
    Channels,
    MatrixSlice,
    TpRank,
    column_parallel,
    count_parameters,
    row_parallel,
)
from kvbaton.common.model.rope import Rope


@dataclass(frozen=True)
class AttentionNames:
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    output: str = "self_attn.o_proj"
    qk_norms: tuple[str, ...] = ("self_attn.q_norm", "self_attn.k_norm")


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
    qk_norm: bool = False
    names: AttentionNames = AttentionNames()

    @property
    def cache(self) -> LayerCache:
        return LayerCache(
            self.kv_heads, self.head_size, KeepWindow(self.window) if self.window else KeepAll()
        )

    @property
    def pair_operations(self) -> int:
        """Floating-point operations for one query and one token that it attends to."""
        return 4 * self.heads * self.head_size

    def local_heads(self, tp: TpRank) -> range:
        """Split on KV head boundaries if every rank can have a KV head, so that no KV is stored twice."""
        if tp.ranks > self.kv_heads:
            return tp.share(self.heads)
        kv_heads = tp.share(self.kv_heads)
        return range(kv_heads.start * self._group, kv_heads.stop * self._group)

    def cache_heads(self, tp: TpRank) -> range:
        """The KV heads that the rank's query heads read. A neighbouring rank may hold a copy of one."""
        local = self.local_heads(tp)
        return range(local[0] // self._group, local[-1] // self._group + 1)

    def head_starts(self, tp: TpRank) -> tuple[int, ...]:
        """[KV heads + 1]: the local index of each KV head's first query head, then the total."""
        local = self.local_heads(tp)
        return *(max(head * self._group - local.start, 0) for head in self.cache_heads(tp)), len(local)

    def queries_per_kv(self, tp: TpRank) -> int:
        """The largest number of the rank's query heads that share one KV head."""
        return max(stop - start for start, stop in pairwise(self.head_starts(tp)))

    def matrices(self, tp: TpRank) -> list[MatrixSlice]:
        """The query, key, value and output projections."""
        queries = self._channels(self.heads, self.local_heads(tp))
        keys = self._channels(self.kv_heads, self.cache_heads(tp))
        qkv = column_parallel(self.names.qkv, (queries, keys, keys), self.hidden)
        return [*qkv, row_parallel(self.names.output, self.hidden, queries)]

    def parameters(self, tp: TpRank) -> int:
        return count_parameters(self.matrices(tp))

    @property
    def _group(self) -> int:
        """The query heads of each KV head."""
        return self.heads // self.kv_heads

    def _channels(self, heads: int, local: range) -> Channels:
        size = self.head_size
        return Channels(heads * size, range(local.start * size, local.stop * size))
