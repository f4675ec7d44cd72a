"""Collectives over shared memory, for ranks on one host.

An all-reduce over gloo takes about a millisecond, and each token needs about sixty of them.
"""

import torch
from torch import Tensor

from kvbaton.engine.kernels.native import abi
from kvbaton.engine.kernels.native.graph_runner import CpuGraphRunner
from kvbaton.engine.sharding import Shard


def shared_bytes(shard: Shard, max_rows: int) -> int:
    """The segment's size. A page costs memory only once touched, and most of the logits' never are."""
    return sum(_sizes(shard, max_rows))


def _sizes(shard: Shard, max_rows: int) -> list[int]:
    ranks, config = shard.layout.tp, shard.config
    return [
        ranks * abi.COUNTER_BYTES,
        4 * 2 * ranks * max_rows * config.hidden,
        4 * max_rows * config.vocabulary,
    ]


class SharedMemoryCommunicator:
    name = "shared memory"
    compilable = True

    def __init__(self, graph_runner: CpuGraphRunner, shard: Shard, memory: memoryview) -> None:
        self._graph_runner, self._shard = graph_runner, shard
        segment = torch.frombuffer(memory, dtype=torch.uint8)
        self._counters, self._buffers, logits = segment.split(_sizes(shard, graph_runner.max_rows))
        self._logits: Tensor = logits.view(torch.float32).view(graph_runner.max_rows, -1)
        self._dummy = torch.zeros(1, 1)

    def add_to(self, residual: Tensor, part: Tensor) -> Tensor:
        shard, (rows, width) = self._shard, part.shape
        tensors = (self._counters, self._buffers, part, residual)
        buffer_floats = self._graph_runner.max_rows * shard.config.hidden
        arguments = abi.AllReduceArguments(
            *map(Tensor.data_ptr, tensors), shard.tp_rank, shard.layout.tp, buffer_floats, width
        )
        self._graph_runner.call(abi.ALL_REDUCE, arguments, rows)
        return residual

    def gather(self, local: Tensor, widths: tuple[int, ...]) -> Tensor:
        """The result stays valid until TP rank 0 has sampled from it.

        Before the other ranks can write here again, the next step's all-reduces make them wait for rank 0.
        """
        logits = self._logits[: len(local)]
        logits.split(widths, dim=1)[self._shard.tp_rank].copy_(local)
        self.add_to(self._dummy, self._dummy)  # as a barrier
        return logits
