"""`kvbaton serve`: checks what can be checked, then runs the whole mesh on this host."""

import asyncio
import secrets
import signal
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from typing import Any

from kvbaton.client.aio import AsyncClient
from kvbaton.common import rpc
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.model_files import ModelFiles
from kvbaton.common.service import run_until_signalled, set_up_logging
from kvbaton.common.settings import (
    GatewaySettings,
    RouterSettings,
    RoutingSettings,
    ServeSettings,
    ServiceSettings,
    TlsSettings,
)
from kvbaton.common.store import RedisStore
from kvbaton.common.tracing import require_exporter
from kvbaton.launch.autoscaler import GROWTH, autoscale, bounds_of, sizes_of
from kvbaton.launch.child import stop
from kvbaton.launch.control import Control
from kvbaton.launch.desired_state import Goal, Planner
from kvbaton.launch.pools import Pools
from kvbaton.launch.private_ray import private_ray
from kvbaton.launch.private_redis import find_redis, private_redis
from kvbaton.launch.progress import Progress
from kvbaton.launch.reconcile import count_ranks
from kvbaton.launch.supervisor import FROZEN_AFTER, Supervised
from kvbaton.protos.v1.launcher_pb2_grpc import add_LauncherServicer_to_server

JOIN_SECONDS = 30


def serve(settings: ServeSettings) -> None:
    set_up_logging("serve", settings.log_level)
    progress = Progress()
    settings.check_exposure(settings.host, bool(settings.api_key), "--api-key")
    if tls := settings.credentials().tls:
        tls.for_server()
    if settings.otlp_traces_endpoint:
        require_exporter()
    with (
        rpc.bind(settings.host, settings.port, "--port"),
        rpc.bind(settings.host, settings.grpc_port, "--grpc-port"),
    ):
        pass
    files = ModelFiles.open(settings.model)
    progress.model(settings.model, files.config)
    mesh = Mesh(settings, files, progress)  # whatever it refuses is better news before the download
    files.weights()
    run_until_signalled(mesh.run())


