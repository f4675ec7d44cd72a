"""The scheduling policy: which prompt goes next, how much of a step it gets, and which sequence to preempt.

It aims at two targets: the time to a first token (TTFT) and the mean time per output token (TPOT).
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from kvbaton.engine.core.cost_model import StepCostModel, StepSize
from kvbaton.engine.core.deadlines import order_by_deadline
from kvbaton.engine.core.sequence import RECEIVING_STATES, Sequence
from kvbaton.engine.core.step_builder import Chunk, size_of
from kvbaton.engine.core.time_budget import next_step_limit, steady_limit

MIN_CHUNK = 8  # tokens, so that a prompt advances however little time is left
REORDER_WINDOW = 32  # how many sequences at the head of the waiting queue may change places


@dataclass
class SchedulingPolicy:
    max_batch_tokens: int
    max_sequences: int
    pipeline_depth: int = 1  # steps that may be in flight: one for each pipeline stage
    tpot_target: float = math.inf
    ttft_target: float = math.inf
    cost_model: StepCostModel = field(default_factory=StepCostModel)
    _time_limit: float = 0.0  # seconds, for the step that is being built or was built last

    def max_chunks(self, num_sequences: int) -> int:
        """A decoding sequence cannot be in two steps at once, so each pipeline stage's step gets a share."""
        return -(-num_sequences // self.pipeline_depth)

    def set_time_limit(self, chunks: list[Chunk], now: float) -> None:
        """Call once for each step, when it has its one-token chunks and no others."""
        decoding = [chunk.sequence for chunk in chunks if chunk.is_decode]
        decode_seconds = self.cost_model.seconds(size_of(chunks))
        self._time_limit = next_step_limit(self.tpot_target, decoding, decode_seconds, now)

    def prompt_tokens_within_limit(self, chunks: list[Chunk], start: int, most: int) -> int:
        """How many prompt tokens from position `start` may join these chunks."""
        limit, least = self._time_limit, min(MIN_CHUNK, most)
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
        prompts = [s for s in running if s.num_unscheduled > 1]
        window = len(prompts) + REORDER_WINDOW
        prompts += waiting
        if len(prompts) < 2:
            return prompts
        speed = self.prompt_speed(running, len(prompts[0].tokens))

        def waited(s: Sequence) -> float:
            """One that has output, or that needs only blocks, counts as overdue and so goes first."""
            return math.inf if s.num_output or s.state in RECEIVING_STATES else now - s.arrival_time

        def duration(s: Sequence) -> float:
            return (len(s.tokens) - (s.num_scheduled or num_cached(s))) / speed

        oldest_first = sorted(prompts[:window], key=lambda s: s.arrival_time)
        return order_by_deadline(oldest_first, waited, duration, self.ttft_target) + prompts[window:]

    def preemption_order(self, running: list[Sequence], needy: Sequence) -> list[Sequence]:
        """Youngest first, and only those that got blocks after `needy`, so the oldest always advances."""
        return running[: running.index(needy) : -1]

    def prompt_speed(self, running: list[Sequence], length: int) -> float:
        """Predicted tokens a second for a prompt of this length, beside the sequences that are decoding."""
        contexts, cost = [s.num_scheduled for s in running if s.is_decoding], self.cost_model
        decodes, count = StepSize(len(contexts), sum(contexts), sum(contexts)), self.max_batch_tokens
        if contexts:
            limit = max(self._time_limit, steady_limit(self.tpot_target, cost.seconds(decodes)))
            count = max(cost.tokens_within(limit, decodes, length // 2, count), 1)
        return self.pipeline_depth * count / max(cost.seconds(decodes.plus(length // 2, count)), 1e-9)
