"""Keeps a service within its limit on open files. If it still runs out, gRPC logs that when it accepts."""

import resource

from kvbaton.common import limits

WANTED = 65_536
RESERVED = 256  # for all that a service opens besides its callers' connections


def raise_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, WANTED)), hard))


def max_connections() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return min(limits.MAX_CONNECTIONS, max(limit - RESERVED, limit // 2))
