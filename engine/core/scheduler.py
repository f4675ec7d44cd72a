"""Decides what each step computes. No tensors, no I/O, and no phases: a sequence has known tokens
and computed tokens, and a step closes some of the difference within a token budget.
"""

import math
from collections import deque
from dataclasses import dataclass

from kvbaton.common.block_hash import reusable_blocks
from kvbaton.common.limits import MAX_CHOICES
from kvbaton.engine.core.cost_model import StepCostModel, StepSize
from kvbaton.engine.core.deadlines import order_by_deadline
from kvbaton.engine.core.sequence import Sequence
from kvbaton.engine.core.time_budget import TimeBudget
from kvbaton.engine.kv.block_pool import BlockPool

LEAST_CHUNK = 8  # so that a prompt advances however little time is left
LOOK_AHEAD = 32  # waiting sequences that may change places


@dataclass(frozen=True, slots=True)
class Chunk:
    sequence: Sequence
    start: int
    stop: int
    choices: tuple[int, ...]  # to sample; none unless the chunk reaches the last known token
    scores: int = 0  # rows, from its first, that give the next known token a log probability


def effort_of(chunks: list[Chunk]) -> StepSize:
    effort = StepSize()
    for chunk in chunks:
        effort = effort.plus(chunk.start, chunk.stop - chunk.start)
    return effort


