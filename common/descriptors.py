"""Keeps a service within its limit on open files."""

import asyncio
import logging
import os
import resource

from kvbaton.common import limits

log = logging.getLogger("kvbaton")

WANTED = 65_536
RESERVED = 256  # for all that a service opens besides its callers' connections
CHECK_SECONDS = 1


def raise_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, WANTED)), hard))


def max_connections() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return min(limits.MAX_CONNECTIONS, max(limit - RESERVED, limit // 2))


async def warn_when_exhausted() -> None:
    """For an HTTP server, since uvloop then drops new connections silently. gRPC's servers log it."""
    was_exhausted = False
    while True:
        await asyncio.sleep(CHECK_SECONDS)
        try:
            os.close(os.open(os.devnull, os.O_RDONLY))
            was_exhausted = False
        except OSError as error:
            if not was_exhausted:
                log.warning("New connections fail: %s. Raise `ulimit -n`.", error.strerror)
            was_exhausted = True
