"""Records kernels that read and write given tensors, so that one call into C runs them all again."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, cast

from torch import Tensor

from kvbaton.engine.kernels.interface import ForwardFn
from kvbaton.engine.kernels.native.graph_runner import CpuGraphRunner
from kvbaton.engine.kernels.native.library import floats, new
from kvbaton.engine.step import ForwardBatch


class FixedCall(NamedTuple):
    """out = kernel(x, batch)"""

    kernel: ForwardFn
    x: Tensor
    out: Tensor
    reads_batch: bool


def record_calls(
    graph_runner: CpuGraphRunner, calls: Sequence[FixedCall]
) -> Callable[[int, ForwardBatch], None]:
    """The result takes the number of rows and the batch. The caller must keep the tensors."""

    def run(unused: Tensor, batch: ForwardBatch) -> Tensor:
        for kernel, x, out, _ in calls:
            result = kernel(x, batch)
            copy = new("copy_rows_arguments", source=floats(result), out=floats(out), width=out.shape[1])
            copy.source_stride = copy.out_stride = copy.width
            graph_runner.call(["copy_rows"], copy, len(out))
        return unused

    recorded, _ = graph_runner.record(run, calls[0].x, cast(ForwardBatch, None))
    if any(call.reads_batch for call in calls):
        return partial(graph_runner.launch, recorded)
    return lambda rows, _: graph_runner.launch(recorded, rows, None)  # a batch takes time to convert
