"""A matrix on a GPU. cuBLAS multiplies by plain weights, and matmul.py by quantized ones and by experts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from kvbaton.common.model.feed_forward import Activation, is_gated
from kvbaton.engine.kernels.cuda import fused
from kvbaton.engine.kernels.cuda.device import CudaDevice
from kvbaton.engine.kernels.cuda.matmul import lookup_kernel, matmul_kernel
from kvbaton.engine.kernels.cuda.weights import CudaWeights
from kvbaton.engine.kernels.dense_adapters import DenseAdapters, stack_adapters
from kvbaton.engine.kernels.interface import FIRST_PENDING_TOKEN
from kvbaton.engine.kernels.specs import LoraWeights, RmsNorm
from kvbaton.engine.kernels.static.cache import adapters_on_device
from kvbaton.engine.step import ForwardBatch, Ints

TILE_ROWS = (16, 32, 64, 128)  # each is compiled by itself
LOOKUP_WORDS = 1024  # for each program


class Tiles(NamedTuple):
    rows: int
    height: int
    words: int  # of `CudaWeights.values`
    warps: int
    stages: int


class Routing(NamedTuple):
    """The arguments of `matmul_kernel` that say which expert multiplies which rows."""

    chosen: Tensor | None = None
    pair_lists: Tensor | None = None
    pair_counts: Tensor | None = None


def choose_tiles(rows: int, weights: CudaWeights, num_sms: int) -> Tiles:
    """With few rows, the time goes to reading the weights, and that takes a program on every SM.

    These sizes fit every GPU's shared memory. They have not been timed.
    """
    tile_rows = next((size for size in TILE_ROWS if size >= rows), TILE_ROWS[-1])
    height = 64 if weights.values.shape[:-1].numel() >= 2 * 64 * num_sms else 32
    if weights.dtype == torch.float32:  # it has no tensor cores, and would run out of registers
        tile_rows, height, inputs, warps, stages = min(tile_rows, 32), 32, 64, 4, 2
    elif tile_rows <= 32:
        inputs, warps, stages = 256, 4, 3
    else:
        height, inputs, warps, stages = (64, 128, 4, 3) if tile_rows == 64 else (128, 64, 8, 3)
    words = min(inputs * weights.bits // 16, weights.group_size or inputs)
    return Tiles(tile_rows, height, words, warps, stages)


@dataclass(frozen=True)
class CudaMatrix:
    device: CudaDevice
    weights: CudaWeights
    sampled: Tensor  # the back end's last samples, for which a token may stand
    bias: Tensor | None = None  # [height], or for experts [experts, height]
    activation: Activation | None = None  # if set, the weights are any gate and then an up projection

    @property
    def outputs(self) -> int:
        return self.weights.height // (2 if is_gated(self.activation) else 1)

    def lookup(self, tokens: Ints) -> Tensor:
        device, inputs = self.device, self.weights.inputs
        words = self.weights.group_size or LOOKUP_WORDS
        out = torch.empty(len(tokens), inputs, device=device.device)
        device.launch(
            lookup_kernel,
            (len(tokens), triton.cdiv(self.weights.words, words)),
            *(device.upload(tokens), self.sampled, out, *self.weights.kernel_arguments),
            *(inputs, FIRST_PENDING_TOKEN, words),
        )
        return out

    def project(self, x: Tensor, norm: RmsNorm | None = None, *, batch: ForwardBatch | None = None) -> Tensor:
        x = self.prepare_input(x, norm)
        if not self.weights.is_plain:
            return self.multiply(x, x.new_empty(len(x), self.outputs))
        out = F.linear(x, self.weights.values, self.bias)
        return fused.activate_and_multiply(self.device, out, self.activation) if self.activation else out

    def add_to(self, residual: Tensor, x: Tensor, batch: ForwardBatch | None = None) -> Tensor:
        if self.weights.is_plain:
            return residual.add_(self.project(x))
        return self.multiply(self.prepare_input(x, None), residual, add=True)

    def with_adapters(self, adapters: Sequence[LoraWeights | None]) -> DenseAdapters:
        a, b, owners = map(self.device.upload, stack_adapters(adapters))
        a_and_b = (CudaMatrix(self.device, CudaWeights(w.dtype, w.shape[1], w), self.sampled) for w in (a, b))
        matrices = replace(self, activation=None), self.activation, next(a_and_b), next(a_and_b)
        return DenseAdapters(*matrices, owners, adapters_on_device)

    def prepare_input(self, x: Tensor, norm: RmsNorm | None) -> Tensor:
        w = self.weights
        if norm is None and w.order is None and w.input_scales is None:
            return x.to(w.dtype)
        return fused.prepare_rows(self.device, x, norm, w.order, w.input_scales, w.dtype)

    def multiply(self, x: Tensor, out: Tensor, add: bool = False) -> Tensor:
        tiles = choose_tiles(len(x), self.weights, self.device.num_sms)
        return self.launch(x, out, tiles, triton.cdiv(len(x), tiles.rows), len(x), Routing(), add)

    def launch(
        self, x: Tensor, out: Tensor, tiles: Tiles, items: int, rows: int, routing: Routing, add: bool = False
    ) -> Tensor:
        """`items` counts the tiles of rows, or the experts or pairs of `routing`."""
        self.device.launch(
            matmul_kernel,
            (items, triton.cdiv(self.weights.height, tiles.height)),
            *(x, out, self.bias, *routing, rows, *self.weights.kernel_arguments, x.shape[1], self.outputs),
            *(self.activation, add, len(out) // len(x), tiles.rows, tiles.height, tiles.words),
            num_warps=tiles.warps,
            num_stages=tiles.stages,
        )
        return out
