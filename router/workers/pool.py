"""The groups of one role, and the few of them that are worth weighing for a request."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice

from kvbaton.router.workers.group import WorkerGroup

WARM, OTHERS = 4, 8  # on a shortlist: groups that have the most of the prompt cached, and any others
LANDMARK = 32  # a block is indexed if its hash's first byte is below this: one in eight

Suits = Callable[[WorkerGroup], bool]


class WorkerPool:
    def __init__(self) -> None:
        self.ready: list[WorkerGroup] = []
        self.contexts: set[int] = set()  # the longest sequence that each can hold
        self.by_fingerprint: dict[str, WorkerGroup] = {}  # one of each kind
        self._block_sizes: set[int] = set()
        self._holders: dict[bytes, set[WorkerGroup]] = {}  # of each landmark

    def refresh(self, groups: Iterable[WorkerGroup]) -> None:
        """Call when one joins, leaves or starts to drain."""
        self.ready = [group for group in groups if group.state == "ready"]
        self.contexts = {group.max_tokens for group in self.ready}
        self.by_fingerprint = {group.fingerprint: group for group in self.ready}
        self._block_sizes = {group.block_size for group in self.ready}

    def index(self, group: WorkerGroup, cached: Iterable[bytes], evicted: Iterable[bytes]) -> None:
        for block in cached:
            if block[0] < LANDMARK:
                self._holders.setdefault(block, set()).add(group)
        for block in evicted:
            if holders := self._holders.get(block):
                holders.discard(group)
                if not holders:
                    del self._holders[block]

    def shortlist(self, suits: Suits, hashes: Callable[[int], Sequence[bytes]]) -> list[WorkerGroup]:
        """Empty only if none suits. `hashes` gives the prompt's, for a block size.

        The best of a few random groups is nearly as idle as the best of all, and its cost does not grow.
        """
        ready = self.ready
        if len(ready) <= WARM + OTHERS:
            return list(filter(suits, ready))
        start = random.randrange(len(ready))
        anywhere = (ready[index] for index in chain(range(start, len(ready)), range(start)))
        warm = [islice(self._warmest(hashes(size), suits), WARM) for size in self._block_sizes]
        return list(dict.fromkeys(chain(*warm, islice(filter(suits, anywhere), OTHERS))))

    def _warmest(self, hashes: Sequence[bytes], suits: Suits) -> Iterator[WorkerGroup]:
        seen: set[WorkerGroup] = set()
        for holders in filter(None, map(self._holders.get, reversed(hashes))):
            for group in holders:
                if group not in seen and group.state == "ready" and suits(group):
                    seen.add(group)
                    yield group
