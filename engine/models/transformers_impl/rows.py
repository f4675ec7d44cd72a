"""Runs a step's rows through transformers' model, which calls back for each layer's attention.

To the model, each row is a sequence of one token, at the position that it is told. So its own code cannot mix
tokens, of one request or of several. Only our attention does.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from kvbaton.common.model.attention import Attention
from kvbaton.engine.kernels.interface import KvCache
from kvbaton.engine.kernels.specs import AttentionSpec
from kvbaton.engine.models.rope import cos_sin_table
from kvbaton.engine.models.transformers_impl.replay import recorder
from kvbaton.engine.sharding import Shard
from kvbaton.engine.step import ForwardBatch, Ints

_NAME = "kvbaton"  # among transformers' implementations of attention


@dataclass(frozen=True)
class Mask:
    """What a layer gets in place of a mask's tensor, so a model that computes with its mask fails."""

    allows: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # by sequence, head, query and key position


@dataclass(frozen=True, slots=True)
class AttentionCall:
    """Tensors are [rows, heads, 1, head size]. The model has applied any RoPE and norms to them."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: object
    options: dict[str, Any]


Attend = Callable[[AttentionCall], Tensor]  # returns [rows, heads * head size]
_attend = ContextVar[Attend]("attend")


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **options: Any
) -> tuple[Tensor, None]:
    rows, heads, _, _ = query.shape
    out = _attend.get()(AttentionCall(query, key, value, attention_mask, options))
    return out.view(rows, 1, heads, -1), None


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, lambda mask_function, **_: Mask(mask_function))


class RowModel:
    def __init__(self, model: PreTrainedModel) -> None:
        """From now on, the model can be run only through this object."""
        self._model, self._sampled = model, torch.zeros(1, dtype=torch.long)
        model.config._attn_implementation = _NAME
        lm_head = model.get_output_embeddings()
        lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0].index_select(0, self._sampled))

    def forward(
        self, tokens: Tensor, positions: Tensor, sampled: Tensor, attend: Attend, **more: Any
    ) -> Tensor:
        """The logits of the `sampled` rows, of which there must be at least one."""
        # Without a mask for padding, transformers would read the positions to look for packed sequences.
        more |= {"input_ids": tokens[:, None], "attention_mask": torch.ones_like(tokens[:, None])}
        self._sampled, previous = sampled, _attend.set(attend)
        try:
            output = self._model(position_ids=positions[:, None], use_cache=False, **more)
        finally:
            _attend.reset(previous)
        logits: Tensor = output.logits[:, 0].contiguous()
        return logits


class CachedModel:
    """A model with a KV cache. Its nth call for attention in a step is layer n of the cache."""

    def __init__(self, model: RowModel, shard: Shard, cache: KvCache, context: int) -> None:
        self.context, self._model, self._cache, self._layers = context, model, cache, list[AttentionSpec]()
        self._tables = shard.group_cache.pages_per_block
        mixers = [layer.mixer for layer in shard.config.layers if isinstance(layer.mixer, Attention)]
        no_rotation = {size: cos_sin_table(None, size, context) for size in {m.head_size for m in mixers}}
        for index, mixer in enumerate(mixers):
            table, place = shard.cache.locate(index)
            starts, cos_sin = mixer.head_starts(shard.tp), no_rotation[mixer.head_size]
            self._layers.append(AttentionSpec(place, starts, cos_sin, mixer.window, table=table))

    @torch.inference_mode()
    def logits(self, batch: ForwardBatch, sampled: Ints) -> Tensor:
        tokens, positions = (torch.tensor(each).long() for each in (batch.tokens, positions_of(batch)))
        return self.forward(tokens, positions, torch.tensor(sampled).long(), batch)

    def forward(
        self, tokens: Tensor, positions: Tensor, sampled: Tensor, batch: ForwardBatch | None
    ) -> Tensor:
        """With no batch, the step is being recorded."""
        layers = iter(self._layers)

        def attend(call: AttentionCall) -> Tensor:
            q, (_, heads, _, size), layer = call.q, call.q.shape, next(layers)
            if (scaling := call.options.get("scaling")) not in (None, size**-0.5):  # the kernels apply that
                q = q * (scaling * size**0.5)
            if (sinks := call.options.get("s_aux")) is not None:
                layer = replace(layer, sinks=sinks)
            qkv = torch.cat([q, call.k, call.v], 1).flatten(1)
            if recorded := recorder.get():
                return recorded.kernel(
                    lambda x, batch: self._cache.attend(x, layer, batch), qkv, heads * size, reads_batch=True
                )
            assert batch
            return self._cache.attend(qkv, layer, batch).clone()

        return self._model.forward(tokens, positions, sampled, attend)

    def batch_of(self, tokens: Ints, chunks: Sequence[range]) -> ForwardBatch:
        """For a check. Each chunk has some positions of a sequence, which fits one of the first blocks."""
        row_starts = np.cumsum([0, *map(len, chunks)], dtype=np.int32)
        start_positions = np.array([chunk.start for chunk in chunks], np.int32)
        table_starts = np.arange(len(chunks) + 1, dtype=np.int32)
        pages = np.arange(self._tables * len(chunks), dtype=np.int32).reshape(self._tables, -1)
        block_size = self._cache.shape.block_size
        return ForwardBatch(tokens, row_starts, start_positions, table_starts, pages, block_size)


def positions_of(batch: ForwardBatch) -> Ints:
    """[rows]"""
    offsets = np.repeat(batch.start_positions - batch.row_starts[:-1], np.diff(batch.row_starts))
    return offsets + np.arange(len(offsets), dtype=np.int32)
