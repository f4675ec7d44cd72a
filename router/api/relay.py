"""The Relay service: many Generate and Resume calls on one gRPC stream. relay.proto says why."""

import asyncio
from collections.abc import AsyncIterator

from kvbaton.common import rpc
from kvbaton.common.errors import KvbatonError
from kvbaton.common.service import log
from kvbaton.protos.v1.relay_pb2 import Failure, RelayedCall, Replies
from kvbaton.protos.v1.router_pb2 import Event
from kvbaton.router.api.router import RouterService

MAX_UNSENT = 1024  # replies. Beyond that, each request merges its tokens into fewer events.


class RelayService:
    def __init__(self, router: RouterService) -> None:
        self._router = router

    async def Carry(self, calls: AsyncIterator[RelayedCall], context: rpc.Context) -> None:
        tenant, running = self._router.tenant(context), dict[int, asyncio.Task[None]]()
        unsent, due, taken = Replies(), asyncio.Event(), asyncio.Event()

        async def serve(call: RelayedCall) -> None:
            async def send(event: Event) -> None:
                while len(unsent.replies) >= MAX_UNSENT:
                    taken.clear()
                    await taken.wait()
                unsent.replies.add(id=call.id, event=event)
                due.set()

            try:
                if call.HasField("generate"):
                    await self._router.manager.generate(call.generate, tenant, send)
                else:
                    await self._router.manager.resume(call.resume, tenant, send)
                return
            except KvbatonError as error:
                failure = Failure(code=error.code.name, message=error.message, param=error.param or "")
            except Exception:  # must not end the other calls
                log.exception(
                    "Request %s has failed", (call.generate.request_id or call.resume.request_id)[:128]
                )
                failure = Failure(code="INTERNAL", message="The router failed. Its log has the cause.")
            finally:
                running.pop(call.id, None)
            unsent.replies.add(id=call.id, failure=failure)
            due.set()

        async def write() -> None:
            nonlocal unsent
            while await due.wait():  # by now, every request that a report woke has added its event
                due.clear()
                replies, unsent = unsent, Replies()
                taken.set()
                await context.write(replies)

        writer = asyncio.create_task(write())
        try:
            async for call in calls:
                if task := running.pop(call.id, None):
                    task.cancel()
                elif call.WhichOneof("request"):
                    running[call.id] = asyncio.create_task(serve(call))
        finally:
            tasks = [writer, *running.values()]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
