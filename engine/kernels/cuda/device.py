"""Everything that the CUDA back end needs from the driver: launches, pinned memory, streams and graphs."""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from kvbaton.engine.kernels.static.device import TorchDevice


class CudaDevice(TorchDevice):
    def __init__(self, index: int) -> None:
        super().__init__(torch.device("cuda", index))
        self.num_sms = torch.cuda.get_device_properties(index).multi_processor_count
        self._copy_stream, self._graph_pool = torch.cuda.Stream(index), torch.cuda.graph_pool_handle()

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: int) -> None:
        kernel[grid](*arguments, **options)

    def pinned_like(self, like: Tensor) -> Tensor:
        """An empty pinned tensor. torch reuses its memory only after the copies from it have finished."""
        return torch.empty(like.shape, dtype=like.dtype, pin_memory=True)

    def pin(self, host: Tensor) -> None:
        """If the driver refuses, copies to it are only slower."""
        runtime = torch.cuda.cudart()
        if int(runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0)):
            with suppress(RuntimeError):  # CUDA reports the error again at the next launch
                torch.ones(1, device=self.device)
        else:  # this also keeps the memory mapped for as long as it is pinned
            weakref.finalize(self, lambda: runtime.cudaHostUnregister(host.data_ptr())).atexit = False

    def upload(self, values: Tensor | NDArray[Any]) -> Tensor:
        """Copies through pinned memory, because a copy from pageable memory would wait for the stream."""
        values = torch.as_tensor(values)
        if values.nbytes > 64 << 20:  # weights: pinned memory for them would stay reserved
            return values.to(self.device)
        return self.pinned_like(values).copy_(values).to(self.device, non_blocking=True)

    def start_download(self, values: Tensor) -> Callable[[], Tensor]:
        """Returns a function that waits for this copy, but not for any work that is queued after it."""
        on_host, copied = self.pinned_like(values).copy_(values, non_blocking=True), torch.cuda.Event()
        copied.record()

        def wait() -> Tensor:
            copied.synchronize()
            return on_host

        return wait

    @contextmanager
    def on_copy_stream(self) -> Iterator[None]:
        """Runs the body on a second stream, concurrently with steps, and waits for it on exit."""
        with torch.cuda.stream(self._copy_stream):
            yield
        self._copy_stream.synchronize()

    def capture_graph(self, work: Callable[[], object]) -> Callable[[], None]:
        """Returns a function that replays the same kernels on the same memory, without running Python."""
        graph = torch.cuda.CUDAGraph()
        gc.disable()  # freeing another graph would spoil the capture
        try:
            with torch.cuda.graph(graph, self._graph_pool, capture_error_mode="thread_local"):
                work()
        finally:
            gc.enable()
        return graph.replay
