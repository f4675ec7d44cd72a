"""Each API key's limits at this router, on its requests in progress and on its tokens a minute."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kvbaton.common import limits
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.settings import RoutingSettings
from kvbaton.router.requests.queue import RESUME_ALLOWANCE, QueueEntry

RECENT_BATCHES = 256


class KeyLimits:
    """A limit of 0 means none. They never end a request that has been accepted."""

    def __init__(
        self, name: str, max_requests: int, tokens_per_minute: int, clock: Callable[[], float]
    ) -> None:
        self.name = name
        self._max_requests, self._tokens_per_minute, self._clock = max_requests, tokens_per_minute, clock
        self._in_progress: Counter[object] = Counter()  # prompts, by parent
        self._recent_batches: deque[str] = deque(maxlen=RECENT_BATCHES)
        self._repaid_at = 0.0  # when the tokens used so far will have been paid for, at the allowed rate

    @property
    def num_requests(self) -> int:
        return len(self._in_progress)

    @contextmanager
    def enter(self, entry: QueueEntry, resuming: bool) -> Iterator[None]:
        """Raises if the key is at a limit. A Resume and a batch's later prompts have higher limits, as they
        continue what was accepted before."""
        self._in_progress[entry.parent] += 1
        try:
            is_known_batch = entry.batch in self._recent_batches
            self.check(entry, RESUME_ALLOWANCE if resuming or is_known_batch else 1)
            if entry.batch and not is_known_batch:
                self._recent_batches.append(entry.batch[:128])
            yield
        finally:
            self._in_progress[entry.parent] -= 1
            if not self._in_progress[entry.parent]:
                del self._in_progress[entry.parent]

    def charge(self, tokens: int) -> None:
        if self._tokens_per_minute:
            self._repaid_at = max(self._repaid_at, self._clock()) + 60 * tokens / self._tokens_per_minute

    def check(self, entry: QueueEntry, allowance: int = 1) -> None:
        if self._in_progress[entry.parent] > limits.MAX_PROMPTS:
            raise KvbatonError(f"A batch may have {limits.MAX_PROMPTS} requests.", param="batch_id")
        if self._max_requests and self.num_requests > allowance * self._max_requests:
            message = f"This key may have {self._max_requests} requests in progress. Wait for one to end."
            raise KvbatonError(message, Code.RESOURCE_EXHAUSTED)
        if (seconds := math.ceil(self._repaid_at - self._clock() - 60 * allowance)) > 0:
            message = f"This key may use {self._tokens_per_minute} tokens a minute. Try again in {seconds} s."
            raise KvbatonError(message, Code.RESOURCE_EXHAUSTED, retry_after=seconds)


def limits_by_tenant(settings: RoutingSettings, clock: Callable[[], float]) -> dict[str, KeyLimits]:
    def of_key(values: tuple[int, ...], index: int) -> int:
        return values[index % len(values)] if values else 0  # one value is for every key

    return {
        tenant: KeyLimits(
            name,
            of_key(settings.key_max_requests, index),
            of_key(settings.key_tokens_per_minute, index),
            clock,
        )
        for index, (tenant, name) in enumerate(settings.key_names())
    }
