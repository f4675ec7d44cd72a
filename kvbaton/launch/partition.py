"""Divides a host, or a Ray cluster, among a mesh's groups."""

from collections.abc import Hashable

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.model.config import ModelConfig
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.settings import RoleName, ServeSettings, WorkerSettings
from kvbaton.engine.devices import host
from kvbaton.engine.devices.core_shares import divide_cores
from kvbaton.engine.devices.detect import this_host
from kvbaton.engine.devices.hardware import DEVICE_NOUNS, Node, pluralize
from kvbaton.engine.devices.placement import choose_kind, pick_devices
from kvbaton.engine.kernels.capabilities import NATIVE, capabilities_for
from kvbaton.engine.kernels.native.variants import choose_kernels
from kvbaton.engine.planning.draft_model import check_draft_model
from kvbaton.engine.planning.group_plan import check_model_impl, plan_group
from kvbaton.engine.planning.sizing import PROCESS_BYTES, rank_needs
from kvbaton.engine.sharding import Layout
from kvbaton.launch.private_ray import require_ray

FRONTEND_BYTES = 400 << 20  # the router, the gateway, Redis and the launcher

GroupSettingsList = list[tuple[RoleName, WorkerSettings]]


def plan_group_settings(settings: ServeSettings, files: ModelFiles, node: Node) -> GroupSettingsList:
    """Each group's role and settings, with its share of `node`.

    It needs no weights, so groups that do not fit are reported before the download.
    """
    check_draft_model(files, settings.for_role("decode"))
    if settings.on_ray:
        require_ray()
    if settings.ray_address:  # each group inspects the cluster and places its own ranks
        undivided = _undivided_groups(settings, 1 if settings.prefill is None else settings.prefill)
        for _, group in undivided:
            check_model_impl(files.config, Layout.of(group), "cpu")  # only its cluster can tell its device
            Layout.of(group).check(files.config)
        model, ranks = files.repository or str(files.folder), sum(s.tp * s.pp for _, s in undivided)
        return [
            (
                role,
                s.model_copy(
                    update={"model": model, "revision": files.commit, "ray_share": s.tp * s.pp / ranks}
                ),
            )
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

    free = [device.name for device in node.hardware.devices(kind)]
    wanted = sum(count_devices(group) for _, group in undivided)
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
    for role, group in undivided:
        rank_shares = [next(shares) for _ in range(group.tp * group.pp)]
        devices = pick_devices(free, Layout.of(group), kind) if count_devices(group) else []
        if devices is None:
            raise KvbatonError(
                f"Chips {', '.join(free)} are left for a {role} group, which needs {group.tp} in a row "
                f"that start at a multiple of {group.tp}. Lower --tp, or make more chips visible.",
                Code.RESOURCE_EXHAUSTED,
            )
        free = [name for name in free if name not in devices]
        share = {
            "model": str(files.folder),
            "cores": host.format_ranges({core for each in rank_shares for core in each.cores}),
            "threads": sum(each.threads for each in rank_shares),
            "devices": ",".join(devices) or None,
        }
        groups.append((role, group.model_copy(update=share)))
    return _divide_memory(groups, files.config, node, memory_for_groups(settings, node))


def _divide_memory(
    groups: GroupSettingsList, config: ModelConfig, node: Node, memory: int
) -> GroupSettingsList:
    """The groups on CPUs get equal parts of what the processes and the weights leave, for their KV."""
    copies = [{} if group.devices else weight_copies(group, config, node) for _, group in groups]
    memory -= sum(group.tp * group.pp for _, group in groups) * PROCESS_BYTES
    weights = sum({key: size for each in copies for key, size in each.items()}.values())
    for_kv = (memory - weights) // max(sum(map(bool, copies)), 1)
    # An update runs a group with the new weights beside an old one. If those fit at all, KV leaves them room.
    all_unshared = sum(size for each in copies for size in each.values())
    if all_unshared > weights and memory > 2 * weights and not any(group.kv_blocks for _, group in groups):
        for_kv = min(
            for_kv,
            int((memory - 2 * weights) / (groups[0][1].kv_memory_fraction or NATIVE.kv_memory_fraction)),
        )

    def sized(group: WorkerSettings, own: dict[Hashable, int]) -> WorkerSettings:
        # A group divides its memory equally among its ranks, of which only one has the draft model.
        ranks = rank_needs(config, group)
        for_equal_parts = (len(ranks) - 1) * sum(sum(rank.weights[1:]) for rank in ranks)
        total = max(for_kv + len(ranks) * PROCESS_BYTES + sum(own.values()) + for_equal_parts, 1)
        return group.model_copy(update={"memory": total if own else None})

    return [(role, sized(group, own)) for (role, group), own in zip(groups, copies, strict=True)]


def shares_host(group: WorkerSettings, node: Node) -> bool:
    """Whether its ranks share their weights and cores with the host's other groups."""
    if (kind := choose_kind(group.device, [node])) == "cpu":
        choose_kernels(group.kernels)  # which refuses a wrong --kernels before any group starts
    return capabilities_for(kind, group).shares_host


def weight_copies(group: WorkerSettings, config: ModelConfig, node: Node) -> dict[Hashable, int]:
    """The bytes of each rank's weights. Ranks of other groups have the same key if they share that copy."""
    shares = divide_cores(host.parse_cores(group.cores or ""), group.threads or 1, group.tp * group.pp)
    owner = Layout.of(group) if shares_host(group, node) else object()
    return {
        (owner, rank, model, host.numa_nodes_of(shares[rank].cores)): size
        for rank, needs in enumerate(rank_needs(config, group))
        for model, size in enumerate(needs.weights)
    }


def memory_for_groups(settings: ServeSettings, node: Node) -> int:
    return settings.memory or node.hardware.cpu.memory - FRONTEND_BYTES


def _undivided_groups(settings: ServeSettings, prefill: int) -> GroupSettingsList:
    """Each group's role and its pool's settings, without any cores, devices or memory assigned."""
    roles: list[RoleName] = ["prefill"] * prefill
    roles += ["decode"] * settings.decode
    pools = {role: WorkerSettings.without_env(**settings.pool_settings(role)) for role in set(roles)}
    return [(role, pools[role]) for role in roles]
