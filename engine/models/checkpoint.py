"""Reads slices of tensors by name from safetensors files."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvbaton.common.errors import KvbatonError


class Checkpoint:
    def __init__(self, paths: list[Path]) -> None:
        self.bytes_read = 0
        # It changes whenever a file is written or replaced, also while it is being read.
        self.version = [(s.st_dev, s.st_ino, s.st_ctime_ns) for s in map(Path.stat, paths)]
        self._paths: dict[str, Path] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    self._paths |= dict.fromkeys(file.keys(), path)
            except SafetensorError as error:
                raise KvbatonError(f"{path} is damaged: {error}. Download or copy it again.") from None

    def read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, *part: range, device: str = "cpu"
    ) -> Tensor:
        """Reads a slice. `shape` is the full tensor's, and `part` has a range for each leading axis."""
        if name not in self._paths:
            raise KvbatonError(f"The weights lack {name}, which config.json calls for.")
        # Reopened for each tensor, so that the file's pages do not stay mapped next to the packed weights.
        with safe_open(self._paths[name], "pt") as file:
            full = file.get_slice(name)
            if (stored := tuple(full.get_shape())) != shape:
                raise KvbatonError(f"{name} has the shape {stored}, but config.json implies {shape}.")
            tensor: Tensor = full[tuple(slice(axis.start, axis.stop) for axis in part)]
        self.bytes_read += tensor.nbytes
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise KvbatonError(f"{name} is {tensor.dtype}. Quantized checkpoints are not supported.")
        return tensor.to(device, dtype)
