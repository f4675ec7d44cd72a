"""Allocates tensors on huge pages. A step reads all the weights: on small pages, a TLB miss every 4 KiB."""

import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor

from kvbaton.common.errors import Code, KvbatonError

HUGE_PAGE = 2 << 20
REGION = 256 << 20
SLACK = 4096  # attention reads a little past the end of the last page


class Arena:
    """A bump allocator of zeroed tensors. A page costs memory only once it is touched."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)
        self._regions: list[Tensor] = []  # kept for a thread whose task was taken over (csrc/pool.h)

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size + SLACK > len(self._free):
            self._free = _map(max(size + SLACK, REGION))
            self._regions.append(self._free)
        tensor = self._free[:size].view(dtype).view(shape)
        self._free = self._free[size + -size % 64 :]
        return tensor


def _map(size: int) -> Tensor:
    try:
        memory = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        message = f"Could not map {size >> 20} MiB: {error.strerror}. Lower --kv-blocks or --memory."
        raise KvbatonError(message, Code.RESOURCE_EXHAUSTED) from None
    with suppress(OSError):  # Linux may be built without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    region = torch.frombuffer(memory, dtype=torch.uint8)
    return region[-region.data_ptr() % HUGE_PAGE :]
