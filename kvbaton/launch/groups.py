"""Divides a host, or a Ray cluster, among a mesh's groups."""

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.model_files import ModelFiles
from kvbaton.common.settings import RoleName, ServeSettings, WorkerSettings
from kvbaton.engine.devices import host
from kvbaton.engine.devices.detect import this_host
from kvbaton.engine.devices.hardware import NOUNS, Node, counted
from kvbaton.engine.devices.placement import choose_kind
from kvbaton.engine.devices.shares import divide_cores
from kvbaton.engine.planning.group_plan import plan_group
from kvbaton.engine.planning.sizing import PROCESS_BYTES
from kvbaton.engine.sharding import Layout
from kvbaton.launch.private_ray import require_ray

FRONT_BYTES = 400 << 20  # the router, the gateway, Redis and the launcher

Groups = list[tuple[RoleName, WorkerSettings]]


def plan_groups(settings: ServeSettings, files: ModelFiles, node: Node) -> Groups:
    """Each group's settings, with its share of `node`; or a refusal, before any download."""
    if settings.on_ray:
        require_ray()
    if settings.ray_address:  # each group surveys the cluster itself
        sides = _sides(settings, 1 if settings.prefill is None else settings.prefill)
        for _, side in sides:
            Layout(side.tp, side.pp).check(files.config)
        model, ranks = files.repository or str(files.folder), sum(s.tp * s.pp for _, s in sides)
        return [
            (role, s.model_copy(update={"model": model, "ray_share": s.tp * s.pp / ranks}))
            for role, s in sides
        ]
    groups = divide_host(settings, files, node)
    for _, group in groups:
        plan_group(files.config, group, [this_host(cores=group.cores, devices=group.devices)]).check_runtime()
    return groups


def divide_host(settings: ServeSettings, files: ModelFiles, node: Node) -> Groups:
    sides = _sides(settings, 1 if settings.prefill is None else settings.prefill)
    kind = node.hardware.kind

    def devices_of(side: WorkerSettings) -> int:
        group_plan = (
            plan_group(files.config, side, [node]) if choose_kind(side.device, [node]) != "cpu" else None
        )
        return sum(seat.device is not None for seat in group_plan.placements) if group_plan else 0

    free, wanted = list(node.hardware.devices(kind)), sum(devices_of(side) for _, side in sides)
    if wanted > len(free) and settings.prefill is None:
        return divide_host(settings.model_copy(update={"prefill": 0}), files, node)
    if wanted > len(free):
        raise KvbatonError(
            f"These {len(sides)} groups need {counted(wanted, NOUNS[kind])}, but this host has {len(free)}. "
            "Lower --prefill, --decode, --tp or --pp, or put one pool on the CPU with --prefill-device cpu.",
            Code.RESOURCE_EXHAUSTED,
        )

    cpu, ranks, groups = node.hardware.cpu, sum(side.tp * side.pp for _, side in sides), []
    shares = iter(divide_cores(cpu.cores, cpu.threads, ranks))
    # The weights and the KV cost a group the same however it is split; only its processes add up.
    memory = memory_for_groups(settings, node) - ranks * PROCESS_BYTES
    memory //= max(sum(not devices_of(side) for _, side in sides), 1)
    for role, side in sides:
        own = [next(shares) for _ in range(side.tp * side.pp)]
        devices = [free.pop(0) for _ in range(devices_of(side))]
        share = {
            "model": str(files.folder),
            "cores": host.format_ranges({core for each in own for core in each.cores}),
            "threads": sum(each.threads for each in own),
            "devices": ",".join(device.name for device in devices) or None,
            "memory": None if devices else max(memory + len(own) * PROCESS_BYTES, 1),
        }
        groups.append((role, WorkerSettings.exactly(**side.model_dump() | share)))
    return groups


def memory_for_groups(settings: ServeSettings, node: Node) -> int:
    return settings.memory or node.hardware.cpu.memory - FRONT_BYTES


def _sides(settings: ServeSettings, prefill: int) -> Groups:
    roles: list[RoleName] = ["prefill"] * prefill
    roles += ["decode"] * settings.decode
    return [(role, WorkerSettings.exactly(**settings.side(role))) for role in roles]
