"""The notices by which a group's ranks find each other. The group's process passes each on to all.

torch's TCPStore would do, but it is one more port, open to anyone, and it asks DNS about each client.
"""

import threading
from collections.abc import Callable


class RendezvousStore:
    def __init__(self, broadcast: Callable[[str, bytes], object]) -> None:
        self.post = broadcast
        self._notices: dict[str, bytes] = {}
        self._changed = threading.Condition()

    def receive(self, key: str, value: bytes) -> None:
        with self._changed:
            self._notices[key] = value
            self._changed.notify_all()

    def has(self, key: str) -> bool:
        return key in self._notices

    def read(self, key: str) -> bytes:
        """Waits for the notice; the group limits how long."""
        with self._changed:
            self._changed.wait_for(lambda: key in self._notices)
            return self._notices[key]
