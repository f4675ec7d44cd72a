"""A mixture of experts on a GPU. It reads only the chosen experts, and never waits for the host.

A pair is a row and one of its experts, and has the number row * top_k + k. With few pairs, each gets
programs of its own. With more, the pairs are first listed by expert, so that each expert is read once.
Experts are counted from the rank's first. A pair whose expert another rank has gets -1, and is not computed.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvbaton.engine.kernels.cuda.matrix import TILE_ROWS, CudaMatrix, Routing, choose_tiles
from kvbaton.engine.kernels.interface import Linear
from kvbaton.engine.kernels.specs import RouterSpec
from kvbaton.engine.step import ForwardBatch

MAX_TILE_ROWS = 64  # an expert has only a part of the rows
BLOCK = 1024  # pairs or channels that a program takes at a time


@dataclass(frozen=True)
class CudaExperts:
    spec: RouterSpec
    router: CudaMatrix
    gate_up: CudaMatrix  # these two have the weights of all the rank's experts
    down: CudaMatrix
    local_experts: int
    latent: Linear | None

    def project(self, x: Tensor, *, batch: ForwardBatch | None = None) -> Tensor:
        return self.add_to(x.new_zeros(len(x), self.down.outputs), x, batch)

    def add_to(self, residual: Tensor, x: Tensor, batch: ForwardBatch | None = None) -> Tensor:
        (rows, hidden), top_k = residual.shape, self.spec.top_k
        own_norm, normalized = self.spec.own_norm, self.router.prepare_input(x, self.spec.norm)
        chosen, shares = self._choose(self.router.prepare_input(x, own_norm) if own_norm else normalized)
        routing, items = self._route(chosen, rows)
        x = (
            self.latent.project(normalized, batch=batch)
            if self.latent
            else normalized.to(self.gate_up.weights.dtype)
        )
        for matrix in (self.gate_up, self.down):
            tiles = choose_tiles(min(rows, MAX_TILE_ROWS), matrix.weights, matrix.device.num_sms)
            x = matrix.launch(x, x.new_empty(rows * top_k, matrix.outputs), tiles, items, rows, routing)
        grid = (rows, triton.cdiv(hidden, BLOCK))
        self.router.device.launch(combine_kernel, grid, x, chosen, shares, residual, hidden, top_k, BLOCK)
        return residual

    def _choose(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each pair's expert, and its share of its row's result."""
        launch, rows, count, top_k = self.router.device.launch, len(x), self.router.outputs, self.spec.top_k
        chosen = x.new_empty(rows * top_k, dtype=torch.int32)
        shares = x.new_empty(rows * top_k, dtype=torch.float32)
        on_device = self.router.device.constant_on_device
        for_each = (
            None if each is None else on_device(each) for each in (self.spec.bias, self.spec.expert_scales)
        )
        sizes = count, triton.next_power_of_2(count), *self.spec.constants, self.local_experts
        launch(choose_kernel, (rows,), self.router.project(x), *for_each, chosen, shares, *sizes, num_warps=1)
        return chosen, shares

    def _route(self, chosen: Tensor, rows: int) -> tuple[Routing, int]:
        """Also returns the number of items in the routing."""
        launch, count, top_k = self.router.device.launch, self.local_experts, self.spec.top_k
        if len(chosen) <= self.router.outputs and rows <= TILE_ROWS[0]:
            return Routing(chosen), len(chosen)
        lists, counts = chosen.new_empty(count, rows), chosen.new_empty(count)
        launch(list_pairs_kernel, (count,), chosen, lists, counts, rows, top_k, BLOCK)
        return Routing(None, lists, counts), count


@triton.jit
def choose_kernel(
    logits: tl.tensor,
    bias: tl.tensor | None,
    expert_scales: tl.tensor | None,
    chosen: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SCALING: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    FIRST_EXPERT: tl.constexpr,
    LOCAL_EXPERTS: tl.constexpr,
) -> None:
    row, expert = tl.program_id(0), tl.arange(0, PADDED)
    scores = tl.load(logits + row * EXPERTS + expert, expert < EXPERTS, 0.0).to(tl.float32)
    # A row that is not finite must still choose experts that exist.
    scores = tl.where(scores == scores, tl.minimum(tl.maximum(scores, -1e30), 1e30), 0.0)
    if bias is None:
        merits = tl.where(expert < EXPERTS, scores, float("-inf"))
        weights = tl.exp(merits - tl.max(merits))
        total = tl.sum(weights)
    else:
        weights, total = 1 / (1 + tl.exp(tl.minimum(-scores, 88.0))), 1.0
        merits = weights + tl.load(bias + expert, expert < EXPERTS, float("-inf"))
    if TOP_GROUPS < GROUPS:
        merits = _in_top_groups(merits, expert, EXPERTS // GROUPS, GROUPS, TOP_GROUPS)
    place = tl.full((PADDED,), -1, tl.int32)
    for k in range(TOP_K):
        place = tl.where(expert == tl.argmax(tl.where(place < 0, merits, float("-inf")), 0), k, place)
    if RENORMALIZE:
        total = tl.sum(tl.where(place >= 0, weights, 0.0)) + 1e-20
    if expert_scales is not None:
        weights *= tl.load(expert_scales + expert, expert < EXPERTS, 0.0)
    local = expert - FIRST_EXPERT
    tl.store(
        chosen + row * TOP_K + place, tl.where((local >= 0) & (local < LOCAL_EXPERTS), local, -1), place >= 0
    )
    tl.store(shares + row * TOP_K + place, weights / total * SCALING, place >= 0)


@triton.jit
def _in_top_groups(
    merits: tl.tensor, expert: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr
) -> tl.tensor:
    """Sets the other groups' merits to minus infinity."""
    group, of_group = expert // SIZE, tl.full(merits.shape, float("-inf"), tl.float32)
    for each in range(GROUPS):
        own = tl.where(group == each, merits, float("-inf"))
        second = tl.max(tl.where(expert == tl.argmax(own, 0), float("-inf"), own))
        of_group = tl.where(group == each, tl.max(own) + second, of_group)
    kept = tl.full(merits.shape, float("-inf"), tl.float32)
    for _ in range(TOP_GROUPS):
        is_best = group == tl.argmax(of_group, 0) // SIZE
        kept, of_group = tl.where(is_best, merits, kept), tl.where(is_best, float("-inf"), of_group)
    return kept


@triton.jit(do_not_specialize=["rows"])
def list_pairs_kernel(
    chosen: tl.tensor,
    lists: tl.tensor,  # [experts, rows]
    counts: tl.tensor,
    rows: tl.int32,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    expert, count = tl.program_id(0), 0
    for first in range(0, rows * TOP_K, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        is_own = tl.load(chosen + pair, pair < rows * TOP_K, -1) == expert
        tl.store(lists + expert * rows + count + tl.cumsum(is_own.to(tl.int32), 0) - 1, pair, is_own)
        count += tl.sum(is_own.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit
def combine_kernel(
    results: tl.tensor,  # [pairs, WIDTH]
    chosen: tl.tensor,
    shares: tl.tensor,
    residual: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(residual + row * WIDTH + column, column < WIDTH)
    for k in tl.static_range(TOP_K):
        is_computed = tl.load(chosen + row * TOP_K + k) >= 0
        result = tl.load(results + (row * TOP_K + k) * WIDTH + column, (column < WIDTH) & is_computed, 0.0)
        total += result.to(tl.float32) * tl.load(shares + row * TOP_K + k)
    tl.store(residual + row * WIDTH + column, total, column < WIDTH)
