"""Predicts a step's time from the steps that this group has run."""

import math
from bisect import bisect_right
from dataclasses import dataclass

MEMORY = 0.995  # of its weight that a step keeps at each later one
_TERMS = 4


@dataclass(frozen=True, slots=True)
class StepSize:
    """What a step's time grows with, besides the weights that every step reads."""

    rows: int = 0  # tokens computed
    reads: int = 0  # tokens of KV read
    pairs: int = 0  # of a query and a key

    def plus(self, start: int, count: int) -> "StepSize":
        """With a chunk of `count` tokens from position `start`."""
        return StepSize(self.rows + count, self.reads + start, self.pairs + count * (start + count // 2))


class StepCostModel:
    """A least-squares fit with no negative term, in which recent steps count most."""

    def __init__(self) -> None:
        self._products = [[0.0] * _TERMS for _ in range(_TERMS)]
        self._targets = [0.0] * _TERMS
        self._costs = [0.0] * _TERMS  # seconds: a step, a row, a read and a pair
        self.quickest = math.inf  # seconds: no step can take much less, however few its streams

    def observe(self, effort: StepSize, seconds: float) -> None:
        self.quickest = min(self.quickest, seconds)
        terms = (1, effort.rows, effort.reads, effort.pairs)
        if (expected := self.seconds(effort)) and self._products[0][0] > 16:
            seconds = min(seconds, 3 * expected)  # a stall says nothing of the next step
        for i, term in enumerate(terms):
            self._products[i] = [
                MEMORY * old + term * other for old, other in zip(self._products[i], terms, strict=True)
            ]
            self._targets[i] = MEMORY * self._targets[i] + term * seconds
        # One sweep of coordinate descent: the fit moves little from a step to the next.
        for _ in range(1 if self._products[0][0] > 16 else 50):
            for i, row in enumerate(self._products):
                if row[i] > 1e-6:
                    error = self._targets[i] - sum(map(float.__mul__, row, self._costs))
                    self._costs[i] = max(self._costs[i] + error / row[i], 0.0)

    def seconds(self, effort: StepSize) -> float:
        step, row, read, pair = self._costs
        return step + row * effort.rows + read * effort.reads + pair * effort.pairs

    def tokens_within(self, seconds: float, effort: StepSize, start: int, most: int) -> int:
        """The longest chunk from `start` that a step of `effort` can take on and still end in time."""
        return bisect_right(
            range(1, most + 1), seconds, key=lambda count: self.seconds(effort.plus(start, count))
        )
