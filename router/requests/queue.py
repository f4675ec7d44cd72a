"""Limits the requests that wait for their first token. The actual waiting happens in the groups."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.limits import MAX_CHOICES
from kvbaton.protos.v1.types_pb2 import Sampling
from kvbaton.router.workers.pool import WorkerPool

RESUME_ALLOWANCE = 4  # times each limit, so that there is room for the requests of a dead router
BATCH_ALLOWANCE = 2  # for a batch's later prompts, so that a batch is seldom refused after it has begun


@dataclass(eq=False)
class QueueEntry:
    tenant: str
    batch: str = ""
    choices: int = 1
    priority: int = 0

    @classmethod
    def of(cls, tenant: str, sampling: Sampling) -> "QueueEntry":
        return cls(tenant, sampling.batch_id, min(max(sampling.n, 1), MAX_CHOICES), sampling.priority)

    @property
    def parent(self) -> object:
        """Equal for the prompts of a batch, which count as one request."""
        return self.batch or self


class _Tally:
    """Counts by tenant, and within each tenant by some owner."""

    def __init__(self) -> None:
        self.total = 0
        self._counts: defaultdict[str, Counter[object]] = defaultdict(Counter)

    def add(self, tenant: str, owner: object, count: int) -> None:
        self.total += count
        self._counts[tenant][owner] += count
        if not self._counts[tenant][owner]:
            del self._counts[tenant][owner]

    def of(self, tenant: str, owner: object) -> int:
        return self._counts[tenant][owner]

    def seen_by(self, tenant: str, owner: object) -> int:
        """The total, if each larger owner and each larger tenant were cut down to this one's size."""
        own = self.of(tenant, owner)
        in_tenant = sum(min(count, own) for count in self._counts[tenant].values())
        return sum(min(counts.total(), in_tenant) for counts in self._counts.values())


class QueueLimit:
    """A request is refused only if the queue would be full even with no owner larger than its own. So one
    tenant or batch may fill the queue, and others still get in."""

    def __init__(self, size_per_group: int, decode_pool: WorkerPool, on_refused: Callable[[], None]) -> None:
        self._size_per_group, self._decode_pool, self._on_refused = size_per_group, decode_pool, on_refused
        self._entries: set[QueueEntry] = set()
        self._choices = _Tally()  # by parent
        self._prompts = _Tally()  # by the queue that a group will put them in

    def __len__(self) -> int:
        return len(self._entries)

    @contextmanager
    def enter(self, entry: QueueEntry, resuming: bool = False) -> Iterator[Callable[[], None]]:
        """Raises if the queue is full. Yields a function that leaves the queue early."""

        def leave() -> None:
            if entry in self._entries:
                self._entries.remove(entry)
                self._count(entry, -1)

        self._entries.add(entry)
        self._count(entry, 1)
        try:
            batch_has_begun = self._choices.of(entry.tenant, entry.parent) > entry.choices
            self.check_size(
                entry, RESUME_ALLOWANCE if resuming else BATCH_ALLOWANCE if batch_has_begun else 1
            )
            yield leave
        finally:
            leave()

    def check_size(self, entry: QueueEntry, allowance: int = 1) -> None:
        """Others count by their choices. This request counts by its prompts, so it fits an empty queue."""
        size = allowance * self._size_per_group * max(len(self._decode_pool.ready), 1)
        if self._choices.total > size:
            own_choices = self._choices.of(entry.tenant, entry.parent)
            further_choices = own_choices - own_choices // entry.choices
            if self._choices.seen_by(entry.tenant, entry.parent) - further_choices > size:
                self._on_refused()
                raise KvbatonError("The queue is full. Try again shortly.", Code.RESOURCE_EXHAUSTED)

    def share_ahead_of(self, entry: QueueEntry) -> float:
        """The share of the waiting prompts that fair scheduling will compute before this one is done."""
        return self._prompts.seen_by(entry.tenant, (entry.batch, entry.priority)) / self._prompts.total

    def _count(self, entry: QueueEntry, sign: int) -> None:
        self._choices.add(entry.tenant, entry.parent, sign * entry.choices)
        self._prompts.add(entry.tenant, (entry.batch, entry.priority), sign)
