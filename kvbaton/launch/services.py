"""Starts the single-service commands as children, and learns their addresses."""

import asyncio
import os
from collections.abc import Mapping

from kvbaton.common.child import Child, python_command
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.service import READY_FD
from kvbaton.common.settings import Settings


class Service(Child):
    def __init__(
        self, name: str, command: str, settings: Settings, variables: Mapping[str, str] = {}
    ) -> None:
        self.command = command
        read_end, write_end = os.pipe()
        # Through the environment: other users can read a command line, and a URL may hold a password.
        environment = {
            k: v for k, v in os.environ.items() if k == "KVBATON_ROOT" or not k.upper().startswith("KVBATON_")
        }
        environment |= settings.environment() | {**variables, READY_FD: str(write_end)}
        super().__init__(name, python_command("kvbaton", command), environment, [write_end])
        os.close(write_end)
        self._pipe = read_end

    async def address(self) -> str:
        """Waits until the service is ready. Call it once."""
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._pipe, readable.set)
        try:
            await readable.wait()
            address = os.read(self._pipe, 1024).decode().strip()
        finally:
            loop.remove_reader(self._pipe)
            os.close(self._pipe)
        if not address:
            raise KvbatonError(f"Start-up failed: {self.name} {await self.ended()}.", Code.UNAVAILABLE)
        return address
