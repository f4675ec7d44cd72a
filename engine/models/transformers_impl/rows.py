"""Runs a step's rows through transformers' model, which calls back for each layer's attention.

To the model, each row is a sequence of one token, at the position that it is told. So its own code cannot mix
tokens, of one request or of several. Only our attention does.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from kvbaton.common.model.attention import Attention
from kvbaton.engine.kernels.interface import AttentionSpec, KvCache
from kvbaton.engine.models.rope import cos_sin_table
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

    module: nn.Module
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
    out = _attend.get()(AttentionCall(module, query, key, value, attention_mask, options))
    return out.view(rows, 1, heads, -1), None


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, lambda mask_function, **_: Mask(mask_function))


class RowModel:
    def __init__(self, model: PreTrainedModel) -> None:
        """From now on, the model can be run only through this object."""
        self._model, self._sampled = model, torch.zeros(1, dtype=torch.int32)
        model.config._attn_implementation = _NAME
        model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0][self._sampled])

    @torch.inference_mode()
    def logits(self, tokens: Ints, positions: Ints, sampled: Ints, attend: Attend, **inputs: Any) -> Tensor:
        """[samples, vocabulary], for the `sampled` rows. There must be at least one."""
        _attend.set(attend)
        self._sampled = torch.tensor(sampled)
        ids, position_ids = (torch.tensor(each, dtype=torch.long)[:, None] for each in (tokens, positions))
        output = self._model(input_ids=ids, position_ids=position_ids, use_cache=False, **inputs)
        logits: Tensor = output.logits[:, 0].contiguous()
        return logits


class CachedModel:
    """A model with a KV cache. Its nth call for attention in a step is layer n of the cache."""

    def __init__(self, model: RowModel, shard: Shard, cache: KvCache, context: int) -> None:
        self._model, self._cache, self._layers = model, cache, list[AttentionSpec]()
        mixers = [layer.mixer for layer in shard.config.layers if isinstance(layer.mixer, Attention)]
        no_rotation = cos_sin_table(None, mixers[0].head_size, context)
        for index, mixer in enumerate(mixers):
            table, place = shard.cache.locate(index)
            spec = AttentionSpec(place, mixer.head_starts(shard.tp), no_rotation, mixer.window, table=table)
            self._layers.append(spec)

    def logits(self, batch: ForwardBatch, sampled: Ints) -> Tensor:
        layers = iter(self._layers)

        def attend(call: AttentionCall) -> Tensor:
            q, usual = call.q, call.q.shape[-1] ** -0.5  # the kernels scale by that
            if (scaling := call.options.get("scaling")) not in (None, usual):
                q = q * (scaling / usual)
            qkv = torch.cat([q, call.k, call.v], 1).flatten(1)
            return self._cache.attend(qkv, next(layers), batch).clone()

        offsets = np.repeat(batch.start_positions - batch.row_starts[:-1], np.diff(batch.row_starts))
        return self._model.logits(batch.tokens, offsets + np.arange(len(offsets)), sampled, attend)
