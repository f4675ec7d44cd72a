"""A packed matrix and its adapters, as calls of the C library."""

import copy
from collections.abc import Sequence
from typing import Self

from torch import Tensor

from kvbaton.engine.kernels.native.graph_runner import CpuGraphRunner
from kvbaton.engine.kernels.native.library import Pointer, array_of, ffi, floats, new, pointer
from kvbaton.engine.kernels.native.packing import Packer, pad
from kvbaton.engine.kernels.specs import LoraWeights, RmsNorm
from kvbaton.engine.step import ForwardBatch, Ints


def set_bias(graph_runner: CpuGraphRunner, matrix: Pointer, bias: Tensor | None) -> None:
    """A gated matrix has the gate's bias and then the up projection's, and each fills half of every panel."""
    if bias is not None:
        parts = bias.float().view(1 + matrix.gated, -1)
        width = graph_runner.library.panel_columns() // len(parts)
        by_panel = pad(parts, 1, width).view(len(parts), -1, width).transpose(0, 1)
        matrix.bias = floats(graph_runner.arena.zeros(*by_panel.shape).copy_(by_panel))


class HeadMatrices:
    def __init__(self, graph_runner: CpuGraphRunner, matrices: list[Pointer]) -> None:
        self._graph_runner, self._matrices = graph_runner, ffi.new("matrix[]", [each[0] for each in matrices])
        self._operand_width = len(matrices) * graph_runner.library.operand_floats(matrices[0])
        graph_runner.reserve_scratch(graph_runner.library.linear_scratch_bytes())

    def __call__(self, x: Tensor) -> Tensor:
        buffer, heads = self._graph_runner.buffer, len(self._matrices)
        out = buffer(("heads", x.shape[1]), len(x), heads * self._matrices[0].outputs)
        linear = {
            "x": floats(x),
            "operand": floats(buffer("operand", len(x), self._operand_width)),
            "out": floats(out),
        }
        arguments = new("head_arguments", linear=linear, matrices=self._matrices, heads=heads)
        self._graph_runner.call(["prepare_heads", "multiply_heads"], arguments, len(x))
        return out


class PackedMatrix:
    def __init__(
        self, graph_runner: CpuGraphRunner, packer: Packer, matrix: Pointer, bias: Tensor | None
    ) -> None:
        self._graph_runner, self._packer, self._matrix = graph_runner, packer, matrix
        library = graph_runner.library
        set_bias(graph_runner, matrix, bias)
        self._inputs, self._outputs = matrix.inputs, matrix.outputs
        self._operand_width = library.operand_floats(matrix)
        self._buffer_key = "project", matrix.inputs, matrix.gated, matrix.activation
        self._lora = new("lora")
        graph_runner.reserve_scratch(library.linear_scratch_bytes())

    def with_adapters(self, adapters: Sequence[LoraWeights | None]) -> Self:
        graph_runner, pack, parts = self._graph_runner, self._packer.plain, 1 + self._matrix.gated
        packed = ffi.new("adapter[]", len(adapters))
        for into, weights in zip(packed, adapters, strict=True):
            if weights:
                into.a, into.b = (pack(each, int8=False)[0] for each in ([weights.a], weights.b.chunk(parts)))
        graph_runner.used_by_threads.append(packed)

        def operand_floats(matrix: Pointer) -> int:
            return int(graph_runner.library.operand_floats(ffi.addressof(matrix)))

        width = max(operand_floats(each.b) + each.a.outputs + operand_floats(each.a) for each in packed)
        adapted, buffer = copy.copy(self), graph_runner.buffer("lora", graph_runner.max_rows, width)
        adapted._lora = new("lora", adapters=packed, buffer=floats(buffer), width=width)
        return adapted

    def lookup(self, tokens: Ints) -> Tensor:
        out = self._graph_runner.buffer("lookup", len(tokens), self._inputs)
        arguments = new("lookup_arguments", matrix=self._matrix[0], out=pointer(out))
        arguments.tokens = array_of("int32_t", tokens)
        self._graph_runner.call(["lookup"], arguments, len(tokens))
        return out

    def project(self, x: Tensor, norm: RmsNorm | None = None, *, batch: ForwardBatch | None = None) -> Tensor:
        out = self._graph_runner.buffer(self._buffer_key, len(x), self._outputs)
        return self._multiply(x, norm, out, batch, accumulate=False)

    def add_to(self, residual: Tensor, x: Tensor, batch: ForwardBatch | None = None) -> Tensor:
        return self._multiply(x, None, residual, batch, accumulate=True)

    def _multiply(
        self, x: Tensor, norm: RmsNorm | None, out: Tensor, batch: ForwardBatch | None, accumulate: bool
    ) -> Tensor:
        rows = x.shape[0]
        operand = self._graph_runner.buffer("operand", rows, self._operand_width)
        arguments = new(
            "linear_arguments",
            matrix=self._matrix[0],
            x=floats(x),
            operand=pointer(operand),
            out=floats(out),
            accumulate=accumulate,
            lora=self._lora[0],
        )
        if norm:
            arguments.norm, arguments.eps = floats(norm.weight), norm.eps
        self._graph_runner.call(["prepare_operand", "multiply"], arguments, rows, batch)
        return out
