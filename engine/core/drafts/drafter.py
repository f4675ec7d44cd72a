"""Gives decoding sequences their drafts before a step is scheduled, if drafts are predicted to pay."""

from collections.abc import Callable

from kvbaton.engine.core.cost_model import StepSize
from kvbaton.engine.core.drafts.acceptance import Acceptance
from kvbaton.engine.core.drafts.draft_model import DraftModel
from kvbaton.engine.core.drafts.guesses import ANY_MODEL, Guess
from kvbaton.engine.core.drafts.lengths import DraftCosts, choose_lengths
from kvbaton.engine.core.drafts.step_times import DecodeTimes
from kvbaton.engine.core.scheduler import Scheduler
from kvbaton.engine.core.sequence import Draft, Sequence, SequenceState
from kvbaton.engine.core.step_builder import max_samples
from kvbaton.engine.core.time_budget import HEADROOM

LIKELY_OUTPUT = 256  # tokens. max_tokens is often far more than an answer uses.
LIKELY_SAVING = 0.3  # the share of its decoding time that the draft model may save a sequence
FADE = 0.98  # what is left of the draft model's record after each step without it


class Drafter:
    def __init__(
        self, scheduler: Scheduler, max_length: int, model: DraftModel | None, clock: Callable[[], float]
    ) -> None:
        self._scheduler, self._max_length, self.model, self._clock = scheduler, max_length, model, clock
        self.decode_times = DecodeTimes(scheduler.policy.cost_model)
        self.drafts_pay = False  # if so, no step is scheduled ahead, because a draft needs the last token
        self._acceptance = Acceptance()
        self._guesses: dict[Sequence, Guess] = {}

    async def update(self, cores_wanted: bool, step_is_running: bool) -> None:
        """If `step_is_running`, no other can start, and it only finds out whether drafts would pay."""
        if not self._max_length:
            return
        decoding = [s for s in self._scheduler.running if s.is_decoding and not s.num_tokens_to_isolate]
        self._guesses = {s: self._guesses.get(s) or Guess(s, self._acceptance) for s in decoding}
        if cores_wanted or not self._has_time_and_room(len(decoding)):
            self.drafts_pay = False
            return
        due = (self._guesses[s] for s in decoding if s.num_unscheduled or step_is_running)
        if not (guesses := [guess for guess in due if guess.start < len(guess.sequence.tokens)]):
            return
        step_seconds = self._step_seconds(guesses)
        for guess in guesses:
            guess.renew(self._max_length, self._model_pays(guess.sequence, step_seconds(0) / len(guesses)))
        lengths = self._choose_lengths(guesses, step_seconds, spent=0)
        self.drafts_pay = any(lengths)
        if self.model and not self.drafts_pay:
            for acceptance in (self._acceptance, *(guess.acceptance for guess in guesses)):
                acceptance.fade(ANY_MODEL, FADE)
        if self.drafts_pay and not step_is_running:
            lengths = await self._run_model(guesses, lengths, step_seconds)
            for guess, length in zip(guesses, lengths, strict=True):
                guess.sequence.draft = Draft(tuple(guess.tokens[:length]))

    def _has_time_and_room(self, num_decoding: int) -> bool:
        """Drafts spend arithmetic to save time, so they would slow any prompt that waits."""
        scheduler = self._scheduler
        num_running = sum(s.state is SequenceState.RUNNING for s in scheduler.running)
        return not scheduler.waiting and num_decoding == num_running <= scheduler.kv.pool.free

    def _step_seconds(self, guesses: list[Guess]) -> Callable[[int], float]:
        """The time of their next step, by the number of draft tokens in it."""
        count, context = len(guesses), sum(len(guess.sequence.tokens) for guess in guesses)
        return lambda extra: self.decode_times.seconds(
            StepSize(count + extra, context, (count + extra) * context // count)
        )

    def _model_pays(self, sequence: Sequence, seconds_per_token: float) -> bool:
        """False if catching up with a long prompt would take longer than drafts could save."""
        if self.model is None:
            return False
        tokens_left = min(sequence.request.sampling.max_tokens - sequence.num_output, LIKELY_OUTPUT)
        return self.model.catch_up_seconds(sequence) <= LIKELY_SAVING * tokens_left * seconds_per_token

    def _choose_lengths(
        self, guesses: list[Guess], step_seconds: Callable[[int], float], spent: float
    ) -> list[int]:
        policy, context = self._scheduler.policy, sum(guess.start for guess in guesses)
        a_pass = self.model.cost_model.seconds(StepSize(len(guesses), context, context)) if self.model else 0
        max_rows = min(policy.max_batch_tokens, max_samples(policy.max_sequences))
        costs = DraftCosts(step_seconds, a_pass, spent, HEADROOM * policy.tpot_target)
        return choose_lengths([guess.offer() for guess in guesses], costs, max_rows - len(self._guesses))

    async def _run_model(
        self, guesses: list[Guess], lengths: list[int], step_seconds: Callable[[int], float]
    ) -> list[int]:
        """Runs passes until each guess has its length, which is chosen again as its tokens become known."""
        start_time = self._clock()
        while short := [g for g, length in zip(guesses, lengths, strict=True) if len(g.tokens) < length]:
            assert self.model
            sampled = await self.model.next_tokens({g.sequence: g.tokens for g in short}, step_seconds(0))
            for guess in short:
                if guess.sequence in sampled:
                    guess.add_from_model(*sampled[guess.sequence])
                else:
                    guess.stop_growing()
            lengths = self._choose_lengths(guesses, step_seconds, self._clock() - start_time)
        return lengths
