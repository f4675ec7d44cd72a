"""Predicts the time of a decode step with a few rows more.

The first extra rows are almost free, since they are computed while the weights are read. The linear cost
model cannot show that. So its prediction is corrected by its error on the most similar recent step.
"""

from typing import NamedTuple

from kvbaton.engine.core.cost_model import StepCostModel, StepSize

MAX_ROWS = 20  # beyond this, the time of a step is about linear in its rows
MAX_AGE = 200  # steps
RISE, FALL = 0.25, 0.5  # a new time's weight. A slow step is more often chance than a fast one is.


class _Measured(NamedTuple):
    size: StepSize
    seconds: float
    step_number: int


class DecodeTimes:
    def __init__(self, cost_model: StepCostModel) -> None:
        self._cost_model, self._num_steps = cost_model, 0
        self._by_rows: dict[int, _Measured] = {}

    def observe(self, size: StepSize, seconds: float) -> None:
        self._num_steps += 1
        if size.tokens in self._by_rows:
            expected = self.seconds(size)
            seconds = expected + (RISE if seconds > expected else FALL) * (seconds - expected)
        if size.tokens <= MAX_ROWS:
            self._by_rows[size.tokens] = _Measured(size, seconds, self._num_steps)
        oldest = self._num_steps - MAX_AGE
        self._by_rows = {rows: m for rows, m in self._by_rows.items() if m.step_number > oldest}

    def seconds(self, size: StepSize) -> float:
        linear = self._cost_model.seconds(size)
        if not self._by_rows:
            return linear
        nearest = min(self._by_rows, key=lambda rows: (abs(rows - size.tokens), rows))
        error = self._error(nearest)
        if size.tokens > nearest and (fewest := min(self._by_rows)) < nearest:
            # Assume that one more row is as cheap as the measured ones, so that a longer draft is tried.
            error += min(error - self._error(fewest), 0) / (nearest - fewest)
        return max(linear + error, linear / 2)

    def _error(self, rows: int) -> float:
        measured = self._by_rows[rows]
        return measured.seconds - self._cost_model.seconds(measured.size)
