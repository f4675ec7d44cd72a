"""Limits on a request's line and headers, which uvicorn would collect for ever, before any key is checked."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kvbaton.common import limits


class Connection(HttpToolsProtocol):
    _head_bytes: int | None = 0  # None while a body is read
    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        in_head = self._head_bytes is not None
        self._ended_a_head = False
        super().data_received(data)
        if in_head and not self._ended_a_head:
            self._await_head()
            self._head_bytes = (self._head_bytes or 0) + len(data)
            if self._head_bytes > limits.MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The request's headers are over {limits.MAX_HEAD_BYTES >> 10} KiB.")

    def on_headers_complete(self) -> None:
        self._head_bytes, self._ended_a_head = None, True
        self._stop_waiting()
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()

    def _await_head(self) -> None:
        self._deadline = self._deadline or self.loop.call_later(limits.UPLOAD_SECONDS, self.transport.abort)

    def _stop_waiting(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None
