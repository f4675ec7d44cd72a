"""Starts the single-service commands as children, and learns their addresses."""

import asyncio
import os
import signal
from collections.abc import Mapping

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.service import READY_FD
from kvbaton.common.settings import Settings
from kvbaton.common.watchdog import Watchdog
from kvbaton.launch.child import Child, python_command

START_SECONDS = 2 * 3600  # a large model may have to be fetched on several hosts


class Service(Child):
    def __init__(
        self, name: str, command: str, settings: Settings, variables: Mapping[str, str] = {}
    ) -> None:
        read_end, write_end = os.pipe()
        # Through the environment: other users can read a command line, and a URL may hold a password.
        environment = {
            k: v for k, v in os.environ.items() if k == "KVBATON_ROOT" or not k.upper().startswith("KVBATON_")
        }
        environment |= settings.environment() | {**variables, READY_FD: str(write_end)}
        super().__init__(name, python_command("kvbaton", command), environment, [write_end])
        os.close(write_end)
        self._pipe = os.fdopen(read_end, "rb", buffering=0)
        self.refusal: KvbatonError | None = None  # why it did not start, if it said so itself

    async def address(self, seconds: float = START_SECONDS) -> str:
        """Waits until the service is ready. Call it once."""
        try:
            async with asyncio.timeout(seconds):
                said = (await self._read()).decode(errors="replace")
                if said.startswith("!"):
                    code, _, message = said[1:].partition(" ")
                    self.refusal, said = KvbatonError(message, Code[code]), ""
                    self._pipe.close()
        except TimeoutError:
            self.send(signal.SIGKILL)
            raise KvbatonError(f"{self.name} was not ready in {seconds:g} s.", Code.UNAVAILABLE) from None
        if not said:
            raise KvbatonError(f"Start-up failed: {self.name} {await self.ended()}.", Code.UNAVAILABLE)
        return said.partition("\n")[0]

    async def ended_or_frozen(self, silence: float) -> str:
        """Once it is ready. A service that sends no sign of life for so many seconds is killed."""
        watchdog = Watchdog(silence)

        async def listen() -> None:
            while await self._read():
                watchdog.feed()

        async with asyncio.TaskGroup() as tasks:
            waits = [tasks.create_task(wait) for wait in (watchdog.expired(), listen())]
            done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            for wait in waits:
                wait.cancel()
        if waits[0] not in done:
            return await self.ended()
        self.send(signal.SIGKILL)
        await self.ended()
        return f"was silent for {silence:g} s"

    async def _read(self) -> bytes:
        """Empty once the service has ended."""
        if self._pipe.closed:
            return b""
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._pipe.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(self._pipe.fileno())
        if not (data := self._pipe.read(4096)):
            self._pipe.close()
        return data
