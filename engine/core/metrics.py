"""A worker group's metrics. The names are public."""

from collections.abc import Iterable

from prometheus_client import Counter, Gauge, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from kvbaton.common.cache_sources import CACHE_SOURCES
from kvbaton.common.metrics import LATENCY_BUCKETS, new_registry
from kvbaton.engine.core.scheduler import Scheduler
from kvbaton.kvtransfer.puller import TRANSPORTS
from kvbaton.protos.v1.types_pb2 import Load

DISK_FAULTS = ("missing", "corrupt", "slow", "error")


class WorkerMetrics:
    def __init__(self, scheduler: Scheduler, hits: Load) -> None:
        self._scheduler, self._hits = scheduler, hits
        self.registry = r = new_registry()
        r.register(self)
        self.requests = Gauge(
            "kvbaton_worker_jobs", "Requests of which the group keeps any state", registry=r
        )
        self.step_seconds = Histogram(
            "kvbaton_step_seconds", "Time of a step", buckets=LATENCY_BUCKETS, registry=r
        )
        self.computed_tokens = Counter("kvbaton_computed_tokens", "Tokens run through the model", registry=r)
        self.sampled_tokens = Counter("kvbaton_sampled_tokens", "Tokens sampled", registry=r)
        self.drafted_tokens = Counter("kvbaton_drafted_tokens", "Draft tokens checked", registry=r)
        self.accepted_tokens = Counter("kvbaton_accepted_tokens", "Draft tokens accepted", registry=r)
        self.cached_tokens = Counter("kvbaton_prefix_hit_tokens", "Prompt tokens found cached", registry=r)
        self.peer_misses = Counter("kvbaton_peer_misses", "Prefix pulls that came to nothing", registry=r)
        self.disk_written_bytes = Counter("kvbaton_disk_written_bytes", "KV written to disk", registry=r)
        self.disk_skipped = Counter("kvbaton_disk_skipped_blocks", "Blocks evicted unwritten", registry=r)
        self.disk_faults = Counter("kvbaton_disk_faults", "Disk tasks that failed", ["fault"], registry=r)
        for fault in DISK_FAULTS:
            self.disk_faults.labels(fault)
        self.pulled_tokens = Counter(
            "kvbaton_kv_pulled_tokens", "Tokens pulled, confirmed or not", registry=r
        )
        self.failed_transfers = Counter("kvbaton_kv_transfers_failed", "Transfers recomputed", registry=r)
        self.received_bytes = Counter("kvbaton_kv_received_bytes", "KV pulled", ["transport"], registry=r)
        for transport in TRANSPORTS:
            self.received_bytes.labels(transport)

    def observe_step(self, seconds: float, rows: int, samples: int, drafted: int, accepted: int) -> None:
        self.step_seconds.observe(seconds)
        self.computed_tokens.inc(rows)
        self.sampled_tokens.inc(samples - (drafted - accepted))
        if drafted:
            self.drafted_tokens.inc(drafted)
            self.accepted_tokens.inc(accepted)

    def collect(self) -> Iterable[Metric]:
        s = self._scheduler
        yield GaugeMetricFamily("kvbaton_kv_blocks", "Blocks in the pool", s.kv.num_blocks)
        yield GaugeMetricFamily(
            "kvbaton_kv_blocks_in_use", "Blocks that sequences hold", s.kv.num_blocks_in_use
        )
        yield GaugeMetricFamily("kvbaton_running_sequences", "Sequences that hold blocks", len(s.running))
        yield GaugeMetricFamily("kvbaton_waiting_sequences", "Sequences that wait for blocks", len(s.waiting))
        yield CounterMetricFamily(
            "kvbaton_preemptions", "Sequences that gave up their blocks", s.num_preemptions
        )
        for unit in ("tokens", "bytes"):
            hits = CounterMetricFamily(
                f"kvbaton_cache_hit_{unit}", "KV not computed again", labels=["source"]
            )
            for source in CACHE_SOURCES:
                hits.add_metric([source], getattr(self._hits, f"{source}_hit_{unit}"))
            yield hits
