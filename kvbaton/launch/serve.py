"""`kvbaton serve`: checks what can be checked, then runs the whole mesh on this host."""

import asyncio
from contextlib import AsyncExitStack
from typing import Any

from kvbaton.client.aio import AsyncClient
from kvbaton.common import host, rpc
from kvbaton.common.child import stop
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.model_files import ModelFiles
from kvbaton.common.service import log, run_until_signalled, set_up_logging
from kvbaton.common.settings import (
    GatewaySettings,
    RoleName,
    RouterSettings,
    RoutingSettings,
    ServeSettings,
    WorkerSettings,
)
from kvbaton.common.store import Store
from kvbaton.engine.sizing import plan_sizes
from kvbaton.launch.private_redis import find_redis, private_redis
from kvbaton.launch.progress import Progress
from kvbaton.launch.services import Service
from kvbaton.launch.shares import divide_cores

JOIN_SECONDS = 30
FRONT_BYTES = 400 << 20  # the router, the gateway, Redis and the launcher


def serve(settings: ServeSettings) -> None:
    set_up_logging("serve", settings.log_level)
    progress = Progress()
    with (
        rpc.bind(settings.host, settings.port, "--port"),
        rpc.bind(settings.host, settings.grpc_port, "--grpc-port"),
    ):
        pass
    files = ModelFiles.open(settings.model)
    progress.model(settings.model, files.config)
    workers = _plan_workers(settings, files)
    files.weights()
    run_until_signalled(Mesh(settings, files, progress).run(workers))


def _plan_workers(settings: ServeSettings, files: ModelFiles) -> list[tuple[RoleName, WorkerSettings]]:
    """Gives each group its share of the cores and the memory, or refuses before any weights are fetched."""
    roles: list[RoleName] = ["prefill"] * settings.prefill
    roles += ["decode"] * settings.decode
    cores = host.usable_cores(allowed=host.allowed_cores(settings.cores))
    memory = max((settings.memory or host.available_memory() - FRONT_BYTES) // len(roles), 1)
    workers = []
    for role, share in zip(
        roles, divide_cores(cores, host.thread_budget(len(cores)), len(roles)), strict=True
    ):
        own = {"model": str(files.folder), "cores": host.format_cores(share.cores), "threads": share.threads}
        worker = WorkerSettings.exactly(**settings.side(role) | own | {"memory": memory})
        plan_sizes(files.config, worker, memory)
        workers.append((role, worker))
    return workers


class Mesh:
    def __init__(self, settings: ServeSettings, files: ModelFiles, progress: Progress) -> None:
        self._settings, self._files, self._progress = settings, files, progress
        self._common: dict[str, Any] = {"log_level": settings.log_level}
        self._services: list[Service] = []

    async def run(self, workers: list[tuple[RoleName, WorkerSettings]]) -> None:
        s = self._settings
        async with AsyncExitStack() as stack:
            self._common["redis_url"] = await self._redis(stack)
            stack.push_async_callback(self._stop)
            addresses = await self._start_workers(workers)
            routing = s.part(RoutingSettings) | {"model": str(self._files.folder)}
            routing |= {
                "served_model_name": s.served_model_name or s.model,
                "host": s.host,
                "grpc_port": s.grpc_port,
            }
            grpc = self._local(
                await self._start("router", "router", RouterSettings.exactly(**routing, **addresses))
            )
            gateway = GatewaySettings.exactly(host=s.host, port=s.port, address=grpc)
            http = self._local(await self._start("gateway", "gateway", gateway))
            await self._announce(len(workers), http, grpc)
            await self._supervise()

    async def _redis(self, stack: AsyncExitStack) -> str | None:
        if url := self._settings.redis_url:
            store = Store(url)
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

    async def _start_workers(self, workers: list[tuple[RoleName, WorkerSettings]]) -> dict[str, str]:
        async def start(number: int, role: RoleName, settings: WorkerSettings) -> str:
            self._progress.say(role, f"loading, on cores {settings.cores}")
            return await self._start(f"{role} group {number}", role, settings)

        async with asyncio.TaskGroup() as tasks:
            started = [
                (role, tasks.create_task(start(i + 1, role, w))) for i, (role, w) in enumerate(workers)
            ]
        self._progress.say("loaded", "starting the router and the gateway")
        return {
            f"{role}_addresses": ",".join(t.result() for r, t in started if r == role) for role, _ in started
        }

    async def _start(
        self, name: str, command: str, settings: WorkerSettings | RouterSettings | GatewaySettings
    ) -> str:
        self._services.append(service := Service(name, command, settings.model_copy(update=self._common)))
        return await service.address()

    def _local(self, address: str) -> str:
        """How this host reaches a listener of the mesh."""
        name = "127.0.0.1" if rpc.is_wildcard(self._settings.host) else self._settings.host
        return rpc.join_address(name, int(address.rpartition(":")[2]))

    async def _announce(self, groups: int, http: str, grpc: str) -> None:
        async with AsyncClient(grpc) as client:
            pids = {service.pid for service in self._services}
            for _ in range(JOIN_SECONDS * 20):
                status = await client.status()
                if sum(group["pids"][0] in pids for group in status["groups"]) >= groups:
                    break
                await asyncio.sleep(0.05)
            else:
                raise KvbatonError(
                    f"The groups did not reach the router in {JOIN_SECONDS} s.", Code.UNAVAILABLE
                )
            try:
                can_chat = bool(await client.tokenize([{"role": "user", "content": "Hello!"}]))
            except KvbatonError:
                can_chat = False
        self._progress.ready(status, http, grpc, can_chat)

    async def _supervise(self) -> None:
        """Runs for as long as a request can be served."""

        async def watch(service: Service) -> None:
            ending = await service.ended()
            others = any(other.running and other.command == service.command for other in self._services)
            if not others and service.command != "prefill":
                raise KvbatonError(f"The mesh cannot go on: {ending}.", Code.UNAVAILABLE)
            log.warning("%s; the other groups carry on", ending)

        async with asyncio.TaskGroup() as tasks:
            for service in self._services:
                tasks.create_task(watch(service))

    async def _stop(self) -> None:
        front = [service for service in self._services if service.command in ("gateway", "router")]
        await stop(front)  # first, so that the router does not report the groups as lost
        await stop(self._services)
