"""Allocates a rank's packed weights in the file that it shares with its host's ranks of the same shard.

Each of those ranks allocates the same tensors in the same order, so each finds them at the same offsets.
Until the file is marked complete, every rank packs the weights itself. They all write the same bytes, so none
has to wait for another, and one that dies leaves nothing to repair.
"""

import hashlib
import math
import os
import weakref

import torch
from torch import Tensor

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.engine.devices import host
from kvbaton.engine.devices.weight_files import open_weight_file
from kvbaton.engine.kernels.native.arena import HUGE_PAGE
from kvbaton.engine.kernels.native.library import ffi, load, pointer
from kvbaton.engine.kernels.native.variants import library_path

LAYOUT_VERSION = 7  # raise it when the loader or packing.py changes what is stored, or in which order
_HEADER_BYTES = 64  # it begins with the bytes that are used, or 0 until the file is complete


class SharedWeights:
    def __init__(self, variant: str, description: str, weight_bytes: int) -> None:
        """`description` must differ whenever the weights do. `weight_bytes` is their size before padding."""
        # Each NUMA node gets a copy of its own, since reading another node's memory is much slower.
        nodes = host.numa_nodes_of(os.sched_getaffinity(0))
        library, path = load(variant), library_path(variant)
        build = path, os.stat(path).st_mtime_ns, LAYOUT_VERSION
        key = hashlib.sha256(repr((description, nodes, build)).encode()).hexdigest()[:32]
        size = (2 * weight_bytes // HUGE_PAGE + 64) * HUGE_PAGE  # what is never touched costs no memory
        self._library, self._file = library, open_weight_file(key, size)
        if not (address := library.map_shared(self._file.fileno(), size)):
            raise KvbatonError(f"Could not map {size >> 20} MiB for the weights.", Code.RESOURCE_EXHAUSTED)
        weakref.finalize(self, library.unmap_shared, address, size).atexit = False
        weakref.finalize(self, self._file.close)
        self._memory = torch.frombuffer(ffi.buffer(address, size), dtype=torch.uint8)
        self._used = _HEADER_BYTES
        self._stored_size = self._memory[:8].view(torch.int64)
        self.was_complete = bool(self._stored_size)

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Whatever another rank has already written there is not zero."""
        size = math.prod(shape) * dtype.itemsize
        tensor = self._memory[self._used : self._used + size].view(dtype).view(shape)
        self._used += size + -size % 64
        self._library.use_huge_pages(pointer(tensor), size)
        return tensor

    def finish(self) -> None:
        if int(self._stored_size) not in (0, self._used):
            sizes = f"{self._used} bytes, but another rank packed {int(self._stored_size)}"
            raise RuntimeError(f"This rank expects shared weights of {sizes}.")
        self._stored_size.fill_(self._used)
        self._library.make_read_only(pointer(self._memory), len(self._memory))
