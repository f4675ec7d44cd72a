"""A packed matrix and its adapters, as calls of the C library."""

import copy
import ctypes
from collections.abc import Sequence
from typing import Self

from torch import Tensor

from kvbaton.engine.kernels.interface import LoraWeights, RmsNorm
from kvbaton.engine.kernels.native import abi
from kvbaton.engine.kernels.native.graph_runner import CpuGraphRunner, address_of
from kvbaton.engine.kernels.native.packing import Packer, pad
from kvbaton.engine.step import ForwardBatch, Ints


class PackedMatrix:
    def __init__(
        self, graph_runner: CpuGraphRunner, packer: Packer, matrix: abi.CMatrix, bias: Tensor | None
    ) -> None:
        self._graph_runner, self._packer, self._abi, library = (
            graph_runner,
            packer,
            matrix,
            graph_runner.library,
        )
        self._bias = None if bias is None else pad(bias.float()[:, None], library.panel_columns()).clone()
        matrix.bias = address_of(self._bias)
        self._inputs, self._outputs = matrix.inputs, matrix.outputs
        self._operand_width = library.operand_floats(matrix)
        self._buffer_key = "project", matrix.inputs, matrix.gated
        self._lora = abi.CLora()
        graph_runner.reserve_scratch(library.linear_scratch_bytes())

    def with_adapters(self, adapters: Sequence[LoraWeights | None]) -> Self:
        graph_runner, pack, parts = self._graph_runner, self._packer.plain, 1 + self._abi.gated
        packed = (abi.CAdapter * len(adapters))()
        for into, weights in zip(packed, adapters, strict=True):
            if weights:
                into.a, into.b = pack([weights.a], int8=False), pack(weights.b.chunk(parts), int8=False)
        graph_runner.used_by_threads.append(packed)
        operand_floats, rows = graph_runner.library.operand_floats, graph_runner.max_rows
        width = max(operand_floats(each.b) + each.a.outputs + operand_floats(each.a) for each in packed)
        adapted = copy.copy(self)
        adapted._lora = abi.CLora(
            ctypes.addressof(packed), graph_runner.buffer("lora", rows, width).data_ptr(), width
        )
        return adapted

    def lookup(self, tokens: Ints) -> Tensor:
        out = self._graph_runner.buffer("lookup", len(tokens), self._inputs)
        self._graph_runner.call(
            ["lookup"], abi.LookupArguments(self._abi, tokens.ctypes.data, out.data_ptr()), len(tokens)
        )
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
        weight, eps = (norm.weight, norm.eps) if norm else (None, 0)
        arguments = abi.LinearArguments(
            self._abi, *map(address_of, (x, weight, operand, out)), accumulate, eps, self._lora
        )
        self._graph_runner.call(abi.LINEAR, arguments, rows, batch)
        return out
