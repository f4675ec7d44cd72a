"""What every kind of layer is loaded with. It hides quantized formats, adapters and the all-reduce."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kvbaton.common.model.matrices import MatrixSlice
from kvbaton.common.model.rope import Rope
from kvbaton.engine.kernels.interface import Backend, Communicator, Linear, Matrix, Projection
from kvbaton.engine.kernels.specs import LoraWeights, RmsNorm
from kvbaton.engine.kernels.weights import Rows, Weights, join_rows, take_rows
from kvbaton.engine.models.adapter_reader import AdapterReader
from kvbaton.engine.models.checkpoint import Checkpoint
from kvbaton.engine.models.parallel import RowParallelMatrix
from kvbaton.engine.models.quantized import QuantizedReader, is_quantized
from kvbaton.engine.sharding import Shard
from kvbaton.engine.step import ForwardBatch

AddTo = Callable[[Tensor, Tensor, ForwardBatch], Tensor]  # (residual, x, batch) -> residual + project(x)
CosSin = Callable[[Rope | None, int, float], Tensor]  # `cos_sin_table` by RoPE, head size and multiplier


class Norms(NamedTuple):
    """Of a block's input, and of its output."""

    before: RmsNorm
    after: RmsNorm | None


@dataclass(frozen=True)
class WeightLoader:
    shard: Shard
    checkpoint: Checkpoint
    backend: Backend
    dtype: torch.dtype
    communicator: Communicator | None = None  # for tensor parallelism; None if TP is 1
    shapes_only: bool = False  # the back end has the matrices' values already, so they are not read
    adapters: Sequence[AdapterReader] = ()

    @property
    def prefix(self) -> str:
        """Of every name that it is given."""
        return ""

    def weights(self, part: MatrixSlice) -> Weights:
        named = self._with_prefix(part)
        if (format := self.shard.config.stored_format) and is_quantized(self.checkpoint, named.module):
            return QuantizedReader(self.checkpoint, format, named).read(self.dtype, self.shapes_only)
        return self.floats(*part)

    def floats(self, name: str, shape: tuple[int, ...], *part: range) -> Tensor:
        device = "meta" if self.shapes_only else "cpu"
        return self.checkpoint.read(f"{self.prefix}{name}.weight", shape, self.dtype, *part, device=device)

    def bias(self, part: MatrixSlice) -> Tensor:
        name = f"{self.prefix}{part.module}.bias"
        return self.checkpoint.read(name, part.shape[:1], torch.float32, part.rows)

    def small(self, name: str, shape: tuple[int, ...], *part: range) -> Tensor:
        """A tensor that is not a matrix, by its full name within the layer. It is kept in float32."""
        return self.checkpoint.read(self.prefix + name, shape, torch.float32, *part).clone()

    def norm(self, name: str, width: int) -> RmsNorm:
        weight = self.checkpoint.read(f"{self.prefix}{name}.weight", (width,), torch.float32, range(width))
        return RmsNorm(weight + self.shard.config.norm_offset, self.shard.config.norm_eps)

    def rounded(self, factor: float) -> float:
        """An embedding's multiplier is rounded as in transformers, because Gemma was trained so."""
        return float(torch.tensor(factor).to(self.dtype))

    def with_adapters(
        self, matrix: Matrix, parts: list[MatrixSlice], join: Callable[[list[Tensor]], Tensor] = torch.cat
    ) -> Linear:
        """`matrix` is what `join` makes of the parts' rows."""
        named = list(map(self._with_prefix, parts))
        adapters = [adapter.read(named, join, self.dtype) for adapter in self.adapters]
        if self.shapes_only:
            adapters = [each and LoraWeights(each.a.to("meta"), each.b.to("meta")) for each in adapters]
        return matrix.with_adapters(adapters) if any(adapters) else matrix

    def linear(
        self,
        parts: list[MatrixSlice],
        rows: Tensor | None = None,
        has_bias: bool = False,
        sensitive: bool = False,
    ) -> Linear:
        """One matrix of the parts, one below the other. With `rows` it has only those, in that order."""

        def arranged(joined: Rows) -> Rows:
            return joined if rows is None else take_rows(joined, rows)

        def join(tensors: list[Tensor]) -> Tensor:
            return arranged(torch.cat(tensors))

        bias = join(list(map(self.bias, parts))) if has_bias else None
        weights = arranged(join_rows(list(map(self.weights, parts))))
        return self.with_adapters(self.backend.matrix(weights, bias, sensitive), parts, join)

    def row_parallel(self, part: MatrixSlice, norm: RmsNorm | None, has_bias: bool = False) -> AddTo:
        """A block's last matrix."""
        adds_bias = has_bias and self.shard.tp_rank == 0  # or the all-reduce would add it once for each rank
        matrix = self.backend.matrix(self.weights(part), self.bias(part) if adds_bias else None)
        return self.add_to_residual(self.with_adapters(matrix, [part]), norm)

    def add_to_residual(self, local: Projection, norm: RmsNorm | None) -> AddTo:
        """Sums a block's output over the ranks, and then applies `norm` and the residual multiplier."""
        backend, factor = self.backend, self.shard.config.residual_multiplier
        whole = RowParallelMatrix(local, self.communicator, backend.scale) if self.communicator else local
        if norm is None and factor == 1:
            return whole.add_to
        return lambda residual, x, batch: backend.add_scaled(
            residual, whole.project(x, batch=batch), factor, norm
        )

    def summed_over_ranks(self, part: Tensor) -> Tensor:
        return self.communicator.add_to(self.backend.scale(part, 0), part) if self.communicator else part

    def _with_prefix(self, part: MatrixSlice) -> MatrixSlice:
        return part._replace(module=self.prefix + part.module)


@dataclass(frozen=True, kw_only=True)
class LayerLoader(WeightLoader):
    index: int  # the layer's number in the model
    cos_sin: CosSin  # layers that ask for the same table share it
    carried: dict[str, Tensor]  # what one of the stage's layers leaves for later ones in the same step

    @property
    def prefix(self) -> str:
        return f"model.layers.{self.index}."
