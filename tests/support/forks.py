"""Forks the tests' kvbaton processes from one fork server, so that no mesh has to import torch again."""

import asyncio
import atexit
import functools
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from kvbaton.launch import fork_server


class Forked(fork_server.ForkedProcess):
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
    """It is a new interpreter, because pytest's process has threads."""
    control, theirs = socket.socketpair()
    variables = os.environ | {"OPENBLAS_NUM_THREADS": "1", "GRPC_VERBOSITY": "ERROR"}  # as `main` sets them
    with theirs:
        command = [sys.executable, "-P", __file__, str(theirs.fileno())]
        process = subprocess.Popen(command, env=variables, pass_fds=[theirs.fileno()])
    server = fork_server.ServiceForkServer(control, process.pid)
    with ThreadPoolExecutor(1) as thread:  # a test may be running an event loop on this one
        thread.submit(asyncio.run, server.wait_until_ready()).result()
    atexit.register(lambda: (control.close(), process.wait()))
    return server


def fork_kvbaton(arguments, environment, log):
    return Forked(_server().fork(arguments, environment, {}, (log.fileno(), log.fileno())).pid)


if __name__ == "__main__":
    modules = ["kvbaton.cli.main", "kvbaton.launch.serve", "kvbaton.launch.executors"]
    modules += fork_server.FRONTEND_MODULES + fork_server.GROUP_MODULES + fork_server.RANK_MODULES
    fork_server.run_fork_server(socket.socket(fileno=int(sys.argv[1])), os.getppid(), modules)
