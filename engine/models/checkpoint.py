"""Reads slices of tensors by name from safetensors files."""

import re
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvbaton.common.errors import KvbatonError

# A multimodal checkpoint has its text model under one of two prefixes.
_TEXT_MODEL_PREFIX = re.compile(r"(^|(?<=^model\.))language_model\.")
_OTHER_ROOT = re.compile(r"^backbone\.")  # Nemotron-H's name for `model.`
COMPARED_ROWS = 4096  # at a time
# The keys of config.json that decide whether a tensor is there, and its shape. The first match counts.
_DECIDING_KEYS = {
    r"zero_point$": "symmetric, strategy or group_size in quantization_config",
    r"g_idx$": "desc_act, actorder or group_size in quantization_config",
    r"(qweight|qzeros|scales|_packed|_blocks|_scale(_inv|_2)?)$": "the method, bits, group or block size "
    "in quantization_config",
    r"self_attn\.\w+\.bias$": "attention_bias or model_type",
    r"(conv|conv1d|in_proj|out_proj)\.bias$": "the mixer's key for biases, such as conv_bias",
    r"^lm_head\.weight$": "tie_word_embeddings or vocab_size",
    r"input_layernorm\.weight$": "num_hidden_layers or hidden_size",
    r"(norm\.weight|\.bias)$": "model_type",
    r"\.weight$": "the sizes, layer_types, model_type or quantization_config",
}


def fix_for(name: str) -> str:
    """What to do when a tensor and config.json disagree."""
    keys = next((keys for pattern, keys in _DECIDING_KEYS.items() if re.search(pattern, name)), "model_type")
    return f"Correct {keys}, or use the config.json that was saved with these weights."


class Checkpoint:
    def __init__(self, paths: list[Path]) -> None:
        self.bytes_read = 0
        # It changes whenever a file is written or replaced, also while it is being read.
        self.version = [(s.st_dev, s.st_ino, s.st_ctime_ns) for s in map(Path.stat, paths)]
        self._places: dict[str, tuple[Path, str]] = {}  # each tensor's file, and its name there
        self._read: set[str] = set()
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    names = file.keys()
                    for stored_name in names:
                        self._add(path, stored_name)
            except SafetensorError as error:
                raise KvbatonError(f"{path} is damaged: {error}. Download or copy it again.") from None

    def _add(self, path: Path, stored_name: str) -> None:
        name = _OTHER_ROOT.sub("model.", _TEXT_MODEL_PREFIX.sub("", stored_name))
        first = self._places.setdefault(name, (path, stored_name))
        if first != (path, stored_name) and not _whole(*first).equal(_whole(path, stored_name)):
            raise KvbatonError(
                f"{name} is stored twice with different values, in {first[0].name} and {path.name}. "
                "Save the model again, in an empty folder."
            )

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def unread(self, prefix: str = "") -> list[str]:
        """The tensors of which nothing has been read so far."""
        return [name for name in self._places if name.startswith(prefix) and name not in self._read]

    def mark_as_read(self, names: Iterable[str]) -> None:
        """For tensors that only other ranks read."""
        self._read.update(names)

    def is_zero(self, name: str) -> bool:
        return not _whole(*self._place_of(name)).float().any()

    def describe(self, name: str) -> tuple[tuple[int, ...], str]:
        """A tensor's shape, and its dtype under safetensors' name, such as BF16."""
        path, stored_name = self._place_of(name)
        with safe_open(path, "pt") as file:
            stored = file.get_slice(stored_name)
            return tuple(stored.get_shape()), stored.get_dtype()

    def are_equal(self, first: str, second: str, shape: tuple[int, int]) -> bool:
        parts = (
            range(start, min(start + COMPARED_ROWS, shape[0])) for start in range(0, shape[0], COMPARED_ROWS)
        )
        return all(self._slice(first, shape, rows).equal(self._slice(second, shape, rows)) for rows in parts)

    def read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, *part: range, device: str = "cpu"
    ) -> Tensor:
        """Reads a slice of an unquantized tensor, and converts it."""
        tensor = self.read_as_stored(name, shape, *part)
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise KvbatonError(
                f"{name} is {tensor.dtype}, which is not supported for that tensor, or which the "
                "quantization_config of config.json does not describe. Use another checkpoint of the model."
            )
        return tensor.to(device, dtype)

    def read_as_stored(self, name: str, shape: tuple[int, ...], *part: range) -> Tensor:
        """`shape` is the full tensor's, and `part` has a range for each leading axis."""
        tensor = self._slice(name, shape, *part)
        self.bytes_read += tensor.nbytes
        return tensor

    def _place_of(self, name: str) -> tuple[Path, str]:
        if name not in self._places:
            raise KvbatonError(f"The weights lack {name}, which config.json calls for. {fix_for(name)}")
        return self._places[name]

    def _slice(self, name: str, shape: tuple[int, ...], *part: range) -> Tensor:
        # Reopened for each tensor, so that the file's pages do not stay mapped next to the packed weights.
        path, stored_name = self._place_of(name)
        with safe_open(path, "pt") as file:
            full = file.get_slice(stored_name)
            if (stored := tuple(full.get_shape())) != shape:
                cause = f"{name} has the shape {stored}, but config.json implies {shape}."
                raise KvbatonError(f"{cause} {fix_for(name)}")
            axes = tuple(slice(axis.start, axis.stop) for axis in part)
            tensor: Tensor = full[axes] if axes else file.get_tensor(stored_name)
        self._read.add(name)
        return tensor


class StackEntry(Checkpoint):
    """One expert's part of the tensors that stack all experts, as if it were stored by itself."""

    def __init__(self, whole: Checkpoint, index: int, count: int) -> None:
        self._whole, self._index, self._count = whole, index, count

    def __contains__(self, name: str) -> bool:
        return self._stack(name) in self._whole

    def describe(self, name: str) -> tuple[tuple[int, ...], str]:
        shape, dtype = self._whole.describe(self._stack(name))
        return shape[1:], dtype

    def read_as_stored(self, name: str, shape: tuple[int, ...], *part: range) -> Tensor:
        one = range(self._index, self._index + 1)
        return self._whole.read_as_stored(self._stack(name), (self._count, *shape), one, *part)[0]

    def _stack(self, name: str) -> str:
        """A stack that is a parameter and not a module is named as in `down_proj` and `down_proj_bias`."""
        parameter = name.replace(".weight", "").replace(".bias", "_bias")
        return parameter if parameter in self._whole else name


def _whole(path: Path, stored_name: str) -> Tensor:
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(stored_name)
    return tensor
