"""The Relay service: many Generate and Resume calls on one gRPC stream. relay.proto says why."""

import asyncio
from collections.abc import AsyncIterator

from kvbaton.common import rpc
from kvbaton.common.errors import KvbatonError, excerpt
from kvbaton.common.service import log
from kvbaton.protos.v1.relay_pb2 import Failure, RelayedCall, ReplyBatch
from kvbaton.protos.v1.router_pb2 import Event
from kvbaton.router.api.router import RouterService

MAX_UNSENT = 1024  # replies. At this limit the requests wait, and merge their tokens into fewer events.


class RelayService:
    def __init__(self, router: RouterService) -> None:
        self._router = router

    async def Carry(self, calls: AsyncIterator[RelayedCall], context: rpc.Context) -> None:
        async with self._router.streams.track(context):
            await self._carry(calls, context)

    async def _carry(self, calls: AsyncIterator[RelayedCall], context: rpc.Context) -> None:
        caller, running = self._router.caller(context), dict[int, asyncio.Task[None]]()
        unsent, has_unsent, has_room = ReplyBatch(), asyncio.Event(), asyncio.Event()

        async def serve(call: RelayedCall) -> None:
            async def send(event: Event) -> None:
                while len(unsent.replies) >= MAX_UNSENT:
                    has_room.clear()
                    await has_room.wait()
                unsent.replies.add(id=call.id, event=event)
                has_unsent.set()

            try:
                if call.HasField("generate"):
                    await self._router.manager.generate(call.generate, caller, send)
                else:
                    await self._router.manager.resume(call.resume, caller, send)
                return
            except KvbatonError as error:
                failure = Failure(
                    code=error.code.name,
                    message=error.message,
                    param=error.param or "",
                    retry_after=error.retry_after or 0,
                )
            except Exception:  # must not end the other calls
                log.exception(
                    "Request %s has failed", excerpt(call.generate.request_id or call.resume.request_id)
                )
                failure = Failure(code="INTERNAL", message="The router failed. Its log has the cause.")
            finally:
                running.pop(call.id, None)
            unsent.replies.add(id=call.id, failure=failure)
            has_unsent.set()

        async def write() -> None:
            nonlocal unsent
            # By the time this task runs, every request woken by the same group report has added its event.
            while await has_unsent.wait():
                has_unsent.clear()
                replies, unsent = unsent, ReplyBatch()
                has_room.set()
                await context.write(replies)

        # By this a client knows that it has reached a router. See ISOLATE_AFTER in client/resumable.py.
        await context.send_initial_metadata((("kvbaton-relay", "1"),))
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
