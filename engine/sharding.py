"""Which part of a model each rank holds. Each kind of layer says how it is split within a stage."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.cache import CachePart, CacheSpec, RankCache
from kvbaton.common.model.config import ModelConfig
from kvbaton.common.model.layers import LayerSpec
from kvbaton.common.model.matrices import TpRank
from kvbaton.common.settings import PoolSettings


@dataclass(frozen=True)
class Layout:
    """A group's parallelism: `pp` pipeline stages, each of `tp` tensor-parallel ranks."""

    tp: int = 1
    pp: int = 1
    expert_parallel: bool = False  # a stage's ranks hold whole experts

    @classmethod
    def of(cls, settings: PoolSettings) -> Self:
        """A lone rank has every expert whole, so the flag makes no other layout of it."""
        return cls(settings.tp, settings.pp, settings.expert_parallel and settings.tp > 1)

    @property
    def ranks(self) -> int:
        return self.tp * self.pp

    def __str__(self) -> str:
        return f"TP={self.tp} x PP={self.pp}" + " (expert-parallel)" * self.expert_parallel

    def check(self, config: ModelConfig) -> None:
        layers, heads = len(config.layers), min(layer.mixer.heads for layer in config.layers)
        if self.pp > layers:
            raise KvbatonError(f"PP={self.pp} is more stages than this model's {layers} layers. Lower --pp.")
        if self.pp > (stages := len(config.stage_starts)):
            raise KvbatonError(
                f"PP={self.pp} is more than the {stages} that this model allows, because its layers share "
                "KV, an indexer or per-layer embeddings. Lower --pp, or use --tp."
            )
        if self.tp > heads:
            raise KvbatonError(
                f"TP={self.tp} is more ranks than this model's {heads} heads. Lower --tp, or use --pp."
            )
        experts = min((each.experts for each in config.mixtures), default=self.tp)
        if self.expert_parallel and self.tp > experts:
            raise KvbatonError(
                f"TP={self.tp} is more ranks than this model's {experts} experts. Lower --tp, or leave out "
                "--expert-parallel."
            )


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
    def tp(self) -> TpRank:
        return TpRank(self.tp_rank, self.layout.tp, self.layout.expert_parallel)

    @property
    def layers(self) -> range:
        return self.config.stage_layers(self.stage, self.layout.pp)

    @property
    def layer_specs(self) -> list[LayerSpec]:
        return [self.config.layers[index] for index in self.layers]

    @property
    def vocabulary(self) -> range:
        return self.tp.share(self.config.vocabulary)

    def queries_per_kv(self, part: CachePart) -> int:
        """The largest number of its query heads that share one KV head."""
        return max(self.config.layers[index].mixer.queries_per_kv(self.tp) for index in part.layers)

    @cached_property
    def group_cache(self) -> CacheSpec:
        """Of the group's served model, whose pages a draft model has too."""
        return self.drafts_for or self.config.cache_for(self.layout.tp, self.layout.pp)

    @property
    def cache(self) -> RankCache:
        layers = self.config.layers
        spec = self.drafts_for.for_draft_model(self.config.cache) if self.drafts_for else self.group_cache
        heads = {part.index: layers[part.layers[0]].mixer.cache_heads(self.tp) for part in spec.all_parts}
        return RankCache.of(spec, self.layers, heads)

    @property
    def parameters(self) -> int:
        return sum(layer.parameters(self.tp) for layer in self.layer_specs) + self.sensitive_parameters

    @property
    def sensitive_parameters(self) -> int:
        """Those that quantization keeps at 8 bits: the embeddings and the LM head."""
        c = self.config
        vocab_matrices = (
            (self.has_embedding or self.has_lm_head)
            if c.tied_embeddings
            else self.has_embedding + self.has_lm_head
        )
        return (c.hidden * vocab_matrices + c.per_layer_width) * len(self.vocabulary)


def shards(config: ModelConfig, layout: Layout) -> list[Shard]:
    layout.check(config)
    return [Shard(config, layout, *divmod(rank, layout.tp)) for rank in range(layout.ranks)]
