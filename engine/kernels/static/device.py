"""How the static kernels reach a device."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

LEAST_BUCKET = 8


def buckets(most: int, growth: int = 2) -> list[int]:
    sizes = [min(LEAST_BUCKET, most)]
    while sizes[-1] < most:
        sizes.append(min(sizes[-1] * growth, most))
    return sizes


def bucket_of(count: int, sizes: list[int]) -> int:
    return next(size for size in sizes if size >= count)


def padded(values: NDArray[Any], size: int, filler: Any = 0) -> NDArray[Any]:
    whole = np.full((size, *values.shape[1:]), filler, values.dtype)
    whole[: len(values)] = values
    return whole


class Device:
    """One that runs each operation as it is called."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._residents: dict[int, tuple[Tensor, Tensor]] = {}

    def upload(self, values: Tensor | NDArray[Any]) -> Tensor:
        return torch.as_tensor(values).to(self.device, copy=True)

    def resident(self, constant: Tensor) -> Tensor:
        """The device's copy of a tensor that never changes."""
        if id(constant) not in self._residents:
            self._residents[id(constant)] = constant, self.upload(constant)
        return self._residents[id(constant)][1]

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def program(self, kernel: Kernel, updates: int = 0) -> Kernel:
        """The kernel as this device runs it best. Its arguments are tensors, and constants that hash.

        It may update its first `updates` arguments in place, and must then return them. The caller
        goes on with those results, since the arguments are used up.
        """
        return kernel

    def wait(self) -> None:
        """Returns once all that this thread has asked of the device is done."""
        if self.device.type != "cpu":
            torch.get_device_module(self.device).current_stream(self.device).synchronize()
