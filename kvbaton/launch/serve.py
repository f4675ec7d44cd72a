"""`kvbaton serve`: validates the settings and the model, then runs the whole mesh on this host."""

import asyncio
import secrets
import signal
from contextlib import AsyncExitStack, ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from kvbaton.client.aio import AsyncClient
from kvbaton.common import rpc
from kvbaton.common.addresses import bind, join_address, local_address
from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.adapters import note_on_other_base, open_adapters
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.model.template_files import read_templates
from kvbaton.common.service import run_until_signalled, set_up_logging
from kvbaton.common.settings import (
    FromLauncher,
    GatewaySettings,
    HttpSettings,
    KeySettings,
    RouterSettings,
    RoutingSettings,
    ServeSettings,
    ServiceSettings,
    TlsSettings,
)
from kvbaton.common.store import RedisStore
from kvbaton.common.tracing import require_exporter
from kvbaton.engine.planning.draft_model import open_draft_model
from kvbaton.launch.autoscaler import DEFAULT_MAX_GROWTH, autoscale, pool_bounds
from kvbaton.launch.child_process import stop
from kvbaton.launch.data_folder import default_data_dir, responses_folder
from kvbaton.launch.desired_state import DesiredState, GroupSpecBuilder
from kvbaton.launch.drain import drain_mesh
from kvbaton.launch.launcher_service import LauncherService
from kvbaton.launch.pinned_model import PinnedModel, copy_file, copy_small_files
from kvbaton.launch.pool_manager import PoolManager
from kvbaton.launch.private_folder import private_folder
from kvbaton.launch.private_ray import private_ray
from kvbaton.launch.private_redis import find_redis, journal_redis, responses_redis
from kvbaton.launch.progress import Progress
from kvbaton.launch.reconcile import count_ranks
from kvbaton.launch.routers import MeshRouters
from kvbaton.launch.service_forks import FRONTEND_MODULES, GROUP_MODULES, RANK_MODULES, ServiceForkServer
from kvbaton.launch.supervisor import FROZEN_AFTER_TIMEOUTS, SupervisedService
from kvbaton.launch.tls_check import check_certificate_names
from kvbaton.protos.v1.launcher_pb2_grpc import add_LauncherServicer_to_server
from kvbaton.router.requests.sampling_defaults import note_on_ignored_defaults, sampling_defaults


class Folders(NamedTuple):
    private: Path  # for sockets, logs and pinned files
    responses: Path | None


class ForkServers(NamedTuple):
    groups: ServiceForkServer
    frontends: ServiceForkServer  # apart, so that the routers and the gateway do not hold torch


def serve(settings: ServeSettings) -> None:
    # These come first, while this process has no threads. They import while the model is checked and fetched.
    fork_servers = ForkServers(
        groups=ServiceForkServer.start(GROUP_MODULES + ([] if settings.on_ray else RANK_MODULES)),
        frontends=ServiceForkServer.start(FRONTEND_MODULES),
    )
    set_up_logging("serve", settings.log_level, settings.log_format)
    progress = Progress()
    settings.check_exposure(settings.host, bool(settings.api_key), "--api-key")
    settings.check_certificate()
    if tls := settings.credentials().tls:
        check_certificate_names(tls, settings.host)
    if settings.otlp_traces_endpoint:
        require_exporter()
    with (
        bind(settings.host, settings.port, "--port"),
        bind(settings.host, settings.grpc_port, "--grpc-port"),
    ):
        pass
    files = ModelFiles.of(settings)
    progress.model(settings.model, files)
    if note := note_on_ignored_defaults(files, settings.generation_config):
        progress.report("sampling", note)
    # A router would refuse these too, but only after the groups have loaded.
    read_templates(files, settings.chat_template)
    sampling_defaults(files, settings.generation_config)
    _check_adapters(settings, files, progress)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(private_folder()))
        responses = _open_responses_folder(settings, folder, stack)
        # Created first, so that groups that do not fit are reported before the weights are downloaded.
        launcher = Launcher(settings, files, Folders(folder, responses), progress, fork_servers)
        files.weights()
        if draft := open_draft_model(settings.for_role("decode")):
            draft.weights()
        run_until_signalled(launcher.run(), launcher.drain)


