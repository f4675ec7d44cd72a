"""A lease keeps blocks until another group has pulled them, or has been silent for too long."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress

from kvbaton.common.watchdog import within
from kvbaton.engine.kv.block_tables import NO_TABLES, BlockTables


class Lease:
    def __init__(
        self, starts: list[int], num_tokens: int, timeout: float, on_end: Callable[[], None]
    ) -> None:
        """It covers each cache part from its start to `num_tokens`."""
        self.id, self.starts, self.num_tokens = secrets.token_bytes(16), starts, num_tokens
        self.tables, self.num_ready = NO_TABLES, 0  # the blocks, and the tokens whose KV they have
        self.held = True
        self._timeout, self._on_end = timeout, on_end
        self._expiry: asyncio.TimerHandle | None = None
        self._changed = asyncio.Event()

    def advance(self, tables: BlockTables, num_ready: int) -> None:
        self.tables, self.num_ready = tables, num_ready
        self._changed.set()
        self.renew()

    def renew(self) -> None:
        """The timeout runs only once the whole prompt is computed. Before that, the puller has to wait."""
        if self._expiry:
            self._expiry.cancel()
        if self.held and self.num_ready == self.num_tokens:
            self._expiry = asyncio.get_running_loop().call_later(self._timeout, self.end)

    def end(self) -> None:
        if self.held:
            self.held = False
            self.renew()
            self._changed.set()
            self._on_end()

    async def wait_for_change(self) -> None:
        """Also returns when it is time to send the puller a heartbeat."""
        with suppress(TimeoutError):
            await within(self._timeout / 4, self._changed.wait())
        self._changed.clear()
