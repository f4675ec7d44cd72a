"""The router that the gateway talks to: a given one, or one that is registered in Redis."""

import asyncio
from contextlib import suppress
from typing import Any

from kvbaton.client.aio import AsyncClient
from kvbaton.client.messages import DEFAULT_ADDRESS
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.store import Store

STATUS_SECONDS = 5


class Upstream:
    def __init__(self, address: str | None, store: Store | None) -> None:
        self._store = None if address else store
        self._client = None if self._store else AsyncClient(address or DEFAULT_ADDRESS, STATUS_SECONDS)
        self._model: str | None = None

    @property
    def client(self) -> AsyncClient:
        if self._client is None:
            raise KvbatonError(
                "No router is registered in Redis yet. Start `kvbaton router`.", Code.UNAVAILABLE
            )
        return self._client

    async def status(self) -> dict[str, Any]:
        status = await self.client.status()
        self._model = status["model"]
        return status

    async def model(self) -> str:
        return self._model or str((await self.status())["model"])

    async def follow_registrations(self) -> None:
        """Moves to another router once ours is no longer registered and one is."""
        while self._store:
            with suppress(KvbatonError):
                addresses = [router.address for router in await self._store.routers()]
                if addresses and not (self._client and self._client.address in addresses):
                    # The old channel is not closed: its streams may still be running.
                    self._client, self._model = AsyncClient(addresses[0], STATUS_SECONDS), None
            await asyncio.sleep(0.5)
