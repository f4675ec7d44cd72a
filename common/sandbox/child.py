"""The sandbox's processes: one fork server, and the workers that it forks.

The server builds an object, such as a tokenizer, once. Each worker gets a copy of it by the fork, in about
a millisecond, and then calls functions on it. Every message is a pickle, after its length.
"""

import fcntl
import gc
import os
import pickle
import resource
import signal
import socket
import struct
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from kvbaton.common import limits
from kvbaton.common.errors import KvbatonError

LENGTH = struct.Struct("<Q")
READY = b"."  # a worker sends this first, so that a failure to start is not taken for a crash


def pack(message: object) -> bytes:
    data = pickle.dumps(message)
    return LENGTH.pack(len(data)) + data


def _serve_forks(control: socket.socket) -> None:
    """Reads the function that builds the object. Then forks a worker for each socket that it is sent."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service that drains still needs its sandbox
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the kernel reaps the workers
    target = _receive(control)()
    gc.freeze()
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection, suppress(OSError):
            if not os.fork():
                try:
                    control.close()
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
    connection.setblocking(True)
    connection.sendall(READY)
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    first_peak = _peak_bytes()
    while True:
        seconds, niceness, work = _receive(connection)
        os.nice(max(niceness - os.nice(0), 0))
        signal.setitimer(signal.ITIMER_PROF, seconds)
        fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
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


def _receive(connection: socket.socket) -> Any:
    def read(size: int) -> bytes:
        if len(data := connection.recv(size, socket.MSG_WAITALL)) < size:
            sys.exit()
        return data

    return pickle.loads(read(*LENGTH.unpack(read(LENGTH.size))))


if __name__ == "__main__":
    _serve_forks(socket.socket(fileno=sys.stdin.fileno()))
