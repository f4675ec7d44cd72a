"""The key-value store through which a group's ranks find each other.

Each rank has a copy. A new entry goes to the group's process, which forwards it to every rank. torch's
TCPStore would work too, but it opens one more port, without authentication, and does a DNS lookup for each
client.
"""

import threading
from collections.abc import Callable


class RendezvousStore:
    def __init__(self, broadcast: Callable[[str, bytes], object]) -> None:
        self.set = broadcast
        self._entries: dict[str, bytes] = {}
        self._changed = threading.Condition()

    def receive(self, key: str, value: bytes) -> None:
        with self._changed:
            self._entries[key] = value
            self._changed.notify_all()

    def has(self, key: str) -> bool:
        return key in self._entries

    def get(self, key: str) -> bytes:
        """Blocks until the key is set. It has no timeout, because the group's process has one."""
        with self._changed:
            self._changed.wait_for(lambda: key in self._entries)
            return self._entries[key]
