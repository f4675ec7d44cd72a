"""Builds one rank's decoder from its slice of a checkpoint that has transformers' tensor names."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

from torch import Tensor

from kvbaton.common.model.absent import Absent
from kvbaton.common.model.layers import FeedForward, Mixer, NormNames
from kvbaton.common.model.matrices import MatrixSlice
from kvbaton.common.model.per_layer_input import TABLE_NAME
from kvbaton.engine.kernels.interface import Matrix
from kvbaton.engine.models import layer_end
from kvbaton.engine.models.decoder import Decoder, Layer, skip
from kvbaton.engine.models.feed_forward import FEED_FORWARDS
from kvbaton.engine.models.mixers import MIXERS
from kvbaton.engine.models.parallel import VocabParallelMatrix
from kvbaton.engine.models.quantized import is_quantized
from kvbaton.engine.models.rope import cos_sin_table
from kvbaton.engine.models.unread import check_layer_count, check_layer_was_read, check_rest_was_read
from kvbaton.engine.models.weight_loader import LayerLoader, Norms, WeightLoader
from kvbaton.engine.step import Ints


class Loader(WeightLoader):
    def decoder(self, context: int) -> Decoder:
        s = self.shard
        check_layer_count(self.checkpoint, len(s.config.layers))
        cos_sin = cache(lambda rope, size, multiplier: cos_sin_table(rope, size, context, multiplier))
        reads_every_tensor, layers = s.tp_rank == 0 and not self.shapes_only, []
        carried = dict[str, Tensor]()
        for index in s.layers:
            layers.append(
                self._layer(LayerLoader(**vars(self), index=index, cos_sin=cos_sin, carried=carried))
            )
            if reads_every_tensor:
                check_layer_was_read(self.checkpoint, index)
        decoder = self._with_per_layer_embeddings(self._with_vocabulary(layers))
        if reads_every_tensor:
            check_rest_was_read(self.checkpoint, s)
        return decoder

    def _layer(self, loader: LayerLoader) -> Layer:
        spec, hidden = self.shard.config.layers[loader.index], self.shard.config.hidden

        def load(block: Mixer | FeedForward, names: NormNames, kinds: Mapping[type, Any]) -> Any:
            if isinstance(block, Absent):
                return skip
            before = loader.norm(names.before, hidden)
            norms = Norms(before, loader.norm(names.after, hidden) if names.after else None)
            return kinds[type(block)](block, norms, loader)

        return Layer(
            load(spec.mixer, spec.mixer_norms, MIXERS),
            load(spec.feed_forward, spec.feed_forward_norms, FEED_FORWARDS),
            layer_end.load(spec, loader, self),
            stores=spec.mixer.cache is not None,
        )

    def _with_vocabulary(self, layers: list[Layer]) -> Decoder:
        s, c = self.shard, self.shard.config
        if not (s.has_embedding or s.has_lm_head):
            return Decoder(None, layers, None)
        (embedding, lm_head), vocab_matrix = (
            self._vocab_names(),
            cache(partial(self._vocab_matrix, width=c.hidden)),
        )
        embed = self._embed(vocab_matrix(embedding)) if s.has_embedding else None
        if not s.has_lm_head:
            return Decoder(embed, layers, None)
        return Decoder(embed, layers, self._lm_head(vocab_matrix(lm_head)), c.hidden)

    def _with_per_layer_embeddings(self, decoder: Decoder) -> Decoder:
        c, join, embed = self.shard.config, self.backend.join_columns, decoder.embed
        if not (c.per_layer_width and embed):
            return decoder
        table, hidden = self._vocab_matrix(TABLE_NAME, c.per_layer_width), range(c.hidden)
        return replace(
            decoder,
            embed=lambda ids: join(
                "inputs", (embed(ids), hidden), (table.lookup(ids), range(c.per_layer_width))
            ),
            first_hidden=lambda inputs: join("hidden", (inputs, hidden)),
        )

    def _lm_head(self, matrix: Matrix | VocabParallelMatrix) -> Callable[[Tensor], Tensor]:
        c = self.shard.config
        norm = self.norm(c.names.norm, c.hidden)
        project = partial(matrix.project, norm=replace(norm, weight=norm.weight / c.logits_divisor))
        if not (c.logits_cap and self.shard.is_sampler):  # no other rank may use the gathered logits
            return project
        cap = c.logits_cap
        return lambda hidden: self.backend.soft_cap(project(hidden), cap)

    def _vocab_names(self) -> tuple[str, str]:
        """Of the embeddings and the LM head. As in transformers, stored ones that differ are not tied."""
        c = self.shard.config
        names = c.names.embedding, "lm_head"
        stored = [name for name in names if f"{name}.weight" in self.checkpoint]
        if not (c.tied_embeddings and stored) or is_quantized(self.checkpoint, "lm_head"):
            return names
        first, last = (f"{name}.weight" for name in (stored[0], stored[-1]))
        differ = first != last and not self.checkpoint.are_equal(first, last, (c.vocabulary, c.hidden))
        return names if differ else (stored[0], stored[0])

    def _embed(self, matrix: Matrix | VocabParallelMatrix) -> Callable[[Ints], Tensor]:
        factor = self.rounded(self.shard.config.embedding_multiplier)
        if factor == 1:
            return matrix.lookup
        return lambda tokens: self.backend.scale(matrix.lookup(tokens), factor)

    def _vocab_matrix(self, name: str, width: int) -> Matrix | VocabParallelMatrix:
        c, tokens = self.shard.config, self.shard.vocabulary
        weights = self.weights(MatrixSlice(name, (c.vocabulary, width), tokens, range(width)))
        local = self.backend.matrix(weights, sensitive=True)
        if self.communicator is None:
            return local
        widths = tuple(len(replace(self.shard, tp_rank=i).vocabulary) for i in range(self.shard.layout.tp))
        return VocabParallelMatrix(local, tokens.start, widths, self.communicator, self.backend.zeros_like)
