"""How long the next step may take, and which streams it has. Nothing here changes any state.

The rule: a step that somebody waits for ends within their target, and prompts fill the time that is left.
The defaults below are for a TTFT target of 2 s and a TPOT target of 50 ms.

Who waits for the step                   It may take                               By default
only prompts, or a request yet to come   `longest_step`                            1 s
a prompt that has ended in this step     `first_token_step`                        42.5 ms
streams                                  `stream_step`, from their last tokens     42.5 ms
more streams than fit in that            `_turn_seconds`: the streams take turns   30 ms or more

A stream is a sequence that is past its first token, or is receiving its KV. A fair share is the fewest
streams that, taken in turn, include all of one request or batch. A step exceeds its limit only to have one
stream, a fair share, drafts or MIN_CHUNK tokens of a prompt. `Scheduler._shared_step` fills the step.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import NamedTuple

from kvbaton.engine.core.cost_model import StepCostModel, StepSize
from kvbaton.engine.core.fair_order import fewest_to_serve_an_owner, in_turn
from kvbaton.engine.core.sequence import Sequence, SequenceState

HEADROOM = 0.85  # the share of the TPOT target to plan with. The rest covers wrong predictions.
HEADROOM_IN_TURNS = 0.6  # the same while streams take turns. An overloaded host is less predictable.
EFFICIENT_STEP = 4  # steps of one token. In a step this long, reading the weights is a small part.
SHORTEST_TURN = 1.5  # steps of one token. A shorter step would do little but read the weights.
MIN_CHUNK = 8  # tokens that a step's first prompt gets, however little time is left
OVERDUE_AFTER = 5  # TTFT targets. A prompt that has waited so long no longer counts as late.
TYPICAL_PROMPT = 512  # tokens


class StepBudget(NamedTuple):
    """A step takes `streams`, then prompts, and then `further_streams` if time is left."""

    seconds: float
    streams: list[Sequence]
    further_streams: list[Sequence]


@dataclass(frozen=True)
class SchedulingPolicy:
    max_batch_tokens: int
    max_sequences: int
    pipeline_depth: int = 1  # steps that may be in flight: one for each pipeline stage
    tpot_target: float = math.inf
    ttft_target: float = math.inf
    cost_model: StepCostModel = field(default_factory=StepCostModel)

    @property
    def overdue_after(self) -> float:
        return OVERDUE_AFTER * self.ttft_target

    @property
    def longest_step(self) -> float:
        return max(self.ttft_target / 2, EFFICIENT_STEP * self._one_token_step)

    @property
    def stream_step(self) -> float:
        return min(HEADROOM * self.tpot_target, self.longest_step)

    @property
    def first_token_step(self) -> float:
        """If no step can meet the TPOT target, further prompts get as much time as the weights' read."""
        return self.stream_step if self._one_token_step <= self.tpot_target else 2 * self._one_token_step

    @property
    def _one_token_step(self) -> float:
        return self.cost_model.decode_seconds(1, 0)

    def budget(self, ready: list[Sequence], running: list[Sequence], now: float) -> StepBudget:
        """`ready` are those of the running sequences that lack one token, and can be in this step."""
        if not ready and not any(s.is_decoding or s.state is SequenceState.RECEIVING for s in running):
            return StepBudget(self.longest_step, [], [])
        # The longest wait goes first. So a prompt's last token does, and finds samples for all its choices.
        # A stream that is in the step in flight is about to get a token.
        ready = sorted(ready, key=lambda s: (not s.num_unscheduled, s.last_token_time))
        context = math.ceil(sum(s.num_scheduled for s in ready) / max(len(ready), 1))

        def seconds_for(streams: int) -> float:
            return self.cost_model.decode_seconds(min(streams, self.max_chunks(len(running))), context)

        def num_within(seconds: float) -> int:
            return max(bisect_right(range(1, len(ready) + 1), seconds, key=seconds_for), 1)

        if seconds_for(len(ready)) <= self.stream_step:
            last_token_time = min((s.last_token_time for s in ready if s.num_output), default=now)
            return StepBudget(self.stream_step - (now - last_token_time), ready, [])

        fair_share = min(fewest_to_serve_an_owner(running), len(ready))
        seconds = min(self._turn_seconds(seconds_for(fair_share), seconds_for(len(ready))), self.longest_step)
        # Streams are sure of half of the time that is left after the weights are read.
        first = num_within((seconds_for(0) + seconds) / 2)
        if seconds_for(fair_share) <= min(self.tpot_target, self.longest_step):
            first = max(first, fair_share)
        ordered = in_turn(ready)
        return StepBudget(seconds, ordered[:first], ordered[first : num_within(seconds)])

    def _turn_seconds(self, for_share: float, for_all: float) -> float:
        """Takes the times to decode a fair share of the streams, and all of them."""
        if for_share <= self.tpot_target:  # short steps keep that share's owner on target
            return max(
                HEADROOM_IN_TURNS * self.tpot_target, min(SHORTEST_TURN * self._one_token_step, for_all)
            )
        # Nobody can be on target, so the step is long enough to be efficient, and prompts get half of it.
        return min(2 * for_share, max(for_all, EFFICIENT_STEP * self._one_token_step))

    def late_prompts(self, prompts: list[Sequence], running: list[Sequence], now: float) -> set[Sequence]:
        """Those that would miss the TTFT target even if they went first, and are not overdue yet."""
        speed = self.prompt_speed(running)
        waited = ((s, now - s.arrival_time) for s in prompts if not s.num_output)
        return {
            s
            for s, seconds in waited
            if seconds < self.overdue_after and seconds + s.num_prompt_tokens_left / speed > self.ttft_target
        }

    def prompt_speed(self, running: list[Sequence]) -> float:
        """Predicted tokens a second for a typical prompt, beside the sequences that are decoding."""
        streams, cost = [s for s in running if s.is_decoding], self.cost_model
        # A prefix's pull shortens the steps only for a moment.
        lasting = [s for s in running if s.state is SequenceState.RUNNING or s.request.is_handed_off]
        budget = self.budget(streams, lasting, min((s.last_token_time for s in streams), default=0))
        context = sum(s.num_scheduled for s in budget.streams)
        seconds, decodes = budget.seconds, StepSize(len(budget.streams), context, context)
        count = max(
            cost.tokens_within(seconds, decodes, TYPICAL_PROMPT // 2, self.max_batch_tokens), MIN_CHUNK
        )
        return self.pipeline_depth * count / max(cost.seconds(decodes.plus(TYPICAL_PROMPT // 2, count)), 1e-9)

    def max_chunks(self, num_sequences: int) -> int:
        """A decoding sequence cannot be in two steps at once, so each pipeline stage's step gets a share."""
        return -(-num_sequences // self.pipeline_depth)
