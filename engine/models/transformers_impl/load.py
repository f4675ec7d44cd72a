"""Loads a checkpoint into transformers' model, checks that, and hands its matrices to the back end."""

import json

import torch
from transformers import PreTrainedModel

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.transformers_config import TransformersConfig
from kvbaton.engine.kernels.interface import Backend
from kvbaton.engine.models.checkpoint import Checkpoint
from kvbaton.engine.models.transformers_impl.architecture import find_architecture, refusing
from kvbaton.engine.models.transformers_impl.check import ShapeOf, checked
from kvbaton.engine.models.transformers_impl.matrices import replace_matrices
from kvbaton.engine.models.transformers_impl.norms import replace_norms
from kvbaton.engine.models.transformers_impl.rows import RowModel
from kvbaton.engine.sharding import Shard

_OLD_BUFFERS = ".masked_bias"  # a constant that early versions of transformers saved
_DISAGREEMENTS = {
    "missing_keys": "The weights lack {}, which config.json calls for",
    "unexpected_keys": "The weights have {}, which config.json does not call for",
    "mismatched_keys": "{} has another shape than config.json implies",
}


def load(
    config: TransformersConfig,
    checkpoint: Checkpoint,
    backend: Backend,
    dtype: torch.dtype,
    max_rows: int,
    already_packed: bool,
    cache_shape: ShapeOf,
) -> RowModel:
    """Each stored matrix is freed once it is packed."""
    with refusing(config.family):
        model = _with_weights(config, checkpoint, dtype)
        stand_ins = replace_matrices(model)
        row_model = checked(model, Shard(config), cache_shape)
    for each in stand_ins:
        weights = each.weights.to("meta") if already_packed else each.weights
        each.use(backend.matrix(weights, sensitive=each.is_vocabulary), max_rows)
    replace_norms(model, config.hidden, backend)
    return row_model


def _with_weights(config: TransformersConfig, checkpoint: Checkpoint, dtype: torch.dtype) -> PreTrainedModel:
    """transformers is given no folder, so it can find neither code nor a pickle."""
    architecture, their_config = find_architecture(json.loads(config.config_json))
    names = [name for name in checkpoint.unread() if not name.endswith(_OLD_BUFFERS)]
    tensors = {name: checkpoint.read_as_stored(name, checkpoint.describe(name)[0]) for name in names}
    options = {"output_loading_info": True, "ignore_mismatched_sizes": True, "dtype": dtype}
    options |= {"attn_implementation": "eager", "experts_implementation": "eager"}
    model, report = architecture.from_pretrained(None, config=their_config, state_dict=tensors, **options)
    for kind, message in _DISAGREEMENTS.items():
        if names := sorted(each if isinstance(each, str) else each[0] for each in report[kind]):
            fix = "Use the config.json that was saved with these weights."
            raise KvbatonError(f"{message.format(names[0])}. {fix}")
    return model
