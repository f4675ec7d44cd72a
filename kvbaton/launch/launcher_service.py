"""The Launcher gRPC service. Routers watch it for group addresses, and forward Scale and Update to it."""

import asyncio
from collections.abc import Awaitable
from dataclasses import replace

from kvbaton.common import rpc
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.limits import MAX_GROUPS
from kvbaton.launch.desired_state import GroupSpecBuilder
from kvbaton.launch.pool_manager import PoolManager
from kvbaton.protos.v1.launcher_pb2 import WatchRequest
from kvbaton.protos.v1.router_pb2 import Rollout, ScaleRequest, UpdateRequest


class LauncherService:
    def __init__(self, pools: PoolManager, spec_builder: GroupSpecBuilder, autoscaled: bool) -> None:
        self._pools, self._spec_builder, self._autoscaled = pools, spec_builder, autoscaled
        self._lock = asyncio.Lock()  # each change is derived from the previous desired state
        self._weights_version = 0

    async def Scale(self, request: ScaleRequest, context: rpc.Context) -> Rollout:
        sizes = {field.name: size for field, size in request.ListFields()}
        return await self._apply_and_reply(self._scale_manually(sizes), context)

    async def Update(self, request: UpdateRequest, context: rpc.Context) -> Rollout:
        return await self._apply_and_reply(self._update(request.model, request.revision or None), context)

    async def Watch(self, request: WatchRequest, context: rpc.Context) -> None:
        pools = self._pools
        while True:
            await context.write(sent := pools.state())
            async with pools.state_changed:
                while pools.state() == sent:
                    await pools.state_changed.wait()

    async def scale(self, sizes: dict[str, int]) -> None:
        for role, size in sizes.items():
            if not (minimum := int(role == "decode")) <= size <= MAX_GROUPS:
                raise KvbatonError(f"The {role} pool takes {minimum} to {MAX_GROUPS} groups.", param=role)
        async with self._lock:
            desired = replace(self._pools.desired, previous_version=None)
            prefill, decode = sizes.get("prefill", desired.prefill), sizes.get("decode", desired.decode)
            await self._pools.set_desired(replace(desired, prefill=prefill, decode=decode))

    async def _scale_manually(self, sizes: dict[str, int]) -> None:
        if sizes and self._autoscaled:
            message = "--autoscale sizes these pools. Restart `kvbaton serve` without it, or with new bounds."
            raise KvbatonError(message, Code.FAILED_PRECONDITION)
        if sizes:
            await self.scale(sizes)

    async def _update(self, model: str, revision: str | None) -> None:
        if not 0 < len(model.encode()) < 1024 or not model.isprintable():
            raise KvbatonError("Name a model on the hub, or a folder.", param="model")
        try:
            pinned = await asyncio.to_thread(self._spec_builder.open_update, model, revision)
        except OSError as error:
            raise KvbatonError(f"The model cannot be read: {error}", param="model") from None
        async with self._lock:
            desired = replace(self._pools.desired, previous_version=self._pools.reached.weights_version)
            if not pinned.has_same_files_as(desired.model):
                self._weights_version += 1
                desired = replace(desired, model=pinned, weights_version=self._weights_version)
            await self._pools.set_desired(desired)

    async def _apply_and_reply(self, change: Awaitable[None], context: rpc.Context) -> Rollout:
        try:
            await change
        except KvbatonError as error:
            # RESOURCE_EXHAUSTED would tell a client to retry, which cannot help here.
            code = Code.FAILED_PRECONDITION if error.code is Code.RESOURCE_EXHAUSTED else error.code
            await rpc.abort(context, KvbatonError(error.message, code, error.param))
        pools, desired = self._pools, self._pools.desired
        return Rollout(
            prefill=desired.prefill or 0,
            decode=desired.decode,
            model=desired.model.name,
            commit=desired.model.source.commit or "",
            unchanged=pools.update_changes_nothing,
            done=pools.done,
            problem=pools.problem,
        )
