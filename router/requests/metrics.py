"""The router's metrics. The names are public."""

import time
from collections import deque

from prometheus_client import Counter, Gauge, Histogram

from kvbaton.common.metrics import SECONDS, new_registry
from kvbaton.common.store import RedisStore
from kvbaton.protos.v1.router_pb2 import RouterStatus, Timings
from kvbaton.router.requests.dispatcher import Flight

PHASES = tuple(Timings.DESCRIPTOR.fields_by_name)
RECENT = 256  # requests


class RouterMetrics:
    def __init__(self, store: RedisStore | None) -> None:
        self.registry = r = new_registry()
        if store:
            reachable = Gauge("kvbaton_redis_reachable", "Whether Redis answered last time", registry=r)
            reachable.set_function(lambda: bool(store.reachable))
        self.running = Gauge("kvbaton_running_requests", "Requests in progress", registry=r)
        self.queued = Gauge("kvbaton_queued_requests", "Of those, with no token yet", registry=r)
        self._recoveries = Counter("kvbaton_recoveries", "Restarts after the loss of a group", registry=r)
        self._resumed = Counter("kvbaton_resumed_requests", "Requests taken over by Resume", registry=r)
        self.groups = Gauge("kvbaton_groups", "Groups in service", ["role"], registry=r)
        self.wanted = Gauge("kvbaton_wanted_groups", "Groups that the load calls for", ["role"], registry=r)
        self.requests = Counter("kvbaton_requests", "Requests by how they ended", ["outcome"], registry=r)
        self._prompt = Counter("kvbaton_prompt_tokens", "Tokens of accepted prompts", registry=r)
        self._cached = Counter("kvbaton_cached_prompt_tokens", "Of those, served from a cache", registry=r)
        self._generated = Counter("kvbaton_generated_tokens", "Tokens of answers", registry=r)
        self._first = Histogram(
            "kvbaton_time_to_first_token_seconds", "From arrival", buckets=SECONDS, registry=r
        )
        self._pace = Histogram(
            "kvbaton_time_per_token_seconds", "A request's mean after its first", buckets=SECONDS, registry=r
        )
        self._phases = Histogram(
            "kvbaton_phase_seconds",
            "Where finished requests' time went",
            ["phase"],
            buckets=SECONDS,
            registry=r,
        )
        self._recent: deque[Timings] = deque(maxlen=RECENT)
        for outcome in ("finished", "cancelled", "disconnected", "failed", "refused"):
            self.requests.labels(outcome)  # or a rate would miss the first of each

    def describe(self, router: RouterStatus) -> None:
        for phase in PHASES if self._recent else ():
            seconds = sorted(getattr(timings, phase) for timings in self._recent)
            setattr(router.median, phase, seconds[len(seconds) // 2])
            setattr(router.p95, phase, seconds[len(seconds) * 95 // 100])

    def ended(self, flight: Flight) -> None:
        answer = flight.answer
        self.requests.labels(answer.outcome).inc()
        self._recoveries.inc(flight.recoveries)
        self._generated.inc(answer.completion_tokens - answer.replayed_tokens)
        if answer.epoch > 1:  # its prompt and its times belong to its first call
            self._resumed.inc()
            return
        self._prompt.inc(len(answer.job.prompt))
        self._cached.inc(answer.cached_tokens)
        if answer.outcome == "finished":
            self._recent.append(timings := answer.clock.timings())
            for phase in PHASES:
                self._phases.labels(phase).observe(getattr(timings, phase))
        if answer.clock.first_token:
            self._first.observe(answer.clock.first_token - answer.clock.arrived)
            if later := max(len(choice.tokens) for choice in answer.choices) - 1:
                self._pace.observe((time.monotonic() - answer.clock.first_token) / later)
