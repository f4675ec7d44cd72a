"""A request's answer as it grows, and the events that tell its caller."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.job import Job
from kvbaton.common.tracing import UNTRACED
from kvbaton.protos.v1 import router_pb2 as pb
from kvbaton.protos.v1.types_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
    FINISH_REASON_UNSPECIFIED,
    FinishReason,
    Score,
)
from kvbaton.protos.v1.worker_pb2 import PromptScores, Token
from kvbaton.router.requests.timings import Clock
from kvbaton.router.text.detokenizer import Detokenizer, StopFinder
from kvbaton.router.text.tokenizer import Tokenizer
from kvbaton.router.text.tool_call_parser import ToolCallParser


def request_key(owner: str, request_id: str) -> str:
    """Each API key has request ids of its own."""
    return f"{owner}/{request_id}" if owner else request_id


def superseded() -> KvbatonError:
    return KvbatonError("A Resume has taken the request over.", Code.ABORTED)


@dataclass
class Choice:
    detokenizer: Detokenizer
    stops: StopFinder
    splitter: ToolCallParser | None
    tokens: list[int] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    finish_reason: FinishReason.ValueType = FINISH_REASON_UNSPECIFIED


class Answer:
    def __init__(
        self, owner: str, request_id: str, job: Job, tokenizer: Tokenizer, format: pb.AnswerFormat | None
    ) -> None:
        """Only a chat has a format."""
        self.request_id, self.key, self.job = request_id, request_key(owner, request_id), job
        self._tokenizer, self._format = tokenizer, format
        self.sampling = job.sampling.to_proto()
        self.epoch = 1
        self.weights = ""  # the digest of those that made its first token
        text_context = () if format else job.prompt  # what the text continues decides its leading space
        split = format and (format.thinking or format.dialect)
        self.choices = [
            Choice(
                Detokenizer(tokenizer.decode, text_context),
                StopFinder(job.sampling.stop),
                ToolCallParser(format, f"{request_id} {index}") if format and split else None,
            )
            for index in range(job.sampling.n)
        ]
        self._markers = tokenizer.markers if split else {}
        self._echo = pb.Echo(text=tokenizer.decode(job.prompt)) if job.sampling.echo else None
        if job.sampling.logprobs:
            first = tokenizer.report(job.prompt[0], None)  # its first use loads a table: here, off the loop
            if self._echo:
                self._echo.tokens.append(first)
        self.state = pb.REQUEST_STATE_RUNNING
        self.cached_tokens = 0
        self.completion_tokens = 0
        self.replayed_tokens = 0
        self.clock, self.span = Clock(), UNTRACED
        self._unfinished = job.sampling.n
        self._error: KvbatonError | None = None
        # One for each choice: a slow reader gets fewer and larger events, and holds up nobody.
        self._unsent: dict[int, pb.Event] = {}
        self._news = asyncio.Event()

    @property
    def running(self) -> bool:
        return self.state == pb.REQUEST_STATE_RUNNING

    @property
    def outcome(self) -> str:
        return pb.RequestState.Name(self.state).removeprefix("REQUEST_STATE_").lower()

    def add(self, token: Token) -> bool:
        """Returns whether the token's choice goes on."""
        choice, sampling = self.choices[token.choice], self.job.sampling
        if choice.finish_reason or not self.running:
            return False  # it was on its way when a stop string or a cancellation came
        if (event := self._unsent.get(token.choice)) is None:
            event = self._unsent[token.choice] = pb.Event(
                request_id=self.request_id,
                choice=token.choice,
                offset=len(choice.tokens),
                echo=None if choice.tokens else self._echo,
            )
        self.clock.first_token = self.clock.first_token or time.monotonic()
        choice.finish_reason = (
            self._extend(choice, token, event) if sampling.max_tokens else FINISH_REASON_LENGTH
        )
        if choice.finish_reason:
            event.finish_reason = choice.finish_reason
            self._unfinished -= 1
            if not self._unfinished:
                self.state = pb.REQUEST_STATE_FINISHED
        self._news.set()
        return not choice.finish_reason

    def add_prompt_scores(self, scored: PromptScores) -> None:
        for position, score in enumerate(scored.scores, scored.first_position):
            if self._echo and position == len(self._echo.tokens):
                self._echo.tokens.append(self._tokenizer.report(self.job.prompt[position], score))

    def _extend(self, choice: Choice, token: Token, event: pb.Event) -> FinishReason.ValueType:
        sampling = self.job.sampling
        choice.tokens.append(token.id)
        event.token_ids.append(token.id)
        self.completion_tokens += 1
        if sampling.logprobs:
            # A copy, or it would keep its whole report.
            choice.scores.append(Score.FromString(token.score.SerializeToString()))
            event.logprobs.append(token.score.logprob)
            event.tokens.append(self._tokenizer.report(token.id, token.score))

        reason = sampling.finish_reason(token.id, len(choice.tokens))
        text = "" if reason == FINISH_REASON_STOP else choice.detokenizer.push(token.id)
        if reason or token.id in self._markers:
            text += choice.detokenizer.flush() + self._markers.get(token.id, "")
        text = choice.stops.push(text, may_stop=len(choice.tokens) > sampling.min_tokens)
        if reason := FINISH_REASON_STOP if choice.stops.found else reason:
            text += choice.stops.flush()
        if choice.splitter is None:
            event.text += text
            return reason
        choice.splitter.push(text, bool(reason), event)
        called = choice.splitter.complete or (choice.splitter.calls and reason == FINISH_REASON_STOP)
        return FINISH_REASON_TOOL_CALLS if called else reason

    def replay(self, index: int, made: pb.ChoiceRecord, received: int) -> None:
        """Rebuilds a choice's text state from its tokens. The caller already has the first `received`."""
        for count, (token, score) in enumerate(
            zip(made.token_ids, chain(made.scores, repeat(None)), strict=False), 1
        ):
            self.add(Token(choice=index, id=token, score=score))
            if count <= received:
                self._unsent.pop(index, None)
        self.replayed_tokens = self.completion_tokens

    def supersede(self) -> None:
        self.cut_short(pb.REQUEST_STATE_DISCONNECTED, superseded())

    def cancel(self) -> None:
        self.cut_short(pb.REQUEST_STATE_CANCELLED, KvbatonError("The request was cancelled.", Code.CANCELLED))

    def cut_short(self, state: pb.RequestState.ValueType, error: KvbatonError) -> None:
        if self.running:
            self.state, self._error = state, error
            self._news.set()

    async def events(self, routers: Sequence[str]) -> AsyncIterator[pb.Event]:
        yield pb.Event(
            request_id=self.request_id,
            seed=self.job.sampling.seed,
            epoch=self.epoch,
            routers=routers,
            prompt_tokens=len(self.job.prompt),
        )
        if self.state == pb.REQUEST_STATE_FINISHED and not self._unsent:
            first = self.choices[0]  # a resumed caller lacks only the usage
            self._unsent[0] = pb.Event(
                request_id=self.request_id, offset=len(first.tokens), finish_reason=first.finish_reason
            )
        weights_sent = False
        while self._unsent or self.running:
            if not self._unsent:
                self._news.clear()
                await self._news.wait()
                continue
            event = self._unsent.pop(next(iter(self._unsent)))
            if not weights_sent:
                event.weights, weights_sent = self.weights, True
            if self.state == pb.REQUEST_STATE_FINISHED and not self._unsent:
                event.usage.prompt_tokens = len(self.job.prompt)
                event.usage.completion_tokens = self.completion_tokens
                event.usage.cached_tokens = self.cached_tokens
                if self.epoch == 1:
                    event.timings.CopyFrom(self.clock.timings())
            yield event
        if self._error:
            raise self._error

    def request_record(self) -> pb.RequestRecord:
        job = self.job
        return pb.RequestRecord(
            request_id=self.request_id,
            prompt_token_ids=job.prompt,
            sampling=self.sampling,
            chat=self._format is not None,
            format=self._format,
        )

    def progress_record(self) -> pb.RequestRecord:
        choices = [
            pb.ChoiceRecord(token_ids=c.tokens, scores=c.scores, finish_reason=c.finish_reason)
            for c in self.choices
        ]
        return pb.RequestRecord(
            state=self.state,
            choices=choices,
            cached_tokens=self.cached_tokens,
            epoch=self.epoch,
            weights=self.weights,
        )

    def record(self) -> pb.RequestRecord:
        record = self.request_record()
        record.MergeFrom(self.progress_record())
        return record
