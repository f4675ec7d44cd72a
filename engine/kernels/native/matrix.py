"""A packed matrix and its adapters, as calls of the C library."""

import copy
from collections.abc import Sequence
from typing import Self

from torch import Tensor

from kvbaton.engine.kernels.interface import LoraWeights, RmsNorm
from kvbaton.engine.kernels.native.graph_runner import CpuGraphRunner
from kvbaton.engine.kernels.native.library import Pointer, array_of, ffi, floats, new, pointer
from kvbaton.engine.kernels.native.packing import Packer, pad
from kvbaton.engine.step import ForwardBatch, Ints


class PackedMatrix:
    def __init__(
        self, graph_runner: CpuGraphRunner, packer: Packer, matrix: Pointer, bias: Tensor | None
    ) -> None:
        self._graph_runner, self._packer, self._matrix = graph_runner, packer, matrix
        library = graph_runner.library
        self._bias = None if bias is None else pad(bias.float()[:, None], library.panel_columns()).clone()
        matrix.bias = floats(self._bias)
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
