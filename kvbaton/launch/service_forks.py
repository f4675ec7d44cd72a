"""Starts services from a fork server that has already imported their libraries.

A group then starts without spending seconds on importing torch, and all groups share torch's memory.
A forked service becomes a child of the process that asked for it, so it does not depend on the fork server.
"""

import importlib
import os
import signal
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from setproctitle import setproctitle

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.fork_server import ForkedProcess, ForkServer, pack, receive
from kvbaton.common.parent_death import die_with, set_child_subreaper
from kvbaton.common.service import READY_FD, exit_on_error
from kvbaton.engine.distributed.install import set_variables

RANK_MODULES = [f"kvbaton.engine.distributed.{name}" for name in ("rank", "rank_server")]
GROUP_MODULES = ["kvbaton.prefill_svc.service", "kvbaton.decode_svc.service", "kvbaton.engine.worker.process"]
FRONTEND_MODULES = ["kvbaton.router.main", "kvbaton.gateway.main"]


class ServiceForkServer(ForkServer[None]):
    def __init__(self, modules: Sequence[str]) -> None:
        super().__init__(partial(_preload, modules), _run_service)

    @classmethod
    def start(cls, modules: Sequence[str]) -> "ServiceForkServer":
        (server := cls(modules)).start_as_fork()
        return server

    async def fork_service(
        self, command: str, main: Callable[[], object], environment: Mapping[str, str]
    ) -> tuple[ForkedProcess, socket.socket]:
        """The service calls `main`, and `ps` shows it as `kvbaton COMMAND`. It reports on the socket."""
        connection = await self.fork()
        # This blocks for the milliseconds of one fork, so that no other orphan is adopted meanwhile.
        connection.setblocking(True)
        set_child_subreaper(True)
        try:
            connection.sendall(pack((os.getpid(), command, main, dict(environment))))
            return ForkedProcess(receive(connection)), connection
        except (OSError, EOFError):
            connection.close()
            raise KvbatonError(f"A new {command} process ended at once.", Code.UNAVAILABLE) from None
        finally:
            set_child_subreaper(False)


def _preload(modules: Sequence[str]) -> None:
    os.environ["SPT_NOENV"] = "1"  # or setproctitle would overwrite /proc/PID/environ
    setproctitle("kvbaton fork-server")
    set_variables({})
    for module in modules:
        importlib.import_module(module)


def _run_service(_: None, connection: socket.socket) -> None:
    try:
        owner, command, main, environment = receive(connection)
    except (EOFError, ConnectionError):  # the caller has left
        os._exit(0)
    _become_child_of(owner)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    connection.sendall(pack(os.getpid()))  # first, since its owner is blocked until then
    setproctitle(f"kvbaton {command}")
    os.environ.clear()
    os.environ.update(environment | {READY_FD: str(connection.detach())})
    with exit_on_error():
        main()


def _become_child_of(owner: int) -> None:
    """Goes on in a fork whose parent exits, so that `owner`, which is a subreaper just now, adopts it."""
    parent = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == parent:
        time.sleep(0.001)
    os.setsid()  # so that it gets no Ctrl-C, and its owner can stop the services in order
    die_with(owner)
