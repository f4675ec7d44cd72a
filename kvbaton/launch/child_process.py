"""A child process that cannot outlive its parent."""

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence

from kvbaton.common import parent_death
from kvbaton.common.fork_server import ForkedProcess
from kvbaton.common.watchdog import within

GRACE_SECONDS = 3


def spawn(
    command: Sequence[str],
    environment: Mapping[str, str],
    pass_fds: Sequence[int] = (),
    stdout: int | None = None,
    umask: int = -1,
) -> subprocess.Popen[bytes]:
    """Call it on the main thread: the kernel kills the child when the thread that started it exits."""
    wrapper = [sys.executable, "-I", "-S", parent_death.__file__, str(os.getpid())]
    # In a session of its own it does not get Ctrl-C, so the parent can stop its children in order.
    return subprocess.Popen(
        [*wrapper, *command],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        pass_fds=pass_fds,
        start_new_session=True,
        umask=umask,
    )


class ChildProcess:
    def __init__(self, name: str, process: subprocess.Popen[bytes] | ForkedProcess) -> None:
        self.name, self._process, self.pid = name, process, process.pid

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    async def wait(self) -> str:
        """Waits for the process to exit. Returns how it did, as a phrase for a message."""
        interval = 0.01
        while (code := self._process.poll()) is None:  # noqa: ASYNC110 (a pidfd would need Linux 5.3)
            await asyncio.sleep(interval := min(1.2 * interval, 0.25))
        if code >= 0:
            return f"exited with status {code}"
        hint = " (out of memory, perhaps)" if -code == signal.SIGKILL else ""
        return f"was killed by {signal.Signals(-code).name}{hint}"

    def send_signal(self, signum: signal.Signals) -> None:
        self._process.send_signal(signum)


async def stop(children: Iterable[ChildProcess], signum: signal.Signals = signal.SIGTERM) -> None:
    """Sends each child the signal, and kills those that have not exited after GRACE_SECONDS."""

    async def stop_one(child: ChildProcess) -> None:
        child.send_signal(signum)
        child.send_signal(signal.SIGCONT)
        try:
            await within(GRACE_SECONDS, child.wait())
        except TimeoutError:
            child.send_signal(signal.SIGKILL)
            await child.wait()

    await asyncio.gather(*map(stop_one, children))
