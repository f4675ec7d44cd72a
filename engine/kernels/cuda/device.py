"""All that the CUDA back end asks of the driver: pinned memory, a second stream, and graphs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from kvbaton.engine.kernels.static.device import Device


class CudaDevice(Device):
    def __init__(self, index: int) -> None:
        super().__init__(torch.device("cuda", index))
        self.processors = torch.cuda.get_device_properties(index).multi_processor_count
        self._side, self._pool = torch.cuda.Stream(index), torch.cuda.graph_pool_handle()

    def pinned(self, like: Tensor) -> Tensor:
        """torch reuses it only once the copies from it have ended."""
        return torch.empty(like.shape, dtype=like.dtype, pin_memory=True)

    def upload(self, values: Tensor | NDArray[Any]) -> Tensor:
        """Does not wait for the stream, as a copy from ordinary memory would."""
        values = torch.as_tensor(values)
        if values.nbytes > 64 << 20:  # weights, for which pinned memory would stay reserved
            return values.to(self.device)
        return self.pinned(values).copy_(values).to(self.device, non_blocking=True)

    @contextmanager
    def beside_the_steps(self) -> Iterator[None]:
        """Its work is done at the exit."""
        with torch.cuda.stream(self._side):
            yield
        self._side.synchronize()

    def record(self, work: Callable[[], object]) -> Callable[[], None]:
        """The replay launches the same kernels on the same memory. No Python runs in it."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            work()
        return graph.replay
