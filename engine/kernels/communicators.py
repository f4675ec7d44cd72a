"""Tensor-parallel collectives on torch.distributed: gloo for any device, or the device's library."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed
import torch.nn.functional as F
from torch import Tensor

dist: Any = torch.distributed  # its type stubs lack what is needed to build process groups by hand
NO_TIMEOUT = timedelta(days=1)  # the group's process has its own timeouts, and can tell which rank failed


def gather_columns(
    all_gather: Callable[[Tensor], Sequence[Tensor]], local: Tensor, widths: Sequence[int]
) -> Tensor:
    """Concatenates every rank's columns. They are padded first, as `all_gather` needs equal widths."""
    parts = all_gather(F.pad(local, (0, max(widths) - local.shape[1])))
    return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)


class HostCommunicator:
    """Collectives over gloo. Tensors on a device are copied through host memory."""

    name = "gloo"
    compilable = False

    def __init__(self, group: Any) -> None:
        self._group = group

    def all_gather(self, local: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(local) for _ in range(self._group.size())]
        self._group.allgather([parts], [local]).wait()
        return parts

    def add_to(self, residual: Tensor, part: Tensor) -> Tensor:
        # Not gloo's all-reduce: its summation order depends on the tensor's size, so results would vary with
        # the batch.
        first, *others = self.all_gather(part.cpu())
        return (residual.cpu() + sum(others, first)).to(residual.device)

    def gather(self, local: Tensor, widths: tuple[int, ...]) -> Tensor:
        return gather_columns(self.all_gather, local.cpu(), widths).to(local.device)


class DeviceCommunicator:
    """NCCL or HCCL. A rank belongs to one stage, so the stage is its default process group."""

    compilable = True

    def __init__(self, name: str, device: torch.device, store: Any, ordinal: int, ranks: int) -> None:
        self.name, self._device = name, device
        dist.init_process_group(name, store=store, rank=ordinal, world_size=ranks, timeout=NO_TIMEOUT)

    def add_to(self, residual: Tensor, part: Tensor) -> Tensor:
        dist.all_reduce(part)
        return residual.add_(part)

    def gather(self, local: Tensor, widths: tuple[int, ...]) -> Tensor:
        def all_gather(part: Tensor) -> list[Tensor]:
            parts = [torch.empty_like(part) for _ in widths]
            dist.all_gather(parts, part)
            return parts

        return gather_columns(all_gather, local.to(self._device), widths)
