"""Limits on connections, header size, header time and pipelined requests.

Without them uvicorn would buffer or wait without bound, before any API key is checked. Each connection is
an asyncio protocol around uvicorn's own. Its parser says where requests begin and end, and an ASGI
middleware says when each has been answered.
"""

import asyncio
import time
from contextlib import suppress
from typing import Any, cast

import httptools
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kvbaton.common import descriptors, limits
from kvbaton.common.request_log import RequestLine
from kvbaton.common.service import log

MAX_PIPELINED = 16
WARNING_SECONDS = 60
_REFUSAL = b"HTTP/1.1 503 Service Unavailable\r\nretry-after: 1\r\ncontent-length: 0\r\n\r\n"
_BAD_REQUEST = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain; charset=utf-8\r\n"
    b"content-length: %d\r\nconnection: close\r\n\r\n%b"
)


class Connections:
    """All of a server's. Give uvicorn this object as the application, and its `protocol` as `http`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._open: set[_Connection] = set()
        # Those that are idle or have sent only part of a request, those that are so longest first.
        self._without_request: dict[_Connection, None] = {}
        self._requests: set[asyncio.Task[Any]] = set()
        self._next_warning = 0.0

    def protocol(self, app_state: dict[str, Any], **arguments: Any) -> asyncio.Protocol:
        state = dict(app_state)  # each request's scope gets a copy
        connection = state["connection"] = _Connection(self, HttpToolsProtocol(app_state=state, **arguments))
        return connection

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._requests.add(task := cast(asyncio.Task[Any], asyncio.current_task()))
        try:
            await self._app(scope, receive, send)
        finally:
            self._requests.discard(task)
            scope["state"]["connection"].on_answered()

    async def abort(self) -> None:
        """Each request sees this as a client disconnect, and cleans up in the usual way."""
        for connection in list(self._open):
            connection.transport.abort()
        await asyncio.gather(*self._requests, return_exceptions=True)

    def add(self, connection: "_Connection") -> None:
        self._open.add(connection)
        self.set_has_request(connection, False)
        if len(self._open) <= (limit := descriptors.max_connections()):
            return
        if (now := time.monotonic()) > self._next_warning:
            self._next_warning = now + WARNING_SECONDS
            log.warning("At the limit of %d connections, so idle ones are closed. See `ulimit -n`.", limit)
        self.discard(oldest := next(iter(self._without_request)))
        if oldest is connection:
            oldest.transport.write(_REFUSAL)
        oldest.transport.abort()

    def discard(self, connection: "_Connection") -> None:
        self._open.discard(connection)
        self._without_request.pop(connection, None)

    def set_has_request(self, connection: "_Connection", has_request: bool) -> None:
        if has_request:
            self._without_request.pop(connection, None)
        elif connection in self._open:
            self._without_request[connection] = None


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, connections: Connections, inner: asyncio.Protocol) -> None:
        self._connections, self._inner = connections, inner
        self._parser = httptools.HttpRequestParser(self)  # it calls the methods below that begin with on_
        self._begun = self._received = self._answered = 0  # requests: with whole headers, whole, and answered
        self._header_bytes = 0  # of headers or trailers: bytes since the last body data or end of headers
        self._header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._inner.connection_made(transport)
        self._start_header_timer()
        self._connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_header_timer()
        self._connections.discard(self)
        self._inner.connection_lost(exc)
        del self._parser, self._inner  # they refer to this object, which would wait for a collection

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        with suppress(httptools.HttpParserError, httptools.HttpParserUpgrade):  # uvicorn deals with these
            self._parser.feed_data(data)
        if self._begun - self._answered > 1 + MAX_PIPELINED:
            self.transport.abort()
        elif self._header_bytes > limits.MAX_HEADER_BYTES:
            reason = f"The request's headers are over {limits.MAX_HEADER_BYTES >> 10} KiB."
            RequestLine("", "", status=400, outcome="refused", reason=reason).write(0)
            self.transport.write(_BAD_REQUEST % (len(reason), reason.encode()))
            self.transport.close()
        else:
            self._inner.data_received(data)

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()

    def on_headers_complete(self) -> None:
        self._begun += 1
        self._header_bytes = 0
        self._stop_header_timer()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0

    def on_message_complete(self) -> None:
        self._received += 1
        self._connections.set_has_request(self, self._received > self._answered)

    def on_answered(self) -> None:
        self._answered += 1
        self._connections.set_has_request(self, self._received > self._answered)
        if self._answered == self._begun and not self.transport.is_closing():
            self._start_header_timer()  # any new byte cancels uvicorn's keep-alive timer

    def _start_header_timer(self) -> None:
        """It closes and does not abort, because a slow client may still be reading the last reply."""
        self._header_timer = asyncio.get_running_loop().call_later(
            limits.UPLOAD_SECONDS, self.transport.close
        )

    def _stop_header_timer(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
