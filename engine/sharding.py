"""Which part of a model each rank holds. Layers, heads and channels need not divide evenly."""

from dataclasses import dataclass
from itertools import pairwise

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.cache import CacheSpec, RankCache
from kvbaton.common.model.config import ModelConfig


@dataclass(frozen=True)
class Layout:
    """A group's parallelism: `pp` pipeline stages, each of `tp` tensor-parallel ranks."""

    tp: int = 1
    pp: int = 1

    @property
    def ranks(self) -> int:
        return self.tp * self.pp

    def __str__(self) -> str:
        return f"TP={self.tp} x PP={self.pp}"

    def check(self, config: ModelConfig) -> None:
        if self.pp > config.layers:
            raise KvbatonError(
                f"PP={self.pp} is more stages than this model's {config.layers} layers. Lower --pp."
            )
        if self.tp > config.query_heads:
            heads = f"{config.query_heads} attention heads"
            raise KvbatonError(
                f"TP={self.tp} is more ranks than this model's {heads}. Lower --tp, or use --pp."
            )


def split_range(count: int, parts: int, index: int) -> range:
    """Part `index` of range(count) split into `parts`. The first parts take the remainder."""
    size, extra = divmod(count, parts)
    start = index * size + min(index, extra)
    return range(start, start + size + (index < extra))


@dataclass(frozen=True)
class Shard:
    """One rank's part of the model. Each range is of indices into the whole model."""

    config: ModelConfig
    layout: Layout = Layout()
    stage: int = 0
    tp_rank: int = 0  # its index within its stage, in the order of the stage's collective
    drafts_for: CacheSpec | None = None  # if it is a draft model: the served model's cache

    @property
    def has_embedding(self) -> bool:
        return self.stage == 0

    @property
    def has_lm_head(self) -> bool:
        return self.stage == self.layout.pp - 1

    @property
    def is_sampler(self) -> bool:
        """Whether this is the one rank of its group that samples tokens."""
        return self.has_lm_head and self.tp_rank == 0

    @property
    def layers(self) -> range:
        return split_range(self.config.layers, self.layout.pp, self.stage)

    @property
    def intermediate(self) -> range:
        return self._local_range(self.config.intermediate)

    @property
    def expert_intermediate(self) -> range:
        """Every rank has a part of every expert, so that all have equal work whichever experts are chosen."""
        return self._local_range(self.config.expert_intermediate)

    @property
    def vocabulary(self) -> range:
        return self._local_range(self.config.vocabulary)

    @property
    def query_heads(self) -> range:
        """Split on KV head boundaries if every rank can have a KV head, so that no KV is stored twice."""
        if self.layout.tp > self.config.kv_heads:
            return self._local_range(self.config.query_heads)
        kv_heads = self._local_range(self.config.kv_heads)
        return range(kv_heads.start * self._model_queries_per_kv, kv_heads.stop * self._model_queries_per_kv)

    @property
    def kv_heads(self) -> range:
        """The KV heads that its query heads read. A neighbouring rank may hold a copy of one."""
        return range(
            self.query_heads[0] // self._model_queries_per_kv,
            self.query_heads[-1] // self._model_queries_per_kv + 1,
        )

    @property
    def head_starts(self) -> tuple[int, ...]:
        """[KV heads + 1]: the local index of each KV head's first query head, then the total."""
        local = self.query_heads
        return (
            *(max(head * self._model_queries_per_kv - local.start, 0) for head in self.kv_heads),
            len(local),
        )

    @property
    def queries_per_kv(self) -> int:
        """The largest number of its query heads that share one KV head."""
        return max(stop - start for start, stop in pairwise(self.head_starts))

    @property
    def cache(self) -> RankCache:
        spec = self.drafts_for.for_draft_model(self.config.cache) if self.drafts_for else self.config.cache
        return RankCache.of(spec, self.layers, {part.index: self.kv_heads for part in spec.parts})

    @property
    def parameters(self) -> int:
        c = self.config
        attention = 2 * (len(self.query_heads) + len(self.kv_heads)) * c.head_size
        dense, routed = 3 * len(self.intermediate), c.experts * (3 * len(self.expert_intermediate) + 1)
        layers = sum(attention + (routed if index in c.routed_layers else dense) for index in self.layers)
        return c.hidden * layers + self.sensitive_parameters

    @property
    def sensitive_parameters(self) -> int:
        """Those that quantization keeps at 8 bits: the embeddings and the LM head."""
        c = self.config
        vocab_matrices = (
            (self.has_embedding or self.has_lm_head)
            if c.tied_embeddings
            else self.has_embedding + self.has_lm_head
        )
        return c.hidden * vocab_matrices * len(self.vocabulary)

    @property
    def _model_queries_per_kv(self) -> int:
        return self.config.query_heads // self.config.kv_heads

    def _local_range(self, count: int) -> range:
        return split_range(count, self.layout.tp, self.tp_rank)


def shards(config: ModelConfig, layout: Layout) -> list[Shard]:
    layout.check(config)
    return [Shard(config, layout, *divmod(rank, layout.tp)) for rank in range(layout.ranks)]
