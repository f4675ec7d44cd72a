"""The recurrent mixers in plain torch with fixed shapes. common/model/recurrent.py has the formulas.

A tile is consecutive tokens of one sequence. Its rows past its length may hold anything, and change nothing.
Inputs are [tiles, height, width], and states are float32 [tiles, heads, floats of a head with padding].
A tile's tokens are computed together, by the chunked form of the recurrence.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from kvbaton.common.model.cache import STATE_ROW
from kvbaton.engine.kernels.specs import CacheShape, RecurrenceSpec
from kvbaton.engine.step import ForwardBatch

UNIT_LENGTH_EPS = 1e-6
TILE_ROWS = 64


def tiles_of(batch: ForwardBatch, chunk: int, height: int) -> list[tuple[int, int]]:
    """The first row and the end of each of a chunk's tiles. One ends wherever the state is saved."""
    assert batch.states
    (start, stop), rows = batch.row_starts[chunk : chunk + 2].tolist(), batch.states.save_rows
    ends = rows[(rows >= start) & (rows < stop)] + 1
    return list(pairwise(sorted({*range(start, stop, height), *ends.tolist(), stop})))


def as_state_rows(pool: Tensor, shape: CacheShape) -> Tensor:
    """Views a pool of [layer, slot, ...] as float32 [layer, page, row, STATE_ROW]."""
    assert shape.state
    pages = pool[:, : shape.slots].view(len(pool), shape.slots // shape.block_size, -1).view(torch.float32)
    return torch.unflatten(pages[:, :, : shape.state.page_rows * STATE_ROW], 2, (-1, STATE_ROW))


def recurrence_arguments(spec: RecurrenceSpec) -> tuple[Tensor | int | float | None, ...]:
    """The last arguments of `recur`."""
    tensors = spec.convolution.weights, spec.convolution.bias, spec.key_heads, spec.decay, spec.step_bias
    return *tensors, spec.skip, spec.key_size, *spec.step_limits, spec.first_head, spec.num_squares


def recur(
    state: Tensor,
    lengths: Tensor,
    qkvz: Tensor,
    scalars: Tensor,
    weights: Tensor,
    bias: Tensor,
    key_heads: Tensor,
    decay: Tensor,
    step_bias: Tensor,
    skip: Tensor | None,
    key_size: int,
    min_step: float,
    max_step: float,
    first_head: int,
    num_squares: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the new state, and what `KvCache.recur` does."""
    heads, value_size = len(decay), bias.shape[1] - 2 * key_size
    keys, values, matrix_floats = (
        (qkvz.shape[2] // 2 - heads * value_size),
        heads * value_size,
        key_size * value_size,
    )
    valid = _valid(lengths, qkvz.shape[1])
    q, k, v, z = torch.where(valid, qkvz.float(), 0).split([keys, keys, values, values], 2)
    q, k = (_by_head(each, key_size).index_select(1, key_heads) for each in (q, k))
    inputs = torch.cat([q, k, _by_head(v, value_size)], 3)  # [tiles, heads, height, channels]
    history, mixed = _convolve(state[:, :, matrix_floats:], lengths, inputs, weights, bias)
    q, k, v = F.silu(mixed).split([key_size, key_size, value_size], 3)

    scalars, valid = _by_head(torch.where(valid, scalars.float(), 0), 1), valid[:, None]
    step = F.softplus(scalars[:, :heads] + step_bias[:, None, None]).clamp(min_step, max_step) * valid
    total_decay = (decay[:, None, None] * step).cumsum(2)  # logarithms, from the tile's start to each token
    positions = torch.arange(qkvz.shape[1], device=qkvz.device)
    gaps = positions[:, None] - positions
    between = torch.where(gaps >= 0, total_decay - total_decay.mT, -torch.inf).exp()  # [.., later, earlier]
    matrix = state[:, :, :matrix_floats].unflatten(2, (key_size, value_size))
    if skip is None:
        q, k, strength = _unit(q) * key_size**-0.5, _unit(k), scalars[:, heads:].sigmoid() * valid
        wanted = strength * (v - total_decay.exp() * (k @ matrix))
        u = _inverse(strength * between * (k @ k.mT), positions) @ wanted
    else:
        u = step * v
    out = total_decay.exp() * (q @ matrix) + (between * (q @ k.mT)) @ u
    last = total_decay[:, :, -1:]
    matrix = last.exp() * matrix + (k * (last - total_decay).exp()).mT @ u

    gated = (out if skip is None else out + skip[:, None, None] * v) * F.silu(_by_head(z, value_size))
    squares = (out if skip is None else gated).square().sum(3).mT
    squares = F.pad(squares, (first_head, num_squares - first_head - heads))
    return torch.cat([matrix.flatten(2), history], 2), gated.transpose(1, 2).flatten(2), squares


def convolve(
    state: Tensor, lengths: Tensor, bcx: Tensor, weights: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the new state, and what `KvCache.convolve` does."""
    b, c, x = torch.where(_valid(lengths, bcx.shape[1]), bcx.float(), 0).chunk(3, 2)
    state, mixed = _convolve(state, lengths, _by_head(b * x, bias.shape[1]), weights, bias)
    return state, c * mixed.transpose(1, 2).flatten(2)


def normalize_heads(
    x: Tensor, squares: Tensor, weight: Tensor, eps: float, head_size: int, group_heads: int, first_head: int
) -> Tensor:
    """`Backend.normalize_heads`, with the fields of its `HeadNorm`."""
    groups = torch.unflatten(squares.float(), 1, (-1, group_heads))
    factors = (groups.mean(2, keepdim=True) / head_size + eps).rsqrt().expand_as(groups).flatten(1)
    by_head = torch.unflatten(x, 1, (-1, head_size))
    return (by_head * factors[:, first_head : first_head + by_head.shape[1], None]).flatten(1) * weight


def _convolve(
    state: Tensor, lengths: Tensor, inputs: Tensor, weights: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    """`state` begins with the last inputs. Returns it with the new ones, and the outputs."""
    (_, taps, channels), height = weights.shape, inputs.shape[2]
    floats = (taps - 1) * channels
    seen = torch.cat([state[:, :, :floats].unflatten(2, (taps - 1, channels)), inputs], 2)
    out = bias[:, None] + sum(weights[:, None, tap] * seen[:, :, tap : tap + height] for tap in range(taps))
    last = lengths.long()[:, None] + torch.arange(taps - 1, device=inputs.device)
    history = seen.gather(2, last[:, None, :, None].expand(-1, seen.shape[1], -1, channels))
    return torch.cat([history.flatten(2), state[:, :, floats:]], 2), out


def _inverse(lower: Tensor, positions: Tensor) -> Tensor:
    """Of the identity plus what is below the diagonal. Each round doubles the size of the inverted blocks."""
    inverse, size = (positions[:, None] == positions).float(), 1
    while size < len(positions):
        block = positions // size
        joins_two = (block[:, None] == block + 1) & (block % 2 == 0)
        inverse, size = inverse - inverse @ (lower * joins_two) @ inverse, 2 * size
    return inverse


def _valid(lengths: Tensor, height: int) -> Tensor:
    return torch.arange(height, device=lengths.device)[:, None] < lengths[:, None, None]


def _by_head(x: Tensor, size: int) -> Tensor:
    return torch.unflatten(x, 2, (-1, size)).transpose(1, 2)


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + UNIT_LENGTH_EPS).rsqrt()
