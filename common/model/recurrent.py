"""The mixers that keep a matrix of state in each head: Gated DeltaNet and Mamba-2.

Both pass a query q, a key k and a value v through a short causal convolution, and then for each token compute

    state = state * exp(decay * step) + outer(k, u)        output = q @ state

    Gated DeltaNet   u = sigmoid(b) * (v - k @ state), with the decayed state; q and k have unit length
    Mamba-2          u = step * v; its papers call q, k and v by the names C, B and x

where step = softplus(a + step bias). The output is gated by silu(z), normalised and projected.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import ClassVar, NamedTuple

from kvbaton.common.model.cache import LayerState
from kvbaton.common.model.matrices import (
    Channels,
    GroupedHeads,
    MatrixSlice,
    TpRank,
    column_parallel,
    count_parameters,
    row_parallel,
)
from kvbaton.common.model.without_attention import WithoutAttention


class JoinedRows(NamedTuple):
    """A matrix that is made of these parts, one below the other."""

    parts: list[MatrixSlice]
    order: list[int] | None = None  # of those rows, if it is not the stored one


@dataclass(frozen=True)
class Recurrent(WithoutAttention):
    hidden: int
    value_heads: int  # each has a state
    key_heads: int  # each gives q and k to an equal group of value heads
    key_size: int
    value_size: int
    taps: int  # the tokens that the convolution sees
    module: str  # the name of the mixer within its layer
    conv_bias: bool = False
    projection_bias: bool = False
    step_limits: tuple[float, float] = (0, math.inf)

    is_delta: ClassVar[bool]

    @property
    @abstractmethod
    def norm_heads(self) -> int:
        """How many adjacent value heads are normalised together."""

    @abstractmethod
    def channel_inputs(self, tp: TpRank) -> JoinedRows:
        """The projection to the rank's q, k, v and z."""

    @abstractmethod
    def head_inputs(self, tp: TpRank) -> JoinedRows:
        """The projection to a for each of the rank's value heads, and then to any b."""

    @abstractmethod
    def conv_starts(self) -> tuple[int, int, int]:
        """The first channels of q, k and v in the convolution's weights."""

    @property
    def cache(self) -> LayerState:
        """A head has its matrix and the convolution's last inputs, with its own copy of its key head's."""
        history = (self.taps - 1) * (2 * self.key_size + self.value_size)
        return LayerState(self.value_heads, self.key_size * self.value_size + history)

    @property
    def conv_channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def grouped(self) -> GroupedHeads:
        return GroupedHeads(self.value_heads, self.key_heads)

    def local_heads(self, tp: TpRank) -> range:
        return self.grouped.local_heads(tp)

    def output(self, tp: TpRank) -> MatrixSlice:
        return row_parallel(f"{self.module}.out_proj", self.hidden, self._values(tp))

    def matrices(self, tp: TpRank) -> list[MatrixSlice]:
        return [*self.channel_inputs(tp).parts, *self.head_inputs(tp).parts, self.output(tp)]

    def parameters(self, tp: TpRank) -> int:
        conv_channels = 2 * len(self._keys(tp).local) + len(self._values(tp).local)
        return count_parameters(self.matrices(tp)) + conv_channels * self.taps

    def _keys(self, tp: TpRank) -> Channels:
        return Channels.of_heads(self.key_heads, self.grouped.local_groups(tp), self.key_size)

    def _values(self, tp: TpRank) -> Channels:
        return Channels.of_heads(self.value_heads, self.local_heads(tp), self.value_size)

    def _scalars(self, tp: TpRank) -> Channels:
        return Channels(self.value_heads, self.local_heads(tp))

    def _parts(self, names: list[str], outputs: list[Channels]) -> list[MatrixSlice]:
        return column_parallel([f"{self.module}.{name}" for name in names], outputs, self.hidden)


@dataclass(frozen=True)
class GatedDeltaNet(Recurrent):
    by_key_head: bool = (
        False  # the projections are fused, with each key head's rows together, as Qwen3-Next's
    )

    is_delta = True

    @property
    def heads(self) -> int:
        return self.key_heads

    @property
    def norm_heads(self) -> int:
        return 1

    def channel_inputs(self, tp: TpRank) -> JoinedRows:
        keys, values, shared = self._keys(tp), self._values(tp), self.grouped.group_size * self.value_size
        if self.by_key_head:
            return self._regrouped("in_proj_qkvz", [self.key_size] * 2 + [shared] * 2, [0, 1, 2, 3], tp)
        return JoinedRows(self._parts([*["in_proj_qkv"] * 3, "in_proj_z"], [keys, keys, values, values]))

    def head_inputs(self, tp: TpRank) -> JoinedRows:
        if self.by_key_head:
            return self._regrouped("in_proj_ba", [self.grouped.group_size] * 2, [1, 0], tp)
        return JoinedRows(self._parts(["in_proj_a", "in_proj_b"], [self._scalars(tp)] * 2))

    def conv_starts(self) -> tuple[int, int, int]:
        keys = self.key_heads * self.key_size
        return 0, keys, 2 * keys

    def _regrouped(self, name: str, sizes: list[int], wanted: list[int], tp: TpRank) -> JoinedRows:
        """Each key head has pieces of these sizes. The `wanted` pieces of all heads are taken in turn."""
        local, size = self.grouped.local_groups(tp), sum(sizes)
        pieces = [range(*ends) for ends in pairwise([0, *accumulate(sizes)])]
        order = [head * size + row for i in wanted for head in range(len(local)) for row in pieces[i]]
        return JoinedRows(self._parts([name], [Channels.of_heads(self.key_heads, local, size)]), order)


@dataclass(frozen=True)
class Mamba2(Recurrent):
    is_delta = False

    @property
    def heads(self) -> int:
        return self.value_heads

    @property
    def norm_heads(self) -> int:
        return self.grouped.group_size

    def channel_inputs(self, tp: TpRank) -> JoinedRows:
        z, v, k, q, _ = self._inputs(tp)
        return JoinedRows([q, k, v, z])

    def head_inputs(self, tp: TpRank) -> JoinedRows:
        return JoinedRows(self._inputs(tp)[-1:])

    def conv_starts(self) -> tuple[int, int, int]:
        values = self.value_heads * self.value_size
        return values + self.key_heads * self.key_size, values, 0

    def _inputs(self, tp: TpRank) -> list[MatrixSlice]:
        keys, values = self._keys(tp), self._values(tp)
        return self._parts(["in_proj"] * 5, [values, values, keys, keys, self._scalars(tp)])
