"""gRPC servers and channels, set up the same way everywhere, and errors across them."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvbaton.common import limits
from kvbaton.common.errors import Code, KvbatonError

Context = grpc.aio.ServicerContext[Any, Any]
_PARAM_TRAILER = "kvbaton-param"

CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),  # a long prefill is silent, and must stay watched
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.enable_http_proxy", 0),  # a shell's http_proxy is for the internet, not for the mesh
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),  # a new channel does not inherit an old one's back-off
]
_SERVER_OPTIONS = [
    ("grpc.max_receive_message_length", limits.MAX_MESSAGE_BYTES),
    ("grpc.so_reuseport", 0),  # else a second mesh on the port would silently take half the calls
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 4000),
    ("grpc.http2.max_pings_without_data", 0),
]


def channel(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, options=CHANNEL_OPTIONS)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_wildcard(host: str) -> bool:
    return host in ("0.0.0.0", "::")


def from_here(address: str) -> str:
    """How this host reaches one of its own listeners."""
    name, _, port = address.rpartition(":")
    return f"127.0.0.1:{port}" if is_wildcard(name.strip("[]")) else address


def advertised(host: str, port: int, advertise: str | None) -> tuple[str, int]:
    """The host and port by which peers reach a listener."""
    if advertise is None:
        return socket.gethostname() if is_wildcard(host) else host, port
    name, _, own_port = advertise.rpartition(":")
    if name and own_port.isdigit() and (":" not in name or name.endswith("]")):
        return name.strip("[]"), int(own_port)
    return advertise.strip("[]"), port


def bind(host: str, port: int, flag: str) -> socket.socket:
    """A listening socket, or an error that says which flag to change."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        message = f"Cannot listen on {join_address(host, port)}: {cause}. Change {flag} or --host."
        raise KvbatonError(message, Code.UNAVAILABLE) from None


@dataclass(frozen=True)
class Server:
    grpc: grpc.aio.Server
    port: int
    health: health.aio.HealthServicer
    services: list[str]

    async def start(self, *services: str) -> None:
        """Call once the servicers are added, with their full names."""
        self.services.extend(services)
        reflection.enable_server_reflection(
            [*services, health.SERVICE_NAME, reflection.SERVICE_NAME], self.grpc
        )
        await self.set_serving(False)
        await self.grpc.start()

    async def set_serving(self, serving: bool) -> None:
        states = health_pb2.HealthCheckResponse
        for service in ("", *self.services):
            await self.health.set(service, states.SERVING if serving else states.NOT_SERVING)


@asynccontextmanager
async def listen(host: str, port: int) -> AsyncIterator[Server]:
    if port:
        bind(host, port, "--grpc-port").close()  # gRPC's own failure does not say why
    server = grpc.aio.server(options=_SERVER_OPTIONS)
    servicer = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
    try:
        yield Server(server, server.add_insecure_port(join_address(host, port)), servicer, [])
    finally:
        await server.stop(None)


async def abort(context: Context, error: KvbatonError) -> NoReturn:
    trailers = [(_PARAM_TRAILER, error.param)] if error.param else []
    await context.abort(grpc.StatusCode[error.code.name], error.message[:2000], tuple(trailers))


def error_from(error: Any, address: str) -> KvbatonError:
    """What a failed call to `address`, blocking or not, means to its caller."""
    code = Code.__members__.get(error.code().name, Code.INTERNAL)
    message = error.details() or code.name
    if code is Code.UNAVAILABLE and message.startswith(("failed to connect", "errors resolving", "DNS")):
        message = (
            f"No router answers at {address}. Start one with `kvbaton serve MODEL`, or give its address."
        )
    param = next((value for key, value in error.trailing_metadata() or () if key == _PARAM_TRAILER), None)
    return KvbatonError(message, code, param)
