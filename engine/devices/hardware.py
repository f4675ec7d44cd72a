"""The types that describe a host's hardware. `kvbaton doctor --json` prints their fields."""

from dataclasses import dataclass, field
from typing import Literal

DeviceKind = Literal["cpu", "cuda", "xla", "npu"]

DEVICE_NOUNS: dict[DeviceKind, str] = {"cpu": "CPU", "cuda": "GPU", "xla": "chip", "npu": "NPU"}
RAY_RESOURCES: dict[DeviceKind, str] = {"cpu": "CPU", "cuda": "GPU", "xla": "TPU", "npu": "NPU"}


def pluralize(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


@dataclass(frozen=True)
class CpuInfo:
    model: str
    instruction_sets: tuple[str, ...]
    cores: tuple[int, ...]  # one logical CPU for each physical core, sorted by NUMA node
    numa_nodes: int
    threads: int  # how many are worth running: one for each core, capped by the cgroup's CPU quota
    memory: int  # bytes still free, within a cgroup's limit


@dataclass(frozen=True)
class Device:
    name: str  # its name in CUDA_VISIBLE_DEVICES or the equivalent variable
    id: str  # the same in every process on its host, whichever devices are visible


@dataclass(frozen=True)
class TpuSlice:
    """A host's TPU slice. The PCI ids give only the generation; the rest is from TPU_* variables."""

    generation: str
    megacore: bool
    type: str | None = None  # such as v5p-16
    hosts: int | None = None
    name: str | None = None
    worker_id: int | None = None
    topology: str | None = None


@dataclass(frozen=True)
class Accelerators:
    kind: DeviceKind
    model: str
    on_pci: int  # how many are on the PCI bus
    device_nodes: int  # how many have a device node under /dev
    devices: tuple[Device, ...]  # the usable ones: each has a device node and is visible
    memory: int | None = None  # bytes on each device; None if local files do not tell
    problems: tuple[str, ...] = ()
    tpu: TpuSlice | None = None


@dataclass(frozen=True)
class Hardware:
    host_id: str
    hostname: str
    cpu: CpuInfo
    accelerators: Accelerators | None = None
    xla_on_cpu: bool = False  # PJRT_DEVICE asks for XLA's CPU device

    @property
    def kind(self) -> DeviceKind:
        """The kind of device to use. Broken accelerators count, so that their problems are reported.

        Accelerators that are hidden by CUDA_VISIBLE_DEVICES or its equivalent do not count.
        """
        found = self.accelerators
        return found.kind if found and (found.devices or found.problems) else "cpu"

    def devices(self, kind: DeviceKind) -> tuple[Device, ...]:
        found = self.accelerators
        return found.devices if found and found.kind == kind else ()


@dataclass(frozen=True)
class Node:
    """A place that can run ranks: this host, or a Ray node. A host may have joined Ray more than once."""

    id: str
    address: str
    hardware: Hardware
    resources: dict[str, float] | None = None  # the node's total Ray resources; None without Ray
    free: dict[str, float] = field(default_factory=dict)  # the Ray resources that are not reserved
    taken: frozenset[str] = frozenset()  # ids of its devices that other groups use
    slice_label: str | None = None

    def __str__(self) -> str:
        if self.resources is None:
            return self.hardware.hostname
        return f"node {self.id[:8]} ({self.hardware.hostname}, {self.address})"
