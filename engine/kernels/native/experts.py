"""A mixture of experts on the C library. csrc/experts.c explains its kernels."""

import ctypes

from torch import Tensor

from kvbaton.engine.kernels.interface import Matrix, RouterSpec
from kvbaton.engine.kernels.native import abi
from kvbaton.engine.kernels.native.graph_runner import CpuGraphRunner, address_of
from kvbaton.engine.step import ForwardBatch


class NativeExperts:
    def __init__(
        self,
        graph_runner: CpuGraphRunner,
        router: RouterSpec,
        logits: Matrix,
        experts: list[tuple[abi.CMatrix, abi.CMatrix]],
    ) -> None:
        """Each expert is its packed gate and up projections, and its down projection."""
        self._graph_runner, self._logits, self._count = graph_runner, logits, len(experts)
        self._norm, self._top_k, self._renormalize = router.norm, router.top_k, router.renormalize
        self._gate_ups, self._downs = (
            (abi.CMatrix * len(experts))(*each) for each in zip(*experts, strict=True)
        )
        self._operand_width = max(graph_runner.library.operand_floats(m) for pair in experts for m in pair)

    def project(self, x: Tensor, *, batch: ForwardBatch | None = None) -> Tensor:
        return self._run(x, self._graph_runner.buffer("experts", *x.shape), accumulate=False)

    def add_to(self, residual: Tensor, x: Tensor, batch: ForwardBatch | None = None) -> Tensor:
        return self._run(x, residual, accumulate=True)

    def _run(self, x: Tensor, out: Tensor, accumulate: bool) -> Tensor:
        (rows, hidden), graph_runner, top_k = x.shape, self._graph_runner, self._top_k

        def for_each_pair(name: str, width: int) -> int:
            return graph_runner.buffer(("experts", name), rows, top_k * width).data_ptr()

        routing = abi.CRouting(
            address_of(self._logits.project(x, self._norm)),
            *(for_each_pair(name, 1) for name in ("weights", "places", "rows")),
            graph_runner.buffer(("experts", "blocks"), rows, 1 + 3 * (self._count + top_k)).data_ptr(),
            self._count,
            top_k,
            self._renormalize,
        )
        operand = for_each_pair("operand", self._operand_width)
        activated, results = (
            for_each_pair("activated", self._downs[0].inputs),
            for_each_pair("results", hidden),
        )
        gate_up = abi.LinearArguments(
            x=address_of(x),
            norm=address_of(self._norm.weight),
            eps=self._norm.eps,
            operand=operand,
            out=activated,
        )
        down = abi.LinearArguments(x=activated, operand=operand, out=results)
        graph_runner.call(["route"], routing, rows)
        for linear, matrices in ((gate_up, self._gate_ups), (down, self._downs)):
            arguments = abi.ExpertArguments(
                routing, linear, ctypes.addressof(matrices), linear is gate_up, self._operand_width
            )
            graph_runner.call(abi.EXPERT_LINEAR, arguments, rows)
        graph_runner.call(
            ["combine"], abi.CombineArguments(routing, results, address_of(out), hidden, accumulate), rows
        )
        return out
