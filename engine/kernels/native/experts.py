"""A mixture of experts on the C library. csrc/experts.c explains its kernels."""

from torch import Tensor

from kvbaton.engine.kernels.interface import Linear, Matrix
from kvbaton.engine.kernels.native.graph_runner import CpuGraphRunner
from kvbaton.engine.kernels.native.library import Pointer, ffi, floats, new, pointer
from kvbaton.engine.kernels.specs import RouterSpec
from kvbaton.engine.step import ForwardBatch

_CONSTANTS = "top_k", "renormalize", "scaling", "groups", "top_groups", "first_expert"  # of `routing`


class NativeExperts:
    def __init__(
        self,
        graph_runner: CpuGraphRunner,
        router: RouterSpec,
        logits: Matrix,
        experts: list[tuple[Pointer, Pointer]],
        latent: Linear | None,
    ) -> None:
        """Each expert is its packed gate and up projections, and its down projection."""
        self._graph_runner, self._logits, self._count = graph_runner, logits, len(experts)
        self._router, self._latent, self._all_experts = router, latent, len(router.weights)
        self._gate_ups, self._downs = (
            ffi.new("matrix[]", [matrix[0] for matrix in each]) for each in zip(*experts, strict=True)
        )
        self._operand_width = max(graph_runner.library.operand_floats(m) for pair in experts for m in pair)

    def project(self, x: Tensor, *, batch: ForwardBatch | None = None) -> Tensor:
        out = self._graph_runner.buffer("experts", len(x), self._downs[0].outputs)
        return self._run(x, out, batch, accumulate=False)

    def add_to(self, residual: Tensor, x: Tensor, batch: ForwardBatch | None = None) -> Tensor:
        return self._run(x, residual, batch, accumulate=True)

    def _run(self, x: Tensor, out: Tensor, batch: ForwardBatch | None, accumulate: bool) -> Tensor:
        (rows, hidden), graph_runner, router = out.shape, self._graph_runner, self._router
        top_k, norm = router.top_k, router.norm

        def for_each_pair(name: str, width: int) -> Pointer:
            return pointer(graph_runner.buffer(("experts", name), rows, top_k * width))

        routing = new(
            "routing",
            logits=floats(self._logits.project(x, router.own_norm or norm)),
            expert_scales=floats(router.expert_scales),
            bias=floats(router.bias),
            **{name: for_each_pair(name, 1) for name in ("weights", "places", "rows")},
            blocks=pointer(graph_runner.buffer(("experts", "blocks"), rows, 1 + 3 * (self._count + top_k))),
            experts=self._all_experts,
            local_experts=self._count,
            **dict(zip(_CONSTANTS, router.constants, strict=True)),
        )
        operand = for_each_pair("operand", self._operand_width)
        activated = for_each_pair("activated", self._downs[0].inputs)
        results = for_each_pair("results", hidden)

        def multiply(matrices: Pointer, gathers: bool, **linear: object) -> None:
            arguments = new(
                "expert_arguments",
                routing=routing[0],
                linear={"operand": operand, **linear},
                matrices=matrices,
                gathers=gathers,
                operand_width=self._operand_width,
            )
            graph_runner.call(["prepare_pairs", "multiply_pairs"], arguments, rows)

        graph_runner.call(["route"], routing, rows)
        if self._latent:
            inputs = {"x": floats(self._latent.project(x, norm, batch=batch))}
        else:
            inputs = {"x": floats(x), "norm": floats(norm.weight), "eps": norm.eps}
        multiply(self._gate_ups, gathers=True, out=activated, **inputs)
        multiply(self._downs, gathers=False, x=activated, out=results)
        combine = new("combine_arguments", routing=routing[0], results=results, out=floats(out), width=hidden)
        combine.accumulate = accumulate
        graph_runner.call(["combine"], combine, rows)
        return out
