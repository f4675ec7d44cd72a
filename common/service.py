"""The life of a service's process: its id, its log, its signals and its word that it is ready."""

import asyncio
import logging
import os
import secrets
import signal
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

import uvloop

READY_FD = "KVBATON_READY_FD"  # a launcher's pipe, on which a service writes its address

log = logging.getLogger("kvbaton")


def new_id(kind: str) -> str:
    return f"{kind}-{secrets.token_hex(4)}"


def set_up_logging(name: str, level: str) -> None:
    logging.basicConfig(format=f"%(asctime)s {name} %(levelname)s %(message)s", datefmt="%H:%M:%S")
    log.setLevel(level.upper())


def announce_ready(address: str) -> None:
    if descriptor := os.environ.pop(READY_FD, None):
        with open(int(descriptor), "w") as pipe:
            print(address, file=pipe)
    else:
        log.info("ready at %s", address)


def run_until_signalled(main: Coroutine[Any, Any, None]) -> None:
    """Runs `main`, and cancels it at the first SIGINT, SIGTERM or SIGHUP."""

    async def run() -> None:
        task = asyncio.ensure_future(main)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(
                    number, lambda: task.cancelling() or task.cancel()
                )
        with suppress(asyncio.CancelledError):
            await task

    try:
        uvloop.run(run())
    except ExceptionGroup as group:
        cause: Exception = group
        while isinstance(cause, ExceptionGroup):
            cause = cause.exceptions[0]
        raise cause from None
