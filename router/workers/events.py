"""The last things that happened to the mesh's services, for the status and the log."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

from kvbaton.common.errors import KvbatonError
from kvbaton.common.service import log
from kvbaton.common.store import RedisStore
from kvbaton.protos.v1.router_pb2 import MeshEvent

Kind = Literal["loss", "restart", "drain", "resize", "join"]
MAX_LOSSES, MAX_OTHERS = 32, 32  # kept apart, so that a rolling update does not push out a loss
POLL_SECONDS = 0.25
SAVE_SECONDS = 10  # if nothing changes. This refills a Redis that has come back empty.


class EventLog:
    def __init__(self) -> None:
        self._losses: deque[MeshEvent] = deque(maxlen=MAX_LOSSES)
        self._others: deque[MeshEvent] = deque(maxlen=MAX_OTHERS)
        self._started, self._changed = time.time(), False

    def add(self, kind: Kind, id: str, message: str, logged: bool = True) -> None:
        if logged:
            log.log(logging.WARNING if kind == "loss" else logging.INFO, "%s", message)
        self._extend([MeshEvent(time=time.time(), kind=kind, id=id, message=message)])
        self._changed = True

    def recent(self) -> list[MeshEvent]:
        """The oldest first."""
        return sorted([*self._losses, *self._others], key=lambda event: event.time)

    def is_lost(self, id: str) -> bool:
        """Whether its last event is a loss."""
        return [event.kind for event in self.recent() if event.id == id][-1:] == ["loss"]

    async def keep_in(self, store: RedisStore) -> None:
        """Takes over the events from before this router started, and then keeps a copy of all in Redis.

        Every router sees the same things happen, so it does not matter which one's copy is the last.
        """
        inherited, saved_at = False, 0.0
        while True:
            with suppress(KvbatonError):
                if not inherited:
                    self._inherit(await store.read_events())
                    inherited = True
                if self._changed or time.monotonic() > saved_at + SAVE_SECONDS:
                    self._changed, saved_at = False, 0.0  # after a failure, the next turn tries again
                    if events := self.recent():
                        await store.write_events(events)
                    saved_at = time.monotonic()
            await asyncio.sleep(POLL_SECONDS)

    async def watch_redis(self, store: RedisStore) -> None:
        """The store has logged each change already."""
        is_lost = False
        while True:
            if (store.reachable is False) != is_lost:
                if is_lost := not is_lost:
                    self.add("loss", "redis", "Redis became unreachable.", logged=False)
                else:
                    self.add("restart", "redis", "Redis is reachable again.", logged=False)
            await asyncio.sleep(POLL_SECONDS)

    def _inherit(self, stored: Iterable[MeshEvent]) -> None:
        own = self.recent()
        self._losses.clear()
        self._others.clear()
        self._extend([*(event for event in stored if event.time < self._started), *own])

    def _extend(self, events: Iterable[MeshEvent]) -> None:
        for event in events:
            (self._losses if event.kind == "loss" else self._others).append(event)
