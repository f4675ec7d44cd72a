"""Llama models with random weights: a tiny one on disk, and any size in memory."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from kvbaton.common.model.config import ModelConfig
from kvbaton.common.model.families import parse_config
from kvbaton.engine.kernels.reference import TorchBackend
from kvbaton.engine.models.checkpoint import Checkpoint
from kvbaton.engine.models.loader import Loader
from kvbaton.engine.sharding import Shard

# The vocabulary, the hidden and intermediate sizes, the layers, and the query and KV heads.
SHAPES = {
    "tiny": (256, 128, 256, 2, 4, 2),
    "135M": (49152, 576, 1536, 30, 9, 3),
    "1B": (128256, 2048, 8192, 16, 32, 8),
    "8B": (128256, 4096, 14336, 32, 32, 8),
}
_KEYS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"


def config_json(shape: str) -> dict[str, Any]:
    sizes = dict(zip(_KEYS.split(), SHAPES[shape], strict=True))
    return {"model_type": "llama", "max_position_embeddings": 8192, **sizes}


def model_config(shape: str) -> ModelConfig:
    return parse_config(config_json(shape))


class RandomCheckpoint(Checkpoint):
    """Makes up any dense tensor that is asked for. Tensors of one shape are the same, which is quicker."""

    def __init__(self) -> None:
        super().__init__([])
        self.tensors: dict[str, Tensor] = {}  # those read so far
        self._by_shape: dict[tuple[int, ...], Tensor] = {}

    def read_as_stored(self, name: str, shape: tuple[int, ...], *part: range) -> Tensor:
        if shape not in self._by_shape:
            self._by_shape[shape] = torch.ones(shape) if len(shape) == 1 else _random_matrix(*shape)
        return self.tensors.setdefault(name, self._by_shape[shape])


def _random_matrix(outputs: int, inputs: int) -> Tensor:
    distinct: Tensor = (torch.randn(min(outputs, 1024), inputs) * 2 * inputs**-0.5).bfloat16()
    return distinct.repeat(-(-outputs // len(distinct)), 1)[:outputs]


def write_tiny_model(folder: Path) -> None:
    """It is in float32, so that every device and layout gives the same tokens."""
    torch.manual_seed(0)
    checkpoint = RandomCheckpoint()
    Loader(Shard(model_config("tiny")), checkpoint, TorchBackend(), torch.float32).decoder(1)
    shuffled = {name: each[torch.randperm(len(each))].float() for name, each in checkpoint.tensors.items()}
    save_file(shuffled, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config_json("tiny") | {"dtype": "float32"}))
    (folder / "tokenizer.json").write_text("{}")  # no check has any text
