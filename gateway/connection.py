"""Limits on header size, header time and pipelined requests.

Without them uvicorn would buffer or wait without bound, before any API key is checked.
"""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kvbaton.common import limits

MAX_PIPELINED = 16


class LimitedHttpProtocol(HttpToolsProtocol):
    _header_bytes = 0  # of headers or trailers: bytes since the last body data or the last end of headers
    _header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_header_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_header_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > limits.MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are over {limits.MAX_HEADER_BYTES >> 10} KiB.")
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

    def _start_header_timer(self) -> None:
        self._header_timer = self._header_timer or self.loop.call_later(
            limits.UPLOAD_SECONDS, self.transport.abort
        )

    def _stop_header_timer(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None