def max_draws(max_sequences: int) -> int:
    return max(max_sequences, MAX_CHOICES)


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        block_size: int,
        max_batch_tokens: int,
        max_sequences: int,
        depth: int = 1,
        tpot_target: float = math.inf,
        ttft_target: float = math.inf,
    ) -> None:
        """`depth` is how many steps may be in flight: one for each pipeline stage.

        While streams run, prompts get only the part of a step that keeps their mean pace within
        `tpot_target`. Prompts take their turns so that the fewest miss `ttft_target`.
        """
        self.pace = StepCostModel()
        self._budget, self._ttft_target = TimeBudget(tpot_target), ttft_target
        self.pool = pool
        self._depth = depth
        self.block_size = block_size
        self._max_batch_tokens = max_batch_tokens
        self._max_sequences = max_sequences
        self.waiting: deque[Sequence] = deque()  # these hold nothing
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self.on_trial: Sequence | None = None  # has the step in flight to itself
        self._time_limit = 0.0  # of the last step
        self._suspects_turn = True
        self._chunks_in_flight = 0
        self._admitted: list[Sequence] = []

    def add(self, sequence: Sequence, first: bool = False) -> None:
        if first:
            self.waiting.appendleft(sequence)
        else:
            self.waiting.append(sequence)

    def end(self, sequence: Sequence) -> None:
        """Its blocks are freed once nothing pins them."""
        if sequence.ended:
            return
        sequence.ended = True
        if sequence.blocks:
            self.running.remove(sequence)
        else:
            self.waiting.remove(sequence)
        self._free_if_done(sequence)

    def pin(self, sequence: Sequence) -> None:
        sequence.pins += 1

    def unpin(self, sequence: Sequence) -> None:
        sequence.pins -= 1
        self._free_if_done(sequence)

    def reserve(self) -> None:
        """Admits the incoming sequences, and any ahead of them: they need blocks, but no step."""
        while any(sequence.incoming for sequence in self.waiting) and self._admit(self.waiting[0]):
            pass

    def schedule(self, now: float = 0.0) -> list[Chunk]:
        """The next step. Each chunk pins its sequence until `complete`.

        A sequence on probation gets steps to itself, with nothing else in flight, in turns with the rest.
        """
        if self.on_trial:
            return []
        suspects_turn = self._suspects_turn and any(s.probation and s.gap for s in self.running)
        if suspects_turn and self._chunks_in_flight:
            return []
        chunks = (self._trial() if suspects_turn else []) or self._shared_step(now) or self._trial()
        self._suspects_turn = not self.on_trial
        return chunks

    def complete(self, chunk: Chunk) -> None:
        sequence = chunk.sequence
        self._chunks_in_flight -= 1
        if self.on_trial:
            self.on_trial = None
            sequence.probation -= bool(chunk.choices)
        self.advance(sequence, chunk.stop)
        self.unpin(sequence)

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Records that the KV up to `computed` is in place, and offers its full blocks for reuse."""
        filled = range(sequence.computed // self.block_size, computed // self.block_size)
        if filled:
            sequence.hash_blocks(self.block_size)
        for index in filled:
            self.pool.publish(sequence.blocks[index], sequence.hashes[index])
        sequence.computed = computed
        sequence.scheduled = max(sequence.scheduled, computed)

    def take_admitted(self) -> list[Sequence]:
        """The sequences that got blocks for the first time since the last call."""
        admitted, self._admitted = self._admitted, []
        return admitted

    def prompt_speed(self, length: int) -> float:
        """Predicted tokens a second for a prompt of this length, beside the streams that run now."""
        streams = [s.scheduled for s in self.running if s.generated and s.gap <= 1]
        effort, most = StepSize(len(streams), sum(streams), sum(streams)), self._max_batch_tokens
        limit = max(self._time_limit, self._budget.steady(self.pace.seconds(effort)))
        count = max(self.pace.tokens_within(limit, effort, length // 2, most), 1) if streams else most
        return self._depth * count / max(self.pace.seconds(effort.plus(length // 2, count)), 1e-9)

    def _room(self, chunks: list[Chunk], start: int, most: int) -> int:
        """Prompt tokens that a step may take on, if anyone awaits a token of it."""
        if not (chunks or any(s.incoming for s in self.running)):  # those may be streams any moment
            return most
        if any(chunk.sequence.generated == 0 for chunk in chunks):  # a first token
            limit, least = min(self._time_limit, self._budget.steady(self.pace.seconds(StepSize()))), 0
        else:
            limit, least = self._time_limit, min(LEAST_CHUNK, most)
        return max(self.pace.tokens_within(limit, effort_of(chunks), start, most), least)

    def _shared_step(self, now: float) -> list[Chunk]:
        chunks: list[Chunk] = []
        tokens, draws = self._max_batch_tokens, max_draws(self._max_sequences)
        # A stream cannot be in two steps at once, so a pipeline fills only if each step leaves some out.
        seats = -(-(sum(not s.incoming for s in self.running) + len(self.waiting)) // self._depth)

        def add(sequence: Sequence) -> None:
            nonlocal tokens, draws
            if len(chunks) == seats or sequence.probation:
                return
            room = tokens
            if sequence.gap > 1 and tokens:
                room = self._room(chunks, sequence.scheduled, tokens)
                tokens = room if room <= sequence.gap else tokens  # the time is used up, so the step is full
            if chunk := self._take(sequence, room, draws):
                chunks.append(chunk)
                tokens -= chunk.stop - chunk.start
                draws -= chunk.scores + len(chunk.choices)

        preemptions, has_room = self.preemptions, True
        # Streams that lack one token go first, so that a long prompt never starves them.
        for sequence in [s for s in self.running if s.gap == 1]:
            if sequence.blocks:  # not preempted for an older one just now
                add(sequence)
        streams = [chunk.sequence for chunk in chunks if chunk.sequence.generated]
        self._time_limit = self._budget.next_step(streams, self.pace.seconds(effort_of(chunks)), now)
        for sequence in self._prompts_in_turn(now):
            if not tokens or len(chunks) == seats:
                break
            if has_room and not sequence.blocks:
                has_room = preemptions == self.preemptions and self._admit(sequence)
            if sequence.blocks:
                add(sequence)
        return chunks

    def _prompts_in_turn(self, now: float) -> list[Sequence]:
        prompts = [s for s in self.running if s.gap > 1]
        known = len(prompts) + LOOK_AHEAD
        prompts += self.waiting
        if len(prompts) < 2:
            return prompts

        def waited(sequence: Sequence) -> float:
            return math.inf if sequence.generated or sequence.incoming else now - sequence.arrived

        def takes(sequence: Sequence) -> float:
            start = sequence.scheduled or self._reusable(sequence) * self.block_size
            return (len(sequence.tokens) - start) / speed

        speed = self.prompt_speed(len(prompts[0].tokens))
        oldest_first = sorted(prompts[:known], key=lambda sequence: sequence.arrived)
        return order_by_deadline(oldest_first, waited, takes, self._ttft_target) + prompts[known:]

    def _trial(self) -> list[Chunk]:
        for sequence in [] if self._chunks_in_flight else [s for s in self.running if s.probation]:
            if sequence.blocks and (chunk := self._take(sequence, self._max_batch_tokens, MAX_CHOICES)):
                self.on_trial = sequence
                return [chunk]
        return []

    def _take(self, sequence: Sequence, tokens: int, draws: int) -> Chunk | None:
        count = min(sequence.gap, tokens)
        scoring = sequence.scoring
        if scoring and count - 1 + len(sequence.choices) > draws:  # so few logits are held at a time
            count = min(count, draws, sequence.gap - 1)
        if sequence.job.sampling.grammar and sequence.mask is None:
            count = min(count, sequence.gap - 1)
        choices = tuple(sequence.choices) if count == sequence.gap else ()
        if not (count > 0 and len(choices) <= draws and self._grow(sequence)):
            return None
        sequence.scheduled += count
        self._chunks_in_flight += 1
        self.pin(sequence)
        scores = count - bool(choices) if scoring else 0
        return Chunk(sequence, sequence.scheduled - count, sequence.scheduled, choices, scores)

    def _admit(self, sequence: Sequence) -> bool:
        """Takes blocks for all the known tokens at once: a prompt that starts can also finish."""
        if len(self.running) >= self._max_sequences:
            return False
        reused = self._reusable(sequence)
        blocks = self.pool.take(self._blocks_for(sequence) - reused, sequence.hashes[:reused])
        if blocks is None:
            return False
        sequence.blocks = blocks
        sequence.computed = sequence.scheduled = reused * self.block_size
        sequence.admissions += 1
        self.waiting.remove(sequence)
        self.running.append(sequence)
        if sequence.admissions == 1:
            self._admitted.append(sequence)
        return True

    def _reusable(self, sequence: Sequence) -> int:
        hashes = sequence.hash_blocks(self.block_size)
        return reusable_blocks(
            hashes, () if sequence.scoring else self.pool.cached, len(sequence.tokens), self.block_size
        )

    def _grow(self, sequence: Sequence) -> bool:
        """Finds blocks for its known tokens, at the cost of younger sequences; or lets it wait.

        The oldest sequence therefore always advances, once the pins on the others are gone.
        """
        if not (missing := self._blocks_for(sequence) - len(sequence.blocks)):
            return True
        while (blocks := self.pool.take(missing)) is None:
            younger = self.running[self.running.index(sequence) + 1 :]
            victim = next((s for s in reversed(younger) if not s.pins and not s.incoming), None)
            if victim is None:
                return False
            self._preempt(victim)
        sequence.blocks += blocks
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._free(sequence)
        self.add(sequence, first=True)
        self.preemptions += 1

    def _blocks_for(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self.block_size)

    def _free_if_done(self, sequence: Sequence) -> None:
        if sequence.ended and not sequence.pins:
            self._free(sequence)

    def _free(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        sequence.computed = sequence.scheduled = 0
