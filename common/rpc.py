"""Sets up gRPC servers and channels, and converts between KvbatonError and gRPC status."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn
from weakref import WeakSet

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvbaton.common import descriptors, limits
from kvbaton.common.addresses import bind, join_address
from kvbaton.common.credentials import Credentials, Metadata, Tls
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.request_log import RequestLine

Context = grpc.aio.ServicerContext[Any, Any]
ISOLATE_HEADER = "kvbaton-isolate"
_PARAM_TRAILER = "kvbaton-param"
_ERROR_TRAILER = "kvbaton-error"
_STOPPED_TRAILER = "kvbaton-stopped"

_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.http2.max_pings_without_data", 0),  # keep pinging during a long prefill, which sends no data
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.min_reconnect_backoff_ms", 2000),  # despite its name, this is the connect timeout
    ("grpc.enable_http_proxy", 0),  # a shell's http_proxy is for the internet, not for the mesh
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),  # a new channel does not inherit an old one's back-off
]
# Services detect frozen peers by heartbeats, so their pings only need to clean up dead connections.
SERVICE_KEEPALIVE = [("grpc.keepalive_time_ms", 10_000), ("grpc.keepalive_timeout_ms", 20_000)]
# A client has no heartbeats, so it detects a frozen router by frequent pings.
CLIENT_KEEPALIVE = [
    ("grpc.keepalive_time_ms", 1000),
    ("grpc.keepalive_timeout_ms", 2500),
    ("grpc.http2.ping_timeout_ms", 2500),
]
_SERVER_OPTIONS = [
    ("grpc.so_reuseport", 0),  # else a second mesh on the port would silently take half the calls
    *SERVICE_KEEPALIVE,
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.server_handshake_timeout_ms", 10_000),
    ("grpc.http2.min_ping_interval_without_data_ms", 400),
    ("grpc.http2.max_pings_without_data", 0),
]


@dataclass(frozen=True)
class Dialer:
    """Opens a service's channels to other services."""

    credentials: Credentials = field(default_factory=Credentials)
    api: Any = grpc.aio  # the simulation passes its in-memory network instead

    def channel(self, address: str) -> grpc.aio.Channel:
        channel: grpc.aio.Channel = open_channel(self.api, address, self.credentials.tls, SERVICE_KEEPALIVE)
        return channel

    @property
    def metadata(self) -> Metadata:
        return self.credentials.metadata


def open_channel(api: Any, address: str, tls: Tls | None, keepalive: list[tuple[str, int]]) -> Any:
    """`api` is `grpc`, `grpc.aio`, or anything else with their functions for opening a channel."""
    if tls is None:
        return api.insecure_channel(address, [*_CHANNEL_OPTIONS, *keepalive])
    name = [("grpc.ssl_target_name_override", tls.server_name)] if tls.server_name else []
    return api.secure_channel(address, tls.for_channel(), [*_CHANNEL_OPTIONS, *keepalive, *name])


@dataclass(frozen=True)
class Server:
    grpc: grpc.aio.Server
    port: int
    health: health.aio.HealthServicer
    services: list[str]
    host: str
    encrypted: bool
    background_tasks: list[asyncio.Task[None]] = field(default_factory=list)  # cancelled when it stops

    async def start(self, *services: str) -> None:
        """Call this after adding the servicers. `services` are their full names."""
        self.services.extend(services)
        reflection.enable_server_reflection(
            [*services, health.SERVICE_NAME, reflection.SERVICE_NAME], self.grpc
        )
        await self.set_serving(False)
        await self.set_health("live", True)
        await self.grpc.start()

    async def set_serving(self, serving: bool) -> None:
        for service in ("", *self.services):
            await self.set_health(service, serving)

    async def set_health(self, name: str, serving: bool) -> None:
        states = health_pb2.HealthCheckResponse
        await self.health.set(name, states.SERVING if serving else states.NOT_SERVING)


# An authentication check. It takes the authorization header, and raises KvbatonError to refuse the call.
AuthCheck = Callable[[str | None], object]


class _AuthInterceptor(grpc.aio.ServerInterceptor):
    """Authenticates a call before its request is read. Health and reflection need no credentials."""

    def __init__(self, auth_checks: Mapping[str, AuthCheck], default_check: AuthCheck) -> None:
        self._auth_checks, self._default_check = auth_checks, default_check
        self.call_tasks: WeakSet[Any] = WeakSet()  # one for each call in progress

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        self.call_tasks.add(asyncio.current_task())
        service = handler_call_details.method.split("/")[1]
        try:
            if service.startswith("kvbaton."):
                headers = dict(handler_call_details.invocation_metadata)
                self._auth_checks.get(service, self._default_check)(headers.get("authorization"))
        except KvbatonError as error:
            if service in self._auth_checks:
                _log_refusal(handler_call_details.method, headers, error)

            async def refuse(_: object, context: Context, error: KvbatonError = error) -> None:
                await abort(context, error)

            return grpc.stream_stream_rpc_method_handler(refuse)
        return await continuation(handler_call_details)


