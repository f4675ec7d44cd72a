"""`python ray_claims.py MODEL ADDRESS KIND TP...` starts a group's rank actors for each TP size.

It prints where they were placed. The devices are fake files, and the actors are never told to load a model.
"""

import asyncio
import json
import sys
from contextlib import AsyncExitStack
from functools import partial

from kvbaton import KvbatonError
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.settings import WorkerSettings
from kvbaton.engine.planning.group_plan import plan_group
from kvbaton.launch import ray_cluster


async def main(model, address, kind, *sizes):
    async with AsyncExitStack() as stack:
        stack.enter_context(ray_cluster.connected(address))
        for tp in sizes:
            settings = WorkerSettings(model=model, tp=tp, device=kind, start_timeout=1)
            plan = partial(plan_group, ModelFiles.open(model).config, settings)
            try:
                group_plan, _ = await stack.enter_async_context(ray_cluster.rank_actors(settings, plan))
                print(
                    json.dumps(
                        [
                            [placement.node.hardware.host_id, placement.device.name]
                            for placement in group_plan.placements
                        ]
                    )
                )
            except KvbatonError as error:
                print(json.dumps(error.message))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
