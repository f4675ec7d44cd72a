"""Checks, before `serve` starts its services, that they will accept each other's certificate."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc

from kvbaton.common import rpc
from kvbaton.common.addresses import advertised, join_address
from kvbaton.common.credentials import Tls
from kvbaton.common.errors import KvbatonError

LOOPBACK, TIMEOUT_SECONDS = "127.0.0.1", 10


def check_certificate_names(tls: Tls, host: str) -> None:
    """The groups are reached on loopback, and the routers by the name of `host`."""
    names = [tls.server_name] if tls.server_name else sorted({LOOPBACK, advertised(host, 0, None)[0]})
    server = grpc.server(ThreadPoolExecutor(1))
    address = join_address(LOOPBACK, server.add_secure_port(join_address(LOOPBACK, 0), tls.for_server()))
    server.start()
    try:
        for name in names:
            _check_handshake(address, replace(tls, server_name=name), names)
    finally:
        server.stop(None).wait()


def _check_handshake(address: str, tls: Tls, names: list[str]) -> None:
    """The server has no methods, so a call that reaches it fails as UNIMPLEMENTED."""
    with rpc.open_channel(grpc, address, tls, []) as channel:
        try:
            channel.unary_unary("/any/Method")(b"", timeout=TIMEOUT_SECONDS)
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.UNAVAILABLE:
                raise KvbatonError(
                    f"The services would refuse --tls-cert as {tls.server_name}. It must be signed by "
                    f"--tls-ca, and name {' and '.join(names)}. Or give a name that it has as "
                    f"--tls-server-name. gRPC says: {error.details()}"
                ) from None
