"""Collectives over shared memory, for ranks on one host.

An all-reduce over gloo takes about a millisecond, and each token needs about sixty of them.
"""

import torch
from torch import Tensor

from kvbaton.common.model.config import ModelConfig
from kvbaton.engine.kernels.native.graph_runner import CpuGraphRunner
from kvbaton.engine.kernels.native.library import new, pointer
from kvbaton.engine.sharding import Shard


def shared_bytes(shard: Shard, graph_runner: CpuGraphRunner) -> int:
    """The segment's size. A page costs memory only once touched, and most of the logits' never are."""
    return sum(_sizes(shard, graph_runner))


def _sizes(shard: Shard, graph_runner: CpuGraphRunner) -> list[int]:
    ranks, config, max_rows = shard.layout.tp, shard.config, graph_runner.max_rows
    return [
        ranks * graph_runner.library.COUNTER_BYTES,
        4 * 2 * ranks * max_rows * _widest(config),
        4 * max_rows * config.vocabulary,
    ]


class SharedMemoryCommunicator:
    name = "shared memory"
    compilable = True

    def __init__(self, graph_runner: CpuGraphRunner, shard: Shard, memory: memoryview) -> None:
        self._graph_runner, self._shard = graph_runner, shard
        segment = torch.frombuffer(memory, dtype=torch.uint8)
        self._counters, self._buffers, logits = segment.split(_sizes(shard, graph_runner))
        self._logits: Tensor = logits.view(torch.float32).view(graph_runner.max_rows, -1)
        self._dummy = torch.zeros(1, 1)

    def add_to(self, residual: Tensor, part: Tensor) -> Tensor:
        shard, (rows, width) = self._shard, part.shape
        arguments = new(
            "all_reduce_arguments",
            counters=pointer(self._counters),
            buffers=pointer(self._buffers),
            part=pointer(part),
            residual=pointer(residual),
            rank=shard.tp_rank,
            ranks=shard.layout.tp,
            buffer_floats=self._graph_runner.max_rows * _widest(shard.config),
            width=width,
        )
        self._graph_runner.call(["publish_part", "wait_for_parts", "add_up_parts"], arguments, rows)
        return residual

    def gather(self, local: Tensor, widths: tuple[int, ...]) -> Tensor:
        """The result stays valid until TP rank 0 has sampled from it.

        Before the other ranks can write here again, the next step's all-reduces make them wait for rank 0.
        """
        logits = self._logits[: len(local)]
        logits.split(widths, dim=1)[self._shard.tp_rank].copy_(local)
        self.add_to(self._dummy, self._dummy)  # as a barrier
        return logits


def _widest(config: ModelConfig) -> int:
    """Of the rows that are summed over the ranks."""
    return max(config.hidden, config.per_layer_width)
