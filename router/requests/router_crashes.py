"""Tells a request that crashes routers from the requests that merely ran beside it.

A client asks for isolation once its request has lost two routers with no token between. Such requests
start one at a time, so a further crash most likely comes from the one whose turn it was. The client counts
those crashes, and so does Redis, for any other client that resumes the request.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from kvbaton.common.errors import crashes_routers_error
from kvbaton.common.fair_semaphore import FairSemaphore
from kvbaton.common.limits import ISOLATED_TURN_SECONDS, MAX_ISOLATED_CRASHES
from kvbaton.common.watchdog import within
from kvbaton.router.requests.journal import Journal
from kvbaton.router.requests.request import request_key
from kvbaton.router.requests.validation import check_request_id

TAKE_BACK_SECONDS = 1


class Isolation:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._turns = journal, FairSemaphore(1)
        self._holders: set[asyncio.Task[None]] = set()

    async def wait_for_turns(self) -> None:
        """Before a clean exit, once the calls have ended: each takes back the crash that it has counted."""
        if self._holders:
            await asyncio.wait(self._holders, timeout=TAKE_BACK_SECONDS)

    @asynccontextmanager
    async def turn(self, tenant: str, request_id: str) -> AsyncIterator[Callable[[], None]]:
        """Waits for the request's turn. Yields a function that ends it, to be called at its next token."""
        key, ended = request_key(tenant, check_request_id(request_id)), asyncio.Event()
        earlier_crashes: asyncio.Future[int] = asyncio.get_running_loop().create_future()

        async def hold() -> None:
            async with self._turns.hold(tenant):
                if ended.is_set():  # its caller has left
                    return
                # A crash is counted beforehand, and taken back if this router lives to do that.
                count = await self._journal.count_router_crashes(key, 1)
                if not earlier_crashes.cancelled():
                    earlier_crashes.set_result(count - 1)
                with suppress(TimeoutError):
                    await within(ISOLATED_TURN_SECONDS, ended.wait())
                if count:
                    await self._journal.count_router_crashes(key, -1)

        self._holders.add(holder := asyncio.create_task(hold()))
        holder.add_done_callback(self._holders.discard)
        try:
            if await earlier_crashes >= MAX_ISOLATED_CRASHES:
                raise crashes_routers_error()
            yield ended.set
        finally:
            ended.set()
