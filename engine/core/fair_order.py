"""The order in which sequences get blocks and steps, and keep them: weighted fair queueing on two levels.

An owner is a tenant, which holds an API key, or one of a tenant's parents: a request, or a whole batch.
`_fair_order` is the one rule. Prompts differ in length, so for them it goes by each owner's virtual time.
Streams need one token each, so for them it comes down to taking turns.
"""

import math
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Mapping

from kvbaton.engine.core.sequence import Sequence

PROMOTE_EVERY = 8  # allocations to a tenant. After so many, its oldest overdue sequence goes first.


class VirtualTime:
    """Counts the prompt tokens that have been computed for each owner that still has prompts.

    An owner's next prompt starts level with the owner that is furthest ahead. So nobody saves up credit while
    it is idle, or has a debt for what it used while nobody else waited.
    """

    def __init__(self) -> None:
        self._times: dict[Hashable, int] = {}  # by owner
        self._latest: dict[str | None, int] = {}  # among a tenant's parents; under None, among the tenants
        self._allocations: Counter[str] = Counter()  # by tenant, since its last promotion

    def order(self, prompts: list[Sequence], late: Container[Sequence]) -> list[Sequence]:
        """A short prompt passes a long one, until virtual time has advanced by the difference. The `late`
        ones go behind their tenant's others of the same priority, so as not to make those late too."""
        return _fair_order(
            prompts, lambda s: s.num_prompt_tokens_left, lambda s: (s.priority, s in late), self._times
        )

    def enter(self, sequence: Sequence) -> None:
        for among, owner in _owners(sequence):
            self._times.setdefault(owner, self._latest.get(among, 0))

    def advance(self, sequence: Sequence, tokens: int) -> None:
        """Call before the tokens are marked as computed."""
        self.enter(sequence)
        for among, owner in _owners(sequence):
            self._times[owner] += tokens
            self._latest[among] = max(self._latest.get(among, 0), self._times[owner])
            if tokens >= sequence.num_prompt_tokens_left:
                self._times[owner] = self._latest[among]

    def keep_only(self, prompts: Iterable[Sequence]) -> None:
        owners = {owner for sequence in prompts for _, owner in _owners(sequence)}
        self._times = {owner: time for owner, time in self._times.items() if owner in owners}

    def count_allocation(self, sequence: Sequence, prompts: list[Sequence], overdue_before: float) -> None:
        """Keeps a low priority from starving, by promoting one of `prompts` now and then."""
        tenant = sequence.request.tenant
        self._allocations[tenant] += 1
        if self._allocations[tenant] >= PROMOTE_EVERY:
            passed_over = (
                s for s in prompts if s.request.tenant == tenant and s.priority > sequence.priority
            )
            oldest = min(passed_over, key=lambda s: s.arrival_time, default=None)
            if oldest and oldest.arrival_time <= overdue_before:
                oldest.priority, self._allocations[tenant] = -math.inf, 0


def in_turn(streams: list[Sequence]) -> list[Sequence]:
    """Tenants alternate, and so do each tenant's parents."""
    return _fair_order(streams, lambda _: 1, lambda _: (), {})


def keep_order(running: list[Sequence]) -> list[Sequence]:
    """As `in_turn`, but by priority within a tenant. The last is the first to be preempted."""
    return _fair_order(running, lambda _: 1, lambda s: (s.priority,), {})


def fewest_to_serve_an_owner(sequences: list[Sequence]) -> int:
    """So many of them, taken `in_turn`, are sure to include all of some parent's.

    All of a request's choices count. If some have yet to begin or have ended, short steps for the others
    would slow every stream, and still not keep that request on target.
    """
    sizes = Counter[tuple[str, Hashable]]()
    for request, count in Counter(s.request for s in sequences).items():
        sizes[request.tenant, request.parent] += max(count, request.sampling.n)
    parents = Counter(tenant for tenant, _ in sizes)
    return len(parents) * min(parents[tenant] * size for (tenant, _), size in sizes.items())


def _fair_order(
    sequences: list[Sequence],
    tokens: Callable[[Sequence], int],
    priority: Callable[[Sequence], tuple[float, ...]],
    times: Mapping[Hashable, int],
) -> list[Sequence]:
    """A tenant's sequences go by priority, and then by the virtual time at which their parents would finish
    them. The tenants' are merged by the time at which each would start. Equal ones keep their order."""
    clocks, finish, start = dict(times), {}, {}
    for s in sorted(sequences, key=priority):
        finish[s] = clocks[s.request.parent] = clocks.get(s.request.parent, 0) + tokens(s)
    for s in sorted(sequences, key=lambda s: (priority(s), finish[s])):
        start[s] = clocks.get(s.request.tenant, 0)
        clocks[s.request.tenant] = start[s] + tokens(s)
    return sorted(sequences, key=start.__getitem__)


def _owners(sequence: Sequence) -> tuple[tuple[str | None, Hashable], ...]:
    request = sequence.request
    return (None, request.tenant), (request.tenant, request.parent)
