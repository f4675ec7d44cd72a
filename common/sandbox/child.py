"""A worker of the sandbox. It is forked with a copy of an object, such as a tokenizer, in about a
millisecond, and then calls functions on it."""

import fcntl
import os
import resource
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from kvbaton.common import limits
from kvbaton.common.errors import KvbatonError
from kvbaton.common.fork_server import pack, receive


def run_worker(target: object, connection: socket.socket) -> None:
    try:
        _set_limits()
        _serve_calls(connection, target)
    finally:
        os._exit(0)


def _set_limits() -> None:
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    hard_limit = resource.getrlimit(resource.RLIMIT_AS)[1]
    if not 0 <= hard_limit < in_use + limits.SANDBOX_BYTES:
        resource.setrlimit(resource.RLIMIT_AS, (in_use + limits.SANDBOX_BYTES, hard_limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # if the host runs out of memory, this goes first
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # a crash's message may quote the input


def _serve_calls(connection: socket.socket, target: object) -> None:
    """Two signals end a call even inside native code: SIGPROF at its time limit, and SIGIO if the service
    closes the socket."""
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    first_peak = _peak_bytes()
    while True:
        seconds, niceness, work = receive(connection)
        os.nice(max(niceness - os.nice(0), 0))
        signal.setitimer(signal.ITIMER_PROF, seconds)
        fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
        with suppress(BlockingIOError):
            if not connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT):  # it was closed before that
                return
        result = _call(work, target)
        fcntl.fcntl(connection, fcntl.F_SETFL, 0)
        signal.setitimer(signal.ITIMER_PROF, 0)
        connection.sendall(pack((result, _peak_bytes() - first_peak)))


def _call(work: Callable[[object], object], target: object) -> object:
    try:
        return work(target)
    except KvbatonError as error:
        return error
    except (MemoryError, RecursionError):
        raise  # the input is the cause, so this counts as a crash
    except Exception:
        return RuntimeError(f"In the sandbox: {traceback.format_exc()}")


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
