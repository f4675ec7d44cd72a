"""A plan as JSON, with the `serve` command for each layout."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from kvbaton.common.settings import ServeSettings
from kvbaton.engine.devices import host
from kvbaton.engine.devices.detect import this_host
from kvbaton.planner.pruning import DEVICES_PER_HOST
from kvbaton.planner.scenario import Scenario
from kvbaton.planner.search import Prediction

VERSION = 1


def plan_json(scenario: Scenario, predictions: Sequence[Prediction]) -> dict[str, Any]:
    platform = scenario.platform
    return {
        "version": VERSION,
        "model": scenario.settings.model,
        "costs": {
            "source": platform.source,
            "hardware": platform.description,
            "kv_bandwidth": platform.kv_bandwidth,
        },
        "device": platform.kind,
        "budget": scenario.budget,
        "workload": {
            "rate": scenario.rate,
            "prompt_tokens": scenario.mean.prompt,
            "output_tokens": scenario.mean.output,
        },
        "targets": asdict(scenario.targets),
        "layouts": [_layout_json(scenario, each) for each in predictions],
    }


def _layout_json(scenario: Scenario, p: Prediction) -> dict[str, Any]:
    pools = {}
    for role, pool in p.layout.pools.items():
        size = p.capacity.groups[role].size
        pools[role] = {
            "groups": pool.groups,
            **asdict(pool.each),
            "weight_bytes": size.weights,
            "kv_pool_bytes": size.block * size.sizes.num_blocks,
            "peak_kv_bytes": size.block * p.peak_kv_blocks.get(role, 0),
        }
    if scenario.on_cpus:
        kv_bytes = sum(pool["groups"] * pool["peak_kv_bytes"] for pool in pools.values())
        memory = pools["decode"]["weight_bytes"] + kv_bytes
    else:
        memory = max(pool["weight_bytes"] + pool["peak_kv_bytes"] for pool in pools.values())
    return {
        "layout": str(p.layout),
        "goodput": p.goodput,
        "limit": str(p.limit),
        "rate": p.rate,
        **{name: {f"p{k}": seconds for k, seconds in each.items()} for name, each in p.latencies.items()},
        "lone_step": p.capacity.groups["decode"].lone_step,
        "memory_bytes": memory,
        "pools": pools,
        "meshes": p.routers.meshes,
        "routers": p.routers.per_mesh,
        "command": _serve_command(scenario, p),
        "trials": [{"rate": rate, "attainment": share} for rate, share in p.attainment],
    }


def _serve_command(scenario: Scenario, p: Prediction) -> str:
    """For one of the meshes, if there must be several. Groups that do not divide among them are left out."""
    flags: dict[str, object] = {"prefill": 0}
    ranks = 0
    for role, pool in p.layout.pools.items():
        flags[role] = groups = pool.groups // p.routers.meshes or int(role == "decode")
        ranks += groups * pool.each.ranks
        flags |= {f"{role}_{name}": size for name, size in asdict(pool.each).items() if size > 1}
    if p.routers.per_mesh > 1:
        flags["routers"] = p.routers.per_mesh
    if scenario.platform.source == "host" and scenario.on_cpus and scenario.budget < scenario.platform.count:
        flags["cores"] = host.format_ranges(this_host().hardware.cpu.cores[: scenario.budget])
    if not scenario.on_cpus and ranks > DEVICES_PER_HOST:
        flags["ray_address"] = "auto"
    given = scenario.settings.model_dump(exclude={"model"}).items()
    flags |= {name: value for name, value in given if value != ServeSettings.model_fields[name].default}
    words = (word for name, value in flags.items() for word in (f"--{name.replace('_', '-')}", str(value)))
    return shlex.join(["kvbaton", "serve", scenario.settings.model, *words])
