"""A promise to keep a prompt's blocks until they have been pulled, or nobody has asked for too long."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from kvbaton.common.watchdog import within
from kvbaton.protos.v1.transfer_pb2 import KvLocation


class Lease:
    def __init__(self, offer: KvLocation, tokens: int, idle_limit: float, on_end: Callable[[], None]) -> None:
        self.offer, self.tokens = offer, tokens
        self.ready = 0
        self.held = True
        self._idle_limit, self._on_end = idle_limit, on_end
        self._expiry: asyncio.TimerHandle | None = None
        self._changed = asyncio.Event()

    def advance(self, ready: int) -> None:
        self.ready = ready
        self._changed.set()
        self.renew()

    def renew(self) -> None:
        """The idle limit runs only once the prompt is computed: until then the delay is ours."""
        if self._expiry:
            self._expiry.cancel()
        if self.held and self.ready == self.tokens:
            self._expiry = asyncio.get_running_loop().call_later(self._idle_limit, self.end)

    def end(self) -> None:
        if self.held:
            self.held = False
            self.renew()
            self._changed.set()
            self._on_end()

    async def wait_for_change(self) -> None:
        """Also returns in good time for a sign of life."""
        with suppress(TimeoutError):
            await within(self._idle_limit / 4, self._changed.wait())
        self._changed.clear()
