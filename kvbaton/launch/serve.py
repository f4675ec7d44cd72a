"""`kvbaton serve`: checks what can be checked, then runs the whole mesh on this host."""

import asyncio
import secrets
from contextlib import AsyncExitStack

from kvbaton.client.aio import AsyncClient
from kvbaton.common import rpc
from kvbaton.common.child import stop
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.model_files import ModelFiles
from kvbaton.common.service import run_until_signalled, set_up_logging
from kvbaton.common.settings import (
    GatewaySettings,
    RoleName,
    RouterSettings,
    RoutingSettings,
    ServeSettings,
    ServiceSettings,
    TlsSettings,
    WorkerSettings,
)
from kvbaton.common.store import Store
from kvbaton.launch.groups import plan_groups
from kvbaton.launch.private_ray import private_ray
from kvbaton.launch.private_redis import find_redis, private_redis
from kvbaton.launch.progress import Progress
from kvbaton.launch.supervisor import Supervised
from kvbaton.router.chat_template import ChatTemplate

JOIN_SECONDS = 30
FROZEN_AFTER = 5  # liveness timeouts. Its peers have long done without it, so there is no hurry to kill it.


def serve(settings: ServeSettings) -> None:
    set_up_logging("serve", settings.log_level)
    progress = Progress()
    settings.check_exposure(settings.host, bool(settings.api_key), "--api-key")
    if tls := settings.credentials().tls:
        tls.for_server()
    with (
        rpc.bind(settings.host, settings.port, "--port"),
        rpc.bind(settings.host, settings.grpc_port, "--grpc-port"),
    ):
        pass
    files = ModelFiles.open(settings.model)
    progress.model(settings.model, files.config)
    ChatTemplate(files, settings.chat_template)  # a broken one is better news before the load
    workers = plan_groups(settings, files)
    files.weights()
    run_until_signalled(Mesh(settings, files, progress).run(workers))


class Mesh:
    def __init__(self, settings: ServeSettings, files: ModelFiles, progress: Progress) -> None:
        self._settings, self._files, self._progress = settings, files, progress
        self._common = {
            name: value for name, value in settings.part(ServiceSettings).items() if name != "host"
        }
        if not settings.mesh_token and (settings.api_key or settings.admin_key or settings.ray_address):
            self._common["mesh_token"] = secrets.token_hex(32)  # or the groups would be a way around the keys
        self._services: list[Supervised] = []

    async def run(self, workers: list[tuple[RoleName, WorkerSettings]]) -> None:
        s = self._settings
        async with AsyncExitStack() as stack:
            self._common["redis_url"] = await self._redis(stack)
            if s.on_ray and not s.ray_address:
                ray = await stack.enter_async_context(private_ray(sum(w.tp * w.pp for _, w in workers)))
                self._progress.say("ray", f"private, at {ray}")
                workers = [(role, w.model_copy(update={"ray_address": ray})) for role, w in workers]
            stack.push_async_callback(self._stop)
            routers = await self._start_routers(await self._start_workers(workers))
            gateway = GatewaySettings.exactly(
                host=s.host, port=s.port, address=",".join(routers), api_key=s.api_key
            )
            http = rpc.from_here(await self._start("gateway", "gateway", gateway))
            await self._announce(len(workers), http, routers)
            async with asyncio.TaskGroup() as tasks:
                for service in self._services:
                    tasks.create_task(service.run(FROZEN_AFTER * s.liveness_timeout))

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
            self._progress.say(
                role, f"loading, on cores {settings.cores}" if settings.cores else "loading, on Ray"
            )
            return await self._start(f"{role} group {number}", role, settings)

        async with asyncio.TaskGroup() as tasks:
            started = [
                (role, tasks.create_task(start(i + 1, role, w))) for i, (role, w) in enumerate(workers)
            ]
        self._progress.say("loaded", "starting the router and the gateway")
        return {
            f"{role}_addresses": ",".join(t.result() for r, t in started if r == role) for role, _ in started
        }

    async def _start_routers(self, groups: dict[str, str]) -> list[str]:
        s = self._settings
        routing = s.part(RoutingSettings) | groups | {"model": str(self._files.folder), "host": s.host}
        routing["served_model_name"] = s.served_model_name or s.model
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
        self._services.append(service := Supervised(name, command, settings.model_copy(update=self._common)))
        return await service.address()

    async def _announce(self, groups: int, http: str, routers: list[str]) -> None:
        key, pids = next(iter(self._settings.api_key), None), {s.process.pid for s in self._services}
        for address in reversed(routers):
            async with AsyncClient(address, api_key=key, **self._settings.part(TlsSettings)) as client:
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
        self._progress.ready(status, http, routers[0], can_chat, bool(key))

    async def _stop(self) -> None:
        front = [service.process for service in self._services if service.command in ("gateway", "router")]
        await stop(front)  # first, so that the groups have nothing to drain
        await stop(service.process for service in self._services)
