"""A process that does slow preparation once, and then forks children that share the result and its memory.

`serve` starts its services from one that has imported torch, and the sandbox its workers from one that has
built a tokenizer. The standard library's fork server can do neither: a process has only one, it can only
import modules, and its children's exit statuses are lost if it dies.
"""

import asyncio
import gc
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, Generic, NoReturn, TypeVar

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.parent_death import die_with
from kvbaton.common.service import log

T = TypeVar("T")

FROZEN_SECONDS = 5  # for a prepared server to fork
LENGTH = struct.Struct("<Q")
_SIGNAL = b"."


def pack(message: object) -> bytes:
    """A message to or from a child is a pickle, after its length."""
    data = pickle.dumps(message)
    return LENGTH.pack(len(data)) + data


def receive(connection: socket.socket) -> Any:
    """Reads a message from a blocking socket. Raises EOFError if the other end has closed it."""

    def read(size: int) -> bytes:
        if len(data := connection.recv(size, socket.MSG_WAITALL)) < size:
            raise EOFError
        return data

    return pickle.loads(read(*LENGTH.unpack(read(LENGTH.size))))


async def until_readable(connection: socket.socket) -> None:
    loop, readable, descriptor = asyncio.get_running_loop(), asyncio.Event(), connection.fileno()
    loop.add_reader(descriptor, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(descriptor)


class ForkedProcess:
    """A child process that `subprocess` did not start, with some methods of its `Popen`."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def poll(self) -> int | None:
        return self._reap(os.WNOHANG)

    def wait(self) -> int | None:
        return self._reap(0)

    def send_signal(self, signum: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, signum)

    def _reap(self, options: int) -> int | None:
        if self.returncode is None:
            exited, status = os.waitpid(self.pid, options)
            self.returncode = os.waitstatus_to_exitcode(status) if exited else None
        return self.returncode


class ForkServer(Generic[T]):
    """It starts at its first use, and again if it dies or freezes. It dies with the thread that starts it."""

    def __init__(self, prepare: Callable[[], T], run_child: Callable[[T, socket.socket], object]) -> None:
        """The server calls `prepare`. Each child calls `run_child` with the result and with its end of a
        connection, and then exits. Both functions must be picklable."""
        self._functions, self._lock = (prepare, run_child), asyncio.Lock()
        self._running: tuple[subprocess.Popen[bytes] | ForkedProcess, socket.socket] | None = None

    def start_as_fork(self) -> None:
        """Starts it now, with all that this process has imported. Call it before there is any thread or event
        loop, and outside any `with` block, because a child's exit unwinds the caller's stack."""
        (control, theirs), owner = socket.socketpair(), os.getpid()
        os.register_at_fork(after_in_child=control.close)
        sys.stdout.flush()
        if not (pid := os.fork()):
            os.setsid()  # so that it gets no Ctrl-C
            _serve(theirs, owner, *self._functions)
        theirs.close()
        self._running = ForkedProcess(pid), control

    async def fork(self) -> socket.socket:
        """Returns a non-blocking connection to a new child."""
        async with self._lock:
            try:
                with suppress(ConnectionError, TimeoutError):
                    return await self._fork()
                log.warning("A fork server has ended or frozen. Starting it again.")
                self.close()
                return await self._fork()
            except OSError as error:
                log.warning("A fork server cannot start a process: %r", error)
                raise KvbatonError(
                    "The server cannot start a process. See its log.", Code.UNAVAILABLE
                ) from None

    def close(self) -> None:
        """Its children go on."""
        if self._running:
            (process, control), self._running = self._running, None
            control.close()
            process.send_signal(signal.SIGKILL)
            process.wait()

    async def _fork(self) -> socket.socket:
        _, control = self._running = self._running or self._start_interpreter()
        await until_readable(control)  # the server's signal is never read, so this waits only once
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        with ExitStack() as on_failure:
            on_failure.callback(ours.close)
            with theirs:
                socket.send_fds(control, [_SIGNAL], [theirs.fileno()], socket.MSG_DONTWAIT)
            async with asyncio.timeout(FROZEN_SECONDS):
                await until_readable(ours)
            if not ours.recv(len(_SIGNAL)):
                raise ConnectionResetError("no child was forked")
            on_failure.pop_all()
        return ours

    def _start_interpreter(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        control, theirs = socket.socketpair()
        # The functions go in a file, since they may hold more than a socket takes without blocking.
        with theirs, open(os.memfd_create("kvbaton-fork-server"), "w+b") as functions:
            pickle.dump(self._functions, functions)
            functions.seek(0)
            # -P keeps the working directory off the path, so that it runs this very install.
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(os.getpid())]
            process = subprocess.Popen(
                command, stdin=functions, pass_fds=[theirs.fileno()], start_new_session=True
            )
        return process, control


def _serve(
    control: socket.socket,
    owner: int,
    prepare: Callable[[], T],
    run_child: Callable[[T, socket.socket], object],
) -> NoReturn:
    """Forks a child for each socket that it is sent."""
    die_with(owner)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service that drains still needs its fork server
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    gc.disable()
    prepared = prepare()
    gc.freeze()  # a collection would write to the pages that the children share, and so copy them
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the kernel reaps the children
    with suppress(ConnectionError):
        control.sendall(_SIGNAL)
    while connection := _next_connection(control):
        if not os.fork():
            control.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            with suppress(ConnectionError):  # the caller may have left, which `run_child` then finds
                connection.sendall(_SIGNAL)
            run_child(prepared, connection)
            sys.exit()
        connection.close()
    os._exit(0)


def _next_connection(control: socket.socket) -> socket.socket | None:
    """None once the owner has closed its end."""
    with suppress(ConnectionError):
        for descriptor in socket.recv_fds(control, len(_SIGNAL), 1)[1]:
            return socket.socket(fileno=descriptor)
    return None


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]), *pickle.load(sys.stdin.buffer))
