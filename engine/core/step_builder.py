"""Fills one step with chunks, within its limits on tokens, samples and sequences."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from kvbaton.common.limits import MAX_CHOICES
from kvbaton.engine.core.cost_model import StepSize
from kvbaton.engine.core.sequence import NO_DRAFT, Draft, Sequence
from kvbaton.engine.kv.states import StatePlan


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence, which one step computes."""

    sequence: Sequence
    start: int
    stop: int
    choices: tuple[int, ...]  # to sample a token for; none unless the chunk reaches the sequence's end
    num_scores: int = 0  # its first rows, each of which gives the next prompt token a log probability
    is_decode: bool = False  # the sequence was decoding when the chunk was scheduled
    # If its token is not known yet, the previous step's sample that gives it.
    pending_sample: int | None = None
    draft: Draft = NO_DRAFT  # its last tokens, which lie past the sequence's end. Each adds a sample.
    state: StatePlan | None = None  # if the model has recurrent layers


def size_of(chunks: Iterable[Chunk]) -> StepSize:
    size = StepSize()
    for chunk in chunks:
        size = size.plus(chunk.start, chunk.stop - chunk.start)
    return size


def by_adapter(chunks: list[Chunk]) -> list[Chunk]:
    """Puts the chunks of each adapter next to each other, so that a kernel reads its weights once."""
    return sorted(chunks, key=lambda chunk: chunk.sequence.request.adapter_id)


def max_samples(max_sequences: int) -> int:
    """The most that one step takes. Each needs a row of logits, and all choices of a prompt must fit."""
    return max(max_sequences, MAX_CHOICES)


class StepBuilder:
    def __init__(self, max_tokens: int, max_samples: int, max_chunks: int) -> None:
        self.chunks: list[Chunk] = []
        self.size, self.tokens_left = StepSize(), max_tokens
        self._samples_left, self._max_chunks = max_samples, max_chunks

    @property
    def is_full(self) -> bool:
        return not self.tokens_left or len(self.chunks) == self._max_chunks

    def next_chunk(self, sequence: Sequence, max_tokens: int) -> Chunk | None:
        """The longest chunk of this sequence that fits, if any does."""
        remaining, scoring = sequence.num_unscheduled, sequence.needs_prompt_scores
        count = min(remaining, max_tokens, self.tokens_left - sequence.num_to_replay)
        if scoring and count - 1 + len(sequence.choices) > self._samples_left:  # each score is a sample
            count = min(count, self._samples_left, remaining - 1)
        if sequence.lacks_mask or len(sequence.choices) > self._samples_left:  # it cannot sample yet
            count = min(count, remaining - 1)
        choices = tuple(sequence.choices) if count == remaining else ()
        if count <= 0:
            return None
        start, num_scores = sequence.num_scheduled, count - bool(choices) if scoring else 0
        return Chunk(
            sequence, start - sequence.num_to_replay, start + count, choices, num_scores, sequence.is_decoding
        )

    def with_draft(self, chunk: Chunk) -> Chunk:
        """A decode chunk, with as much of its sequence's draft as fits."""
        draft = chunk.sequence.draft
        length = len(draft.grammar_masks if chunk.sequence.request.grammar else draft.tokens)
        length = min(length, self.tokens_left - (chunk.stop - chunk.start), self._samples_left - 1)
        return replace(chunk, stop=chunk.stop + length, draft=draft.first(length))

    def add(self, chunk: Chunk) -> None:
        self.chunks.append(chunk)
        self.size = self.size.plus(chunk.start, chunk.stop - chunk.start)
        self.tokens_left -= chunk.stop - chunk.start
        self._samples_left -= chunk.num_scores + len(chunk.choices) + len(chunk.draft.tokens)