def _open_responses_folder(settings: ServeSettings, private: Path, stack: ExitStack) -> Path | None:
    """None if `serve` starts no Redis. With --port 0 no later start has its port, so nothing outlives it."""
    if settings.redis_url or not find_redis():
        return None
    default = default_data_dir(settings.port) if settings.port else private
    return stack.enter_context(responses_folder(Path(settings.data_dir or default)))


def _check_adapters(settings: ServeSettings, files: ModelFiles, progress: Progress) -> None:
    for adapter in open_adapters(settings, files.config):
        if adapter.name in (settings.served_model_name or settings.model, *settings.model_alias):
            raise KvbatonError(f"--lora {adapter.name} has the base model's name. Give it another.")
        progress.report("lora", f"{adapter.name}: {adapter.parameters / 1e6:,.1f}M parameters")
        if note := note_on_other_base(adapter, settings.model):
            progress.report("lora", note)


class Launcher:
    def __init__(
        self,
        settings: ServeSettings,
        files: ModelFiles,
        folders: Folders,
        progress: Progress,
        fork_servers: ForkServers,
    ) -> None:
        # Without a token, any user of this host could call the groups directly.
        settings = settings.model_copy(update={"mesh_token": settings.mesh_token or secrets.token_hex(32)})
        self._folders, self._progress, self._fork_servers = folders, progress, fork_servers
        self._cache = files.config.cache
        self._common_settings = settings.subset(ServiceSettings)
        del self._common_settings["host"]
        desired = DesiredState(
            settings.prefill, settings.decode, PinnedModel(files, settings, folders.private)
        )
        # An update changes nothing that a router reads, so the routers keep these copies throughout.
        self._routers_model = copy_small_files(files, folders.private / "routers")
        if settings.chat_template:
            template = copy_file(
                Path(settings.chat_template).expanduser(), folders.private / "template.jinja"
            )
            settings = settings.model_copy(update={"chat_template": str(template)})
        self._settings, self._spec_builder = settings, GroupSpecBuilder(settings, files, folders.private)
        self._specs = self._spec_builder.specs(desired)
        desired = replace(desired, prefill=sum(spec.role == "prefill" for spec in self._specs))
        self._bounds = pool_bounds(settings, desired.sizes)
        self._pools = PoolManager(settings, self._spec_builder, desired, fork_servers.groups)
        self._frontends: list[SupervisedService] = []  # the routers and the gateway
        self._routers = MeshRouters([])
        self._serving, self._draining = False, asyncio.Event()

    def drain(self) -> bool:
        """False if the mesh is not serving yet, or is already draining."""
        if not self._serving or self._draining.is_set():
            return False
        self._draining.set()
        return True

    async def run(self) -> None:
        s = self._settings
        async with AsyncExitStack() as stack:
            for fork_server in self._fork_servers:
                stack.callback(fork_server.close)
            self._common_settings["redis_url"], response_redis_url = await self._set_up_redis(stack)
            pools = await self._start_pools(stack)
            launcher_service = LauncherService(pools, self._spec_builder, s.autoscale)
            server = await stack.enter_async_context(rpc.listen("127.0.0.1", 0, s.credentials()))
            add_LauncherServicer_to_server(launcher_service, server.grpc)  # type: ignore[arg-type]
            await server.start("kvbaton.v1.Launcher")
            # The routers and the gateway are stopped before the groups, so that the groups have no requests
            # to drain. SIGINT, unlike SIGTERM, stops the gateway without draining.
            stack.push_async_callback(lambda: stop([each.process for each in self._frontends], signal.SIGINT))
            routers = await self._start_routers(join_address(server.host, server.port))
            gateway = GatewaySettings.without_env(
                host=s.host,
                **s.subset(HttpSettings),
                address=",".join(routers),
                **s.subset(KeySettings),
                drain_timeout=s.drain_timeout,
                response_redis_url=response_redis_url,
            )
            http = local_address(await self._start_frontend("gateway", "gateway", gateway))
            for address in routers:
                client = AsyncClient(address, api_key=next(iter(s.api_key), None), **s.subset(TlsSettings))
                self._routers.clients.append(await stack.enter_async_context(client))
            status = await self._routers.wait_for_groups([*pools.state().prefill, *pools.state().decode])
            pools.on_cpus = all(group["device"] == "cpu" for group in status["groups"])
            pools.pin_weights(status)
            can_chat, self._serving = await self._routers.can_chat(), True
            url = f"{'https' if s.ssl_certfile else 'http'}://{http}"
            self._progress.ready(status, self._cache, url, routers[0], can_chat, bool(s.api_key))
            await self._supervise(pools, launcher_service)

    async def _supervise(self, pools: PoolManager, launcher_service: LauncherService) -> None:
        """Keeps every service running, until the mesh has drained."""
        s, timeout = self._settings, FROZEN_AFTER_TIMEOUTS * self._settings.liveness_timeout
        async with asyncio.TaskGroup() as tasks:
            supervisors = [tasks.create_task(service.run(timeout)) for service in self._frontends]
            gateway, gateway_supervisor = self._frontends[-1], supervisors[-1]
            supervisors.append(tasks.create_task(pools.run(self._routers)))
            if s.autoscale:
                scaling = autoscale(
                    pools, launcher_service, self._routers.clients[0], self._bounds, s.scaling_window
                )
                supervisors.append(tasks.create_task(scaling))
            await self._draining.wait()
            gateway_supervisor.cancel()
            await drain_mesh(pools, self._routers.clients, gateway.process, s.drain_timeout)
            for supervisor in supervisors:
                supervisor.cancel()

    async def _set_up_redis(self, stack: AsyncExitStack) -> tuple[str | None, str | None]:
        """Returns the mesh's Redis, and any other one for stored responses."""
        (private, responses), responses_url = self._folders, None
        if url := self._settings.redis_url:
            store = RedisStore(url)
            try:
                await store.ping()
            except KvbatonError as error:
                raise KvbatonError(f"{error} Check --redis-url, or leave it out for a private one.") from None
            finally:
                await store.close()
            self._progress.report("redis", "the one at --redis-url, also for stored responses")
        elif responses and (program := find_redis()):
            url = await stack.enter_async_context(journal_redis(program, private))
            self._progress.report("redis", f"private, at {url}")
            responses_url = await stack.enter_async_context(responses_redis(program, private, responses))
            self._progress.report("responses", f"stored in {responses.parent}")
        else:
            lost = "ended requests cannot be looked up, no response is stored, and no other group can join"
            self._progress.report(
                "redis", f"not installed, so {lost}. Install redis-server, or give --redis-url."
            )
        return url, responses_url

    async def _start_pools(self, stack: AsyncExitStack) -> PoolManager:
        s, pools, common = self._settings, self._pools, dict(self._common_settings)
        if s.on_ray and not s.ray_address:
            ranks = DEFAULT_MAX_GROWTH * count_ranks(self._specs)
            common["ray_address"] = await stack.enter_async_context(private_ray(ranks))
            self._progress.report("ray", f"private, at {common['ray_address']}")
        stack.push_async_callback(pools.stop)
        for spec in self._specs:
            cores = spec.settings.cores
            self._progress.report(spec.role, f"loading, on cores {cores}" if cores else "loading, on Ray")
        await pools.start(self._specs, common)
        self._progress.report("loaded", "starting the router and the gateway")
        return pools

    async def _start_routers(self, launcher: str) -> list[str]:
        s = self._settings
        routing = s.subset(RoutingSettings) | {"model": str(self._routers_model), "host": s.host}
        routing |= {
            "served_model_name": s.served_model_name or s.model,
            "from_launcher": FromLauncher(launcher),
        }
        async with asyncio.TaskGroup() as tasks:
            started = [
                tasks.create_task(
                    self._start_frontend(
                        f"router {i + 1}", "router", RouterSettings.without_env(**routing, grpc_port=port)
                    )
                )
                for i, port in enumerate([s.grpc_port, *[0] * (s.routers - 1)])
            ]
        return [local_address(task.result()) for task in started]

    async def _start_frontend(self, name: str, command: str, settings: ServiceSettings) -> str:
        settings = settings.model_copy(update=self._common_settings)
        service = await SupervisedService(name, command, settings, self._fork_servers.frontends).start()
        self._frontends.append(service)
        return await service.address()
