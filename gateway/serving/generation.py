"""Serves one generation request through a router, and aborts it if the client disconnects."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvbaton.client.messages import Options, Prompt
from kvbaton.common import limits
from kvbaton.common.errors import Code, KvbatonError, first_cause, too_many_logprobs
from kvbaton.common.pacing import take_turn
from kvbaton.common.request_log import RequestLine
from kvbaton.common.service import log
from kvbaton.gateway.errors import error_response
from kvbaton.gateway.progress import TrackedRequest
from kvbaton.gateway.serving.reasoning_budget import events_within
from kvbaton.gateway.shutdown import Shutdown
from kvbaton.gateway.upstream import RouterClient
from kvbaton.protos.v1 import router_pb2 as pb

Stream = tuple[pb.Event, AsyncGenerator[pb.Event]]  # one prompt's first message, and its later ones
_SSE_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
WRITE_BYTES = 256 << 10


@dataclass(frozen=True)
class Generation:
    """What a request of any API asks of a router. It keeps only that of the body, which may be large."""

    id: str
    model: str  # the name for the reply
    prompts: list[Prompt]
    options: Options
    reasoning_budget: int | None  # tokens
    streaming: bool
    http_params: dict[str, str]  # the body's field for each option that has another name, for errors
    client: RouterClient
    shutdown: Shutdown


class GenerationResponse(Response, ABC):
    """A subclass writes the reply in its API's format."""

    def __init__(self, generation: Generation) -> None:
        super().__init__()
        self._generation, self._options = generation, generation.options
        self._requests: list[TrackedRequest] = []  # one for each prompt that has been sent
        self._n = self._options.get("n") or 1
        self._logprobs_per_token = 1 + (self._options.get("top_logprobs") or 0)

    @abstractmethod
    async def _send_events(self, streams: list[Stream], send: Send) -> bytes:
        """Returns the stream's last bytes."""

    @abstractmethod
    def _error_events(self, error: KvbatonError) -> bytes:
        """The last bytes of a stream that has failed."""

    @abstractmethod
    async def _build_whole(self, streams: list[Stream]) -> list[bytes]: ...

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            responding.cancel()

        line: RequestLine = scope["log_line"]
        async with asyncio.TaskGroup() as tasks:
            responding = tasks.create_task(self._respond(scope, receive, send))
            watching = tasks.create_task(cancel_on_disconnect())
            responding.add_done_callback(lambda _: watching.cancel())
        if responding.cancelled():
            line.progress = self._progress()
            line.set_disconnected()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._options["traceparent"] = scope["traceparent"] or None
        sse_started, line = False, scope["log_line"]
        try:
            async with self._generation.shutdown.interruptible(), AsyncExitStack() as stack:
                streams = await self._open_streams(stack)
                if sse_started := self._generation.streaming:
                    await send({"type": "http.response.start", "status": 200, "headers": _SSE_HEADERS})
                    last = await self._send_events(streams, send)
                else:
                    whole = await self._build_whole(streams)
            line.progress = self._progress()
        except Exception as failure:
            error, line.progress = self._as_error(failure), self._progress()
            if not sse_started:
                return await error_response(error, scope)(scope, receive, send)
            line.set_error(error)
            last = self._error_events(error)
        if sse_started:
            return await send({"type": "http.response.body", "body": last})
        return await _write_whole(send, whole)

    async def _open_streams(self, stack: AsyncExitStack) -> list[Stream]:
        """Opens a stream for each prompt, and waits until the router has accepted it.

        This happens before the HTTP status is sent, so a refused request gets its proper error status.
        """
        options, budget, streams, num_echoed = self._options, self._generation.reasoning_budget, [], 0
        id, prompts, client = self._generation.id, self._generation.prompts, self._generation.client
        options["batch_id"] = id if len(prompts) > 1 else None
        for index, prompt in enumerate(prompts):
            options["request_id"] = f"{id}-{index}" if options["batch_id"] else id
            self._requests.append(request := client.new_request(prompt, **options))
            events = client.raw_events(request) if budget is None else events_within(budget, client, request)
            messages = await stack.enter_async_context(aclosing(events))
            streams.append((first := await anext(messages), messages))
            num_echoed += self._n * first.prompt_tokens if options.get("echo") else 0
            if options.get("logprobs") and num_echoed * self._logprobs_per_token > limits.MAX_LOGPROBS:
                raise too_many_logprobs()
            if num_echoed > limits.MAX_ECHOED_TOKENS:
                most = f"A request may echo {limits.MAX_ECHOED_TOKENS:,} tokens."
                raise KvbatonError(f"{most} Send fewer prompts at a time.", param="echo")
        return streams

    def _progress(self) -> list[pb.Progress]:
        return [progress for request in self._requests if (progress := request.progress())]

    def _as_error(self, failure: Exception) -> KvbatonError:
        cause = first_cause(failure)
        if isinstance(cause, KvbatonError):
            param = self._generation.http_params.get(cause.param or "", cause.param)
            return KvbatonError(cause.message, cause.code, param, cause.retry_after)
        log.error("Request %s has failed", self._generation.id, exc_info=failure)
        return KvbatonError("The gateway failed. Its log has the cause.", Code.INTERNAL)


async def write_part(send: Send, part: bytes) -> None:
    await send({"type": "http.response.body", "body": part, "more_body": True})


async def _write_whole(send: Send, parts: list[bytes]) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % sum(map(len, parts)))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    body = bytearray()
    for part in parts:
        if len(body) > WRITE_BYTES:
            await write_part(send, bytes(body))
            await take_turn()
            body.clear()
        body += part
    await send({"type": "http.response.body", "body": bytes(body)})
