"""A request's answer as it grows, and the events that tell its caller."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

from kvbaton.common.errors import KvbatonError
from kvbaton.common.job import Job
from kvbaton.protos.v1 import router_pb2 as pb
from kvbaton.protos.v1.types_pb2 import FINISH_REASON_STOP, FINISH_REASON_UNSPECIFIED, FinishReason
from kvbaton.protos.v1.worker_pb2 import Token
from kvbaton.router.text_stream import Decode, Detokenizer, StopFinder


@dataclass
class Choice:
    detokenizer: Detokenizer
    stops: StopFinder
    tokens: list[int] = field(default_factory=list)
    finish_reason: FinishReason.ValueType = FINISH_REASON_UNSPECIFIED


class Answer:
    def __init__(self, request_id: str, job: Job, decode: Decode, text_context: Sequence[int]) -> None:
        """`text_context` is what the answer's text continues, which decides its leading space."""
        self.request_id, self.job = request_id, job
        self.choices = [
            Choice(Detokenizer(decode, text_context), StopFinder(job.sampling.stop))
            for _ in range(job.sampling.n)
        ]
        self.state = pb.REQUEST_STATE_RUNNING
        self.cached_tokens = 0
        self.completion_tokens = 0
        self.first_token_at: float | None = None
        self._unfinished = job.sampling.n
        self._error: KvbatonError | None = None
        # One for each choice: a slow reader gets fewer and larger events, and holds up nobody.
        self._unsent: dict[int, pb.Event] = {}
        self._news = asyncio.Event()

    @property
    def running(self) -> bool:
        return self.state == pb.REQUEST_STATE_RUNNING

    def add(self, token: Token) -> bool:
        """Returns whether the token's choice goes on."""
        choice, sampling = self.choices[token.choice], self.job.sampling
        if choice.finish_reason or not self.running:
            return False  # it was on its way when a stop string or a cancellation came
        event = self._unsent.setdefault(
            token.choice, pb.Event(choice=token.choice, offset=len(choice.tokens))
        )
        choice.tokens.append(token.id)
        self.completion_tokens += 1
        self.first_token_at = self.first_token_at or time.monotonic()

        reason = sampling.finish_reason(token.id, len(choice.tokens))
        text = "" if reason == FINISH_REASON_STOP else choice.detokenizer.push(token.id)
        if reason:
            text += choice.detokenizer.flush()
        event.text += choice.stops.push(text, may_stop=len(choice.tokens) > sampling.min_tokens)
        event.token_ids.append(token.id)
        if sampling.logprobs:
            event.logprobs.append(token.logprob)
        choice.finish_reason = FINISH_REASON_STOP if choice.stops.found else reason
        if choice.finish_reason:
            event.text += choice.stops.flush()
            event.finish_reason = choice.finish_reason
            self._unfinished -= 1
            if not self._unfinished:
                self.state = pb.REQUEST_STATE_FINISHED
        self._news.set()
        return not choice.finish_reason

    def cut_short(self, state: pb.RequestState.ValueType, error: KvbatonError) -> None:
        if self.running:
            self.state, self._error = state, error
            self._news.set()

    async def events(self) -> AsyncIterator[pb.Event]:
        yield pb.Event(request_id=self.request_id, seed=self.job.sampling.seed)
        while self._unsent or self.running:
            if not self._unsent:
                self._news.clear()
                await self._news.wait()
                continue
            event = self._unsent.pop(next(iter(self._unsent)))
            if self.state == pb.REQUEST_STATE_FINISHED and not self._unsent:
                event.usage.prompt_tokens = len(self.job.prompt)
                event.usage.completion_tokens = self.completion_tokens
                event.usage.cached_tokens = self.cached_tokens
            yield event
        if self._error:
            raise self._error

    def request_record(self) -> pb.RequestRecord:
        job = self.job
        return pb.RequestRecord(
            request_id=self.request_id, prompt_token_ids=job.prompt, sampling=job.sampling.to_proto()
        )

    def progress_record(self) -> pb.RequestRecord:
        choices = [pb.ChoiceRecord(token_ids=c.tokens, finish_reason=c.finish_reason) for c in self.choices]
        return pb.RequestRecord(state=self.state, choices=choices, cached_tokens=self.cached_tokens)

    def record(self) -> pb.RequestRecord:
        record = self.request_record()
        record.MergeFrom(self.progress_record())
        return record
