"""Divides a host, or a Ray cluster, among a mesh's groups."""

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.model_files import ModelFiles
from kvbaton.common.settings import RoleName, ServeSettings, WorkerSettings
from kvbaton.engine.devices import host
from kvbaton.engine.devices.core_shares import divide_cores
from kvbaton.engine.devices.detect import this_host
from kvbaton.engine.devices.hardware import DEVICE_NOUNS, Node, pluralize
from kvbaton.engine.devices.placement import choose_kind
from kvbaton.engine.planning.group_plan import plan_group
from kvbaton.engine.planning.sizing import PROCESS_BYTES
from kvbaton.engine.sharding import Layout
from kvbaton.launch.private_ray import require_ray

FRONTEND_BYTES = 400 << 20  # the router, the gateway, Redis and the launcher

GroupSettingsList = list[tuple[RoleName, WorkerSettings]]


def plan_group_settings(settings: ServeSettings, files: ModelFiles, node: Node) -> GroupSettingsList:
    """Each group's role and settings, with its share of `node`.

    It needs no weights, so groups that do not fit are reported before the download.
    """
    if settings.on_ray:
        require_ray()
    if settings.ray_address:  # each group inspects the cluster and places its own ranks
        undivided = _undivided_groups(settings, 1 if settings.prefill is None else settings.prefill)
        for _, group in undivided:
            Layout(group.tp, group.pp).check(files.config)
        model, ranks = files.repository or str(files.folder), sum(s.tp * s.pp for _, s in undivided)
        return [
            (role, s.model_copy(update={"model": model, "ray_share": s.tp * s.pp / ranks}))
            for role, s in undivided
        ]
    groups = divide_host(settings, files, node)
    for _, group in groups:
        plan_group(files.config, group, [this_host(cores=group.cores, devices=group.devices)]).check_runtime()
    return groups


def divide_host(settings: ServeSettings, files: ModelFiles, node: Node) -> GroupSettingsList:
    undivided = _undivided_groups(settings, 1 if settings.prefill is None else settings.prefill)
    kind = node.hardware.kind

    def count_devices(group: WorkerSettings) -> int:
        group_plan = (
            plan_group(files.config, group, [node]) if choose_kind(group.device, [node]) != "cpu" else None
        )
        return sum(placement.device is not None for placement in group_plan.placements) if group_plan else 0

    free, wanted = list(node.hardware.devices(kind)), sum(count_devices(group) for _, group in undivided)
    if wanted > len(free) and settings.prefill is None:
        return divide_host(settings.model_copy(update={"prefill": 0}), files, node)
    if wanted > len(free):
        raise KvbatonError(
            f"These {len(undivided)} groups need {pluralize(wanted, DEVICE_NOUNS[kind])}, "
            f"but this host has {len(free)}. "
            "Lower --prefill, --decode, --tp or --pp, or put one pool on the CPU with --prefill-device cpu.",
            Code.RESOURCE_EXHAUSTED,
        )

    cpu, ranks, groups = node.hardware.cpu, sum(group.tp * group.pp for _, group in undivided), []
    shares = iter(divide_cores(cpu.cores, cpu.threads, ranks))
    # Each rank costs PROCESS_BYTES. The rest is divided equally among the groups on CPUs, since a group's
    # weights and KV take the same memory however many ranks it has.
    memory = memory_for_groups(settings, node) - ranks * PROCESS_BYTES
    memory //= max(sum(not count_devices(group) for _, group in undivided), 1)
    for role, group in undivided:
        rank_shares = [next(shares) for _ in range(group.tp * group.pp)]
        devices = [free.pop(0) for _ in range(count_devices(group))]
        share = {
            "model": str(files.folder),
            "cores": host.format_ranges({core for each in rank_shares for core in each.cores}),
            "threads": sum(each.threads for each in rank_shares),
            "devices": ",".join(device.name for device in devices) or None,
            "memory": None if devices else max(memory + len(rank_shares) * PROCESS_BYTES, 1),
        }
        groups.append((role, WorkerSettings.without_env(**group.model_dump() | share)))
    return groups


def memory_for_groups(settings: ServeSettings, node: Node) -> int:
    return settings.memory or node.hardware.cpu.memory - FRONTEND_BYTES


def _undivided_groups(settings: ServeSettings, prefill: int) -> GroupSettingsList:
    """Each group's role and its pool's settings, without any cores, devices or memory assigned."""
    roles: list[RoleName] = ["prefill"] * prefill
    roles += ["decode"] * settings.decode
    return [(role, WorkerSettings.without_env(**settings.pool_settings(role))) for role in roles]
