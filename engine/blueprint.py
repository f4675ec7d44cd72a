"""All that is settled about a group before any of its ranks starts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model_config import ModelConfig
from kvbaton.common.settings import WorkerSettings
from kvbaton.engine.devices.hardware import Kind, Node
from kvbaton.engine.devices.placement import Seat, choose_kind, place
from kvbaton.engine.models.sharding import Layout
from kvbaton.engine.sizing import Sizes, plan_sizes


@dataclass(frozen=True)
class Blueprint:
    kind: Kind
    seats: list[Seat]
    sizes: Sizes


def draw_up(config: ModelConfig, settings: WorkerSettings, nodes: Sequence[Node], kind: Kind) -> Blueprint:
    threads = settings.threads
    if threads is None and settings.ray_address:
        threads = max(int(settings.ray_share * sum((n.resources or {}).get("CPU", 0) for n in nodes)), 1)
    seats = place(nodes, Layout(settings.tp, settings.pp), kind, threads)
    on_host = Counter(seat.node.hardware.host_id for seat in seats)

    def memory(seat: Seat) -> int:
        hardware = seat.node.hardware
        if settings.memory:
            return settings.memory // len(seats)
        if seat.device and hardware.accelerators and hardware.accelerators.memory:
            return hardware.accelerators.memory
        share = 1 / on_host[hardware.host_id]
        if seat.node.resources is not None and not seat.device:  # the host's other cores are other groups'
            share = min(share, seat.share.threads / hardware.cpu.threads)
        return int(hardware.cpu.memory * share)

    return Blueprint(kind, seats, plan_sizes(config, settings, min(map(memory, seats))))


def runnable_kind(wanted: str, nodes: Sequence[Node]) -> tuple[Kind, str | None]:
    """The kind of device to serve on, and a warning if it is not the one that was found."""
    kind = choose_kind(wanted, nodes)
    if kind == "cpu":
        return kind, None
    lacking = f"this version has kernels for CPUs alone, not for {kind}"
    if wanted != "auto":
        raise KvbatonError(f"--device {wanted} cannot serve: {lacking}. Pass --device cpu.")
    return "cpu", f"The CPU serves: {lacking}."
