"""Predicts how long a step will take, from the steps that this group has run."""

import math
from bisect import bisect_right
from dataclasses import dataclass

DECAY = 0.995  # each new step multiplies the weight of all earlier ones by this
SETTLED_AFTER = 16  # steps
RECENT_WEIGHT = 0.25  # of the last step, in how much slower than the fit the group now is
# In real models, so many attention pairs take less arithmetic than one token's matrices.
PAIRS_IN_A_TOKEN = 2048
_TERMS = 4


@dataclass(frozen=True, slots=True)
class StepSize:
    """What a step's time grows with, besides the weights that every step reads."""

    tokens: int = 0  # computed
    kv_reads: int = 0  # tokens of earlier KV that attention reads
    attention_pairs: int = 0  # of a query and a key

    def plus(self, start: int, count: int) -> "StepSize":
        """With a further chunk of `count` tokens from position `start`."""
        pairs = count * (start + count // 2)
        return StepSize(self.tokens + count, self.kv_reads + start, self.attention_pairs + pairs)


class StepCostModel:
    """A linear model, fitted by non-negative least squares in which recent steps count most.

    A group's speed can halve at once, as when a borrowed core is taken back. The fit follows that too slowly,
    so predictions are scaled up while the last few steps have been slower than it.
    """

    def __init__(self) -> None:
        # The normal equations of the fit: products @ costs = targets.
        self._products = [[0.0] * _TERMS for _ in range(_TERMS)]
        self._targets = [0.0] * _TERMS
        self._costs = [0.0] * _TERMS  # seconds for a step, a token, a KV read and an attention pair
        self._slowdown = 1.0
        self.quickest_step = math.inf  # seconds

    def observe(self, size: StepSize, seconds: float) -> None:
        self.quickest_step = min(self.quickest_step, seconds)
        terms = (1, size.tokens, size.kv_reads, size.attention_pairs)
        expected, is_settled = self._fitted(size), self._products[0][0] > SETTLED_AFTER
        if expected and is_settled:
            seconds = min(seconds, 3 * expected)  # so that one stall of the host does not spoil the fit
            self._slowdown += RECENT_WEIGHT * (seconds / expected - self._slowdown)
        for i, term in enumerate(terms):
            self._products[i] = [
                DECAY * old + term * other for old, other in zip(self._products[i], terms, strict=True)
            ]
            self._targets[i] = DECAY * self._targets[i] + term * seconds
        # Coordinate descent. After a good prediction the fit moves little, and one sweep is enough.
        for _ in range(1 if is_settled and math.isclose(seconds, expected, rel_tol=0.3) else 50):
            for i, row in enumerate(self._products):
                if row[i] > 1e-6:
                    error = self._targets[i] - sum(map(float.__mul__, row, self._costs))
                    self._costs[i] = max(self._costs[i] + error / row[i], 0.0)
                # Steps of one size cannot tell the fixed cost from the rest, and the budget makes them alike.
                self._costs[0] = min(self._costs[0], 2 * self.quickest_step)
                if not is_settled:  # nor can a few short prompts tell attention's cost from the rest
                    self._costs[3] = min(self._costs[3], self._costs[1] / PAIRS_IN_A_TOKEN)

    def seconds(self, size: StepSize) -> float:
        return self._fitted(size) * max(self._slowdown, 1)

    def decode_seconds(self, streams: int, context: int) -> float:
        """For streams of this length. The fit is too low for a few, whose time is the weights' read."""
        seconds = self.seconds(StepSize(streams, streams * context, streams * context))
        return max(seconds, self.quickest_step) if seconds else 0

    def _fitted(self, size: StepSize) -> float:
        step, token, read, pair = self._costs
        return step + token * size.tokens + read * size.kv_reads + pair * size.attention_pairs

    def tokens_within(self, seconds: float, size: StepSize, start: int, most: int) -> int:
        """The longest chunk from position `start` that can join a step of `size` and still end in time."""
        return bisect_right(range(1, most + 1), seconds, key=lambda n: self.seconds(size.plus(start, n)))
