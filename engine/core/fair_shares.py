"""Shares a group's running sequences and KV blocks among tenants, and among each tenant's requests.

A tenant is the holder of an API key. The prompts of a batch count as one request, their parent. Anyone may
use the whole group while nobody else waits. This is max-min fairness: a waiting sequence takes the place of
a running one if its owner would even then hold no more than the other's.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator

from kvbaton.common.limits import MAX_CHOICES
from kvbaton.engine.core.sequence import Sequence
from kvbaton.engine.kv.manager import KvManager

MAX_PASSED = 8  # waiting sequences that are tried and do not fit, after which no later one is tried


class FairShares:
    """What each owner holds now. Call `remove` for each sequence that is preempted while this is in use."""

    def __init__(
        self, running: list[Sequence], waiting: Collection[Sequence], kv: KvManager, max_sequences: int
    ) -> None:
        self._running, self._waiting, self._kv, self._max_sequences = running, waiting, kv, max_sequences
        self._by_tenant: Counter[str] = Counter()
        self._by_parent: Counter[object] = Counter()
        self._choices: defaultdict[str, Counter[object]] = defaultdict(Counter)  # begun, by tenant and parent
        for sequence in running:
            self._add(sequence)
        for sequence in waiting:
            if sequence.num_output:
                self._choices[sequence.request.tenant][sequence.request.parent] += 1

    def without_deferred(
        self, sequences: Iterable[Sequence], blocked: list[Sequence], overdue_before: float
    ) -> Iterator[Sequence]:
        """Leaves out each waiting sequence that must not get blocks now. The caller tries to allocate the
        other waiting ones as it gets them. `blocked` are those known to have a claim and to lack room.

        A sequence may pass one that does not fit, if that one will still fit when all older ones have ended.
        That keeps room for only one. So none may pass a second that is overdue, or they would run singly.
        """
        claims, deferred = [*self.best_claims(), *blocked], set()
        spare_pages, num_passed = self._kv.pool.size, 0
        for sequence in sequences:
            if not sequence.is_waiting:
                yield sequence
            elif num_passed >= MAX_PASSED or spare_pages <= 0 or sequence.request in deferred:
                continue
            elif self._forks_too_many(sequence) or any(self._must_yield_to(c, sequence) for c in claims):
                deferred.add(sequence.request)
            elif self._pages(sequence) > spare_pages:
                spare_pages = 0 if sequence.arrival_time <= overdue_before else spare_pages
            else:
                yield sequence
                if sequence.has_blocks:
                    self._add(sequence)
                    spare_pages -= self._pages(sequence) if num_passed else 0
                else:
                    spare_pages, num_passed = min(spare_pages, self._spare_pages(sequence)), num_passed + 1

    def remove(self, sequence: Sequence) -> None:
        self._add(sequence, -1)

    def goes_before(self, waiting: Sequence, other: Sequence) -> bool:
        """Whether `waiting` has the better claim to a place. `other` may be running or waiting."""
        ours, theirs = waiting.request, other.request
        needed = self._share(waiting) + (self._share(other) if other.has_blocks else 0)
        if ours.tenant != theirs.tenant:
            return self._by_tenant[ours.tenant] + needed <= self._by_tenant[theirs.tenant]
        if waiting.priority != other.priority:
            return waiting.priority < other.priority
        return self._by_parent[ours.parent] + needed <= self._by_parent[theirs.parent]

    def best_claims(self) -> list[Sequence]:
        """For each tenant, the waiting sequence with the best claim to a place."""

        def claim(s: Sequence) -> tuple[float, int]:
            return s.priority, self._by_parent[s.request.parent] + self._share(s)

        one_for_each_request = {sequence.request: sequence for sequence in self._waiting}.values()
        best: dict[str, Sequence] = {}
        for sequence in sorted(one_for_each_request, key=claim):
            if sequence.request.tenant not in best and not self._forks_too_many(sequence):
                best[sequence.request.tenant] = sequence
        return list(best.values())

    def _add(self, sequence: Sequence, sign: int = 1) -> None:
        request, share = sequence.request, sign * self._share(sequence)
        self._by_tenant[request.tenant] += share
        self._by_parent[request.parent] += share
        self._choices[request.tenant][request.parent] += sign * len(sequence.choices)

    def _must_yield_to(self, claim: Sequence, sequence: Sequence) -> bool:
        has_places = len(self._running) + 2 <= self._max_sequences
        both_fit = has_places and self._pages(claim) + self._pages(sequence) <= self._kv.pool.free
        return claim.is_waiting and not both_fit and self.goes_before(claim, sequence)

    def _forks_too_many(self, sequence: Sequence) -> bool:
        """Forks that cannot run still slow every step down. So a tenant may begin only twice as many choices
        as the group can run. A larger request counts only as much as this one, so a small one gets in."""
        if len(sequence.choices) == 1:
            return False
        begun = self._choices[sequence.request.tenant]
        own = begun[sequence.request.parent] + len(sequence.choices)
        in_all = len(sequence.choices) + sum(min(count, own) for count in begun.values())
        return in_all > 2 * max(self._max_sequences, MAX_CHOICES)

    def _spare_pages(self, waiting: Sequence) -> int:
        """What will be left of the pool when it has its blocks and all older sequences have ended."""
        younger = sum(s.tables.num_pages for s in self._running if s.arrival_time > waiting.arrival_time)
        return self._kv.pool.size - younger - self._pages(waiting)

    def _share(self, sequence: Sequence) -> int:
        """The larger of its shares of the group's sequences and of its pages, scaled to a whole number."""
        return max(self._kv.pool.size, self._pages(sequence) * self._max_sequences)

    def _pages(self, sequence: Sequence) -> int:
        return self._kv.most_pages(sequence)
