"""What the command line can change in a workload."""

from dataclasses import dataclass
from pathlib import Path

from kvbaton.bench.goodput import LatencyTargets
from kvbaton.bench.texts.sets import TextSet
from kvbaton.bench.traffic import Traffic


@dataclass(frozen=True)
class WorkloadOptions:
    """The flags of `kvbaton bench` that configure workloads."""

    input_len: int
    output_len: int
    batch_size: int
    n: int
    num_iters: int
    rate: float
    min_rate: float
    targets: LatencyTargets
    traffic: Traffic
    requests: int
    trace: Path | None
    stretch: float
    texts: TextSet
