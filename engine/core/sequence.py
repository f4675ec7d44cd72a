"""A sequence, which is what the scheduler schedules, and its states."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from kvbaton.engine.core.request import EngineRequest
from kvbaton.engine.kv.block_tables import NO_TABLES, BlockTables


class SequenceState(Enum):
    """docs/architecture.md has the diagram. Only `Scheduler._move` changes a sequence's state."""

    NEW = auto()
    WAITING = auto()  # for blocks, so that it can be computed here
    WAITING_TO_RECEIVE = auto()  # for blocks, into which a hand-off's KV will be pulled
    RECEIVING = auto()  # it has blocks, and gets no steps until its hand-off's KV or its prefix has come
    RUNNING = auto()
    FINISHED = auto()


_S = SequenceState
TRANSITIONS = {
    _S.NEW: {_S.WAITING, _S.WAITING_TO_RECEIVE},
    _S.WAITING: {_S.RUNNING, _S.RECEIVING, _S.FINISHED},
    _S.WAITING_TO_RECEIVE: {_S.RECEIVING, _S.FINISHED},
    _S.RECEIVING: {_S.RUNNING, _S.FINISHED},
    _S.RUNNING: {_S.WAITING, _S.FINISHED},
    _S.FINISHED: set(),
}
WITHOUT_BLOCKS = (_S.WAITING, _S.WAITING_TO_RECEIVE)
WITH_BLOCKS = (_S.RUNNING, _S.RECEIVING)
RECEIVING_STATES = (_S.WAITING_TO_RECEIVE, _S.RECEIVING)


class Draft(NamedTuple):
    """A guess at a sequence's next tokens. See drafts/."""

    tokens: tuple[int, ...] = ()
    grammar_masks: tuple[bytes, ...] = ()  # with a grammar, the mask after each token, once it is computed
    forced: tuple[bool, ...] = ()  # with those, whether the grammar forces each token's text
    max_length: int = 0  # up to which a grammar may add tokens

    def first(self, count: int) -> "Draft":
        return Draft(self.tokens[:count], self.grammar_masks[:count])


NO_DRAFT = Draft()


@dataclass(eq=False, slots=True)
class Sequence:
    """A request's prompt and one choice's output so far.

    A request starts as one sequence for all its choices, so that the prompt is computed once. It is forked
    into one for each choice when their first tokens are sampled.
    """

    request: EngineRequest
    choices: list[int]
    tokens: list[int]
    num_tokens_to_isolate: int = 0  # still to be sampled in steps of its own, because it may crash a step
    arrival_time: float = 0.0
    state: SequenceState = SequenceState.NEW
    priority: float = field(init=False)  # its request's, until it is promoted for having waited too long
    last_token_time: float = 0.0
    num_expected_hits: int = 0  # leading tokens that some cache had when it began to wait

    num_computed: int = 0  # tokens whose KV is in place
    num_scheduled: int = 0  # what `num_computed` will be once the steps in flight have ended
    tables: BlockTables = NO_TABLES
    block_hashes: list[bytes] = field(default_factory=list)
    grammar_mask: bytes | None = None  # the tokens that may come next; None while that is being computed
    draft: Draft = NO_DRAFT  # for its next step
    num_draft_computed: int = 0  # tokens for which its blocks have the draft model's KV

    def __post_init__(self) -> None:
        self.priority = self.request.sampling.priority

    @property
    def has_blocks(self) -> bool:
        return self.state in WITH_BLOCKS

    @property
    def is_waiting(self) -> bool:
        return self.state in WITHOUT_BLOCKS

    @property
    def awaits_hand_off(self) -> bool:
        return self.state is SequenceState.WAITING_TO_RECEIVE

    @property
    def num_output(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def num_unscheduled(self) -> int:
        """Tokens that this group has yet to put into a step."""
        return 0 if self.state in RECEIVING_STATES else max(len(self.tokens) - self.num_scheduled, 0)

    @property
    def num_to_replay(self) -> int:
        """Accepted draft tokens that its recurrent state lacks, so that its next chunk has them again."""
        return self.num_scheduled - self.tables.state.position if self.tables.state else 0

    @property
    def num_prompt_tokens_left(self) -> int:
        return max(len(self.tokens) - (self.num_computed or self.num_expected_hits), 1)

    @property
    def is_decoding(self) -> bool:
        """It is past its first token, and needs one token computed in each step."""
        return self.state is SequenceState.RUNNING and self.num_output > 0 and self.num_unscheduled <= 1

    @property
    def can_run_ahead(self) -> bool:
        """Its next step can be scheduled before its last token is known."""
        is_special = self.request.needs_last_token or self.num_tokens_to_isolate or self.num_to_replay
        return self.is_decoding and not is_special

    @property
    def lacks_mask(self) -> bool:
        return self.grammar_mask is None and bool(self.request.grammar)

    @property
    def needs_prompt_scores(self) -> bool:
        sampling = self.request.sampling
        return sampling.echo and sampling.logprobs and not self.num_output

    @property
    def may_use_cache(self) -> bool:
        """A prompt token's log probability needs its logits, which cached KV does not give."""
        return not self.needs_prompt_scores

    @property
    def num_to_fetch(self) -> int:
        """Leading tokens that a peer or the disk has. It fetches them only when it first gets blocks."""
        is_first = self.request.num_cached_tokens is None
        return self.request.num_prefix_tokens if is_first and self.may_use_cache else 0

    @property
    def history_length(self) -> int:
        return self.request.history_length

    @property
    def shared_length(self) -> int:
        """The tokens that it shares with its request's other choices."""
        return len(self.request.prompt) if self.request.sampling.n > 1 else 0

    @property
    def cache_salt(self) -> str:
        return self.request.sampling.cache_salt

    @property
    def adapter_digest(self) -> str:
        return self.request.adapter_digest
