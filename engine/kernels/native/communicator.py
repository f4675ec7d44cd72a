"""A collective over shared memory, for the ranks of one host. gloo takes a millisecond for what a
token needs sixty times.
"""

import torch
from torch import Tensor

from kvbaton.engine.kernels.native import abi
from kvbaton.engine.kernels.native.graph_runner import CpuGraphRunner
from kvbaton.engine.sharding import Shard


def shared_bytes(shard: Shard, max_rows: int) -> int:
    """A page costs memory only once it is touched, which few of the logits' are."""
    return sum(_sizes(shard, max_rows))


def _sizes(shard: Shard, max_rows: int) -> list[int]:
    ranks, config = shard.layout.tp, shard.config
    return [
        ranks * abi.COUNT_BYTES,
        4 * 2 * ranks * max_rows * config.hidden,
        4 * max_rows * config.vocabulary,
    ]


class SharedMemoryCommunicator:
    name = "shared memory"
    compilable = True

    def __init__(self, graph_runner: CpuGraphRunner, shard: Shard, memory: memoryview) -> None:
        self._graph_runner, self._shard = graph_runner, shard
        whole = torch.frombuffer(memory, dtype=torch.uint8)
        self._counts, self._trays, logits = whole.split(_sizes(shard, graph_runner.max_rows))
        self._logits: Tensor = logits.view(torch.float32).view(graph_runner.max_rows, -1)
        self._nothing = torch.zeros(1, 1)

    def add_to(self, residual: Tensor, part: Tensor) -> Tensor:
        shard, (rows, width) = self._shard, part.shape
        tensors = (self._counts, self._trays, part, residual)
        tray_floats = self._graph_runner.max_rows * shard.config.hidden
        arguments = abi.AllReduce(
            *map(Tensor.data_ptr, tensors), shard.position, shard.layout.tp, tray_floats, width
        )
        self._graph_runner.call("all_reduce", arguments, rows)
        return residual

    def gather(self, own: Tensor, widths: tuple[int, ...]) -> Tensor:
        """The next step's sums keep the others from writing here again until the first rank has sampled."""
        whole = self._logits[: len(own)]
        whole.split(widths, dim=1)[self._shard.position].copy_(own)
        self.add_to(self._nothing, self._nothing)  # as a barrier
        return whole
