"""The Launcher service, through which the routers find the groups and pass on an operator's wishes."""

import asyncio
from collections.abc import Awaitable
from dataclasses import replace

from kvbaton.common import rpc
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.limits import MAX_GROUPS
from kvbaton.launch.desired_state import Planner
from kvbaton.launch.pools import Pools
from kvbaton.protos.v1.launcher_pb2 import WatchRequest
from kvbaton.protos.v1.router_pb2 import Rollout, ScaleRequest, UpdateRequest


class Control:
    def __init__(self, pools: Pools, planner: Planner, autoscaled: bool) -> None:
        self._pools, self._planner, self._autoscaled = pools, planner, autoscaled
        self._one_at_a_time = asyncio.Lock()  # each change builds on the goal before it
        self._releases = 0

    async def Scale(self, request: ScaleRequest, context: rpc.Context) -> Rollout:
        sizes = {field.name: size for field, size in request.ListFields()}
        return await self._answer(self._scale_by_hand(sizes), context)

    async def Update(self, request: UpdateRequest, context: rpc.Context) -> Rollout:
        return await self._answer(self._update(request.model), context)

    async def Watch(self, request: WatchRequest, context: rpc.Context) -> None:
        pools = self._pools
        while True:
            await context.write(sent := pools.roster())
            async with pools.roster_changed:
                while pools.roster() == sent:
                    await pools.roster_changed.wait()

    async def scale(self, sizes: dict[str, int]) -> None:
        for role, size in sizes.items():
            if not (fewest := int(role == "decode")) <= size <= MAX_GROUPS:
                raise KvbatonError(f"The {role} pool takes {fewest} to {MAX_GROUPS} groups.", param=role)
        async with self._one_at_a_time:
            goal = self._pools.goal
            prefill, decode = sizes.get("prefill", goal.prefill), sizes.get("decode", goal.decode)
            await self._pools.aim_at(replace(goal, prefill=prefill, decode=decode))

    async def _scale_by_hand(self, sizes: dict[str, int]) -> None:
        if sizes and self._autoscaled:
            message = "--autoscale sizes these pools. Restart `kvbaton serve` without it, or with new bounds."
            raise KvbatonError(message, Code.FAILED_PRECONDITION)
        if sizes:
            await self.scale(sizes)

    async def _update(self, model: str) -> None:
        if not 0 < len(model.encode()) < 1024 or not model.isprintable():
            raise KvbatonError("Name a model on the hub, or a folder.", param="model")
        try:
            files = await asyncio.to_thread(self._planner.successor, model)
        except OSError as error:
            raise KvbatonError(f"The model cannot be read: {error}", param="model") from None
        async with self._one_at_a_time:
            self._releases += 1
            await self._pools.aim_at(replace(self._pools.goal, files=files, release=self._releases))

    async def _answer(self, change: Awaitable[None], context: rpc.Context) -> Rollout:
        try:
            await change
        except KvbatonError as error:
            final = Code.FAILED_PRECONDITION if error.code is Code.RESOURCE_EXHAUSTED else error.code
            await rpc.abort(context, KvbatonError(error.message, final, error.param))  # a retry will not help
        pools, goal = self._pools, self._pools.goal
        return Rollout(
            prefill=goal.prefill or 0,
            decode=goal.decode,
            model=goal.files.repository or str(goal.files.folder),
            done=pools.done,
            problem=pools.problem,
        )
