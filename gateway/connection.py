"""Limits on all that uvicorn would collect, or wait for, without end and before any key is checked."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kvbaton.common import limits

MOST_PIPELINED = 16


class Connection(HttpToolsProtocol):
    _overhead = 0  # bytes since the last that were a body's or ended a head: headers, or trailers
    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._overhead += len(data)
        super().data_received(data)
        if self._overhead > limits.MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are over {limits.MAX_HEAD_BYTES >> 10} KiB.")
        if self.cycle and self.cycle.response_complete:  # these bytes have stopped uvicorn's own timer
            self._await_head()

    def on_headers_complete(self) -> None:
        if len(self.pipeline) >= MOST_PIPELINED:
            self.transport.abort()
            return
        self._overhead = 0
        self._stop_waiting()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._overhead = 0
        super().on_body(body)

    def _await_head(self) -> None:
        self._deadline = self._deadline or self.loop.call_later(limits.UPLOAD_SECONDS, self.transport.abort)

    def _stop_waiting(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None
