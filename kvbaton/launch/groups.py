"""Divides a host, or a Ray cluster, among a mesh's groups."""

from kvbaton.common import host
from kvbaton.common.model_files import ModelFiles
from kvbaton.common.settings import RoleName, ServeSettings, WorkerSettings
from kvbaton.engine.blueprint import draw_up, runnable_kind
from kvbaton.engine.devices.detect import this_host
from kvbaton.engine.devices.shares import divide_cores
from kvbaton.engine.models.sharding import Layout
from kvbaton.engine.sizing import PROCESS_BYTES
from kvbaton.launch.private_ray import require_ray

FRONT_BYTES = 400 << 20  # the router, the gateway, Redis and the launcher


def plan_groups(settings: ServeSettings, files: ModelFiles) -> list[tuple[RoleName, WorkerSettings]]:
    """Each group's settings, with its share of cores and memory; or a refusal, before any download."""
    roles: list[RoleName] = ["prefill"] * settings.prefill
    roles += ["decode"] * settings.decode
    sides = [(role, WorkerSettings.exactly(**settings.side(role))) for role in roles]
    ranks = sum(side.tp * side.pp for _, side in sides)
    if settings.on_ray:
        require_ray()
    if settings.ray_address:  # each group surveys the cluster itself
        for _, side in sides:
            Layout(side.tp, side.pp).check(files.config)
        model = files.repository or str(files.folder)
        return [
            (role, s.model_copy(update={"model": model, "ray_share": s.tp * s.pp / ranks}))
            for role, s in sides
        ]

    node = this_host(cores=settings.cores)
    cpu, groups = node.hardware.cpu, []
    shares = iter(divide_cores(cpu.cores, cpu.threads, ranks))
    # The weights and the KV cost a group the same however it is split; only its processes add up.
    memory = ((settings.memory or cpu.memory - FRONT_BYTES) - ranks * PROCESS_BYTES) // len(sides)
    for role, side in sides:
        own = [next(shares) for _ in range(side.tp * side.pp)]
        share = {
            "model": str(files.folder),
            "cores": host.format_ranges({core for each in own for core in each.cores}),
            "threads": sum(each.threads for each in own),
            "memory": max(memory + len(own) * PROCESS_BYTES, 1),
        }
        group = WorkerSettings.exactly(**side.model_dump() | share)
        draw_up(files.config, group, [node], runnable_kind(group.device, [node])[0])
        groups.append((role, group))
    return groups
