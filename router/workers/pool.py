"""The groups of one role, and a shortlist of them for each request, so that placement stays quick."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from random import Random

from kvbaton.router.workers.group import WorkerGroup

BY_CACHE, AT_RANDOM = 4, 8  # groups on a shortlist: those with the longest cached prefix, and any others
INDEXED_BELOW = 32  # a block is indexed if its hash's first byte is below this, so one in eight is

GroupFilter = Callable[[WorkerGroup], bool]


class WorkerPool:
    def __init__(self, rng: Random) -> None:
        self.ready: list[WorkerGroup] = []
        self._usable: list[WorkerGroup] = []  # those and the draining ones
        self.max_model_lens: set[int] = set()  # the longest sequence that each ready group can hold
        self.by_fingerprint: dict[str, WorkerGroup] = {}  # one ready group for each fingerprint
        # Each adapter's name and digest. With no ready group, they are the last that were seen.
        self.adapters: dict[str, str] = {}
        self._rng = rng
        self._block_sizes: set[int] = set()
        self._groups_with_block: dict[bytes, dict[WorkerGroup, None]] = {}  # each an ordered set

    def refresh(self, groups: Iterable[WorkerGroup]) -> None:
        """Call when a group joins, leaves or starts to drain."""
        self._usable = [group for group in groups if not group.problem]
        self.ready = [group for group in self._usable if not group.draining]
        self.max_model_lens = {group.max_model_len for group in self.ready}
        self.by_fingerprint = {group.fingerprint: group for group in self.ready}
        if self.ready:
            self.adapters = {name: each for g in self.ready for name, each in g.info.adapters.items()}
        self._block_sizes = {group.block_size for group in self._usable}

    def index(self, group: WorkerGroup, cached: Iterable[bytes], evicted: Iterable[bytes]) -> None:
        for block in cached:
            if block[0] < INDEXED_BELOW:
                self._groups_with_block.setdefault(block, {})[group] = None
        for block in evicted:
            if groups := self._groups_with_block.get(block):
                groups.pop(group, None)
                if not groups:
                    del self._groups_with_block[block]

    def shortlist(self, eligible: GroupFilter, hashes: Callable[[int], Sequence[bytes]]) -> list[WorkerGroup]:
        """Empty only if no group is eligible. `hashes` gives the prompt's block hashes for a block size.

        The least busy of a few random groups is nearly as idle as the least busy of all.
        """
        ready = self.ready
        if len(ready) <= BY_CACHE + AT_RANDOM:
            return list(filter(eligible, ready))
        start = self._rng.randrange(len(ready))
        rotated = (ready[index] for index in chain(range(start, len(ready)), range(start)))
        cached = self._by_cache(lambda group: group.state == "ready" and eligible(group), hashes)
        return list(dict.fromkeys(chain(cached, islice(filter(eligible, rotated), AT_RANDOM))))

    def likely_sources(self, hashes: Callable[[int], Sequence[bytes]]) -> Iterable[WorkerGroup]:
        """Groups that may have the longest cached prefix of a prompt. A draining group still serves its."""
        if len(self._usable) <= BY_CACHE + AT_RANDOM:
            return self._usable
        return self._by_cache(lambda group: not group.problem, hashes)

    def _by_cache(
        self, eligible: GroupFilter, hashes: Callable[[int], Sequence[bytes]]
    ) -> Iterator[WorkerGroup]:
        for size in self._block_sizes:
            yield from islice(self._by_longest_prefix(hashes(size), eligible), BY_CACHE)

    def _by_longest_prefix(self, hashes: Sequence[bytes], eligible: GroupFilter) -> Iterator[WorkerGroup]:
        seen: set[WorkerGroup] = set()
        for groups in filter(None, map(self._groups_with_block.get, reversed(hashes))):
            for group in groups:
                if group not in seen and eligible(group):
                    seen.add(group)
                    yield group
