"""The router's process."""

import asyncio
import gc
import os

from kvbaton.common import rpc
from kvbaton.common.errors import KvbatonError
from kvbaton.common.fingerprint import description_fingerprint
from kvbaton.common.metrics import serve_metrics
from kvbaton.common.model_files import ModelFiles
from kvbaton.common.service import announce_ready, new_id, run_until_signalled, set_up_logging
from kvbaton.common.settings import RouterSettings
from kvbaton.common.store import open_store
from kvbaton.common.tracing import export_traces
from kvbaton.protos.v1.relay_pb2_grpc import add_RelayServicer_to_server
from kvbaton.protos.v1.router_pb2 import RouterStatus
from kvbaton.protos.v1.router_pb2_grpc import add_AdminServicer_to_server, add_RouterServicer_to_server
from kvbaton.router.api.admin import Admin
from kvbaton.router.api.relay import Relay
from kvbaton.router.api.router import Router
from kvbaton.router.text.tokenizers_api import use_one_thread
from kvbaton.router.workers.launcher_client import open_launcher
from kvbaton.router.workers.registry import WorkerRegistry, doors_at


def run_router(settings: RouterSettings) -> None:
    me = RouterStatus(id=new_id("router"), pid=os.getpid())
    set_up_logging(me.id, settings.log_level)
    export_traces(settings.otlp_traces_endpoint, me.id)
    settings.check_exposure(settings.host, bool(settings.api_key or settings.tls_mutual), "--api-key")
    if not (settings.redis_url or settings.decode_addresses or settings.launcher_address):
        raise KvbatonError("A router needs --redis-url, or --decode-addresses, to find its worker groups.")
    use_one_thread()
    run_until_signalled(_serve(settings, ModelFiles.open(settings.model), me))


async def _serve(settings: RouterSettings, files: ModelFiles, me: RouterStatus) -> None:
    given = (
        listed.replace(",", " ").split() for listed in (settings.prefill_addresses, settings.decode_addresses)
    )
    credentials = settings.credentials()
    registry = WorkerRegistry(
        description_fingerprint(files), doors_at(*given), credentials, settings.liveness_timeout
    )
    async with (
        open_store(settings.redis_url) as store,
        open_launcher(settings.launcher_address, credentials) as launcher,
    ):
        router = Router(settings, files, registry, store, me)
        admin = Admin(settings, registry, launcher)
        guards: dict[str, rpc.Guard] = {
            "kvbaton.v1.Router": router.lock.authenticate,
            "kvbaton.v1.Relay": router.lock.authenticate,
            "kvbaton.v1.Admin": admin.guard,
        }
        with serve_metrics(router.metrics.registry, settings.host, settings.metrics_port) as metrics_port:
            async with (
                asyncio.TaskGroup() as tasks,
                rpc.listen(settings.host, settings.grpc_port, credentials, guards) as server,
            ):
                name, port = rpc.advertised(settings.host, server.port, settings.advertise_address)
                me.address, me.metrics_address = (
                    rpc.join_address(name, port),
                    rpc.join_address(name, metrics_port),
                )
                add_RouterServicer_to_server(router, server.grpc)  # type: ignore[arg-type]
                add_AdminServicer_to_server(admin, server.grpc)  # type: ignore[arg-type]
                add_RelayServicer_to_server(Relay(router), server.grpc)  # type: ignore[arg-type]
                await server.start(*guards)
                tasks.create_task(registry.watch(store, launcher))
                tasks.create_task(router.run())
                if store:
                    tasks.create_task(store.stay_registered(me))
                gc.freeze()
                announce_ready(me.address)
                while True:
                    registry.changed.clear()
                    router.fleet_changed()
                    await server.set_serving(bool(registry.decode.ready))
                    await registry.changed.wait()
