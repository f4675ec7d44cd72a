"""How long a step may take on prompts, so that each stream's mean time a token stays on target.

A short chunk costs far more a token than a long one. Prompts therefore get long steps while every stream
has time to spare, saved or still to be made up, and next to none until it has some again.
"""

from dataclasses import dataclass

from kvbaton.engine.core.sequence import Sequence

HEADROOM = 0.85  # of the target, for what a prediction misses and what lies between steps
SHORTEST, LONGEST = 2, 3  # targets: a step with a prompt in it
FORESIGHT = 32  # tokens over which a stream is trusted to make up time. It may end before its limit.


@dataclass(frozen=True)
class TimeBudget:
    target: float

    def steady(self, alone: float) -> float:
        """For every step, if streams take `alone` by themselves. Those that miss the target anyway share."""
        return HEADROOM * self.target if alone < HEADROOM * self.target else 2 * alone

    def next_step(self, streams: list[Sequence], alone: float, now: float) -> float:
        """Call once a step, with the streams that get a token in it."""
        pace = HEADROOM * self.target
        kept_waiting = any(stream.kept_waiting for stream in streams)
        for stream in streams:
            stream.kept_waiting = False
        if not streams or alone >= pace:
            for stream in streams:
                stream.due = 0  # a debt that cannot be paid is forgiven
            return self.steady(alone)
        spare = 0 if kept_waiting else LONGEST * self.target  # two long steps would be one long pause
        for stream in streams:
            stream.due = (stream.due or now) + pace
            to_come = min(stream.job.sampling.max_tokens - stream.generated - 1, FORESIGHT)
            spare = min(spare, stream.due - now + max(to_come, 1e-9) * (pace - alone))
        return spare if spare >= SHORTEST * self.target else 0
