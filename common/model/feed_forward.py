"""The feed-forward blocks: a gated MLP, and a mixture of them."""

from dataclasses import dataclass
from typing import Literal

from kvbaton.common.model.matrices import (
    Channels,
    MatrixSlice,
    TpRank,
    column_parallel,
    count_parameters,
    row_parallel,
)

Activation = Literal["silu", "gelu_pytorch_tanh"]


@dataclass(frozen=True)
class MlpNames:
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"


@dataclass(frozen=True)
class Dense:
    hidden: int
    size: int  # the intermediate channels
    activation: Activation = "silu"
    names: MlpNames = MlpNames()

    def matrices(self, tp: TpRank) -> list[MatrixSlice]:
        """The gate, up and down projections."""
        channels = Channels(self.size, tp.share(self.size))
        gate_up = column_parallel(self.names.gate_up, (channels, channels), self.hidden)
        return [*gate_up, row_parallel(self.names.down, self.hidden, channels)]

    def parameters(self, tp: TpRank) -> int:
        return count_parameters(self.matrices(tp))

    def expert_parameters(self, tp: TpRank) -> tuple[int, int]:
        return 0, 0


@dataclass(frozen=True)
class Routed:
    """Every rank has a part of every expert, so that all have equal work whichever experts are chosen."""

    hidden: int
    size: int  # the intermediate channels of each expert
    experts: int
    top_k: int
    router_name: str
    names: MlpNames  # `{}` is the expert's number. Names without it are of tensors that stack all experts.
    activation: Activation = "silu"
    renormalize: bool = True  # the weights of a token's experts are scaled to add up to 1

    @property
    def expert(self) -> Dense:
        return Dense(self.hidden, self.size, self.activation, self.names)

    @property
    def router(self) -> MatrixSlice:
        shape = self.experts, self.hidden
        return MatrixSlice(self.router_name, shape, range(self.experts), range(self.hidden))

    def matrices(self, tp: TpRank) -> list[MatrixSlice]:
        """No adapter may change the router or an expert."""
        return []

    def parameters(self, tp: TpRank) -> int:
        return count_parameters([self.router]) + self.experts * self.expert.parameters(tp)

    def expert_parameters(self, tp: TpRank) -> tuple[int, int]:
        each = self.expert.parameters(tp)
        return self.experts * each, self.top_k * each
