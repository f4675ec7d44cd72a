"""All that is settled about a group before any of its ranks starts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model_config import ModelConfig
from kvbaton.common.settings import WorkerSettings
from kvbaton.engine.devices.hardware import Kind, Node
from kvbaton.engine.devices.placement import RankPlacement, choose_kind, place
from kvbaton.engine.devices.runtimes import runtime_problem
from kvbaton.engine.planning.sizing import Sizes, plan_sizes
from kvbaton.engine.sharding import Layout

UNKNOWN_MEMORY = 1 << 50  # until the device is open


@dataclass(frozen=True)
class GroupPlan:
    kind: Kind
    placements: list[RankPlacement]
    sizes: Sizes  # by the memory that local files show

    def check_runtime(self) -> None:
        if problem := runtime_problem(self.kind, self.placements[0].device is not None):
            raise KvbatonError(problem)

    def sizes_within(self, free: int | None, config: ModelConfig, settings: WorkerSettings) -> Sizes:
        """Once the devices are open, and have said how much memory each has free."""
        if free is None:
            return self.sizes
        allowed = settings.memory // len(self.placements) if settings.memory else free
        return plan_sizes(config, settings, min(free, allowed), self.kind)


def plan_group(config: ModelConfig, settings: WorkerSettings, nodes: Sequence[Node]) -> GroupPlan:
    kind, threads = choose_kind(settings.device, nodes), settings.threads
    if kind != "cpu" and settings.quantization != "none":
        raise KvbatonError(
            f"--quantization int8 is for CPUs, not {kind}. Leave it out, or pass --device cpu."
        )
    if threads is None and settings.ray_address:
        threads = max(int(settings.ray_share * sum((n.resources or {}).get("CPU", 0) for n in nodes)), 1)
    placements = place(nodes, Layout(settings.tp, settings.pp), kind, threads)
    on_host = Counter(seat.node.hardware.host_id for seat in placements)

    def memory(seat: RankPlacement) -> int:
        hardware = seat.node.hardware
        if settings.memory:
            return settings.memory // len(placements)
        if seat.device and hardware.accelerators:
            return hardware.accelerators.memory or UNKNOWN_MEMORY
        share = 1 / on_host[hardware.host_id]
        if seat.node.resources is not None:  # the host's other cores are other groups'
            share = min(share, seat.share.threads / hardware.cpu.threads)
        return int(hardware.cpu.memory * share)

    sizes = plan_sizes(
        config, settings, min(map(memory, placements)), kind if placements[0].device else "cpu"
    )
    return GroupPlan(kind, placements, sizes)
