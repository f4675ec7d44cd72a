"""One HTTP request's exchange with the router, which ends at once if the client goes away."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing

from pydantic_core import to_json
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from kvbaton.client.aio import AsyncClient
from kvbaton.client.messages import Completion, Event
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.gateway.replies import CompletionReply, Json, error_body, totals, usage_of
from kvbaton.gateway.requests import Body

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


class Exchange(Response):
    def __init__(
        self, client: AsyncClient, body: Body, reply: type[CompletionReply], model: str, request_id: str
    ) -> None:
        super().__init__()
        self._client, self._body = client, body
        self._id, self._options = request_id, body.options()
        self._reply = reply(request_id, model, bool(self._options.get("logprobs")))
        self._prompt_tokens = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            answering.cancel()

        async with asyncio.TaskGroup() as tasks:
            answering = tasks.create_task(self._answer(scope, receive, send))
            watching = tasks.create_task(cancel_on_disconnect())
            answering.add_done_callback(lambda _: watching.cancel())

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._options["traceparent"] = scope["traceparent"] or None
        async with AsyncExitStack() as stack:
            try:
                streams = await self._accepted_streams(stack)
                if self._body.stream:
                    return await self._stream(streams, send)
                completions = [Completion.of([event async for event in stream]) for stream in streams]
            except KvbatonError as error:
                return await error_response(self._body.in_own_terms(error))(scope, receive, send)
        choices = [choice for completion in completions for choice in completion.choices]
        whole = self._reply.whole(choices, totals(completions))
        return await JSONResponse(whole)(scope, receive, send)

    async def _accepted_streams(self, stack: AsyncExitStack) -> list[_Stream]:
        """One for each prompt. Any refusal comes before the status line, and so gets its own status."""
        prompts, options, streams = self._body.prompts(), self._options, []
        for index, prompt in enumerate(prompts):
            options["request_id"] = self._id if len(prompts) == 1 else f"{self._id}-{index}"
            streams.append(await stack.enter_async_context(aclosing(self._client.stream(prompt, **options))))
            self._prompt_tokens += (await anext(streams[-1])).prompt_tokens
        return streams

    async def _stream(self, streams: list[_Stream], send: Send) -> None:
        lasts: list[Event] = []
        opening, made = self._reply.opening_chunks(len(streams) * self._body.n), 0
        counting = (
            self._body.stream_options.include_usage and self._body.stream_options.continuous_usage_stats
        )

        async def write(data: Json) -> None:
            await send(
                {"type": "http.response.body", "body": b"data: %b\n\n" % to_json(data), "more_body": True}
            )

        async def relay(first_choice: int, stream: _Stream) -> None:
            nonlocal made
            async for event in stream:
                while opening:  # with the first token, or clients would take them for it
                    await write(opening.pop(0))
                made += len(event.token_ids)
                chunk = self._reply.chunk(first_choice + event.choice, event)
                await write(chunk | {"usage": usage_of(self._prompt_tokens, made)} if counting else chunk)
                if event.usage:
                    lasts.append(event)

        await send({"type": "http.response.start", "status": 200, "headers": _SSE_HEADERS})
        try:
            async with asyncio.TaskGroup() as relays:
                for index, stream in enumerate(streams):
                    relays.create_task(relay(index * self._body.n, stream))
            if self._body.stream_options.include_usage:
                await write(self._reply.usage_chunk(totals(lasts)))
        except* KvbatonError as errors:
            await write(error_body(next(e for e in errors.exceptions if isinstance(e, KvbatonError))))
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
