"""Gives decoding sequences their drafts before a step is scheduled, if drafts are predicted to pay."""

from collections.abc import Callable

from kvbaton.engine.core.cost_model import StepSize
from kvbaton.engine.core.drafts.acceptance import Acceptance
from kvbaton.engine.core.drafts.decode_times import DecodeTimes
from kvbaton.engine.core.drafts.draft_model import DraftModel
from kvbaton.engine.core.drafts.earlier_outputs import EarlierOutputs
from kvbaton.engine.core.drafts.lengths import MAX_SLOWDOWN, DraftCosts, choose_lengths
from kvbaton.engine.core.drafts.proposer import ANY_MODEL, Proposer
from kvbaton.engine.core.policy import HEADROOM
from kvbaton.engine.core.scheduler import Scheduler
from kvbaton.engine.core.sequence import Sequence, SequenceState
from kvbaton.engine.core.step_builder import max_samples

LIKELY_OUTPUT = 256  # tokens. max_tokens is often far more than an answer uses.
LIKELY_SAVING = 0.3  # the share of its decoding time that the draft model may save a sequence
ROWS_WITH_STATE = 1.5  # for a draft token: after a rejection, the accepted ones are computed again
FADE = 0.98  # what is left of the draft model's record after each step without it


class Drafter:
    def __init__(
        self, scheduler: Scheduler, max_length: int, model: DraftModel | None, clock: Callable[[], float]
    ) -> None:
        self._scheduler, self._max_length, self.model, self._clock = scheduler, max_length, model, clock
        self.decode_times = DecodeTimes(scheduler.policy.cost_model)
        self.drafts_pay = False  # if so, no step is scheduled ahead, because a draft needs the last token
        self._acceptance = Acceptance()
        self._earlier = EarlierOutputs()
        self._proposers: dict[Sequence, Proposer] = {}
        self._proposed: dict[Proposer, None] = {}  # those whose drafts' lengths are not chosen yet

    async def propose(self, steps_in_flight: int) -> None:
        """Gives each sequence that has gained tokens its longest draft, for a grammar to amend.

        While every pipeline stage has a step, the draft model does not run.
        """
        step_is_running = steps_in_flight >= self._scheduler.policy.pipeline_depth
        if not self._max_length:
            return
        for proposer in self._proposers.values():
            proposer.remember_output()
        decoding = [s for s in self._scheduler.running if s.is_decoding and not s.num_tokens_to_isolate]
        self._proposers = {
            s: self._proposers.get(s) or Proposer(s, self._acceptance, self._earlier) for s in decoding
        }
        if not self._has_spare_time(len(decoding)):
            self.drafts_pay = False
            return
        due = (p for s, p in self._proposers.items() if s.num_unscheduled or step_is_running)
        if not (proposers := [p for p in due if p.start < len(p.sequence.tokens)]):
            return
        step_seconds = self._step_seconds(proposers)
        # A pass would wait behind a step in flight, and leave the other pipeline stages idle.
        model_is_free = step_is_running or not steps_in_flight
        for proposer in proposers:
            pays = model_is_free and self._model_pays(proposer.sequence, step_seconds(0) / len(proposers))
            proposer.renew(self._max_length, may_use_model=pays)
        if self.model and not step_is_running:
            await self._run_model(proposers, step_seconds)
        for proposer in proposers:
            proposer.sequence.draft, self._proposed[proposer] = proposer.draft, None

    def choose_lengths(self) -> None:
        """Call before a step is scheduled. Cuts the proposed drafts to the lengths that pay."""
        current = [p for p in self._proposed if p.sequence.is_decoding and p.start == len(p.sequence.tokens)]
        self._proposed = {p: None for p in current if p.sequence.lacks_mask}
        if not (proposers := [p for p in current if not p.sequence.lacks_mask]):
            return
        for proposer in proposers:
            if proposer.sequence.request.grammar:
                proposer.take_from_grammar(proposer.sequence.draft)
        lengths = self._best_lengths(proposers, self._step_seconds(proposers), spent=0)
        for proposer, length in zip(proposers, lengths, strict=True):
            proposer.sequence.draft = proposer.sequence.draft.first(length)
        self.drafts_pay = any(lengths)
        if self.model and not self.drafts_pay:
            for acceptance in (self._acceptance, *(proposer.acceptance for proposer in proposers)):
                acceptance.fade(ANY_MODEL, FADE)

    def _has_spare_time(self, num_decoding: int) -> bool:
        """Drafts spend arithmetic to save time, so they would slow any prompt that waits."""
        scheduler = self._scheduler
        num_running = sum(s.state is SequenceState.RUNNING for s in scheduler.running)
        return not scheduler.waiting and num_decoding == num_running

    def _step_seconds(self, proposers: list[Proposer]) -> Callable[[int], float]:
        """The time of their next step, by the number of draft tokens in it."""
        count, context = len(proposers), sum(len(proposer.sequence.tokens) for proposer in proposers)
        rows_each = ROWS_WITH_STATE if self._scheduler.kv.states else 1

        def seconds(extra: int) -> float:
            rows = count + round(rows_each * extra)
            return self.decode_times.seconds(StepSize(rows, context, rows * context // count))

        return seconds

    def _model_pays(self, sequence: Sequence, seconds_per_token: float) -> bool:
        """False if catching up with a long prompt would take longer than drafts could save."""
        if self.model is None:
            return False
        tokens_left = min(sequence.request.sampling.max_tokens - sequence.num_output, LIKELY_OUTPUT)
        return self.model.catch_up_seconds(sequence) <= LIKELY_SAVING * tokens_left * seconds_per_token

    def _best_lengths(
        self, proposers: list[Proposer], step_seconds: Callable[[int], float], spent: float
    ) -> list[int]:
        policy, context = self._scheduler.policy, sum(p.start for p in proposers)
        size = StepSize(len(proposers), context, context)
        pass_seconds = self.model.cost_model.seconds(size) if self.model else 0
        spare_rows = min(policy.max_batch_tokens, max_samples(policy.max_sequences)) - len(self._proposers)
        costs = DraftCosts(step_seconds, pass_seconds, spent, HEADROOM * policy.tpot_target)
        return choose_lengths([p.offer() for p in proposers], costs, spare_rows)

    async def _run_model(self, proposers: list[Proposer], step_seconds: Callable[[int], float]) -> None:
        """Runs passes until each draft has its length, which is chosen again as its tokens become known."""
        lengths = self._best_lengths(proposers, step_seconds, spent=0)
        start_time, catch_up_seconds = self._clock(), step_seconds(0)
        if len(self._proposers) > 1:  # one sequence's long prompt must not make the others late
            spare = HEADROOM * self._scheduler.policy.tpot_target - step_seconds(0)
            catch_up_seconds = min(catch_up_seconds, max(spare, (MAX_SLOWDOWN - 1) * step_seconds(0)))
        while short := [p for p, length in zip(proposers, lengths, strict=True) if len(p.tokens) < length]:
            assert self.model
            sampled = await self.model.next_tokens({p.sequence: p.tokens for p in short}, catch_up_seconds)
            for proposer in short:
                if proposer.sequence in sampled:
                    proposer.add_from_model(*sampled[proposer.sequence])
                else:
                    proposer.stop_growing()
            lengths = self._best_lengths(proposers, step_seconds, self._clock() - start_time)
        for proposer in proposers:
            proposer.stop_growing()
