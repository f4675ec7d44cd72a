"""A back end's cache, as the transfer service sees it: in the model's coordinates, and as bytes."""

import torch
from torch import Tensor

from kvbaton.engine.kernels.interface import KvCache, saturate
from kvbaton.kvtransfer.plan import Part, Slots


class CacheMemory:
    def __init__(self, cache: KvCache, part: Part, dtype: str, head_size: int, slots: int) -> None:
        self._cache = cache
        self.part, self.dtype, self.head_size, self.slots = part, dtype, head_size, slots

    def read(self, slots: Slots, part: Part, into: memoryview) -> None:
        self._cache.read(slots, *self._local(part), self._wire(into, self.dtype, part))

    def write(self, slots: Slots, part: Part, data: memoryview, dtype: str) -> None:
        wire = saturate(self._wire(data, dtype, part), getattr(torch, self.dtype))
        self._cache.write(slots, *self._local(part), wire)

    def _wire(self, buffer: memoryview, dtype: str, part: Part) -> Tensor:
        flat = torch.frombuffer(buffer, dtype=getattr(torch, dtype))
        return flat.view(len(part.layers), 2, -1, len(part.heads), self.head_size)

    def _local(self, part: Part) -> tuple[range, range]:
        layer, head = self.part.layers.start, self.part.heads.start
        return (
            range(part.layers.start - layer, part.layers.stop - layer),
            range(part.heads.start - head, part.heads.stop - head),
        )
