"""The mixer of LFM2: c * convolution(b * x), where b, c and x are projections of the input."""

from dataclasses import dataclass

from kvbaton.common.model.cache import LayerState
from kvbaton.common.model.matrices import (
    Channels,
    MatrixSlice,
    TpRank,
    column_parallel,
    count_parameters,
    row_parallel,
)
from kvbaton.common.model.without_attention import WithoutAttention


@dataclass(frozen=True)
class ShortConv(WithoutAttention):
    hidden: int
    heads: int  # Its channels are independent. They are split and stored in so many equal groups.
    taps: int  # the tokens that the convolution sees
    bias: bool = False  # of the convolution and of both projections

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads

    @property
    def cache(self) -> LayerState:
        """The convolution's last inputs."""
        return LayerState(self.heads, (self.taps - 1) * self.head_size)

    def local_heads(self, tp: TpRank) -> range:
        return tp.share(self.heads)

    def channels(self, tp: TpRank) -> Channels:
        return Channels.of_heads(self.heads, self.local_heads(tp), self.head_size)

    def matrices(self, tp: TpRank) -> list[MatrixSlice]:
        """The projections to b, c and x, and the output projection."""
        inputs = column_parallel(["conv.in_proj"] * 3, [self.channels(tp)] * 3, self.hidden)
        return [*inputs, row_parallel("conv.out_proj", self.hidden, self.channels(tp))]

    def parameters(self, tp: TpRank) -> int:
        return count_parameters(self.matrices(tp)) + len(self.channels(tp).local) * self.taps
