"""What every service's process needs: an id, logging, signal handling and readiness reporting."""

import asyncio
import logging
import math
import os
import secrets
import signal
import sys
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import uvloop

from kvbaton.common import descriptors
from kvbaton.common.errors import KvbatonError, first_cause
from kvbaton.common.log_format import LogFormat, formatter_for
from kvbaton.common.watchdog import HEARTBEAT_SECONDS

# This variable holds the descriptor of a socket to the launcher. A service writes its address to it
# and then heartbeats. If it cannot start, it writes the error instead.
READY_FD = "KVBATON_READY_FD"
# A SIGTERM to a process group can arrive twice, because a parent such as make passes its own on.
SAME_SIGNAL_SECONDS = 0.1

log = logging.getLogger("kvbaton")


def new_id(kind: str) -> str:
    return f"{kind}-{secrets.token_hex(4)}"


def set_up_logging(name: str, level: str, format: LogFormat = "text") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(formatter_for(name, format))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(format == "json")
    log.setLevel(level.upper())


def announce_ready(address: str) -> None:
    if descriptor := os.environ.pop(READY_FD, None):
        os.write(int(descriptor), f"{address}\n".encode())
        os.set_blocking(int(descriptor), False)
        _send_heartbeat(int(descriptor))
    else:
        log.info("ready at %s", address)


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Prints a `KvbatonError`, and tells it to a launcher that still waits for this service to be ready."""
    try:
        yield
    except KvbatonError as error:
        sys.stdout.flush()
        print(f"kvbaton: {error.message}", file=sys.stderr, flush=True)
        if descriptor := os.environ.pop(READY_FD, None):
            report = f"!{error.code.name} {error.message}".encode(errors="replace")
            with suppress(ConnectionError):
                os.write(int(descriptor), report[:4096])
        os._exit(1)  # a normal exit would wait for a thread that is stuck in a step


def _send_heartbeat(descriptor: int) -> None:
    with suppress(RuntimeError, ConnectionError, BlockingIOError):  # no event loop, or no reader
        asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, _send_heartbeat, descriptor)
        os.write(descriptor, b"\n")


def run_until_signalled(main: Coroutine[Any, Any, None], drain: Callable[[], bool] = bool) -> None:
    """Runs `main` until a signal cancels it. Each signal first calls `drain`, so that the service can tell
    a clean exit from a failure. SIGTERM cancels only if that returns False.

    SIGUSR1 only calls `drain`. The launcher sends it to a service that may have had a SIGTERM already.
    """

    async def run() -> None:
        loop, task, last_sigterm = asyncio.get_running_loop(), asyncio.ensure_future(main), -math.inf

        def stop(number: int) -> None:
            nonlocal last_sigterm
            if number == signal.SIGTERM:
                is_copy, last_sigterm = loop.time() - last_sigterm < SAME_SIGNAL_SECONDS, loop.time()
                if is_copy or drain():
                    return
            else:
                drain()
            if not task.cancelling():
                task.cancel()

        descriptors.raise_limit()
        loop.add_signal_handler(signal.SIGUSR1, drain)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
                loop.add_signal_handler(number, stop, number)
        with suppress(asyncio.CancelledError):
            await task

    try:
        uvloop.run(run())
    except ExceptionGroup as group:
        raise first_cause(group) from None
