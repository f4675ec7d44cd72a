"""Keeps long work on an event loop from pausing the streams that the loop also serves."""

import asyncio
from weakref import WeakKeyDictionary

GAP_SECONDS = 0.001
_locks: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()


async def take_turn() -> None:
    """Await it before each piece of such work. It is also where a cancellation stops the work.

    However many tasks have pieces to do, the loop is free for GAP_SECONDS before each piece.
    """
    async with _locks.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
        await asyncio.sleep(GAP_SECONDS)
