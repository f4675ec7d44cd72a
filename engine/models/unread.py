"""Refuses a checkpoint with tensors that the loader left out, since the model would then be another one."""

import re
from collections.abc import Iterable

from kvbaton.common.errors import KvbatonError
from kvbaton.engine.models.checkpoint import Checkpoint, fix_for
from kvbaton.engine.sharding import Shard

_LAYER = re.compile(r"model\.layers\.(\d+)\.")
_MULTI_TOKEN_LAYER = re.compile(_LAYER.pattern + r"(eh_proj|enorm)\.")  # GLM stores it after the others
_HARMLESS = re.compile(
    r"""^(model\.)?(vision_\w+|visual|audio_\w+|embed_(vision|audio)|\w+_projector)\.  # beside the text model
    | ^(model\.)?(score|v_head|value_head|mtp)\.  # other heads
    | \.rotary_emb\.\w+$ | \.weight_shape$  # derived from the config
    | \.(input|output|act|activation|q|k|v|kv|prob)_((global_)?scale|zero_point)$  # kvbaton has its own""",
    re.VERBOSE,
)
# AutoGPTQ gives every matrix a bias, and early compressed-tensors gives it zero points.
_HARMLESS_IF_ZERO = (".bias", ".weight_zero_point")


def check_layer_count(checkpoint: Checkpoint, layers: int) -> None:
    """Call before anything is read."""

    def layers_matching(pattern: re.Pattern[str]) -> set[int]:
        return {int(match[1]) for match in map(pattern.match, checkpoint.unread()) if match}

    stored = layers_matching(_LAYER) - layers_matching(_MULTI_TOKEN_LAYER)
    if stored and max(stored) + 1 != layers:
        raise KvbatonError(
            f"The weights have {max(stored) + 1} layers, but num_hidden_layers in config.json is {layers}. "
            "Correct it, or use the config.json that was saved with these weights."
        )


def check_layer_was_read(checkpoint: Checkpoint, layer: int) -> None:
    _refuse(checkpoint, checkpoint.unread(f"model.layers.{layer}."))


def check_rest_was_read(checkpoint: Checkpoint, shard: Shard) -> None:
    """The tensors outside the layers, except those that another pipeline stage reads."""
    elsewhere, names = ["model.layers."], shard.config.names
    elsewhere += [] if shard.has_embedding else [f"{names.embedding}."]
    elsewhere += [] if shard.has_lm_head else [f"{names.norm}.", "lm_head."]
    _refuse(checkpoint, (name for name in checkpoint.unread() if not name.startswith(tuple(elsewhere))))


def _refuse(checkpoint: Checkpoint, names: Iterable[str]) -> None:
    for name in names:
        if not (_HARMLESS.search(name) or (name.endswith(_HARMLESS_IF_ZERO) and checkpoint.is_zero(name))):
            raise KvbatonError(
                f"The weights have {name}, which config.json does not call for. {fix_for(name)} "
                "If the model does not need the tensor, save the weights without it."
            )
