"""The gateway's process."""

import asyncio
import gc
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from kvbaton.common import descriptors, limits
from kvbaton.common.addresses import bind, join_address
from kvbaton.common.response_store import ResponseStore
from kvbaton.common.service import announce_ready, new_id, run_until_signalled, set_up_logging
from kvbaton.common.settings import GatewaySettings
from kvbaton.common.store import open_store
from kvbaton.common.tracing import export_traces
from kvbaton.gateway.app import create_app
from kvbaton.gateway.connection import Connections
from kvbaton.gateway.shutdown import Shutdown
from kvbaton.gateway.sites import Sites
from kvbaton.gateway.upstream import Upstream

KEEP_ALIVE_SECONDS = 75  # longer than the idle timeouts of clients and load balancers, so they close first
LAST_WRITE_SECONDS = 1  # for the error events of the requests that a drain has not finished


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # run_until_signalled handles the signals instead


def run_gateway(settings: GatewaySettings) -> None:
    set_up_logging(name := new_id("gateway"), settings.log_level, settings.log_format)
    export_traces(settings.otlp_traces_endpoint, name)
    settings.check_exposure(settings.host, bool(settings.api_key), "--api-key")
    settings.check_certificate()
    draining = asyncio.Event()

    def drain() -> bool:
        first = not draining.is_set()
        draining.set()
        return first

    run_until_signalled(_serve(settings, draining), drain)


async def _serve(settings: GatewaySettings, draining: asyncio.Event) -> None:
    with bind(settings.host, settings.port, "--port") as listener:
        # Connections inherit this: the kernel drops one whose client has stopped reading.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * limits.SLOW_READER_SECONDS)
        async with (
            open_store(settings.redis_url, settings.mesh_name, settings.mesh_token) as store,
            open_store(settings.response_redis_url, settings.mesh_name) as response_redis,
            asyncio.TaskGroup() as tasks,
        ):
            redis = response_redis or store
            responses = (
                ResponseStore(redis, settings.response_ttl, settings.response_quota) if redis else None
            )
            upstream, shutdown = Upstream(settings, store, responses), Shutdown()
            loops = upstream.watch_routers(), descriptors.warn_when_exhausted()
            watchers = list(map(tasks.create_task, loops))
            app = create_app(upstream, shutdown, settings.allowed_origins, Sites.of(settings))
            config = uvicorn.Config(
                connections := Connections(app),
                lifespan="off",
                http=connections.protocol,  # type: ignore[arg-type]
                ws="none",
                log_config=None,
                access_log=False,
                timeout_keep_alive=KEEP_ALIVE_SECONDS,
                ssl_certfile=settings.ssl_certfile,
                ssl_keyfile=settings.ssl_keyfile,
            )
            config.load()
            server = _Server(config)
            gc.freeze()
            announce_ready(join_address(settings.host, listener.getsockname()[1]))
            try:
                serving = tasks.create_task(server.serve([listener]))
                await draining.wait()
                server.should_exit = True  # it stops listening, and ends with its last connection
                await asyncio.wait([serving], timeout=settings.drain_timeout)
                shutdown.interrupt()
                await asyncio.wait([serving], timeout=LAST_WRITE_SECONDS)
                for watcher in watchers:
                    watcher.cancel()
            finally:
                await connections.abort()
