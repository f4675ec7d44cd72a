"""Stands for the mixer or the feed-forward block of a layer that has only the other."""

import sys
from dataclasses import dataclass
from typing import Self

from kvbaton.common.model.matrices import MatrixSlice, TpRank
from kvbaton.common.model.without_attention import WithoutAttention


@dataclass(frozen=True)
class Absent(WithoutAttention):
    heads = sys.maxsize  # it does not limit the number of ranks
    cache = None

    def local_heads(self, tp: TpRank) -> range:
        return range(0)

    def matrices(self, tp: TpRank) -> list[MatrixSlice]:
        return []

    def parameters(self, tp: TpRank) -> int:
        return 0

    def expert_parameters(self, tp: TpRank) -> tuple[int, int]:
        return 0, 0

    def narrowed(self, tp: TpRank) -> Self:
        return self
