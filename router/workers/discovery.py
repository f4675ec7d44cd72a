"""Finds the mesh's worker groups and its other routers, through Redis and through `kvbaton serve`."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from kvbaton.common.errors import KvbatonError
from kvbaton.common.store import RedisStore
from kvbaton.protos.v1.launcher_pb2 import MeshState
from kvbaton.protos.v1.router_pb2 import RouterStatus
from kvbaton.router.workers.connector import Endpoint, WorkerConnector, endpoints_at
from kvbaton.router.workers.launcher_client import LauncherClient
from kvbaton.router.workers.mesh_boundary import MeshBoundary
from kvbaton.router.workers.peers import PeerRouters

POLL_SECONDS = 0.5


class Discovery:
    """While Redis is unreachable its last lists are kept, so a group that comes back is still found."""

    def __init__(
        self,
        connector: WorkerConnector,
        peers: PeerRouters,
        boundary: MeshBoundary,
        store: RedisStore | None,
        launcher: LauncherClient | None,
        on_launcher_state: Callable[[MeshState], None],
    ) -> None:
        self._peers, self._boundary, self._on_launcher_state = peers, boundary, on_launcher_state
        self._connector, self._store, self._launcher = connector, store, launcher

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            if self._store:
                tasks.create_task(self._poll_redis(self._store))
            if self._launcher:
                async for state in self._launcher.watch():
                    self._connector.set_endpoints("launcher", endpoints_at(state.prefill, state.decode))
                    self._on_launcher_state(state)

    async def refresh_routers(self) -> list[RouterStatus]:
        """Returns all that are registered, of any mesh."""
        routers = await self._store.routers() if self._store else []
        self._peers.set_registered(self._boundary.own_routers(routers))
        return routers

    async def _poll_redis(self, store: RedisStore) -> None:
        while True:
            with suppress(KvbatonError):
                groups = self._boundary.own_groups(await store.groups(), await self.refresh_routers())
                self._connector.set_endpoints("redis", {Endpoint(g.role, g.address) for g in groups})
            await asyncio.sleep(POLL_SECONDS)
