"""The checks of `kvbaton doctor`. cli/doctor.py prints their results."""

import asyncio
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.cache import DTYPE_BYTES
from kvbaton.common.model.config import ModelConfig
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.model.transformers_config import TransformersConfig
from kvbaton.common.settings import Quantization, WorkerSettings
from kvbaton.engine.devices import diagnostics, host
from kvbaton.engine.devices.detect import this_host
from kvbaton.engine.devices.hardware import DeviceKind, Node
from kvbaton.engine.devices.placement import choose_kind, place
from kvbaton.engine.devices.runtimes import runtime_problem
from kvbaton.engine.kernels.capabilities import capabilities_for
from kvbaton.engine.kernels.native.variants import NOT_BUILT, usable_variants
from kvbaton.engine.planning.group_plan import plan_group
from kvbaton.engine.planning.pool_room import PoolRoom
from kvbaton.engine.planning.sizing import RankNeeds, gib, note_on_widening, rank_needs
from kvbaton.engine.sharding import Layout, Shard, shards
from kvbaton.launch.private_ray import require_ray
from kvbaton.launch.private_redis import find_redis


def diagnose(settings: WorkerSettings, root: Path | None) -> dict[str, Any]:
    """Returns the report that `--json` prints. `settings.model` is empty if no model was named."""
    nodes, problems = (
        _inspect_ray_cluster(settings.ray_address, root) if settings.ray_address else ([this_host(root)], [])
    )
    kind, plan, model = choose_kind(settings.device, nodes), None, None
    notes = diagnostics.notes(nodes)
    # With --device cpu, a host's accelerators need not work.
    (notes if settings.device == "cpu" else problems).extend(diagnostics.problems(nodes))
    problems += [NOT_BUILT] * (kind == "cpu" and not usable_variants())
    if not (settings.redis_url or find_redis()):
        notes.append("Redis is not installed here. Install redis-server, or give `serve` a --redis-url.")
    on_device = any(node.hardware.devices(kind) for node in nodes)
    sized_for = kind if on_device else "cpu"  # as XLA's CPU device is
    try:
        config = ModelFiles.of(settings).config if settings.model else None
        model = config and _describe_model(config, settings, kind, sized_for)
        if config and (note := note_on_widening(config, settings, sized_for)):
            notes.append(note)
        if isinstance(config, TransformersConfig):
            notes.append("This model is served through transformers. Start-up checks it with its weights.")
        if nodes and config:
            plan = _plan(config, settings, nodes, kind)
        elif nodes and (settings.device != "auto" or settings.tp * settings.pp > 1):
            place(nodes, Layout.of(settings), kind)
    except KvbatonError as error:
        if not any(error.message in problem for problem in problems):
            problems.append(error.message)
    if not problems and (problem := runtime_problem(kind, on_device)):
        # The files under --root may be a copy from another host, so this host's packages are only a note.
        (notes if root else problems).append(problem)
    return {
        "device": kind,
        "count": diagnostics.usable_count(nodes, kind),
        "problems": problems,
        "notes": notes,
        "nodes": [{"name": str(n), **asdict(n.hardware), "ray_resources": n.resources} for n in nodes],
        "model": model,
        "plan": plan,
    }


def _inspect_ray_cluster(address: str, root: Path | None) -> tuple[list[Node], list[str]]:
    try:
        require_ray()
        from kvbaton.launch import ray_cluster

        with ray_cluster.connected(address):
            found = asyncio.run(ray_cluster.inspect_cluster(root))
            return found.nodes(), found.failures + found.mismatches()
    except KvbatonError as error:
        return [], [error.message]


def _describe_model(
    config: ModelConfig, settings: WorkerSettings, kind: DeviceKind, sized_for: DeviceKind
) -> dict[str, Any]:
    """The bytes that the whole model needs with each --quantization and --kv-dtype that the device has."""
    has = capabilities_for(kind, settings).formats
    quantizations = [each for each in get_args(Quantization) if each in ("none", *has)]
    kv_dtypes = ["auto", "fp8"] if "fp8" in has else ["auto"]

    def needs(**format: str) -> RankNeeds:
        whole = settings.model_copy(update={"tp": 1, "pp": 1, "draft_model": None, **format})
        return rank_needs(config, whole, sized_for)[0]

    return {
        "family": config.family,
        "parameters": config.parameters,
        "stored_as": str(config.stored_format or config.dtype),
        "weight_bytes": {each: needs(quantization=each).weights[0] for each in quantizations},
        "kv_bytes_per_token": {each: needs(kv_dtype=each).block // settings.block_size for each in kv_dtypes},
        "state_bytes": needs().state,
    }


def _plan(
    config: ModelConfig, settings: WorkerSettings, nodes: list[Node], kind: DeviceKind
) -> dict[str, Any]:
    layout = Layout.of(settings)
    group_plan = plan_group(config, settings, nodes)
    ranks = [
        {
            "rank": rank,
            "stage": placement.stage,
            "node": str(placement.node),
            "device": f"{kind} {placement.device.name}"
            if placement.device
            else f"cores {host.format_ranges(placement.share.cores)}",
            "local_rank": placement.local_rank,
            "local_size": placement.local_size,
            "layers": host.format_ranges(shard.layers),
            **_attention_heads(shard),
            "experts": _experts(shard),
            "environment": dict(placement.environment),
        }
        for rank, (placement, shard) in enumerate(
            zip(group_plan.placements, shards(config, layout), strict=True)
        )
    ]
    room = PoolRoom.of(config.cache, group_plan.sizes)
    summary = f"{settings.model} fits at {layout} in {group_plan.sizes.dtype}, with {room}."
    if (longest := group_plan.sizes.max_model_len) > room.tokens:
        summary += f" With its sliding windows, a sequence may have {longest:,}."
    memory_known = all(
        not p.device or (p.node.hardware.accelerators and p.node.hardware.accelerators.memory)
        for p in group_plan.placements
    )
    if not memory_known:
        weights = gib(
            max(shard.parameters for shard in shards(config, layout)) * DTYPE_BYTES[group_plan.sizes.dtype]
        )
        summary = f"{settings.model} has devices enough at {layout}. No local file gives their memory: "
        summary += f"each needs {weights} for {group_plan.sizes.dtype} weights, and more for KV."
    return {
        "summary": summary,
        "kv_tokens": room.tokens if memory_known else None,
        "state_blocks": math.ceil(room.state_blocks),
        "most_sequences": room.most_sequences if memory_known else None,
        "ranks": ranks,
    }


def _experts(shard: Shard) -> str:
    """Those that the rank holds, whole or in part. It is empty if its layers have none."""
    mixture = next((each.mixture for each in shard.layer_specs if each.mixture), None)
    return host.format_ranges(mixture.local_experts(shard.tp) if mixture else ())


def _attention_heads(shard: Shard) -> dict[str, str]:
    """Both are empty if the rank has no attention layer."""
    mixer = next((each.mixer for each in shard.layer_specs if each.mixer.pair_operations), None)
    return {
        "heads": host.format_ranges(mixer.local_heads(shard.tp) if mixer else ()),
        "kv_heads": host.format_ranges(mixer.cache_heads(shard.tp) if mixer else ()),
    }
