"""What detection finds on a host."""

from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["cpu", "cuda", "xla", "npu"]

NOUNS: dict[Kind, str] = {"cpu": "CPU", "cuda": "GPU", "xla": "chip", "npu": "NPU"}
RAY_RESOURCES: dict[Kind, str] = {"cpu": "CPU", "cuda": "GPU", "xla": "TPU", "npu": "NPU"}


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


@dataclass(frozen=True)
class Cpu:
    model: str
    instruction_sets: tuple[str, ...]
    cores: tuple[int, ...]  # one hardware thread of each, NUMA node by NUMA node
    numa_nodes: int
    threads: int  # worth running, within a cgroup's quota
    memory: int  # bytes still free, within a cgroup's limit


@dataclass(frozen=True)
class Device:
    name: str  # what the visible-device variable calls it
    id: str  # the same to every process on its host


@dataclass(frozen=True)
class TpuSlice:
    """What a host knows of its slice. PCI gives the generation alone; the rest is from its variables."""

    generation: str
    megacore: bool
    type: str | None = None  # such as v5p-16
    hosts: int | None = None
    name: str | None = None
    worker_id: int | None = None
    topology: str | None = None


@dataclass(frozen=True)
class Accelerators:
    kind: Kind
    model: str
    on_pci: int
    device_nodes: int
    devices: tuple[Device, ...]  # usable: each has its node, and is visible
    memory: int | None = None  # bytes on each, where local files say
    problems: tuple[str, ...] = ()
    tpu: TpuSlice | None = None


@dataclass(frozen=True)
class Hardware:
    host_id: str
    hostname: str
    cpu: Cpu
    accelerators: Accelerators | None = None
    xla_on_cpu: bool = False  # PJRT_DEVICE asks for XLA's CPU device

    @property
    def kind(self) -> Kind:
        """Broken accelerators count, and those that a variable hides do not."""
        found = self.accelerators
        return found.kind if found and (found.devices or found.problems) else "cpu"

    def devices(self, kind: Kind) -> tuple[Device, ...]:
        found = self.accelerators
        return found.devices if found and found.kind == kind else ()


@dataclass(frozen=True)
class Node:
    """A place that can run ranks: this host, or a Ray node. A host may have joined Ray more than once."""

    id: str
    address: str
    hardware: Hardware
    resources: dict[str, float] | None = None  # that Ray lists; None without Ray
    free: dict[str, float] = field(default_factory=dict)  # of those, what is not reserved
    taken: frozenset[str] = frozenset()  # ids of its devices that other groups use
    slice_label: str | None = None

    def __str__(self) -> str:
        if self.resources is None:
            return self.hardware.hostname
        return f"node {self.id[:8]} ({self.hardware.hostname}, {self.address})"