def _log_refusal(method: str, headers: Mapping[str, str], error: KvbatonError) -> None:
    line = RequestLine("", method, headers.get("x-request-id", ""))
    line.set_error(error)
    is_poll = method.endswith("/Status") and "authorization" not in headers  # a page that waits for its key
    line.write(0, logging.DEBUG if is_poll else logging.INFO)


@asynccontextmanager
async def listen(
    host: str, port: int, credentials: Credentials = Credentials(), auth_checks: Mapping[str, AuthCheck] = {}
) -> AsyncIterator[Server]:
    """`auth_checks` has the check for each public service, by name. Other services require the mesh token."""
    if port:
        bind(host, port, "--grpc-port").close()  # gRPC's own failure does not say why
    # Only public servers limit the message size. Internal messages, such as a step's input, may be larger.
    options = [
        *_SERVER_OPTIONS,
        ("grpc.max_receive_message_length", limits.MAX_MESSAGE_BYTES if auth_checks else -1),
        ("grpc.max_allowed_incoming_connections", descriptors.max_connections()),
    ]
    interceptor = _AuthInterceptor(auth_checks, credentials.authenticator.authenticate)
    server = grpc.aio.server(options=options, interceptors=[interceptor])
    servicer = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
    address, tls = join_address(host, port), credentials.tls
    port = server.add_secure_port(address, tls.for_server()) if tls else server.add_insecure_port(address)
    listening = Server(server, port, servicer, [], host, bool(tls))
    try:
        yield listening
    finally:
        for task in listening.background_tasks:
            task.cancel()
        await server.stop(None)
        # gRPC cancels the calls without waiting for them, and logs any that outlives the event loop.
        if call_tasks := list(interceptor.call_tasks):
            await asyncio.wait(call_tasks, timeout=1)


def _trailers(error: KvbatonError) -> tuple[tuple[str, str], ...]:
    values = {_ERROR_TRAILER: error.code.value, _PARAM_TRAILER: error.param, "retry-after": error.retry_after}
    return tuple((name, str(value)) for name, value in values.items() if value)


def as_rpc_error(error: KvbatonError) -> grpc.aio.AioRpcError:
    """The exception that a caller would see if its server passed this error to `abort`."""
    trailers = grpc.aio.Metadata(*_trailers(error))
    return grpc.aio.AioRpcError(
        grpc.StatusCode[error.code.name], grpc.aio.Metadata(), trailers, error.message
    )


async def abort(context: Context, error: KvbatonError) -> NoReturn:
    await context.abort(grpc.StatusCode[error.code.name], error.message[:2000], _trailers(error))


async def abort_as_stopped(context: Context) -> NoReturn:
    """To the caller the connection is lost, but it can tell that the server did not crash."""
    await context.abort(grpc.StatusCode.UNAVAILABLE, "The router was stopped.", ((_STOPPED_TRAILER, "1"),))


def was_stopped(error: Any) -> bool:
    return any(name == _STOPPED_TRAILER for name, _ in error.trailing_metadata() or ())


def is_connection_lost(error: Any) -> bool:
    """Whether a call failed because its server went away, rather than because that server refused it."""
    codes = grpc.StatusCode
    broken = error.code() in (codes.UNAVAILABLE, codes.CANCELLED, codes.INTERNAL)
    return broken and all(name != _ERROR_TRAILER for name, _ in error.trailing_metadata() or ())


def error_from(error: Any, address: str) -> KvbatonError:
    """Converts the gRPC error of a blocking or asyncio call to `address`."""
    code = Code.__members__.get(error.code().name, Code.INTERNAL)
    message = error.details() or code.name
    if is_connection_lost(error):
        fix = "Start one with `kvbaton serve MODEL`, or check its address and the TLS settings."
        code, message = Code.UNAVAILABLE, f"No router answers at {address}. {fix} gRPC says: {message}"
    trailers = {name: value for name, value in error.trailing_metadata() or ()}  # noqa: C416
    return KvbatonError(message, code, trailers.get(_PARAM_TRAILER), int(trailers.get("retry-after", 0)))
