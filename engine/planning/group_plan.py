"""GroupPlan: a group's device kind, rank placements and sizes, decided before any of its ranks starts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.config import ModelConfig
from kvbaton.common.model.transformers_config import TransformersConfig, lacking
from kvbaton.common.settings import WorkerSettings
from kvbaton.engine.devices.hardware import DeviceKind, Node
from kvbaton.engine.devices.placement import RankPlacement, choose_kind, place
from kvbaton.engine.devices.runtimes import runtime_problem
from kvbaton.engine.kernels.capabilities import CUDA, capabilities_for
from kvbaton.engine.kernels.native.variants import built_variants
from kvbaton.engine.planning.sizing import EngineSizes, plan_sizes
from kvbaton.engine.sharding import Layout
from kvbaton.kvtransfer.nixl import require_nixl

UNKNOWN_MEMORY = 1 << 50  # assumed for a device until its runtime reports the free memory


class DeviceMemory(NamedTuple):
    """Bytes, measured on an opened device."""

    free: int
    step: int  # the most that a step takes, beside the weights and the KV pool


@dataclass(frozen=True)
class GroupPlan:
    kind: DeviceKind
    placements: list[RankPlacement]
    sizes: EngineSizes  # based on the memory that detection found; `sizes_for_free_memory` refines them

    @property
    def sized_for(self) -> DeviceKind:
        return _sized_for(self.kind, self.placements)

    def check_runtime(self) -> None:
        if problem := runtime_problem(self.kind, self.placements[0].device is not None):
            raise KvbatonError(problem)

    def sizes_for_free_memory(
        self, measured: DeviceMemory | None, config: ModelConfig, settings: WorkerSettings
    ) -> EngineSizes:
        """The final sizes, given the worst that any rank has measured. That is None on CPUs."""
        if measured is None:
            return self.sizes
        allowed = settings.memory // len(self.placements) if settings.memory else measured.free
        return plan_sizes(config, settings, min(measured.free, allowed), self.kind, measured.step)


def plan_group(config: ModelConfig, settings: WorkerSettings, nodes: Sequence[Node]) -> GroupPlan:
    kind, threads = choose_kind(settings.device, nodes), settings.threads
    check_model_impl(config, Layout.of(settings), kind)
    _check_formats(settings, kind)
    _check_features(config, settings, kind)
    if settings.kv_transport == "nixl":
        require_nixl()
    if threads is None and settings.ray_address:
        threads = max(int(settings.ray_share * sum((n.resources or {}).get("CPU", 0) for n in nodes)), 1)
    placements = place(nodes, Layout.of(settings), kind, threads)
    ranks_on_host = Counter(placement.node.hardware.host_id for placement in placements)

    def memory(placement: RankPlacement) -> int:
        hardware = placement.node.hardware
        if settings.memory:
            return settings.memory // len(placements)
        if placement.device and hardware.accelerators:
            return hardware.accelerators.memory or UNKNOWN_MEMORY
        share = 1 / ranks_on_host[hardware.host_id]
        if placement.node.resources is not None:  # under Ray, other groups may use the rest of the host
            share = min(share, placement.share.threads / hardware.cpu.threads)
        return int(hardware.cpu.memory * share)

    sizes = plan_sizes(config, settings, min(map(memory, placements)), _sized_for(kind, placements))
    return GroupPlan(kind, placements, sizes)


def check_model_impl(config: ModelConfig, layout: Layout, kind: DeviceKind) -> None:
    """transformers' code runs on one rank, on CPUs."""
    if isinstance(config, TransformersConfig):
        if kind != "cpu":
            raise lacking(f"The {kind} back end", "Pass --device cpu.")
        if layout.ranks > 1:
            raise lacking("--tp" if layout.tp > 1 else "--pp", "Leave it out: one rank uses all its cores.")


def _sized_for(kind: DeviceKind, placements: list[RankPlacement]) -> DeviceKind:
    """XLA's CPU device takes a CPU's memory and cores."""
    return kind if placements[0].device else "cpu"


def _check_features(config: ModelConfig, settings: WorkerSettings, kind: DeviceKind) -> None:
    for feature in capabilities_for(kind, settings).lacks:
        if feature in config.features:
            raise KvbatonError(
                f"This model has {feature}, which the {kind} back end lacks. Pass --device cpu or cuda."
            )


def _check_formats(settings: WorkerSettings, kind: DeviceKind) -> None:
    if kind == "cpu":  # its ranks check, since only they know whether their node has the native kernels
        return
    for flag in settings.quantization_flags + ["--kv-dtype fp8"] * (settings.kv_dtype == "fp8"):
        if not flag.endswith(capabilities_for(kind, settings).formats):
            devices = "CPUs and CUDA" if flag.endswith(CUDA.formats) else "CPUs"
            raise KvbatonError(f"{flag} is for {devices}, not {kind}. Leave it out, or pass --device cpu.")
        if flag.endswith("int4") and not built_variants():  # they round the weights
            raise KvbatonError(f"{flag} needs the native kernels. Leave it out, or build them.")
