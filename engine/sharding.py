"""Which part of a model each rank holds. Nothing needs to divide evenly."""

from dataclasses import dataclass
from itertools import pairwise

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model_config import ModelConfig
from kvbaton.kvtransfer.plan import KvSlice


@dataclass(frozen=True)
class Layout:
    """`pp` stages, each of `tp` ranks."""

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


def even_part(count: int, parts: int, index: int) -> range:
    """The first parts take what is left over."""
    size, extra = divmod(count, parts)
    start = index * size + min(index, extra)
    return range(start, start + size + (index < extra))


@dataclass(frozen=True)
class Shard:
    config: ModelConfig
    layout: Layout = Layout()
    stage: int = 0
    position: int = 0  # within its stage, in the collective's order

    @property
    def embeds(self) -> bool:
        return self.stage == 0

    @property
    def has_head(self) -> bool:
        return self.stage == self.layout.pp - 1

    @property
    def samples(self) -> bool:
        return self.has_head and self.position == 0

    @property
    def layers(self) -> range:
        return even_part(self.config.layers, self.layout.pp, self.stage)

    @property
    def intermediate(self) -> range:
        return self._own(self.config.intermediate)

    @property
    def vocabulary(self) -> range:
        return self._own(self.config.vocabulary)

    @property
    def query_heads(self) -> range:
        """Whole KV heads' worth while each rank can have one, so that no KV is stored twice."""
        if self.layout.tp > self.config.kv_heads:
            return self._own(self.config.query_heads)
        kv_heads = self._own(self.config.kv_heads)
        return range(kv_heads.start * self._group, kv_heads.stop * self._group)

    @property
    def kv_heads(self) -> range:
        """Those that its query heads read. A neighbour may hold a copy."""
        return range(self.query_heads[0] // self._group, self.query_heads[-1] // self._group + 1)

    @property
    def head_starts(self) -> tuple[int, ...]:
        """Where each of its KV heads' query heads start among its own, and where the last end."""
        own = self.query_heads
        return (*(max(head * self._group - own.start, 0) for head in self.kv_heads), len(own))

    @property
    def group(self) -> int:
        """The most of its query heads that share a KV head."""
        return max(stop - start for start, stop in pairwise(self.head_starts))

    @property
    def kv(self) -> KvSlice:
        return KvSlice(self.layers, self.kv_heads)

    @property
    def parameters(self) -> int:
        c = self.config
        attention = 2 * (len(self.query_heads) + len(self.kv_heads)) * c.head_size
        tables = (self.embeds or self.has_head) if c.tied_embeddings else self.embeds + self.has_head
        layer = attention + 3 * len(self.intermediate)
        return c.hidden * (len(self.layers) * layer + tables * len(self.vocabulary))

    @property
    def _group(self) -> int:
        return self.config.query_heads // self.config.kv_heads

    def _own(self, count: int) -> range:
        return even_part(count, self.layout.tp, self.position)


def shards(config: ModelConfig, layout: Layout) -> list[Shard]:
    layout.check(config)
    return [Shard(config, layout, *divmod(rank, layout.tp)) for rank in range(layout.ranks)]
