"""Hosts and ports: writing addresses, and binding listeners."""

import socket
from ipaddress import ip_address

from kvbaton.common.errors import Code, KvbatonError


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_wildcard(host: str) -> bool:
    return host in ("0.0.0.0", "::")


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def local_address(address: str) -> str:
    """The address at which this host reaches its own listener: a wildcard host becomes loopback."""
    name, _, port = address.rpartition(":")
    return f"127.0.0.1:{port}" if is_wildcard(name.strip("[]")) else address


def advertised(host: str, port: int, advertise: str | None) -> tuple[str, int]:
    """The host and port by which peers reach a listener."""
    if advertise is None:
        return socket.gethostname() if is_wildcard(host) else host, port
    name, _, given_port = advertise.rpartition(":")
    if name and given_port.isdigit() and (":" not in name or name.endswith("]")):
        return name.strip("[]"), int(given_port)
    return advertise.strip("[]"), port


def bind(host: str, port: int, flag: str) -> socket.socket:
    """A listening socket, or an error that says which flag to change."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    takes_ipv4_too = host == "::" and socket.has_dualstack_ipv6()  # as gRPC's own listeners do
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=takes_ipv4_too)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        message = f"Cannot listen on {join_address(host, port)}: {cause}. Change {flag} or --host."
        raise KvbatonError(message, Code.UNAVAILABLE) from None
