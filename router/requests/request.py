"""A request as the router holds it: its validated input, its output so far, and the events for its caller."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Sequence
from itertools import chain, repeat

from kvbaton.common.errors import Code, KvbatonError, too_many_logprobs
from kvbaton.common.limits import MAX_LOGPROBS
from kvbaton.common.pacing import take_turn
from kvbaton.common.tracing import UNTRACED
from kvbaton.protos.v1 import router_pb2 as pb
from kvbaton.protos.v1.types_pb2 import Sampling, Score
from kvbaton.protos.v1.worker_pb2 import PromptScores, SampledToken
from kvbaton.router.requests.group_crashes import CrashHistory
from kvbaton.router.requests.timings import RequestTimes
from kvbaton.router.text.output_processor import OutputProcessor
from kvbaton.router.text.tokenizer import Tokenizer

RESTORED_PER_TURN = 512  # tokens and their alternatives, in a Resume
PROGRESS_SECONDS = 0.25  # how long a change of progress waits for a token's event to carry it
UNKNOWN_SCORE = Score(logprob=math.nan)


def request_key(tenant: str, request_id: str) -> str:
    """A tenant is the holder of an API key, and each has request ids of its own."""
    return f"{tenant}/{request_id}" if tenant else request_id


def superseded() -> KvbatonError:
    return KvbatonError("A Resume has taken the request over.", Code.ABORTED)


def cancelled() -> KvbatonError:
    return KvbatonError("The request was cancelled.", Code.CANCELLED)


class RouterRequest:
    def __init__(
        self,
        tenant: str,
        request_id: str,
        prompt: list[int],
        sampling: Sampling,
        format: pb.AnswerFormat | None,
        adapter: str,
        echo: str | None,
        tokenizer: Tokenizer,
        times: RequestTimes,
    ) -> None:
        """`sampling` has been validated. `format` is None unless the prompt is a chat."""
        self.tenant, self.id, self.key = tenant, request_id, request_key(tenant, request_id)
        self.prompt, self.sampling, self.format = prompt, sampling, format
        self.adapter = adapter  # its name, or empty for the base model
        stops = tokenizer.stop_strings(sampling.stop)
        self.choices = [
            OutputProcessor(tokenizer, prompt, sampling, stops, format, f"{request_id} {index}")
            for index in range(sampling.n)
        ]
        self.state = pb.REQUEST_STATE_RUNNING
        self.epoch = 1  # rises with each Resume
        self.weights_digest = ""  # a digest of the weights that made its first token; it keeps to them
        self._cached_tokens: int | None = None
        self.completion_tokens = 0
        self.share_ahead = 1.0  # 0 to 1: how much of each group's backlog of prompts goes before this one
        self.replayed_tokens = 0  # of the completion tokens, those that were generated before a Resume
        self.on_new_token: Callable[[], None] = lambda: None
        self.times, self.crashes, self.span = times, CrashHistory(), UNTRACED
        self.groups: list[str] = []  # the ids of those that it was given to
        self.lost: list[str] = []  # of those, the ones that it lost

        self._tokenizer = tokenizer
        self.echo = tokenizer.prompt_text(prompt) if sampling.echo and echo is None else echo
        self._echo = None if self.echo is None else pb.Echo(text=self.echo)
        if sampling.logprobs:
            first = tokenizer.token_report(prompt[0], None)  # raises if the tokenizer gives no bytes
            if self._echo:
                self._echo.tokens.append(first)
        self._max_tokens_in_all = (
            MAX_LOGPROBS // (1 + sampling.top_logprobs) if sampling.logprobs else math.inf
        )
        self._num_unfinished = sampling.n
        self._error: KvbatonError | None = None
        # At most one event for each choice: a slow reader gets fewer and larger events, and delays nobody.
        self._unsent: dict[int, pb.Event] = {}
        self._changed = asyncio.Event()
        self._reporting_router: str | None = None
        self._progress_is_due = False

    @property
    def running(self) -> bool:
        return self.state == pb.REQUEST_STATE_RUNNING

    @property
    def outcome(self) -> str:
        return pb.RequestState.Name(self.state).removeprefix("REQUEST_STATE_").lower()

    @property
    def cached_tokens(self) -> int:
        return self._cached_tokens or 0

    def count_cached(self, tokens: int) -> None:
        """A later attempt may find what an earlier one has computed, so it can only lower the count."""
        self._cached_tokens = tokens if self._cached_tokens is None else min(tokens, self._cached_tokens)

    def add_token(self, token: SampledToken) -> bool:
        """Returns whether the token's choice continues."""
        index = token.choice
        choice = self.choices[index]
        if choice.finish_reason or not self.running:
            return False  # the token was already on its way when a stop string or a cancellation came
        if self.completion_tokens >= self._max_tokens_in_all:
            raise too_many_logprobs()
        if (event := self._unsent.get(index)) is None:
            event = self._unsent[index] = pb.Event(
                request_id=self.id, choice=index, offset=len(choice.tokens)
            )
        self.completion_tokens += bool(self.sampling.max_tokens)
        self.times.first_token = self.times.first_token or self.times.clock()
        self.on_new_token()
        choice.add(token, event)
        if choice.finish_reason:
            self._num_unfinished -= 1
            if not self._num_unfinished:
                self.state = pb.REQUEST_STATE_FINISHED
        self._changed.set()
        return not choice.finish_reason

    def add_group(self, group_id: str) -> None:
        if group_id not in self.groups:
            self.groups.append(group_id)
            self._on_progress()

    def add_loss(self, group_id: str) -> None:
        if group_id not in self.lost:
            self.span.add_event("lost a group", group=group_id)
            self.lost.append(group_id)
        self._on_progress()

    def progress(self) -> pb.Progress:
        return pb.Progress(
            timings=self.times.timings(),
            phase=self.times.phase,
            router=self._reporting_router or "",
            groups=self.groups,
            lost=self.lost,
            recoveries=self.crashes.recoveries,
            prompt_tokens=len(self.prompt),
            cached_tokens=self.cached_tokens,
            completion_tokens=self.completion_tokens,
        )

    def report_progress(self, router_id: str) -> None:
        """Makes its events carry its progress, as relay.proto describes."""
        self._reporting_router, self._progress_is_due = router_id, True
        self.times.on_phase_change = self._on_progress

    def add_prompt_scores(self, scores: PromptScores) -> None:
        for position, score in enumerate(scores.scores, scores.first_position):
            if self._echo and position == len(self._echo.tokens):  # an earlier attempt may have sent it
                self._echo.tokens.append(self._tokenizer.token_report(self.prompt[position], score))

    async def restore_choice(self, index: int, record: pb.ChoiceRecord, num_received: int) -> None:
        """Restores a choice for a Resume. The caller is not sent the first `num_received` tokens again."""
        scores = chain(record.scores, repeat(UNKNOWN_SCORE))
        tokens_per_turn = RESTORED_PER_TURN // (1 + self.sampling.top_logprobs)
        for count, (token, score) in enumerate(zip(record.token_ids, scores, strict=False), 1):
            self.add_token(SampledToken(choice=index, id=token, score=score))
            if count <= num_received:
                self._unsent.pop(index, None)
            if self.choices[index].finish_reason:
                break
            if self.completion_tokens % tokens_per_turn == 0:
                await take_turn()
        self.replayed_tokens = self.completion_tokens

    def end_as_superseded(self) -> None:
        self.end_early(pb.REQUEST_STATE_DISCONNECTED, superseded())

    def cancel(self) -> None:
        self.end_early(pb.REQUEST_STATE_CANCELLED, cancelled())

    def end_early(self, state: pb.RequestState.ValueType, error: KvbatonError) -> None:
        """`events` raises the error after the tokens so far. It does nothing once the request has ended."""
        if self.running:
            self.state, self._error = state, error
            self._changed.set()

    async def events(self, other_routers: Sequence[str]) -> AsyncIterator[pb.Event]:
        yield pb.Event(
            request_id=self.id,
            seed=self.sampling.seed,
            epoch=self.epoch,
            routers=other_routers,
            reasoning_format=self.format.reasoning_format if self.format else "",
            prompt_tokens=len(self.prompt),
            progress=self._due_progress(),
        )
        if self.state == pb.REQUEST_STATE_FINISHED and not self._unsent:  # a Resume that lacks only the usage
            first = self.choices[0]
            self._unsent[0] = pb.Event(
                request_id=self.id,
                offset=len(first.tokens),
                finish_reason=first.finish_reason,
                stop_string=first.stop_string,
            )
        weights_sent = False
        while self._unsent or self.running:
            if not self._unsent:
                self._changed.clear()
                await self._changed.wait()
                if self._progress_is_due and not self._unsent:
                    yield pb.Event(request_id=self.id, progress=self._due_progress())
                continue
            event = self._unsent.pop(next(iter(self._unsent)))
            if self._echo and not event.offset:  # added only now, so that just one copy is ever waiting
                event.echo.CopyFrom(self._echo)
                event.echo.SetInParent()
            if not weights_sent:
                event.weights, weights_sent = self.weights_digest, True
            if self.state == pb.REQUEST_STATE_FINISHED and not self._unsent:
                event.usage.prompt_tokens = len(self.prompt)
                event.usage.completion_tokens = self.completion_tokens
                event.usage.cached_tokens = self.cached_tokens
                event.usage.reasoning_tokens = sum(choice.reasoning_tokens for choice in self.choices)
                if self.epoch == 1:
                    event.timings.CopyFrom(self.times.timings())
                self._progress_is_due = self._reporting_router is not None
            if progress := self._due_progress():
                event.progress.CopyFrom(progress)
            yield event
        if self._error:
            if progress := self._due_progress():
                yield pb.Event(request_id=self.id, progress=progress)
            raise self._error

    def _on_progress(self) -> None:
        if self._reporting_router is not None:
            self._progress_is_due = True
            asyncio.get_running_loop().call_later(PROGRESS_SECONDS, self._changed.set)

    def _due_progress(self) -> pb.Progress | None:
        is_due, self._progress_is_due = self._progress_is_due, False
        return self.progress() if is_due else None
