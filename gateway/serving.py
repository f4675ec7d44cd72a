"""Serves one completion or chat request through a router, and aborts it if the client disconnects."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing

from pydantic_core import to_json
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from kvbaton.client.aio import AsyncClient
from kvbaton.client.messages import Completion, Event
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.gateway.protocol.requests import GenerationRequest
from kvbaton.gateway.protocol.responses import (
    CompletionFormatter,
    Json,
    error_body,
    usage_and_timings,
    usage_of,
)

_Stream = AsyncGenerator[Event]
_SSE_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def error_response(error: KvbatonError, status: int | None = None) -> Response:
    headers = {"Retry-After": str(error.retry_after)} if error.retry_after else {}
    if error.code is Code.UNAUTHENTICATED:
        headers["WWW-Authenticate"] = "Bearer"
    return JSONResponse(error_body(error), status or error.code.http_status, headers)


class GenerationResponse(Response):
    def __init__(
        self,
        client: AsyncClient,
        body: GenerationRequest,
        formatter: type[CompletionFormatter],
        model: str,
        request_id: str,
    ) -> None:
        super().__init__()
        self._client, self._body = client, body
        self._id, self._options = request_id, body.options()
        self._formatter = formatter(request_id, model, bool(self._options.get("logprobs")))
        self._prompt_tokens = 0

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
        async with AsyncExitStack() as stack:
            try:
                streams = await self._open_streams(stack)
                if self._body.stream:
                    return await self._send_sse(streams, send)
                completions = [Completion.of([event async for event in stream]) for stream in streams]
            except KvbatonError as error:
                return await error_response(self._body.with_http_param(error))(scope, receive, send)
        choices = [choice for completion in completions for choice in completion.choices]
        response = self._formatter.full_response(choices, usage_and_timings(completions))
        return await JSONResponse(response)(scope, receive, send)

    async def _open_streams(self, stack: AsyncExitStack) -> list[_Stream]:
        """Opens a stream for each prompt, and waits until the router has accepted it.

        This happens before the HTTP status is sent, so a refused request gets its proper error status.
        """
        prompts, options, streams = self._body.prompts(), self._options, []
        for index, prompt in enumerate(prompts):
            options["request_id"] = self._id if len(prompts) == 1 else f"{self._id}-{index}"
            streams.append(await stack.enter_async_context(aclosing(self._client.stream(prompt, **options))))
            self._prompt_tokens += (await anext(streams[-1])).prompt_tokens
        return streams

    async def _send_sse(self, streams: list[_Stream], send: Send) -> None:
        final_events: list[Event] = []
        role_chunks, completion_tokens = self._formatter.role_chunks(len(streams) * self._body.n), 0
        continuous_usage = (
            self._body.stream_options.include_usage and self._body.stream_options.continuous_usage_stats
        )

        async def write(data: Json) -> None:
            await send(
                {"type": "http.response.body", "body": b"data: %b\n\n" % to_json(data), "more_body": True}
            )

        async def forward(first_choice: int, stream: _Stream) -> None:
            nonlocal completion_tokens
            async for event in stream:
                # These wait for the first token, or clients would mistake them for it when measuring TTFT.
                while role_chunks:
                    await write(role_chunks.pop(0))
                completion_tokens += len(event.token_ids)
                chunk = self._formatter.chunk(first_choice + event.choice, event)
                if continuous_usage:
                    chunk |= {"usage": usage_of(self._prompt_tokens, completion_tokens)}
                await write(chunk)
                if event.usage:
                    final_events.append(event)

        await send({"type": "http.response.start", "status": 200, "headers": _SSE_HEADERS})
        try:
            async with asyncio.TaskGroup() as tasks:
                for index, stream in enumerate(streams):
                    tasks.create_task(forward(index * self._body.n, stream))
            if self._body.stream_options.include_usage:
                await write(self._formatter.usage_chunk(usage_and_timings(final_events)))
        except* KvbatonError as errors:
            await write(error_body(next(e for e in errors.exceptions if isinstance(e, KvbatonError))))
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
