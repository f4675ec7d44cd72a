"""Serves one completion or chat request through a router, and aborts it if the client disconnects."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, aclosing
from functools import partial

from pydantic_core import to_json
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from kvbaton.client.messages import Choice, Event
from kvbaton.common import limits
from kvbaton.common.errors import Code, KvbatonError, too_many_logprobs
from kvbaton.common.pacing import take_turn
from kvbaton.common.service import log
from kvbaton.gateway.protocol.logprobs import EncodedLogprobs, LogprobsEncoder
from kvbaton.gateway.protocol.requests import GenerationRequest
from kvbaton.gateway.protocol.responses import CompletionFormatter, error_body, usage_and_timings, usage_of
from kvbaton.gateway.shutdown import Shutdown
from kvbaton.gateway.upstream import RouterClient
from kvbaton.protos.v1 import router_pb2 as pb

_Stream = tuple[pb.Event, AsyncGenerator[pb.Event]]  # one prompt's first message, and its later ones
# Takes a choice's index in the response, an event of it, and the event's logprobs if those were asked for.
_Handler = Callable[[int, Event, EncodedLogprobs | None], Awaitable[None]]
_SSE_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
WRITE_BYTES = 256 << 10
CHOICES_PER_TURN = 256


def error_response(error: KvbatonError, status: int | None = None) -> Response:
    headers = {"Retry-After": str(error.retry_after)} if error.retry_after else {}
    if error.code.http_status in (409, 500):  # OpenAI's clients would send the request again
        headers["x-should-retry"] = "false"
    if error.code is Code.UNAUTHENTICATED:
        headers["WWW-Authenticate"] = "Bearer"
    return JSONResponse(error_body(error), status or error.code.http_status, headers)


class GenerationResponse(Response):
    def __init__(
        self,
        client: RouterClient,
        body: GenerationRequest,
        formatter: type[CompletionFormatter],
        model: str,
        request_id: str,
        shutdown: Shutdown,
    ) -> None:
        """It keeps only what it needs of the body, which may be large."""
        super().__init__()
        self._client, self._id, self._shutdown = client, request_id, shutdown
        self._prompts, self._options, self._http_params = body.prompts(), body.options(), body.http_params()
        self._n, self._streaming, self._stream_options = body.n, body.stream, body.stream_options
        self._formatter = formatter(request_id, model)
        self._final_events: list[Event] = []  # of each prompt
        self._logprobs_per_token = 1 + (self._options.get("top_logprobs") or 0)
        self._sse_started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            responding.cancel()

        async with asyncio.TaskGroup() as tasks:
            responding = tasks.create_task(self._respond(scope, receive, send))
            watching = tasks.create_task(cancel_on_disconnect())
            responding.add_done_callback(lambda _: watching.cancel())

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._options["traceparent"] = scope["traceparent"] or None
        try:
            async with self._shutdown.interruptible(), AsyncExitStack() as stack:
                streams = await self._open_streams(stack)
                if self._streaming:
                    await self._send_chunks(streams, send)
                else:
                    whole = await self._build_whole(streams)
        except Exception as failure:
            error = self._as_error(failure)
            if not self._sse_started:
                return await error_response(error)(scope, receive, send)
            await _write_event(send, [to_json(error_body(error))])
        if self._streaming:
            return await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
        return await _write_whole(send, whole)

    async def _open_streams(self, stack: AsyncExitStack) -> list[_Stream]:
        """Opens a stream for each prompt, and waits until the router has accepted it.

        This happens before the HTTP status is sent, so a refused request gets its proper error status.
        """
        options, streams, num_echoed = self._options, [], 0
        options["batch_id"] = self._id if len(self._prompts) > 1 else None
        for index, prompt in enumerate(self._prompts):
            options["request_id"] = f"{self._id}-{index}" if options["batch_id"] else self._id
            messages = await stack.enter_async_context(aclosing(self._client.raw_events(prompt, **options)))
            streams.append((first := await anext(messages), messages))
            num_echoed += self._n * first.prompt_tokens if options.get("echo") else 0
            if options.get("logprobs") and num_echoed * self._logprobs_per_token > limits.MAX_LOGPROBS:
                raise too_many_logprobs()
            if num_echoed > limits.MAX_ECHOED_TOKENS:
                most = f"A request may echo {limits.MAX_ECHOED_TOKENS:,} tokens."
                raise KvbatonError(f"{most} Send fewer prompts at a time.", param="echo")
        return streams

    async def _read(self, streams: list[_Stream], handle: _Handler) -> None:
        async def read_one(first_choice: int, first: pb.Event, messages: AsyncGenerator[pb.Event]) -> None:
            encoder = LogprobsEncoder(self._formatter.logprobs) if self._options.get("logprobs") else None
            async for message in messages:
                event, logprobs = Event.of(message, first, with_tokens=False), None
                if encoder:
                    async with encoding:
                        logprobs = await encoder.encode(message)
                await handle(first_choice + event.choice, event, logprobs)
                if event.usage:
                    self._final_events.append(event)

        encoding = asyncio.Lock()  # so that many prompts get no more turns on the event loop than one
        async with asyncio.TaskGroup() as tasks:
            for index, stream in enumerate(streams):
                tasks.create_task(read_one(index * self._n, *stream))

    async def _send_chunks(self, streams: list[_Stream], send: Send) -> None:
        formatter, wants_usage = self._formatter, self._stream_options.include_usage
        continuous_usage = wants_usage and self._stream_options.continuous_usage_stats
        role_chunks = formatter.role_chunks(len(streams) * self._n)
        prompt_tokens, completion_tokens = sum(first.prompt_tokens for first, _ in streams), 0

        write = partial(_write_event, send)

        async def forward(index: int, event: Event, logprobs: EncodedLogprobs | None) -> None:
            nonlocal completion_tokens
            # These wait for the first token, or clients would mistake them for it when measuring TTFT.
            while role_chunks:
                await write([to_json(role_chunks.pop(0))])
            completion_tokens += len(event.token_ids)
            usage = {"usage": usage_of(prompt_tokens, completion_tokens)} if continuous_usage else {}
            await write(formatter.chunk(index, event, logprobs, usage))

        self._sse_started = True
        await send({"type": "http.response.start", "status": 200, "headers": _SSE_HEADERS})
        await self._read(streams, forward)
        if wants_usage:
            await write([to_json(formatter.usage_chunk(usage_and_timings(self._final_events)))])

    async def _build_whole(self, streams: list[_Stream]) -> list[bytes]:
        choices: dict[int, Choice] = {}
        all_logprobs: dict[int, EncodedLogprobs] = {}
        num_logprobs = 0

        async def collect(index: int, event: Event, logprobs: EncodedLogprobs | None) -> None:
            nonlocal num_logprobs
            (choices.get(index) or choices.setdefault(index, Choice())).add(event)
            if logprobs and all_logprobs.setdefault(index, logprobs) is not logprobs:
                all_logprobs[index].extend(logprobs)
            num_logprobs += len(event.logprobs) * self._logprobs_per_token
            if num_logprobs > limits.MAX_LOGPROBS:
                raise too_many_logprobs()

        await self._read(streams, collect)
        encoded = []
        for index in range(len(choices)):
            encoded.append(self._formatter.whole_choice(index, choices.pop(index), all_logprobs.get(index)))
            if len(encoded) % CHOICES_PER_TURN == 0:
                await take_turn()
        return self._formatter.whole_response(encoded, usage_and_timings(self._final_events))

    def _as_error(self, failure: Exception) -> KvbatonError:
        cause = failure.exceptions[0] if isinstance(failure, ExceptionGroup) else failure
        if isinstance(cause, KvbatonError):
            param = self._http_params.get(cause.param or "", cause.param)
            return KvbatonError(cause.message, cause.code, param, cause.retry_after)
        log.error("Request %s has failed", self._id, exc_info=failure)
        return KvbatonError("The gateway failed. Its log has the cause.", Code.INTERNAL)


async def _write_event(send: Send, parts: Iterable[bytes]) -> None:
    await send({"type": "http.response.body", "body": b"data: %b\n\n" % b"".join(parts), "more_body": True})


async def _write_whole(send: Send, parts: list[bytes]) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % sum(map(len, parts)))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    body = bytearray()
    for part in parts:
        if len(body) > WRITE_BYTES:
            await send({"type": "http.response.body", "body": bytes(body), "more_body": True})
            await take_turn()
            body.clear()
        body += part
    await send({"type": "http.response.body", "body": bytes(body)})
