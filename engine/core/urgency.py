"""Decides when a decode step is urgent. An urgent step also takes the cores of the host's prefill groups.

A decode group that falls behind keeps its sequences for longer, so its steps grow and it falls further
behind. Slowing the prompts for a moment prevents that, and they usually have time to spare.
"""

from kvbaton.engine.core.step_builder import Chunk
from kvbaton.engine.core.time_budget import HEADROOM

MAX_URGENT_STEP = 0.75  # of the TPOT target. Longer urgent steps would leave prompts almost no time.
PAUSE_STEPS = 10  # after those, no step is urgent for this many times their length
SMOOTHING = 0.25  # the weight of the latest urgent step in their mean length


class Urgency:
    def __init__(self, tpot_target: float) -> None:
        self._target = tpot_target
        self._mean_seconds = self._paused_until = 0.0

    def is_urgent(self, chunks: list[Chunk], predicted_seconds: float, now: float) -> bool:
        """True if the step only decodes, and would be too slow or leave a stream over a token behind."""
        if now < self._paused_until or not all(chunk.is_decode for chunk in chunks):
            return False
        per_token, deadlines = HEADROOM * self._target, (c.sequence.next_token_deadline for c in chunks)
        return predicted_seconds >= per_token or any(
            now + predicted_seconds > deadline + per_token for deadline in deadlines if deadline
        )

    def observe(self, seconds: float, now: float) -> None:
        """Call after each urgent step."""
        self._mean_seconds += SMOOTHING * (seconds - self._mean_seconds)
        if self._mean_seconds > MAX_URGENT_STEP * self._target:
            self._paused_until = now + PAUSE_STEPS * seconds
