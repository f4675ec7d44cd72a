"""The router's metrics of requests. The names are public."""

from collections import deque

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from kvbaton.common.metrics import LATENCY_BUCKETS
from kvbaton.common.request_log import PHASES
from kvbaton.protos.v1.router_pb2 import RouterStatus, Timings
from kvbaton.router.requests.key_limits import KeyLimits
from kvbaton.router.requests.request import RouterRequest

RECENT_REQUESTS = 256  # over which the status gives percentiles
OUTCOMES = ("finished", "cancelled", "disconnected", "failed", "refused")


class RequestMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        r = registry
        self.running = Gauge("kvbaton_running_requests", "Requests in progress", registry=r)
        self.queued = Gauge("kvbaton_queued_requests", "Of those, with no token yet", registry=r)
        self._recoveries = Counter("kvbaton_recoveries", "Restarts after the loss of a group", registry=r)
        self._resumed = Counter("kvbaton_resumed_requests", "Requests taken over by Resume", registry=r)
        self._requests = Counter("kvbaton_requests", "Requests by how they ended", ["outcome"], registry=r)
        self._prompt = Counter("kvbaton_prompt_tokens", "Tokens of accepted prompts", registry=r)
        self._cached = Counter("kvbaton_cached_prompt_tokens", "Of those, served from a cache", registry=r)
        self._generated = Counter("kvbaton_generated_tokens", "Tokens of answers", registry=r)
        self._ttft = Histogram(
            "kvbaton_time_to_first_token_seconds", "From arrival", buckets=LATENCY_BUCKETS, registry=r
        )
        self._tpot = Histogram(
            "kvbaton_time_per_token_seconds",
            "A request's mean after its first",
            buckets=LATENCY_BUCKETS,
            registry=r,
        )
        self._phases = Histogram(
            "kvbaton_phase_seconds",
            "Where finished requests' time went",
            ["phase"],
            buckets=LATENCY_BUCKETS,
            registry=r,
        )
        self.queue_refusals = Counter("kvbaton_queue_refusals", "Refusals by a full queue", registry=r)
        self._key_requests = Counter(
            "kvbaton_key_requests", "Requests by API key", ["key", "outcome"], registry=r
        )
        self._key_tokens = Counter("kvbaton_key_tokens", "Tokens by API key", ["key", "kind"], registry=r)
        self._key_running = Gauge("kvbaton_key_running_requests", "Requests in progress", ["key"], registry=r)
        self._recent: deque[Timings] = deque(maxlen=RECENT_REQUESTS)
        for outcome in OUTCOMES:
            self._requests.labels(outcome)  # starts at 0, or Prometheus's rate() would miss the first one

    def add_key(self, limits: KeyLimits) -> None:
        self._key_running.labels(limits.name).set_function(lambda: limits.num_requests)
        for outcome in OUTCOMES:
            self._key_requests.labels(limits.name, outcome)
        for kind in ("prompt", "generated"):
            self._key_tokens.labels(limits.name, kind)

    def fill_percentiles(self, status: RouterStatus) -> None:
        for phase in PHASES if self._recent else ():
            seconds = sorted(getattr(timings, phase) for timings in self._recent)
            setattr(status.median, phase, seconds[len(seconds) // 2])
            setattr(status.p95, phase, seconds[len(seconds) * 95 // 100])

    def on_refused(self, key_name: str) -> None:
        self._key_requests.labels(key_name, "refused").inc()
        self._requests.labels("refused").inc()

    def on_ended(self, request: RouterRequest, key_name: str) -> None:
        self._key_requests.labels(key_name, request.outcome).inc()
        self._requests.labels(request.outcome).inc()
        self._recoveries.inc(request.crashes.recoveries)
        self._generated.inc(generated := request.completion_tokens - request.replayed_tokens)
        self._key_tokens.labels(key_name, "generated").inc(generated)
        if request.epoch > 1:  # its prompt and its times are counted by the router that first had it
            self._resumed.inc()
            return
        self._prompt.inc(len(request.prompt))
        self._key_tokens.labels(key_name, "prompt").inc(len(request.prompt))
        self._cached.inc(request.cached_tokens)
        times = request.times
        if request.outcome == "finished":
            self._recent.append(timings := times.timings())
            for phase in PHASES:
                self._phases.labels(phase).observe(getattr(timings, phase))
        if times.first_token:
            self._ttft.observe(times.first_token - times.arrival)
            if later_tokens := max(len(choice.tokens) for choice in request.choices) - 1:
                self._tpot.observe((times.clock() - times.first_token) / later_tokens)
