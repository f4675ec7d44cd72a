"""What `serve` asks its routers: whether they use a group, and whether they still need old weights."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from kvbaton.client.aio import AsyncClient
from kvbaton.common.errors import Code, KvbatonError

JOIN_TIMEOUT_SECONDS = 30
POLL_SECONDS = 0.1
QUIET_SECONDS = 2  # in which a client that has lost its router resumes on another, or on the restarted one


class MeshRouters:
    def __init__(self, clients: list[AsyncClient]) -> None:
        self.clients = clients

    async def wait_for_groups(self, groups: list[str]) -> dict[str, Any]:
        """Waits until every router has the groups at these addresses, and gives the first router's status."""
        try:
            async with asyncio.timeout(JOIN_TIMEOUT_SECONDS):
                for client in reversed(self.clients):
                    status: dict[str, Any] = {"groups": []}
                    while not {group["address"] for group in status["groups"]}.issuperset(groups):
                        await asyncio.sleep(0.02)
                        with suppress(KvbatonError):
                            status = await client.status()
        except TimeoutError:
            message = f"The groups did not reach the routers in {JOIN_TIMEOUT_SECONDS} s."
            raise KvbatonError(message, Code.UNAVAILABLE) from None
        if incompatible := [
            g for g in status["groups"] if g["address"] in groups and g["state"] == "incompatible"
        ]:
            raise KvbatonError(incompatible[0]["problem"], Code.FAILED_PRECONDITION)
        return status

    async def wait_for_old_requests(self) -> None:
        """Returns once every router has said for a while that no request needs a group on standby."""
        quiet_since = time.monotonic()
        while time.monotonic() < quiet_since + QUIET_SECONDS:
            await asyncio.sleep(POLL_SECONDS)
            idle = set(await asyncio.gather(*map(_id_if_idle, self.clients))) - {None}
            if len(idle) < len(self.clients):  # a client whose router is down gets the answer of another
                quiet_since = time.monotonic()

    async def can_chat(self) -> bool:
        with suppress(KvbatonError):
            return bool(await self.clients[0].tokenize([{"role": "user", "content": "Hello!"}]))
        return False


async def _id_if_idle(router: AsyncClient) -> str | None:
    with suppress(KvbatonError):
        await router.prefer_first_router()
        listed = (await router.status())["routers"]
        return None if any(each["on_old_weights"] for each in listed) else str(listed[0]["id"])
    return None
