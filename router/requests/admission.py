"""Turns a call into an answer that is ready to fly, or refuses it."""

import asyncio
import secrets
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TypeVar

from kvbaton.common import limits
from kvbaton.common.errors import Code, KvbatonError, excerpt
from kvbaton.common.grammars import run_in_background
from kvbaton.common.job import Job, check_token_ids
from kvbaton.common.model_files import ModelFiles
from kvbaton.common.settings import RoutingSettings
from kvbaton.protos.v1 import router_pb2 as pb
from kvbaton.protos.v1.types_pb2 import Sampling
from kvbaton.router.requests.request import Answer
from kvbaton.router.text.input_processor import interpret
from kvbaton.router.text.tokenizer import Tokenizer
from kvbaton.router.workers.registry import WorkerRegistry

T = TypeVar("T")
SMALL_BYTES, LARGE_BYTES = 2 << 10, 128 << 10
MOST_LARGE = 16  # waiting to be tokenized: each may hold 32 MiB


def check_request_id(request_id: str) -> str:
    if not limits.REQUEST_ID.fullmatch(request_id):
        raise KvbatonError("request_id must have 1 to 128 letters, digits and _.:-", param="request_id")
    return request_id


class Admission:
    def __init__(self, settings: RoutingSettings, files: ModelFiles, registry: WorkerRegistry) -> None:
        self._settings, self._fleet = settings, registry
        self.model = settings.served_model_name or settings.model
        self.vocabulary = files.config.vocabulary
        self.context = files.config.context_within(settings.max_model_len)
        self.tokenizer = Tokenizer(files, self.context, settings.chat_template)
        self._compilers = ThreadPoolExecutor(16, "grammar", run_in_background)
        self.queue: set[object] = set()  # a ticket for each request that has yet to send a token
        self._medium, self._large = asyncio.Semaphore(2), asyncio.Semaphore(1)
        self._large_waiting = self._largest_pool = 0

    def context_now(self) -> int:
        """What can never fit a pool is refused like what does not fit the model. In an outage, the
        groups that come back are most likely as they were."""
        self._largest_pool = max(self._fleet.decode.contexts, default=self._largest_pool)
        return min(self.context, self._largest_pool or self.context)

    def check_room(self, factor: int = 1) -> None:
        room = self._settings.max_queue * max(len(self._fleet.decode.ready), 1)
        if len(self.queue) > room * factor:
            raise KvbatonError("The queue is full. Try again shortly.", Code.RESOURCE_EXHAUSTED)

    @contextmanager
    def ticket(self, resuming: bool = False) -> Iterator[object]:
        """Comes first, so that a refusal is cheap. There is spare room for a dead router's streams."""
        self.queue.add(ticket := object())
        try:
            self.check_room(4 if resuming else 1)
            yield ticket
        finally:
            self.queue.discard(ticket)

    async def off_the_loop(self, size: int, work: Callable[[], T]) -> T:
        """A long prompt pauses no stream, and a huge one delays only other huge ones."""
        if size <= SMALL_BYTES:
            return work()
        large = size > LARGE_BYTES
        if large and self._large_waiting >= MOST_LARGE:
            raise KvbatonError(
                "Too many huge prompts are waiting. Try again shortly.", Code.RESOURCE_EXHAUSTED
            )
        self._large_waiting += large
        try:
            # Waiting here and not in a pool's queue, where a caller that left would leave its prompt.
            await (threads := self._large if large else self._medium).acquire()
            running = asyncio.get_running_loop().run_in_executor(None, work)
            running.add_done_callback(lambda _: threads.release())
            return await asyncio.shield(running)
        finally:
            self._large_waiting -= large

    async def new(self, owner: str, request: pb.GenerateRequest) -> Answer:
        request_id, context = request.request_id or secrets.token_hex(16), await self._context_for(request)
        size = request.ByteSize() + SMALL_BYTES * request.sampling.logprobs
        pools = self._fleet.decode.contexts
        answer = await self.off_the_loop(
            size, lambda: self._answer(owner, request_id, request, context, pools)
        )
        await self._check_grammar(answer, request)
        return answer

    async def resumed(self, owner: str, resume: pb.ResumeRequest, record: pb.RequestRecord | None) -> Answer:
        """The journal knows the request best, and the caller knows best what it has received."""
        context = self.context if record else await self._context_for(resume.request)

        def rebuild() -> Answer:
            known = record or pb.RequestRecord()
            if record is None:
                answer = self._answer(owner, resume.request_id, resume.request, context)
            else:
                self._check_same(resume, record)
                job = self._job(record.prompt_token_ids[:], record.sampling, self.context, eos=False)
                answer = Answer(
                    owner, resume.request_id, job, self.tokenizer, record.format if record.chat else None
                )
            answer.epoch = min(max(resume.epoch or known.epoch, 1), 2**30) + 1
            answer.weights, answer.cached_tokens = resume.weights[:64] or known.weights, known.cached_tokens
            if len(resume.received) > len(answer.choices):
                raise KvbatonError(f"The request has only {len(answer.choices)} choices.", param="received")
            for index in range(len(answer.choices)):
                received = resume.received[index].ids[:] if index < len(resume.received) else []
                check_token_ids("received", received, self.vocabulary)
                made = known.choices[index] if index < len(known.choices) else pb.ChoiceRecord()
                if made.token_ids[: len(received)] != received:
                    made = pb.ChoiceRecord(token_ids=received, scores=made.scores)
                if answer.job.sampling.echo and not received:  # the prompt's scores are not journalled
                    made = pb.ChoiceRecord()
                answer.replay(index, made, len(received))
                if len(answer.choices[index].tokens) < len(received):
                    raise KvbatonError(
                        f"Choice {index} ends before its received tokens do.", param="received"
                    )
            return answer

        return await self.off_the_loop(resume.ByteSize() + (record.ByteSize() if record else 0), rebuild)

    async def _context_for(self, request: pb.GenerateRequest) -> int:
        """An answer with no limit runs to the end of a pool, so a new router must first see one."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.recovery_timeout):
                limited = request.sampling.HasField("max_tokens")
                while not (limited or self._fleet.decode.contexts or self._largest_pool):  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
        return self.context_now()

    def _check_same(self, resume: pb.ResumeRequest, record: pb.RequestRecord) -> None:
        """A caller that never saw its request accepted may have picked an id that was taken."""
        unconfirmed = resume.HasField("request") and not resume.epoch
        if unconfirmed and interpret(resume.request, self.tokenizer)[0] != record.prompt_token_ids[:]:
            raise KvbatonError(
                f"Another request has the id {resume.request_id}.", Code.ALREADY_EXISTS, "request_id"
            )

    def _answer(
        self,
        owner: str,
        request_id: str,
        request: pb.GenerateRequest,
        context: int,
        pools: Iterable[int] = (),
    ) -> Answer:
        if request.model and request.model != self.model:
            message = f"The model {excerpt(request.model)} does not exist. This mesh serves {self.model}."
            raise KvbatonError(message, Code.NOT_FOUND, "model")
        check_request_id(request_id)
        if request.WhichOneof("prompt") is None:
            raise KvbatonError("The request has no prompt. Set text, chat or tokens.", param="prompt")
        prompt, sampling, format = interpret(request, self.tokenizer)
        if not sampling.HasField("max_tokens"):  # or all such answers would go to the largest pool
            context = min([context, *(tokens for tokens in pools if tokens >= 2 * len(prompt))])
        return Answer(
            owner, request_id, self._job(prompt, sampling, context, eos=True), self.tokenizer, format
        )

    async def _check_grammar(self, answer: Answer, request: pb.GenerateRequest) -> None:
        """On threads of its own, so that a slow grammar delays no other request's prompt."""
        if grammar := answer.job.sampling.grammar:
            try:
                await asyncio.get_running_loop().run_in_executor(
                    self._compilers, self.tokenizer.grammars.matcher, grammar
                )
            except KvbatonError as error:
                raise KvbatonError(
                    error.message, param=request.sampling.WhichOneof("constraint") or "tools"
                ) from None

    def _job(self, prompt: list[int], sampling: Sampling, context: int, eos: bool) -> Job:
        """A journalled request has the end-of-sequence tokens among its stop tokens already."""
        ends = self.tokenizer.eos_ids if eos else ()
        return Job.validated(0, prompt, sampling, vocabulary=self.vocabulary, context=context, eos=ends)
