"""The device operations that the static-shape back end needs, and its shape buckets."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

MIN_BUCKET = 8


def buckets(largest: int, growth: int = 2) -> list[int]:
    sizes = [min(MIN_BUCKET, largest)]
    while sizes[-1] < largest:
        sizes.append(min(sizes[-1] * growth, largest))
    return sizes


def bucket_of(count: int, sizes: list[int]) -> int:
    return next(size for size in sizes if size >= count)


def padded(values: NDArray[Any], size: int, filler: Any = 0) -> NDArray[Any]:
    result = np.full((size, *values.shape[1:]), filler, values.dtype)
    result[: len(values)] = values
    return result


def take(source: Tensor, index: Tensor) -> Tensor:
    """source[index], by an operation that every device has."""
    return torch.unflatten(source.index_select(0, index.flatten()), 0, index.shape)


class TorchDevice:
    """A device that runs each operation eagerly. Subclasses add compilation or streams."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._constants: dict[int, tuple[Tensor, Tensor]] = {}

    def upload(self, values: Tensor | NDArray[Any]) -> Tensor:
        return torch.as_tensor(values).to(self.device, copy=True)

    def constant_on_device(self, constant: Tensor) -> Tensor:
        """The device's copy of a tensor that never changes. It is uploaded on first use."""
        if id(constant) not in self._constants:
            self._constants[id(constant)] = constant, self.upload(constant)
        return self._constants[id(constant)][1]

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def jit(self, kernel: Kernel, num_donated: int = 0) -> Kernel:
        """The kernel, compiled if this device compiles. Its arguments must be tensors or hashable constants.

        The first `num_donated` arguments are donated: the kernel may update them in place, and must return
        them. The caller must then use the returned tensors, because the arguments are invalid.
        """
        return kernel

    def wait(self) -> None:
        """Blocks until the device has finished all the work that this thread has queued."""
        if self.device.type != "cpu":
            torch.get_device_module(self.device).current_stream(self.device).synchronize()
