"""Shares the time for prompts among tenants, and among each tenant's priorities and batches.

The tenant that has lately had the fewest prompt tokens computed goes first. Within a tenant, lower priority
values go first. Each batch then has a queue of its own, and all other requests share one.
"""

import math
from collections import Counter, defaultdict

from kvbaton.engine.core.sequence import Sequence

HALF_LIFE_SECONDS = 2  # of a computed token's weight in its owner's recent usage
PROMOTE_EVERY = 8  # allocations to a tenant. After so many, one of its overdue sequences goes first.


class PromptQueues:
    def __init__(self) -> None:
        self._usage: dict[object, float] = {}  # by tenant, and by (tenant, batch)
        self._decayed_at = 0.0
        self._allocations: Counter[str] = Counter()  # by tenant, since its last promotion

    def count_tokens(self, sequence: Sequence, tokens: int) -> None:
        request = sequence.request
        for owner in (request.tenant, (request.tenant, request.batch)):
            self._usage[owner] = self._usage.get(owner, 0) + tokens

    def count_allocation(self, sequence: Sequence) -> None:
        self._allocations[sequence.request.tenant] += 1

    def split(self, prompts: list[Sequence], now: float, overdue_seconds: float) -> list[list[Sequence]]:
        """The queues, in the order in which to serve them. Each keeps the order of `prompts`."""
        self._decay(now)
        queues = _queues_of(prompts)
        if len(queues) > 1 and self._promote_overdue(queues, now - overdue_seconds):
            queues = _queues_of(prompts)

        def turn(key: tuple[str, float, str]) -> tuple[float, float, float]:
            tenant, priority, batch = key
            num_requests = 1 if batch else len(queues[key])
            return self._usage.get(tenant, 0), priority, self._usage.get((tenant, batch), 0) / num_requests

        return [queues[key] for key in sorted(queues, key=turn)]

    def _promote_overdue(self, queues: dict[tuple[str, float, str], list[Sequence]], before: float) -> bool:
        """Keeps a low priority from starving. Returns whether any sequence's priority has changed."""
        best = {tenant: priority for tenant, priority, _ in sorted(queues, reverse=True)}
        passed_over = [
            min(queue, key=lambda s: s.arrival_time)
            for (tenant, priority, _), queue in queues.items()
            if priority > best[tenant] and self._allocations[tenant] >= PROMOTE_EVERY
        ]
        oldest = min(passed_over, key=lambda s: s.arrival_time, default=None)
        if oldest is None or oldest.arrival_time > before:
            return False
        oldest.priority, self._allocations[oldest.request.tenant] = -math.inf, 0
        return True

    def _decay(self, now: float) -> None:
        if (half_lives := (now - self._decayed_at) / HALF_LIFE_SECONDS) > 0.05:
            factor, self._decayed_at = 0.5**half_lives, now
            self._usage = {owner: tokens * factor for owner, tokens in self._usage.items() if tokens > 1}


def _queues_of(prompts: list[Sequence]) -> dict[tuple[str, float, str], list[Sequence]]:
    queues = defaultdict(list)
    for s in prompts:
        queues[s.request.tenant, s.priority, s.request.batch].append(s)
    return queues
