"""Finds out from its config.json alone whether a model fits, and what its layers store.

It builds the model without weights, runs a few rows through it, and notes what each layer asks of attention.
That shows what a comparison of a few tokens would miss, such as a window of thousands.

As a program, it reads config.json from its input. common/model/transformers_config.py starts it.
"""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.config_json import MAX_HEAD_SIZE
from kvbaton.common.model.rope import LAYER_TYPES
from kvbaton.common.model.transformers_config import REFUSED, AttentionShape, Description
from kvbaton.engine.models.transformers_impl.architecture import Unfit, find_architecture, refusing
from kvbaton.engine.models.transformers_impl.matrices import replace_matrices
from kvbaton.engine.models.transformers_impl.rows import AttentionCall, Mask, RowModel
from kvbaton.engine.step import Ints

# The options of attention that change nothing, or that are applied. A window is taken from the mask.
_USUAL_OPTIONS = ("scaling", "dropout", "sliding_window", "is_causal", "position_ids", "output_router_logits")
_OPTION_NAMES = {"softcap": "soft-capping", "s_aux": "computed sinks", "position_bias": "a position bias"}


def describe(raw: dict[str, Any]) -> Description:
    with refusing(raw["model_type"]):
        architecture, config = find_architecture(raw)
        with torch.device("meta"):
            model = architecture(config).eval()
        _check_layers(model, config)
        context, parameters = _context(config), model.num_parameters()
        embedding = model.get_input_embeddings().weight
        is_tied = embedding is model.get_output_embeddings().weight
        calls, vocabulary = _trace(model, context)
        window = cache(lambda mask: _window(mask, context))
        layers = tuple(AttentionShape(*_heads(call), window(call.mask)) for call in calls)
        if len(layers) < config.num_hidden_layers:
            raise Unfit(f"only {len(layers)} of its {config.num_hidden_layers} layers have attention")
        return Description(vocabulary, embedding.shape[1], context, is_tied, parameters, layers)


def _check_layers(model: PreTrainedModel, config: PreTrainedConfig) -> None:
    if any(isinstance(module, nn.Conv1d) for module in model.modules()):
        raise Unfit("it has recurrent or convolutional layers")
    for kind in getattr(config, "layer_types", None) or ():
        if kind not in LAYER_TYPES:
            raise Unfit(f"it has layers of the type {kind}")
    if getattr(config, "alibi", False):
        raise Unfit("its attention has ALiBi")
    if not model._can_set_attn_implementation():
        raise Unfit("its code computes attention itself, and not through transformers' AttentionInterface")


def _context(config: PreTrainedConfig) -> int:
    """Past its original context, LongRoPE changes the keys of earlier tokens, which are cached by then."""
    if not (context := getattr(config, "max_position_embeddings", None)):
        raise Unfit("its config has no max_position_embeddings")
    given = getattr(config, "rope_parameters", None) or {}
    ropes = [each for each in (given, *given.values()) if isinstance(each, dict)]
    long = (each["original_max_position_embeddings"] for each in ropes if each.get("rope_type") == "longrope")
    return int(min([context, *long]))


@dataclass(frozen=True)
class _NoWeights:
    """A matrix that costs nothing, but whose output follows its input."""

    shape: torch.Size

    def project(self, x: Tensor) -> Tensor:
        return x[:, torch.arange(self.shape[0]) % self.shape[1]].tanh()

    def lookup(self, tokens: Ints) -> Tensor:
        return torch.linspace(-1, 2, self.shape[1]).repeat(len(tokens), 1)


def _ones_like(tensor: Tensor) -> Tensor:
    """A table, which may be large, takes no memory. A vector may be written to, as RoPE's frequencies are."""
    return torch.ones(tensor.shape[-1:], dtype=tensor.dtype).expand(tensor.shape)


class _LongCache(DynamicCache):  # type: ignore[misc]
    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return 1 << 20


@torch.no_grad()
def _trace(model: PreTrainedModel, context: int) -> tuple[list[AttentionCall], int]:
    """Its calls for attention, and the size of its vocabulary."""
    for stand_in in replace_matrices(model):
        stand_in.use(_NoWeights(stand_in.weights.shape))
    model._apply(_ones_like)
    row_model = RowModel(model)

    def run(positions: list[int], **inputs: Any) -> tuple[list[AttentionCall], int]:
        def attend(call: AttentionCall) -> Tensor:
            calls.append(call)
            return call.q.new_ones(len(call.q), call.q.shape[1] * call.v.shape[-1])

        calls, zeros = list[AttentionCall](), torch.zeros(len(positions), dtype=torch.long)
        return calls, row_model.forward(zeros, torch.tensor(positions), zeros, attend, **inputs).shape[1]

    # A row must depend on its own position alone: not on the step's longest, nor on transformers' cache.
    (calls, vocabulary), (others, _) = run([1]), run([1, context - 1], cache=_LongCache())
    for call, other in zip(calls, others, strict=True):
        if not all(torch.allclose(a[0], b[0], 1e-3, 1e-4) for a, b in ((call.q, other.q), (call.k, other.k))):
            raise Unfit("its position embedding depends on the length of the sequence")
    return calls, vocabulary


def _heads(call: AttentionCall) -> tuple[int, int, int]:
    """Its query heads, KV heads and head size."""
    for name, value in call.options.items():
        is_applied = name in _USUAL_OPTIONS or (name == "s_aux" and isinstance(value, nn.Parameter))
        if not is_applied and value is not None and value is not False:
            raise Unfit(f"its attention has {_OPTION_NAMES.get(name, f'the option {name}')}")
    (_, heads, _, size), (_, kv_heads, tokens, _) = call.q.shape, call.k.shape
    if tokens != 1 or heads % kv_heads or call.k.shape != call.v.shape:
        raise Unfit("its queries, keys and values differ in shape, as with latent attention")
    if size % 2 or size > MAX_HEAD_SIZE:
        raise Unfit(f"its head size is {size}, and not an even one up to {MAX_HEAD_SIZE}")
    return heads, kv_heads, size


def _window(mask: object, context: int) -> int | None:
    """The last query shows how far back the mask reaches. Those around that distance must agree with it."""
    if not isinstance(mask, Mask):
        raise Unfit("its attention has a mask or a bias of its own")
    zero, keys = torch.tensor(0), torch.arange(context)

    def seen_by(query: int) -> Tensor:
        return mask.allows(zero, zero, torch.tensor(query), keys).expand(context)

    if seen_by(0)[1:].any():
        raise Unfit("its attention is not causal")
    window = int(seen_by(context - 1).sum())
    for query in (0, window - 1, window, window + 1, context // 2, context - 1):
        if query < context and not seen_by(query).equal((keys <= query) & (keys > query - window)):
            raise Unfit("its attention is neither full nor a sliding window")
    return window if window < context else None


if __name__ == "__main__":
    try:
        with redirect_stdout(sys.stderr):
            description = describe(json.load(sys.stdin))
    except KvbatonError as error:
        print(error.message)
        sys.exit(REFUSED)
    print(description.to_json())
