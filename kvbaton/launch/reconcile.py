"""Decides which group to start or drain next, to get from the running groups to the wanted ones.

These are pure functions. Scaling and rolling updates follow the same rules: where there is capacity, a new
group starts before an old one is drained, and the last working decode group is never drained.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.settings import RoleName, WorkerSettings
from kvbaton.engine.devices.hardware import DeviceKind
from kvbaton.engine.devices.placement import pick_devices
from kvbaton.engine.sharding import Layout


@dataclass(frozen=True)
class GroupSpec:
    """A group's settings, and the resources that the launcher counts for it."""

    number: int
    role: RoleName
    weights_version: int  # incremented by each `kvbaton update`
    settings: WorkerSettings
    ray_share: float = 0  # its fraction of a Ray cluster's CPUs
    weights: Mapping[Hashable, int] = field(default_factory=dict)  # bytes, by a key for each copy on the host
    empty_bytes: int = 0  # the rest of the host memory that it uses when it starts
    full_bytes: int = 0  # the same, once its KV pool has filled
    core_shares: tuple[tuple[int, ...], ...] = ()  # each rank's own cores, as indices into the core table
    lends: bool = False  # it lends and borrows cores through that table
    down: bool = False  # it has crashed, and its restart is not ready yet

    @property
    def devices(self) -> list[str]:
        return self.settings.devices.split(",") if self.settings.devices else []

    @property
    def fixed_config(self) -> object:
        """What a running group cannot change. For a group on accelerators, its cores do not matter.

        A group that lends can be given any others on the NUMA nodes that have its weights.
        """
        cores = set(self.weights) if self.lends else (self.settings.cores, self.settings.threads)
        return self.role, self.weights_version, self.ray_share, len(self.devices) or cores

    def with_cores_of(self, planned: "GroupSpec") -> "GroupSpec":
        cores = {"cores": planned.settings.cores, "threads": planned.settings.threads}
        return replace(self, core_shares=planned.core_shares, settings=self.settings.model_copy(update=cores))


@dataclass(frozen=True)
class Capacity:
    """The resources that all the groups share."""

    memory: int
    devices: Sequence[str]
    ranks: float = float("inf")  # finite once a Ray cluster has turned out to be full
    kind: DeviceKind = "cpu"  # of the devices

    def fit(self, spec: GroupSpec, running: Sequence[GroupSpec]) -> GroupSpec | None:
        """Returns `spec` with free devices assigned, or None if it does not fit beside the running groups."""
        free = [name for name in self.devices if not any(name in other.devices for other in running)]
        layout = Layout.of(spec.settings)
        devices = pick_devices(free, layout, self.kind) if spec.devices else []
        fits = (
            devices is not None
            and total_bytes([spec, *running]) - spec.full_bytes + spec.empty_bytes <= self.memory
            and spec.ray_share + sum(other.ray_share for other in running) < 1.001
            and count_ranks([spec, *running]) <= self.ranks
        )
        assigned = {"devices": ",".join(devices or []) or None}
        return replace(spec, settings=spec.settings.model_copy(update=assigned)) if fits else None


@dataclass(frozen=True)
class Action:
    spec: GroupSpec
    is_start: bool  # False drains the group


def count_ranks(specs: Sequence[GroupSpec]) -> int:
    return sum(spec.settings.tp * spec.settings.pp for spec in specs)


def total_bytes(specs: Sequence[GroupSpec]) -> int:
    copies = {(spec.weights_version, key): size for spec in specs for key, size in spec.weights.items()}
    return sum(copies.values()) + sum(spec.full_bytes for spec in specs)


def reuse_running_groups(
    planned: Sequence[GroupSpec], running: Sequence[GroupSpec], capacity: Capacity
) -> list[GroupSpec]:
    """Returns `planned`, with each spec replaced by a running group of the same fixed config, if any.

    A running group's memory was sized for the previous number of groups. If keeping them all would exceed the
    capacity, only those that are within their new share of memory are kept.
    """
    for only_within_share in (False, True):
        unused, wanted = sorted(running, key=lambda spec: spec.down), []
        for spec in planned:
            matching = [s for s in unused if s.fixed_config == spec.fixed_config]
            kept = next(
                (s for s in matching if not only_within_share or s.full_bytes <= spec.full_bytes), spec
            )
            wanted.append(kept.with_cores_of(spec) if kept.lends else kept)
            unused = [s for s in unused if s is not kept]
        if total_bytes(wanted) <= capacity.memory:
            break
    return wanted


def next_action(
    running: Sequence[GroupSpec], wanted: Sequence[GroupSpec], capacity: Capacity, force_start: bool = False
) -> Action | None:
    """The next action, or None once the running groups are the wanted ones. Raises if it cannot proceed.

    With `force_start`, a group that does not seem to fit is started anyway when no other action is possible.
    """
    wanted_numbers, running_numbers = {spec.number for spec in wanted}, {spec.number for spec in running}
    surplus = [spec for spec in running if spec.number not in wanted_numbers]
    extra = {role: _count(running, role) - _count(wanted, role) for role in ("prefill", "decode")}
    # A pool has at most one group more than is wanted. Decode starts first, since it can serve alone.
    startable = [spec for spec in wanted if spec.number not in running_numbers and extra[spec.role] <= 0]
    to_start = min(startable, key=lambda spec: spec.role != "decode", default=None)
    if to_start and (fitted := capacity.fit(to_start, running)):
        return Action(fitted, is_start=True)

    def drain_order(spec: GroupSpec) -> tuple[bool, bool, int, bool]:
        """Crashed groups go first. Next are those whose replacement has started, which keeps the two pools in
        step. Otherwise a prefill group is drained to free capacity."""
        replaced = extra[spec.role] > 0
        return not spec.down, not replaced, -_count(surplus, spec.role) * replaced, spec.role != "prefill"

    working = _count([spec for spec in running if not spec.down], "decode")
    if drainable := [spec for spec in surplus if spec.role == "prefill" or spec.down or working > 1]:
        return Action(min(drainable, key=drain_order), is_start=False)
    if surplus and not to_start:
        raise KvbatonError(
            "No other decode group stays up. See the log of `kvbaton serve`.", Code.UNAVAILABLE
        )
    if to_start and not force_start:
        raise KvbatonError(
            f"There is no room for a new {to_start.role} group beside the last decode group, which cannot "
            "stop without an outage. Restart `kvbaton serve` with the new settings.",
            Code.FAILED_PRECONDITION,
        )
    return Action(to_start, is_start=True) if to_start else None


def dry_run(
    running: Sequence[GroupSpec], wanted: Sequence[GroupSpec], capacity: Capacity, force_start: bool = False
) -> list[Action]:
    """Returns all the actions without carrying any out, so that an impossible change fails up front."""
    actions = []
    while action := next_action(running, wanted, capacity, force_start):
        actions.append(action)
        running = [*running, action.spec] if action.is_start else [s for s in running if s != action.spec]
    return actions


def _count(specs: Sequence[GroupSpec], role: str) -> int:
    return sum(spec.role == role for spec in specs)
