"""The router's process."""

import asyncio
import gc
import json
import os
from contextlib import closing, suppress
from functools import partial

from kvbaton.common import rpc
from kvbaton.common.addresses import advertised, join_address
from kvbaton.common.errors import KvbatonError
from kvbaton.common.mesh_identity import keys_digest, model_id
from kvbaton.common.metrics import serve_metrics
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.model.fingerprint import digest, router_fingerprint
from kvbaton.common.sandbox.pool import Sandbox
from kvbaton.common.sandbox.process import ForkedWorkers
from kvbaton.common.service import announce_ready, log, new_id, run_until_signalled, set_up_logging
from kvbaton.common.settings import RouterSettings
from kvbaton.common.store import open_store
from kvbaton.common.tracing import export_traces
from kvbaton.protos.v1.router_pb2 import RouterStatus
from kvbaton.router.app import Router
from kvbaton.router.requests.sampling_defaults import note_on_ignored_defaults, sampling_defaults
from kvbaton.router.text.tokenizer import Tokenizer
from kvbaton.router.text.tokenizers_api import use_one_thread
from kvbaton.router.workers.launcher_client import open_launcher
from kvbaton.router.workers.mesh_boundary import MeshBoundary
from kvbaton.router.workers.registry import WorkerRegistry

SANDBOX_DELAY_SECONDS = 1.5
LAUNCHER_NOTICE_SECONDS = 0.5  # for `serve` to say that it drains


def run_router(settings: RouterSettings) -> None:
    me = RouterStatus(id=new_id("router"), pid=os.getpid())
    set_up_logging(me.id, settings.log_level, settings.log_format)
    export_traces(settings.otlp_traces_endpoint, me.id)
    settings.check_exposure(settings.host, bool(settings.api_key or settings.tls_mutual), "--api-key")
    if not (settings.redis_url or settings.decode_addresses or settings.from_launcher.address):
        raise KvbatonError("A router needs --redis-url, or --decode-addresses, to find its worker groups.")
    use_one_thread()
    terminated = asyncio.Event()

    def on_sigterm() -> bool:
        is_first = not terminated.is_set()
        terminated.set()
        return is_first and bool(settings.from_launcher.address)

    run_until_signalled(serve_router(settings, ModelFiles.of(settings), me, terminated), on_sigterm)


async def serve_router(
    settings: RouterSettings, files: ModelFiles, me: RouterStatus, terminated: asyncio.Event
) -> None:
    dialer, fingerprint = rpc.Dialer(settings.credentials()), router_fingerprint(files, settings)
    registry = WorkerRegistry(
        fingerprint, files.config.cache_for, boundary=MeshBoundary(me, bool(settings.mesh_name))
    )
    tokenizer = Tokenizer.open(
        files,
        files.config.resolve_max_model_len(settings.max_model_len),
        settings.chat_template,
        tool_call_parser=settings.tool_call_parser,
        reasoning_parser=settings.reasoning_parser,
        template_kwargs=json.loads(settings.default_chat_template_kwargs or "{}"),
    )
    defaults = sampling_defaults(files, settings.generation_config)
    me.model, me.keys_digest = settings.served_model_name or settings.model, keys_digest(settings)
    me.model_ids.append(model_id(files))
    me.prompt_digest = digest([fingerprint, tokenizer.spec.templates, tokenizer.spec.template_kwargs])
    if not settings.from_launcher.address and (
        note := note_on_ignored_defaults(files, settings.generation_config)
    ):
        log.info(note)  # `serve` says it for its own routers
    tokenizer.grammars.preload()  # logprobs need it. Loading it holds the GIL, and would pause all streams.
    async with (
        open_store(settings.redis_url, settings.mesh_name, settings.mesh_token) as store,
        open_launcher(settings.from_launcher.address, dialer) as launcher,
    ):
        sandbox = Sandbox[Tokenizer](ForkedWorkers(partial(Tokenizer.preloaded, tokenizer.spec)))
        router = Router(
            settings, me, tokenizer, sandbox, registry, dialer, store, launcher, sampling_defaults=defaults
        )
        with (
            closing(sandbox),
            serve_metrics(router.metrics, settings.host, settings.metrics_port) as metrics_port,
        ):
            async with (
                asyncio.TaskGroup() as tasks,
                rpc.listen(
                    settings.host, settings.grpc_port, dialer.credentials, router.auth_checks
                ) as server,
                router.admin.offer_key(settings.host, server.port),
            ):
                name, port = advertised(settings.host, server.port, settings.advertise_address)
                me.address = join_address(name, port)
                me.metrics_address = join_address(name, metrics_port)
                router.add_to(server)
                await server.start(*router.auth_checks)
                await server.set_health(me.id, True)  # the other routers watch this
                loops = (router.run(), _report_health(server, router), _warm_up(sandbox))
                running = list(map(tasks.create_task, loops))
                gc.freeze()
                announce_ready(me.address)
                try:
                    await terminated.wait()
                    await server.set_health(me.id, False)
                    await _exit_unless_draining(router)
                finally:
                    if terminated.is_set():  # SIGINT may have cancelled the lines above
                        await server.set_health(me.id, False)
                        await router.stop_streams()
                for task in running:
                    task.cancel()


async def _report_health(server: rpc.Server, router: Router) -> None:
    async for _ in router.registry.changes():
        await server.set_serving(router.ready)


async def _warm_up(sandbox: Sandbox[Tokenizer]) -> None:
    """Starts the fork server after the mesh, so that neither the mesh nor a request waits for it."""
    await asyncio.sleep(SANDBOX_DELAY_SECONDS)
    with suppress(KvbatonError):
        await sandbox.run("", partial(Tokenizer.encode_text, text=""))


async def _exit_unless_draining(router: Router) -> None:
    """Call it after a SIGTERM. It returns, so that the streams move to other routers. But if `serve` has had
    the signal too, there are no others. The router then goes on until `serve` stops it."""
    await asyncio.sleep(LAUNCHER_NOTICE_SECONDS)
    if router.manager.draining:
        await asyncio.Event().wait()
