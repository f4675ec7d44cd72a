"""A child process that cannot outlive its parent."""

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from kvbaton.common.watchdog import within

GRACE_SECONDS = 3


def python_command(module: str, *arguments: str) -> list[str]:
    # -P keeps the working directory off the path, so that the child runs this very install.
    return [sys.executable, "-P", "-m", module, *arguments]


class Child:
    def __init__(
        self, name: str, command: Sequence[str], environment: Mapping[str, str], pass_fds: Sequence[int] = ()
    ) -> None:
        """Call on the main thread: the kernel ties the child to the thread that starts it."""
        self.name = name
        tether = [
            sys.executable,
            "-I",
            "-S",
            str(Path(__file__).with_name("parent_death.py")),
            str(os.getpid()),
        ]
        # Its own session: Ctrl-C reaches only the parent, which stops its children in order.
        self._process = subprocess.Popen(
            [*tether, *command],
            env=environment,
            stdin=subprocess.DEVNULL,
            pass_fds=pass_fds,
            start_new_session=True,
        )
        self.pid = self._process.pid

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    async def ended(self) -> str:
        """Waits for the end, and says what it was."""
        pause = 0.01
        while self.running:  # noqa: ASYNC110 (a pidfd would need Linux 5.3)
            await asyncio.sleep(pause := min(1.2 * pause, 0.25))
        code = self._process.returncode
        if code >= 0:
            return f"exited with status {code}"
        hint = " (out of memory, perhaps)" if -code == signal.SIGKILL else ""
        return f"was killed by {signal.Signals(-code).name}{hint}"

    def send(self, number: signal.Signals) -> None:
        self._process.send_signal(number)


async def stop(children: Iterable[Child], number: signal.Signals = signal.SIGTERM) -> None:
    async def stop_one(child: Child) -> None:
        child.send(number)
        child.send(signal.SIGCONT)
        try:
            await within(GRACE_SECONDS, child.ended())
        except TimeoutError:
            child.send(signal.SIGKILL)
            await child.ended()

    await asyncio.gather(*map(stop_one, children))