class Mesh:
    def __init__(self, settings: ServeSettings, files: ModelFiles, progress: Progress) -> None:
        if not settings.mesh_token and (settings.api_key or settings.admin_key or settings.ray_address):
            token = secrets.token_hex(32)  # or the groups would be a way around the keys
            settings = settings.model_copy(update={"mesh_token": token})
        self._settings, self._files, self._progress = settings, files, progress
        self._common = settings.part(ServiceSettings)
        del self._common["host"]
        self._planner = Planner(settings, files)
        self._slots = self._planner.slots(goal := Goal(settings.prefill, settings.decode, files))
        self._goal = replace(goal, prefill=sum(slot.role == "prefill" for slot in self._slots))
        self._bounds = bounds_of(settings, sizes_of(self._goal))
        self._front: list[Supervised] = []  # the routers and the gateway
        self._routers: list[AsyncClient] = []

    async def run(self) -> None:
        s = self._settings
        async with AsyncExitStack() as stack:
            self._common["redis_url"] = await self._redis(stack)
            pools = await self._start_pools(stack)
            control = Control(pools, self._planner, s.autoscale)
            server = await stack.enter_async_context(rpc.listen("127.0.0.1", 0, s.credentials()))
            add_LauncherServicer_to_server(control, server.grpc)  # type: ignore[arg-type]
            await server.start("kvbaton.v1.Launcher")
            # SIGINT, so that the gateway does not drain; and first, so that the groups have nothing to.
            stack.push_async_callback(lambda: stop([each.process for each in self._front], signal.SIGINT))
            routers = await self._start_routers(rpc.join_address(server.host, server.port))
            gateway = GatewaySettings.exactly(
                host=s.host,
                port=s.port,
                address=",".join(routers),
                api_key=s.api_key,
                drain_timeout=s.drain_timeout,
            )
            http = rpc.from_here(await self._start("gateway", "gateway", gateway))
            for address in routers:
                client = AsyncClient(address, api_key=next(iter(s.api_key), None), **s.part(TlsSettings))
                self._routers.append(await stack.enter_async_context(client))
            status = await self._in_service([*pools.roster().prefill, *pools.roster().decode])
            pools.on_cpus = all(group["device"] == "cpu" for group in status["groups"])
            self._progress.ready(status, http, routers[0], await self._can_chat(), bool(s.api_key))
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(pools.run(self._in_service, self._reached))
                for service in self._front:
                    tasks.create_task(service.run(FROZEN_AFTER * s.liveness_timeout))
                if s.autoscale:
                    tasks.create_task(
                        autoscale(pools, control, self._routers[0], self._bounds, s.scaling_window)
                    )

    async def _redis(self, stack: AsyncExitStack) -> str | None:
        if url := self._settings.redis_url:
            store = RedisStore(url)
            try:
                await store.ping()
            except KvbatonError as error:
                raise KvbatonError(f"{error} Check --redis-url, or leave it out for a private one.") from None
            finally:
                await store.close()
            self._progress.say("redis", "the one at --redis-url")
        elif program := find_redis():
            url = await stack.enter_async_context(private_redis(program))
            self._progress.say("redis", f"private, at {url}")
        else:
            lost = "ended requests cannot be looked up, and no other group can join"
            self._progress.say(
                "redis", f"not installed, so {lost}. Install redis-server, or give --redis-url."
            )
        return url

    async def _start_pools(self, stack: AsyncExitStack) -> Pools:
        s, common = self._settings, dict(self._common)
        if s.on_ray and not s.ray_address:
            ranks = GROWTH * count_ranks(self._slots)
            common["ray_address"] = await stack.enter_async_context(private_ray(ranks))
            self._progress.say("ray", f"private, at {common['ray_address']}")
        pools = Pools(s, self._planner, self._goal, common)
        stack.push_async_callback(pools.stop)
        for slot in self._slots:
            cores = slot.settings.cores
            self._progress.say(slot.role, f"loading, on cores {cores}" if cores else "loading, on Ray")
        await pools.start(self._slots)
        self._progress.say("loaded", "starting the router and the gateway")
        return pools

    async def _start_routers(self, launcher: str) -> list[str]:
        s = self._settings
        routing = s.part(RoutingSettings) | {"model": str(self._files.folder), "host": s.host}
        routing |= {"served_model_name": s.served_model_name or s.model, "launcher_address": launcher}
        async with asyncio.TaskGroup() as tasks:
            started = [
                tasks.create_task(
                    self._start(
                        f"router {i + 1}", "router", RouterSettings.exactly(**routing, grpc_port=port)
                    )
                )
                for i, port in enumerate([s.grpc_port, *[0] * (s.routers - 1)])
            ]
        return [rpc.from_here(task.result()) for task in started]

    async def _start(self, name: str, command: str, settings: ServiceSettings) -> str:
        self._front.append(service := Supervised(name, command, settings.model_copy(update=self._common)))
        return await service.address()

    async def _in_service(self, groups: list[str]) -> dict[str, Any]:
        """Waits until every router has the groups at these addresses, and gives the first router's status."""
        try:
            async with asyncio.timeout(JOIN_SECONDS):
                for client in reversed(self._routers):
                    status: dict[str, Any] = {"groups": []}
                    while not {group["address"] for group in status["groups"]}.issuperset(groups):
                        await asyncio.sleep(0.02)
                        with suppress(KvbatonError):
                            status = await client.status()
        except TimeoutError:
            message = f"The groups did not reach the routers in {JOIN_SECONDS} s."
            raise KvbatonError(message, Code.UNAVAILABLE) from None
        if unfit := [g for g in status["groups"] if g["address"] in groups and g["state"] == "incompatible"]:
            raise KvbatonError(unfit[0]["problem"], Code.FAILED_PRECONDITION)
        return status

    async def _can_chat(self) -> bool:
        with suppress(KvbatonError):
            return bool(await self._routers[0].tokenize([{"role": "user", "content": "Hello!"}]))
        return False

    def _reached(self, goal: Goal) -> None:
        """After an update, the old model's folder may be deleted."""
        for service in self._front:
            if service.command == "router":
                service.amend(model=str(goal.files.folder))
