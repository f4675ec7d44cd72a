"""How a router with no keys gives its random admin key to the user who started it, and to nobody else.

It listens on an abstract Unix socket that is named after its gRPC address. The kernel tells it each caller's
user id. The socket needs no folder, and vanishes with the router.
"""

import asyncio
import os
import socket
import struct
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from kvbaton.common.addresses import is_wildcard
from kvbaton.common.errors import Code, KvbatonError

ANSWER_SECONDS = 5
_UCRED = struct.Struct("iII")  # pid, uid, gid
_ANY_HOST = "*"


@asynccontextmanager
async def offer_admin_key(key: str, host: str, port: int) -> AsyncIterator[None]:
    def answer(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if _is_this_user(writer.get_extra_info("socket")):
            writer.write(key.encode())
        writer.close()

    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(_socket_name(_ANY_HOST if is_wildcard(host) else _own_addresses(host)[0], port))
        except OSError as error:
            message = f"Cannot offer Admin on port {port}: {error}. Change --grpc-port, or give --admin-key."
            raise KvbatonError(message, Code.UNAVAILABLE) from None
        async with await asyncio.start_unix_server(answer, sock=listener):
            yield


def fetch_admin_key(address: str) -> str | None:
    """None unless the router at HOST:PORT has no keys, and is this user's on this host."""
    host, _, port = address.rpartition(":")
    own = _own_addresses(host.strip("[]"))
    for name in [*own, _ANY_HOST] if own else ():
        with suppress(OSError, UnicodeError), socket.socket(socket.AF_UNIX) as router:
            router.settimeout(ANSWER_SECONDS)
            router.connect(_socket_name(name, port))
            return (router.recv(256).decode() or None) if _is_this_user(router) else None
    return None


def _is_this_user(peer: socket.socket) -> bool:
    _, uid, _ = _UCRED.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size))
    return bool(uid == os.geteuid())


def _own_addresses(host: str) -> list[str]:
    """Those of the name's IP addresses that are this host's."""
    own = []
    with suppress(OSError, UnicodeError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                own.append(str(address[0]))
    return own


def _socket_name(host: str, port: int | str) -> str:
    return f"\0kvbaton-admin-{host}:{port}"
