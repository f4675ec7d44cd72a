"""Reads slices of tensors by name from safetensors files."""

import re
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvbaton.common.errors import KvbatonError

# A multimodal checkpoint has its text model under one of two prefixes.
_TEXT_MODEL_PREFIX = re.compile(r"(^|(?<=^model\.))language_model\.")
COMPARED_ROWS = 4096  # at a time


class MatrixSlice(NamedTuple):
    """A rank's part of one of the checkpoint's matrices."""

    module: str  # the name of its tensors, without the last part
    shape: tuple[int, int]  # the whole matrix's outputs and inputs
    rows: range
    columns: range


class Checkpoint:
    def __init__(self, paths: list[Path]) -> None:
        self.bytes_read = 0
        # It changes whenever a file is written or replaced, also while it is being read.
        self.version = [(s.st_dev, s.st_ino, s.st_ctime_ns) for s in map(Path.stat, paths)]
        self._places: dict[str, tuple[Path, str]] = {}  # each tensor's file, and its name there
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    names = file.keys()
                    self._places |= {_TEXT_MODEL_PREFIX.sub("", name): (path, name) for name in names}
            except SafetensorError as error:
                raise KvbatonError(f"{path} is damaged: {error}. Download or copy it again.") from None

    def __contains__(self, name: str) -> bool:
        return name in self._places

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
            raise KvbatonError(f"The weights lack {name}, which config.json calls for.")
        return self._places[name]

    def _slice(self, name: str, shape: tuple[int, ...], *part: range) -> Tensor:
        # Reopened for each tensor, so that the file's pages do not stay mapped next to the packed weights.
        path, stored_name = self._place_of(name)
        with safe_open(path, "pt") as file:
            full = file.get_slice(stored_name)
            if (stored := tuple(full.get_shape())) != shape:
                raise KvbatonError(f"{name} has the shape {stored}, but config.json implies {shape}.")
            axes = tuple(slice(axis.start, axis.stop) for axis in part)
            tensor: Tensor = full[axes] if axes else file.get_tensor(stored_name)
        return tensor
