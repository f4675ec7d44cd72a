"""Runs passes of the draft model, and keeps track of its KV.

That KV is in a second cache, in the sequence's blocks of the model's first cache part. It is never handed
off, so the draft model must first catch up with the prompt. Wrong KV there could only spoil drafts.

Any recurrent state is likewise in the pages of the sequence's own state. It covers only tokens that are sure,
so each pass has the whole draft so far.
"""

import math
from collections.abc import Awaitable, Callable

from kvbaton.engine.core.batching import prepare_draft_input
from kvbaton.engine.core.cost_model import StepCostModel, StepSize
from kvbaton.engine.core.scheduler import Scheduler
from kvbaton.engine.core.sequence import Draft, Sequence
from kvbaton.engine.core.step_builder import Chunk, size_of
from kvbaton.engine.kv.states import in_place
from kvbaton.engine.step import StepInput, StepOutput

MIN_PASS_TOKENS = 32  # that a pass may have, however long they take


class DraftModel:
    def __init__(self, run: Callable[[StepInput], Awaitable[StepOutput]], scheduler: Scheduler) -> None:
        self._run, self._scheduler, self._kv = run, scheduler, scheduler.kv
        self._max_batch_tokens = scheduler.policy.max_batch_tokens
        self.cost_model = StepCostModel()
        self._hash_in_block: dict[int, bytes] = {}  # by first page, of the full blocks that have draft KV

    def catch_up_seconds(self, sequence: Sequence) -> float:
        """The time to compute the KV that it lacks, beyond that of a usual pass."""
        if not self._keeps_all(len(sequence.tokens)):
            return math.inf
        start = self._first_missing(sequence)
        missing = StepSize().plus(start, len(sequence.tokens) - 1 - start)
        return self.cost_model.seconds(missing) - self.cost_model.seconds(StepSize())

    async def next_tokens(
        self, drafts: dict[Sequence, list[int]], max_seconds: float
    ) -> dict[Sequence, tuple[int, float]]:
        """One pass. Gives the token that continues each draft, and the draft model's probability for it.

        A sequence gets none if it has no room, or if it is still catching up after `max_seconds`.
        """
        most = self.cost_model.tokens_within(max_seconds, StepSize(), 0, self._max_batch_tokens)
        tokens_left, chunks = min(max(most, MIN_PASS_TOKENS, len(drafts)), self._max_batch_tokens), []
        for sequence in sorted(drafts, key=lambda s: len(s.tokens) - s.num_draft_computed):
            draft = drafts[sequence]
            end = len(sequence.tokens) + len(draft)
            drafted = Draft(
                tuple(draft if self._kv.states else draft[-1:])
            )  # the chunk, after the first pass
            can_run = tokens_left >= max(len(drafted.tokens), 1) and sequence.is_decoding
            if can_run and self._keeps_all(end) and self._scheduler.grow_for_draft(sequence, end + 1):
                start = end - len(drafted.tokens) if draft else self._first_missing(sequence)
                stop = min(end, start + tokens_left)
                choices = tuple(sequence.choices) if stop == end else ()
                state = in_place(sequence.tables.state, None if draft else stop)
                chunks.append(Chunk(sequence, start, stop, choices, draft=drafted, state=state))
                tokens_left -= stop - start
        if not chunks:
            return {}
        output = await self._run_pass(chunks)
        sampled = (chunk.sequence for chunk in chunks if chunk.choices)
        tokens = zip(output.tokens, map(math.exp, output.logprobs), strict=True)
        return dict(zip(sampled, tokens, strict=True))

    async def _run_pass(self, chunks: list[Chunk]) -> StepOutput:
        kv = self._kv
        for chunk in chunks:
            kv.pin(chunk.sequence)
        output = await self._run(prepare_draft_input(chunks, kv.block_size))
        self.cost_model.observe(size_of(chunks), output.seconds)
        for chunk in chunks:
            s = chunk.sequence
            if not chunk.draft.tokens:
                s.num_draft_computed = chunk.stop
                if s.tables.state:
                    s.tables.state.draft_position = chunk.stop
                # A block's hash may become known only after its pass, so the block before is included.
                stop = min(chunk.stop // kv.block_size, len(s.block_hashes))
                for number in range(max(chunk.start // kv.block_size - 1, 0), stop):
                    self._hash_in_block[s.tables.blocks[0][number][0]] = s.block_hashes[number]
            kv.unpin(s)
        return output

    def _keeps_all(self, num_tokens: int) -> bool:
        """False once a sequence outgrows the window of a model in which every layer has one."""
        return not self._kv.spec.parts[0].first_needed(num_tokens)

    def _first_missing(self, sequence: Sequence) -> int:
        """The last token always counts as missing, because a pass samples from its row."""
        if state := sequence.tables.state:
            return state.draft_position if state.draft_position < len(sequence.tokens) else 0
        if not sequence.num_draft_computed:  # blocks from the prefix cache may have their draft KV already
            for number, block_hash in enumerate(sequence.block_hashes):
                block = sequence.tables.blocks[0].get(number)
                if not block or self._hash_in_block.get(block[0]) != block_hash:
                    break
                sequence.num_draft_computed += self._kv.block_size
        return min(sequence.num_draft_computed, len(sequence.tokens) - 1)
