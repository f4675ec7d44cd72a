"""Limits on connections, header size, header time and pipelined requests.

Without them uvicorn would buffer or wait without bound, before any API key is checked.
"""

import asyncio
import time
from typing import ClassVar

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kvbaton.common import descriptors, limits
from kvbaton.common.request_log import RequestLine
from kvbaton.common.service import log

MAX_PIPELINED = 16
WARNING_SECONDS = 60
_REFUSAL = b"HTTP/1.1 503 Service Unavailable\r\nretry-after: 1\r\ncontent-length: 0\r\n\r\n"


class LimitedHttpProtocol(HttpToolsProtocol):
    # The connections that are idle or have sent only part of a request, those that are so longest first.
    _without_request: ClassVar[dict["LimitedHttpProtocol", None]] = {}
    _next_warning: ClassVar[float] = 0
    _header_bytes = 0  # of headers or trailers: bytes since the last body data or the last end of headers
    _header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_header_timer()
        self._without_request[self] = None
        if len(self.connections) > descriptors.max_connections():
            next(iter(self._without_request))._close_for_room(is_new=len(self._without_request) == 1)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_header_timer()
        self._without_request.pop(self, None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > limits.MAX_HEADER_BYTES and not self.transport.is_closing():
            reason = f"The request's headers are over {limits.MAX_HEADER_BYTES >> 10} KiB."
            RequestLine("", "", status=400, outcome="refused", reason=reason).write(0)
            self.send_400_response(reason)
        if self.cycle and self.cycle.response_complete:  # new data cancels uvicorn's keep-alive timer
            self._start_header_timer()

    def on_headers_complete(self) -> None:
        if len(self.pipeline) >= MAX_PIPELINED:
            self.transport.abort()
            return
        self._header_bytes = 0
        self._stop_header_timer()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.cycle and not self.cycle.response_complete:
            self._without_request.pop(self, None)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if not (self.pipeline or self.transport.is_closing()):
            self._without_request[self] = None
        super().on_response_complete()

    def _close_for_room(self, is_new: bool) -> None:
        if (now := time.monotonic()) > self._next_warning:
            type(self)._next_warning = now + WARNING_SECONDS
            limit = descriptors.max_connections()
            log.warning("At the limit of %d connections, so idle ones are closed. See `ulimit -n`.", limit)
        del self._without_request[self]
        self.connections.discard(self)
        if is_new:
            self.transport.write(_REFUSAL)
        self.transport.abort()

    def _start_header_timer(self) -> None:
        self._header_timer = self._header_timer or self.loop.call_later(
            limits.UPLOAD_SECONDS, self.transport.abort
        )

    def _stop_header_timer(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None
