"""The router's process."""

import asyncio
import gc
import os

from kvbaton.common import rpc
from kvbaton.common.errors import KvbatonError
from kvbaton.common.fingerprint import config_fingerprint
from kvbaton.common.metrics import serve_metrics
from kvbaton.common.model_files import ModelFiles
from kvbaton.common.service import announce_ready, new_id, run_until_signalled, set_up_logging
from kvbaton.common.settings import RouterSettings
from kvbaton.common.store import open_store
from kvbaton.common.tracing import export_traces
from kvbaton.protos.v1.router_pb2 import RouterStatus
from kvbaton.router.app import Router
from kvbaton.router.text.tokenizer import Tokenizer
from kvbaton.router.text.tokenizers_api import use_one_thread
from kvbaton.router.workers.launcher_client import open_launcher
from kvbaton.router.workers.registry import WorkerRegistry


def run_router(settings: RouterSettings) -> None:
    me = RouterStatus(id=new_id("router"), pid=os.getpid())
    set_up_logging(me.id, settings.log_level)
    export_traces(settings.otlp_traces_endpoint, me.id)
    settings.check_exposure(settings.host, bool(settings.api_key or settings.tls_mutual), "--api-key")
    if not (settings.redis_url or settings.decode_addresses or settings.launcher_address):
        raise KvbatonError("A router needs --redis-url, or --decode-addresses, to find its worker groups.")
    use_one_thread()
    run_until_signalled(serve_router(settings, ModelFiles.open(settings.model), me))


async def serve_router(settings: RouterSettings, files: ModelFiles, me: RouterStatus) -> None:
    dialer, registry = rpc.Dialer(settings.credentials()), WorkerRegistry(config_fingerprint(files))
    tokenizer = Tokenizer(
        files, files.config.resolve_max_model_len(settings.max_model_len), settings.chat_template
    )
    async with (
        open_store(settings.redis_url) as store,
        open_launcher(settings.launcher_address, dialer) as launcher,
    ):
        router = Router(settings, me, tokenizer, registry, dialer, store, launcher)
        with serve_metrics(router.metrics, settings.host, settings.metrics_port) as metrics_port:
            async with (
                asyncio.TaskGroup() as tasks,
                rpc.listen(
                    settings.host, settings.grpc_port, dialer.credentials, router.auth_checks
                ) as server,
            ):
                name, port = rpc.advertised(settings.host, server.port, settings.advertise_address)
                me.address = rpc.join_address(name, port)
                me.metrics_address = rpc.join_address(name, metrics_port)
                router.add_to(server)
                await server.start(*router.auth_checks)
                tasks.create_task(router.run())
                gc.freeze()
                announce_ready(me.address)
                async for _ in registry.changes():
                    await server.set_serving(bool(registry.decode.ready))
