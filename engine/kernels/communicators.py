"""A stage's sums over torch.distributed: through the host for any device, or by the device's own library."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed
import torch.nn.functional as F
from torch import Tensor

dist: Any = torch.distributed  # its stubs lack what a group of our own needs
NEVER = timedelta(days=1)  # the group times every wait, and knows better whom to blame


def side_by_side(
    all_gather: Callable[[Tensor], Sequence[Tensor]], own: Tensor, widths: Sequence[int]
) -> Tensor:
    """`all_gather` needs parts of one width."""
    parts = all_gather(F.pad(own, (0, max(widths) - own.shape[1])))
    return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)


class HostCommunicator:
    name = "gloo"
    compilable = False

    def __init__(self, group: Any) -> None:
        self._group = group

    def all_gather(self, own: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(own) for _ in range(self._group.size())]
        self._group.allgather([parts], [own]).wait()
        return parts

    def add_to(self, residual: Tensor, part: Tensor) -> Tensor:
        # Not gloo's all-reduce: the order of its sum depends on the tensor's size, and so on the batch.
        first, *others = self.all_gather(part.cpu())
        return (residual.cpu() + sum(others, first)).to(residual.device)

    def gather(self, own: Tensor, widths: tuple[int, ...]) -> Tensor:
        return side_by_side(self.all_gather, own.cpu(), widths).to(own.device)


class DeviceCommunicator:
    """NCCL or HCCL. A rank has one stage, so that is its process's whole world."""

    compilable = True

    def __init__(self, name: str, device: torch.device, store: Any, ordinal: int, ranks: int) -> None:
        self.name, self._device = name, device
        dist.init_process_group(name, store=store, rank=ordinal, world_size=ranks, timeout=NEVER)

    def add_to(self, residual: Tensor, part: Tensor) -> Tensor:
        dist.all_reduce(part)
        return residual.add_(part)

    def gather(self, own: Tensor, widths: tuple[int, ...]) -> Tensor:
        def all_gather(part: Tensor) -> list[Tensor]:
            parts = [torch.empty_like(part) for _ in widths]
            dist.all_gather(parts, part)
            return parts

        return side_by_side(all_gather, own.to(self._device), widths)
