"""DeepSeek's multi-head latent attention, and the indexer that makes it sparse.

A token stores one latent, from which every head's key and value could be made, and one rotated key that all
heads share. The keys and values are never made. Instead each query is multiplied into the latent's space,
and so is each head's weighted sum of latents back out of it.
"""

from dataclasses import dataclass

from kvbaton.common.model.cache import LayerCache
from kvbaton.common.model.matrices import (
    Channels,
    MatrixSlice,
    TpRank,
    column_parallel,
    count_parameters,
    row_parallel,
    whole_matrix,
)
from kvbaton.common.model.rope import Rope, RopeTable

NORM_EPS = 1e-6  # of its inner norms, whatever rms_norm_eps is


@dataclass(frozen=True)
class Indexer:
    """Scores every earlier token by a small key of its own. Attention sees only the `top_k` best.

    Every rank has all of it, so that they choose the same tokens without a collective.
    """

    heads: int
    size: int
    top_k: int
    interleaved: bool  # as in `LatentAttention`


@dataclass(frozen=True)
class LatentAttention:
    hidden: int
    heads: int
    rank: int  # the latent's channels
    query_rank: int | None  # if the queries have a latent too
    key_size: int  # the channels of a head's query and key that are not rotated
    rope_size: int  # and those that are
    value_size: int
    rope: Rope
    interleaved: bool  # RoPE's pairs are adjacent channels
    score_multiplier: float = 1.0  # beyond the usual 1 / sqrt(a query's channels)
    bias: bool = False  # in the projections from and to the hidden states
    indexer: Indexer | None = None
    source_layer: int | None = None  # It sees the tokens that the indexer of that layer chose.

    window = None

    @property
    def cache(self) -> LayerCache:
        """The latent, the rotated key, and then any indexer's key."""
        return LayerCache(
            1, self.rank + self.rope_size + (self.indexer.size if self.indexer else 0), planes=1
        )

    @property
    def rope_table(self) -> RopeTable:
        return RopeTable(self.rope, self.rope_size)

    @property
    def pair_operations(self) -> int:
        return 2 * self.heads * (2 * self.rank + self.rope_size)

    def local_heads(self, tp: TpRank) -> range:
        return tp.share(self.heads)

    def cache_heads(self, tp: TpRank) -> range:
        """Every rank stores the whole latent."""
        return range(1)

    def queries_per_kv(self, tp: TpRank) -> int:
        return len(self.local_heads(tp))

    @property
    def to_latent(self) -> MatrixSlice:
        return whole_matrix("self_attn.kv_a_proj_with_mqa", self.rank + self.rope_size, self.hidden)

    @property
    def to_query_latent(self) -> list[MatrixSlice]:
        return [whole_matrix("self_attn.q_a_proj", self.query_rank, self.hidden)] if self.query_rank else []

    def to_queries(self, tp: TpRank) -> MatrixSlice:
        name = "self_attn.q_b_proj" if self.query_rank else "self_attn.q_proj"
        queries = self._channels(tp, self.key_size + self.rope_size)
        return column_parallel([name], [queries], self.query_rank or self.hidden)[0]

    def from_latent(self, tp: TpRank) -> MatrixSlice:
        """Each head's key, and then its value."""
        channels = self._channels(tp, self.key_size + self.value_size)
        return column_parallel(["self_attn.kv_b_proj"], [channels], self.rank)[0]

    def output(self, tp: TpRank) -> MatrixSlice:
        return row_parallel("self_attn.o_proj", self.hidden, self._channels(tp, self.value_size))

    @property
    def indexer_matrices(self) -> list[MatrixSlice]:
        """Those of its queries, its key, and the weights of its heads."""
        if not (indexer := self.indexer):
            return []
        return [
            whole_matrix("self_attn.indexer.wq_b", indexer.heads * indexer.size, self.query_rank or 0),
            whole_matrix("self_attn.indexer.wk", indexer.size, self.hidden),
            whole_matrix("self_attn.indexer.weights_proj", indexer.heads, self.hidden),
        ]

    def matrices(self, tp: TpRank) -> list[MatrixSlice]:
        """No adapter may change `from_latent`."""
        inputs = self.to_latent, *self.to_query_latent, self.to_queries(tp)
        return [*inputs, *self.indexer_matrices, self.output(tp)]

    def parameters(self, tp: TpRank) -> int:
        return count_parameters([*self.matrices(tp), self.from_latent(tp)])

    def _channels(self, tp: TpRank, head_size: int) -> Channels:
        return Channels.of_heads(self.heads, self.local_heads(tp), head_size)
