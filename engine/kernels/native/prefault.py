"""Makes a KV pool's memory resident ahead of its use, mostly while a core has nothing else to do.

In a virtual machine the host must first back each page, which can take a hundred times as long as zeroing it.
A low priority would not keep that work out of the steps' way: Linux weighs priorities only within a session
or a cgroup, and each service has a session of its own.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable

from kvbaton.engine.devices.host import idle_seconds

PIECE_BYTES = 32 << 20  # touched at a time
WATCH_SECONDS = 0.05  # Linux counts idle time in hundredths


def await_idle_core() -> bool:
    """Watches this thread's cores for a moment. True if one of them did next to nothing."""
    before, started = idle_seconds(), time.monotonic()
    time.sleep(WATCH_SECONDS)
    after, enough = idle_seconds(), 0.75 * (time.monotonic() - started)
    return any(
        after[cpu] - before[cpu] >= enough for cpu in os.sched_getaffinity(0) & before.keys() & after.keys()
    )


class Prefaulter:
    """The pool hands out its lowest free pages first, so the memory in use grows from its start."""

    def __init__(
        self,
        touch: Callable[[int, int], object],
        size: int,
        margin: int,
        reserve: int,
        await_idle: Callable[[], bool] = await_idle_core,
    ) -> None:
        """`touch(start, stop)` makes those bytes resident. It stays `margin` bytes ahead of those in use
        however busy the cores are. In idle time it gets `reserve` ahead, or as far again as has been used."""
        self._touch, self._size, self._await_idle = touch, size, await_idle
        self._margin, self._reserve = margin, reserve
        self._lock = threading.Lock()
        self._used = self._next = 0  # the end of the bytes in use, and the first that may not be resident
        self._has_thread = False

    def use(self, start: int, stop: int) -> None:
        """These bytes are about to be written. It returns at once.

        Anything below them is left to its own writer: a queue of hand-offs may have reserved gigabytes there.
        """
        with self._lock:
            if stop <= self._used:
                return
            self._used, self._next = stop, max(self._next, start)
            if not self._has_thread and self._next < self._goal():
                self._has_thread = True
                threading.Thread(target=_work, args=[weakref.ref(self)], name="prefault", daemon=True).start()

    def advance(self) -> bool:
        """Touches the next piece, if that is urgent or a core is idle. False when nothing is left to do."""
        with self._lock:
            start, is_urgent = self._next, self._next < self._used + self._margin
            if start >= (goal := self._goal()):
                self._has_thread = False
                return False
        if is_urgent or self._await_idle():
            self._touch(start, stop := min(start + PIECE_BYTES, goal))
            with self._lock:
                self._next = max(self._next, stop)
        return True

    def _goal(self) -> int:
        return min(self._used + max(self._reserve, self._used), self._size)


def _work(reference: Callable[[], Prefaulter | None]) -> None:
    """The reference is weak, so that the thread ends with its pool even if no core is ever idle."""
    while (prefaulter := reference()) and prefaulter.advance():
        del prefaulter
