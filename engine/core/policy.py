"""The scheduling policy: which prompt goes next, how much of a step it gets, and which sequence to preempt.

It aims at two targets: the time to a first token (TTFT) and the mean time per output token (TPOT).
"""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from kvbaton.engine.core.cost_model import StepCostModel, StepSize
from kvbaton.engine.core.deadlines import OVERDUE_AFTER, order_by_deadline
from kvbaton.engine.core.fair_shares import LARGE_OWNER, keep_order, share_step
from kvbaton.engine.core.prompt_queues import PromptQueues
from kvbaton.engine.core.sequence import RECEIVING_STATES, Sequence
from kvbaton.engine.core.step_builder import Chunk, size_of
from kvbaton.engine.core.time_budget import (
    HEADROOM,
    MAX_LONG_STEP,
    latest_start,
    next_step_limit,
    steady_limit,
)

MIN_CHUNK = 8  # tokens, so that a prompt advances however little time is left
REORDER_WINDOW = 32  # how many sequences at the head of the waiting queue may change places
SHARED_STEP = 0.7  # of the TPOT target: the longest step while an owner of few sequences waits for it


@dataclass
class SchedulingPolicy:
    max_batch_tokens: int
    max_sequences: int
    pipeline_depth: int = 1  # steps that may be in flight: one for each pipeline stage
    tpot_target: float = math.inf
    ttft_target: float = math.inf
    cost_model: StepCostModel = field(default_factory=StepCostModel)
    queues: PromptQueues = field(default_factory=PromptQueues)
    _time_limit: float = 0.0  # seconds, for the step that is being built or was built last
    _spare_seconds: dict[str, float] = field(default_factory=dict)  # the limit for each large tenant

    @property
    def overdue_after(self) -> float:
        return OVERDUE_AFTER * self.ttft_target

    def max_chunks(self, num_sequences: int) -> int:
        """A decoding sequence cannot be in two steps at once, so each pipeline stage's step gets a share."""
        return -(-num_sequences // self.pipeline_depth)

    def select_decodes(
        self, decoding: list[Sequence], running: list[Sequence], waiting: Iterable[Sequence], now: float
    ) -> list[Sequence]:
        """Of the sequences that lack one token, those that the next step should have."""
        self._spare_seconds = self._seconds_for_large_tenants(decoding, [*running, *waiting], now)
        cost, count = self.cost_model, len(decoding)
        context = sum(s.num_scheduled for s in decoding) // max(count, 1)
        limit = SHARED_STEP * self.tpot_target
        if limit < 1.5 * cost.quickest_step:  # such short steps would be nearly all overhead
            limit = 2 * cost.quickest_step
        limit = min([limit, *self._spare_seconds.values()])

        def seconds(sequences: int) -> float:
            in_step = self.max_chunks(sequences)
            return cost.seconds(StepSize(in_step, in_step * context, in_step * context))

        if count < 2 or seconds(count) <= limit:
            return decoding
        how_many_fit = partial(bisect_right, range(1, count + 1), key=seconds)
        selected = share_step(
            decoding, running, how_many_fit(limit), how_many_fit(HEADROOM * self.tpot_target)
        )
        for sequence in set(decoding).difference(selected):
            sequence.next_token_deadline = 0  # it misses its target anyway, so prompts do not wait for it
        return selected

    def set_time_limit(self, chunks: list[Chunk], now: float) -> None:
        """Call once for each step, when it has its one-token chunks and no others."""
        decoding = [chunk.sequence for chunk in chunks if chunk.is_decode]
        decode_seconds = self.cost_model.seconds(size_of(chunks))
        self._time_limit = next_step_limit(self.tpot_target, decoding, decode_seconds, now)

    def count_extra_tokens(self, sequence: Sequence, count: int) -> None:
        """A step has given it this many tokens beyond the one for which its deadline was moved on."""
        if count and sequence.next_token_deadline:
            sequence.next_token_deadline += count * HEADROOM * self.tpot_target

    def latest_start(self, running: list[Sequence], last_start: float) -> float:
        """Until when the next step can leave the cores to another group. 0 unless it only decodes."""
        active = [s for s in running if s.state not in RECEIVING_STATES]
        if not (active and all(s.is_decoding for s in active)):
            return 0
        context = sum(s.num_scheduled for s in active)
        seconds = self.cost_model.seconds(StepSize(len(active), context, context))
        return latest_start(self.tpot_target, active, seconds, last_start)

    def prompt_tokens_within_limit(self, chunks: list[Chunk], prompt: Sequence, most: int) -> int:
        """How many of the prompt's next tokens may join these chunks."""
        limit, least, start = self._time_limit, min(MIN_CHUNK, most), prompt.num_scheduled
        if (spare := self._spare_seconds.get(prompt.request.tenant)) is not None:
            limit, least = min(spare, MAX_LONG_STEP * self.tpot_target), 0
        if any(not chunk.sequence.num_output for chunk in chunks):  # a first token waits for this step
            limit, least = min(limit, steady_limit(self.tpot_target, self.cost_model.seconds(StepSize()))), 0
        return max(self.cost_model.tokens_within(limit, size_of(chunks), start, most), least)

    def order_prompts(
        self,
        running: list[Sequence],
        waiting: Iterable[Sequence],
        num_cached: Callable[[Sequence], int],
        now: float,
    ) -> list[Sequence]:
        """Orders the running sequences that lack several tokens, and the waiting ones."""
        prompts = [*(s for s in running if s.num_unscheduled > 1), *waiting]
        if len(prompts) < 2:
            return prompts
        speed = self.prompt_speed(running, len(prompts[0].tokens))

        def waited(s: Sequence) -> float:
            """One that has output, or that needs only blocks, counts as overdue and so goes first."""
            return math.inf if s.num_output or s.state in RECEIVING_STATES else now - s.arrival_time

        def duration(s: Sequence) -> float:
            return (len(s.tokens) - (s.num_scheduled or num_cached(s))) / speed

        ordered = []
        for queue in self.split_into_queues(prompts, now):
            window = sum(s.has_blocks for s in queue[: self.max_sequences]) + REORDER_WINDOW
            oldest_first = sorted(queue[:window], key=lambda s: s.arrival_time)
            ordered += order_by_deadline(oldest_first, waited, duration, self.ttft_target) + queue[window:]
        return ordered

    def split_into_queues(self, prompts: list[Sequence], now: float) -> list[list[Sequence]]:
        return self.queues.split(prompts, now, self.overdue_after)

    def preemption_order(self, running: list[Sequence], needy: Sequence) -> list[Sequence]:
        """Only those that deserve their blocks less than `needy`, so one sequence always advances."""
        order = keep_order(running)
        return order[: order.index(needy) : -1]

    def prompt_speed(self, running: list[Sequence], length: int) -> float:
        """Predicted tokens a second for a prompt of this length, beside the sequences that are decoding."""
        contexts, cost = [s.num_scheduled for s in running if s.is_decoding], self.cost_model
        decodes, count = StepSize(len(contexts), sum(contexts), sum(contexts)), self.max_batch_tokens
        if contexts:
            limit = max(self._time_limit, steady_limit(self.tpot_target, cost.seconds(decodes)))
            count = max(cost.tokens_within(limit, decodes, length // 2, count), 1)
        return self.pipeline_depth * count / max(cost.seconds(decodes.plus(length // 2, count)), 1e-9)

    def _seconds_for_large_tenants(
        self, decoding: list[Sequence], everyone: list[Sequence], now: float
    ) -> dict[str, float]:
        """For each tenant beside a much smaller one, the longest step that keeps the smaller one on target.

        It goes by the clock, so it also makes up for steps that took longer than predicted.
        """
        sizes, spare = Counter(s.request.tenant for s in everyone), dict[str, float]()
        for s in decoding if len(sizes) > 1 else ():
            for tenant, size in sizes.items() if s.next_token_deadline else ():
                if size > LARGE_OWNER * sizes[s.request.tenant]:
                    seconds = s.next_token_deadline + HEADROOM * self.tpot_target - now
                    spare[tenant] = min(seconds, spare.get(tenant, seconds))
        return spare
