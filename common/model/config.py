"""A whole model's specification: its layers, and what is around them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.attention import Attention
from kvbaton.common.model.cache import CachePart, CacheSpec
from kvbaton.common.model.feed_forward import Routed
from kvbaton.common.model.latent_attention import LatentAttention
from kvbaton.common.model.layers import LayerSpec
from kvbaton.common.model.matrices import WHOLE, TpRank, split_range
from kvbaton.common.model.quantized import StoredFormat
from kvbaton.common.setting_types import Dtype

Feature = Literal["attention sinks", "latent attention", "KV of several shapes"]  # that some devices lack


@dataclass(frozen=True)
class OuterNames:
    """Of the modules before and after the layers."""

    embedding: str = "model.embed_tokens"
    norm: str = "model.norm"


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocabulary: int
    hidden: int
    layers: tuple[LayerSpec, ...]
    context: int
    dtype: Dtype
    tied_embeddings: bool
    norm_eps: float
    norm_offset: float = 0.0  # added to every norm's weights
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0  # on each block's output
    logits_divisor: float = 1.0
    logits_cap: float | None = None  # The logits are then cap * tanh(logits / cap).
    stored_format: StoredFormat | None = None  # of a quantized checkpoint
    names: OuterNames = OuterNames()

    def resolve_max_model_len(self, max_model_len: int | None) -> int:
        if max_model_len and max_model_len > self.context:
            raise KvbatonError(f"--max-model-len {max_model_len} is more than this model's {self.context}.")
        return max_model_len or self.context

    @cached_property
    def cache(self) -> CacheSpec:
        """Its pages are those of a group with one rank."""
        return CacheSpec.of({index: layer.mixer.cache for index, layer in enumerate(self.layers)})

    def cache_for(self, tp: int, pp: int) -> CacheSpec:
        """The same parts, with the pages of a group that has this layout."""

        def most_held(part: CachePart) -> tuple[int, int]:
            layers = max(sum(layer in stage for layer in part.layers) for stage in stages)
            mixer = self.layers[part.layers[0]].mixer
            return layers, max(len(mixer.cache_heads(TpRank(rank, tp))) for rank in range(tp))

        stages = [self.stage_layers(stage, pp) for stage in range(pp)]
        return self.cache.for_ranks(list(map(most_held, self.cache.parts)))

    def stage_layers(self, stage: int, stages: int) -> range:
        bounds = [*self.stage_starts, len(self.layers)]
        own = split_range(len(self.stage_starts), stages, stage)
        return range(bounds[own.start], bounds[own.stop])

    @property
    def features(self) -> set[Feature]:
        mixers = [layer.mixer for layer in self.layers]
        has: dict[Feature, bool] = {
            "attention sinks": any(isinstance(each, Attention) and each.sinks for each in mixers),
            "latent attention": any(isinstance(each, LatentAttention) for each in mixers),
            "KV of several shapes": not self.cache.has_one_shape,
        }
        return {feature for feature in has if has[feature]}

    @cached_property
    def layer_parameters(self) -> int:
        return sum(layer.parameters(WHOLE) for layer in self.layers)

    @property
    def parameters(self) -> int:
        for_each_token = self.hidden * (1 if self.tied_embeddings else 2) + self.per_layer_width
        return self.layer_parameters + self.vocabulary * for_each_token

    @cached_property
    def per_layer_width(self) -> int:
        """Of the table of per-layer embeddings, or 0 if there is none."""
        return sum(layer.per_layer_input.size for layer in self.layers if layer.per_layer_input)

    @cached_property
    def stage_starts(self) -> list[int]:
        """The layers at which a pipeline stage can begin. Only the hidden states pass between stages."""
        starts = list[int]()
        for index, layer in enumerate(self.layers):
            starts.append(index)
            source = 0 if layer.per_layer_input else layer.mixer.source_layer
            while source is not None and starts[-1] > source:
                starts.pop()
        return starts

    @property
    def rope_values(self) -> int:
        """For one position, in all the tables of engine/models/rope.py that its layers need."""
        tables = {layer.mixer.rope_table for layer in self.layers}
        return sum(table.channels for table in tables if table)

    @property
    def mixtures(self) -> list[Routed]:
        return [mixture for layer in self.layers if (mixture := layer.mixture)]

    @cached_property
    def expert_parameters(self) -> tuple[int, int]:
        """In all its experts, and in those that one token uses."""
        every, used = zip(
            *(layer.feed_forward.expert_parameters(WHOLE) for layer in self.layers), strict=True
        )
        return sum(every), sum(used)

    @property
    def pair_operations(self) -> int:
        """Floating-point operations for one query and one token that all its layers attend to."""
        return sum(layer.mixer.pair_operations for layer in self.layers)
