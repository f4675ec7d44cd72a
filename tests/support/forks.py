"""Forks the tests' kvbaton processes from one fork server, so that no mesh has to import torch again."""

import asyncio
import atexit
import functools
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from kvbaton.cli.main import main
from kvbaton.common.fork_server import ForkedProcess
from kvbaton.common.service import READY_FD
from kvbaton.launch.service_forks import FRONTEND_MODULES, GROUP_MODULES, RANK_MODULES, ServiceForkServer

_MODULES = [__name__, "kvbaton.launch.serve", "kvbaton.launch.executors"]
# A test may be running an event loop on its own thread. The server lives as long as this one.
_thread = ThreadPoolExecutor(1)


class Forked(ForkedProcess):
    """Adds the other methods of Popen that tests use."""

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def wait(self, timeout):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            assert time.monotonic() < deadline, f"process {self.pid} did not exit in {timeout} s"
            time.sleep(0.01)
        return self.returncode


@functools.cache
def _server():
    server = ServiceForkServer(_MODULES + FRONTEND_MODULES + GROUP_MODULES + RANK_MODULES)
    atexit.register(server.close)
    variables = {"OPENBLAS_NUM_THREADS": "1", "GRPC_VERBOSITY": "ERROR"}  # as `main` sets them
    with mock.patch.dict(os.environ, variables, PYTHONPATH=str(Path(__file__).parents[2])):
        _thread.submit(asyncio.run, server.fork()).result().close()
    return server


def fork_kvbaton(arguments, environment, log):
    forking = _server().fork_service(arguments[0], functools.partial(_run, arguments, log.name), environment)
    process, connection = _thread.submit(asyncio.run, forking).result()
    connection.close()
    return Forked(process.pid)


def _run(arguments, log):
    os.close(int(os.environ.pop(READY_FD)))  # it has no launcher
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv[1:] = arguments
    main()
