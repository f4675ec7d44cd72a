"""Starts `kvbaton COMMAND` by forking a process that has already imported the command's libraries.

A group then starts without spending seconds on importing torch, and all groups share torch's memory.
A forked service becomes a child of the process that asked for it, so it does not depend on the fork server.
"""

import asyncio
import gc
import importlib
import os
import pickle
import runpy
import signal
import socket
import struct
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn, Self

from setproctitle import setproctitle

from kvbaton.common.service import log
from kvbaton.engine.distributed.install import set_variables
from kvbaton.launch.parent_death import set_child_subreaper, set_parent_death_signal

RANK_MODULES = [f"kvbaton.engine.distributed.{name}" for name in ("rank", "rank_server")]
GROUP_MODULES = ["kvbaton.prefill_svc.service", "kvbaton.decode_svc.service", "kvbaton.engine.worker.process"]
FRONTEND_MODULES = ["kvbaton.router.main", "kvbaton.gateway.main"]

FORK_TIMEOUT_SECONDS = 5  # the caller's event loop is blocked meanwhile
MAX_DESCRIPTORS = 8
SIGNAL = b"."
PID = struct.Struct("<i")


@dataclass(frozen=True)
class _Request:
    arguments: Sequence[str]
    environment: Mapping[str, str]
    descriptor_variables: Sequence[str]  # they name the descriptors that come after stdout and stderr


class ForkedProcess:
    """A child process, with the methods of `subprocess.Popen` that the launcher uses."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def poll(self) -> int | None:
        if self.returncode is None:
            exited, status = os.waitpid(self.pid, os.WNOHANG)
            self.returncode = os.waitstatus_to_exitcode(status) if exited else None
        return self.returncode

    def send_signal(self, signum: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, signum)


class ServiceForkServer:
    def __init__(self, control: socket.socket, pid: int) -> None:
        """Takes a child process that is in `run_fork_server`, with the other end of `control`."""
        self._control, self._server = control, ForkedProcess(pid)

    @classmethod
    def start(cls, modules: Sequence[str]) -> Self:
        """The server is itself a fork of this process, which must not have threads or an event loop yet."""
        (control, theirs), owner = socket.socketpair(), os.getpid()
        os.register_at_fork(after_in_child=control.close)
        sys.stdout.flush()
        if not (pid := os.fork()):
            run_fork_server(theirs, owner, modules)
        theirs.close()
        return cls(control, pid)

    async def wait_until_ready(self) -> None:
        """Waits for the imports. Call it once, before `fork`."""
        self._control.setblocking(False)
        await asyncio.get_running_loop().sock_recv(self._control, len(SIGNAL))
        self._control.settimeout(FORK_TIMEOUT_SECONDS)

    def fork(
        self,
        arguments: Sequence[str],
        environment: Mapping[str, str],
        descriptors: Mapping[str, int],
        output: tuple[int, int] = (1, 2),
    ) -> ForkedProcess | None:
        """The child gets each of the descriptors, and its number in the variable of that name.

        Returns None if the server has died or frozen, or an import failed. Start a new interpreter then.
        """
        ours, theirs = socket.socketpair()
        try:
            with ours, theirs, _adopting_orphans():
                socket.send_fds(self._control, [SIGNAL], [theirs.fileno(), *output, *descriptors.values()])
                self._control.sendall(pickle.dumps(_Request(arguments, dict(environment), list(descriptors))))
                (pid,) = PID.unpack(self._control.recv(PID.size))
                ours.sendall(SIGNAL)  # without it the child exits, so a timeout leaves no second service
        except (OSError, struct.error):
            if self._control.fileno() >= 0:
                log.warning("A fork server does not answer. Its services will take longer to start.")
            self.close()
            return None
        return ForkedProcess(pid)

    def close(self) -> None:
        self._control.close()
        self._server.send_signal(signal.SIGKILL)
        if self._server.returncode is None:
            self._server.returncode = os.waitpid(self._server.pid, 0)[1]


@contextmanager
def _adopting_orphans() -> Iterator[None]:
    set_child_subreaper(True)
    try:
        yield
    finally:
        set_child_subreaper(False)


def run_fork_server(control: socket.socket, owner: int, modules: Sequence[str]) -> NoReturn:
    arguments = _serve_forks(control, owner, modules)
    setproctitle(f"kvbaton {arguments[0]}")
    sys.argv[1:] = arguments
    runpy.run_module("kvbaton", run_name="__main__")
    sys.exit()


def _serve_forks(control: socket.socket, owner: int, modules: Sequence[str]) -> Sequence[str]:
    """Returns only in a new service, with that service's arguments."""
    try:
        _detach(owner)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.environ["SPT_NOENV"] = "1"  # or setproctitle would overwrite /proc/PID/environ
        setproctitle("kvbaton fork-server")
        _preload(modules)
        control.sendall(SIGNAL)
        with control, control.makefile("rb") as requests:
            while descriptors := socket.recv_fds(control, 1, MAX_DESCRIPTORS)[1]:
                request = pickle.load(requests)
                if pid := _fork_orphan():
                    control.sendall(PID.pack(pid))
                    for descriptor in descriptors:
                        os.close(descriptor)
                else:
                    if not os.read(descriptors[0], len(SIGNAL)):
                        break
                    os.close(descriptors[0])
                    _detach(owner)
                    _apply(request, descriptors[1:])
                    return list(request.arguments)
    except BaseException:
        # The service that is started instead has the same trouble, and reports it.
        os._exit(1)
    os._exit(0)


def _preload(modules: Sequence[str]) -> None:
    set_variables({})
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # a collection would write to the pages that the services share, and so copy them
    gc.enable()


def _fork_orphan() -> int:
    """Like os.fork, but through a process that exits at once, so that the owner adopts the child."""
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as reader, open(write_end, "wb", buffering=0) as writer:
        if intermediate := os.fork():
            writer.close()
            os.waitpid(intermediate, 0)
            return int(PID.unpack(reader.read(PID.size))[0])
        if pid := os.fork():
            writer.write(PID.pack(pid))
            os._exit(0)
    return 0


def _detach(owner: int) -> None:
    """From now on this process gets no Ctrl-C, and is killed when `owner` dies."""
    os.setsid()
    set_parent_death_signal(signal.SIGKILL)
    if os.getppid() != owner:
        os._exit(1)


def _apply(request: _Request, descriptors: Sequence[int]) -> None:
    stdout, stderr, *named = descriptors
    for received, standard in ((stdout, 1), (stderr, 2)):
        os.dup2(received, standard)
        os.close(received)
    os.environ.clear()
    os.environ.update(request.environment)
    os.environ.update(zip(request.descriptor_variables, map(str, named), strict=True))
