"""Simulated hosts, and ordered message pipes between them. channels.py builds gRPC calls on these."""

import asyncio
from collections import deque
from collections.abc import Callable
from random import Random
from typing import Any


class Network:
    def __init__(self, rng: Random, latency: tuple[float, float]) -> None:
        """Each message takes a random time within `latency`, so the messages of different pipes race."""
        self.hosts: dict[str, Host] = {}  # the live ones, by address
        self.after_delivery: Callable[[], None] | None = None  # called after each message, to time a fault
        self._rng, self._latency = rng, latency

    def latency(self) -> float:
        return self._rng.uniform(*self._latency)


class Host:
    """The network's view of one process."""

    def __init__(self, network: Network, address: str) -> None:
        self.network, self.address = network, address
        self.alive = True
        self.paused_until = 0.0
        self.handlers: dict[str, Any] = {}  # gRPC's method handlers, by path
        self.on_exit: dict[Callable[[bool], None], None] = {}  # an ordered set; each ends an open call
        network.hosts[address] = self

    def pause(self, seconds: float) -> None:
        """Holds back every message to or from it. To its peers it is frozen."""
        self.paused_until = max(self.paused_until, asyncio.get_running_loop().time() + seconds)

    def exit(self, crashed: bool) -> None:
        """Breaks its calls. After a crash, what it has sent but is not yet delivered is lost."""
        if self.alive:
            self.alive, self.paused_until = False, 0.0
            del self.network.hosts[self.address]
            for end_call in list(self.on_exit):
                end_call(crashed)


class Pipe:
    """One direction of one call. It delivers in order."""

    def __init__(self, source: Host, target: Host, receive: Callable[[Any], None]) -> None:
        self._source, self._target, self._receive = source, target, receive
        self._in_transit: deque[Any] = deque()
        self._loop = asyncio.get_running_loop()

    def send(self, message: object) -> None:
        self._in_transit.append(message)
        self._loop.call_later(self._source.network.latency(), self._deliver_oldest)

    def lose_messages_in_transit(self) -> None:
        self._in_transit.clear()

    def _deliver_oldest(self) -> None:
        if (resume := max(self._source.paused_until, self._target.paused_until)) > self._loop.time() + 1e-6:
            self._loop.call_at(resume, self._deliver_oldest)
        elif self._in_transit:
            self._receive(self._in_transit.popleft())
            if after_delivery := self._source.network.after_delivery:
                after_delivery()
