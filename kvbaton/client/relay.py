"""Multiplexes calls over one stream to a router. Each looks like a gRPC call. relay.proto says why."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import grpc

from kvbaton.common import rpc
from kvbaton.common.credentials import Metadata
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.watchdog import within
from kvbaton.protos.v1.relay_pb2 import RelayedCall, ReplyBatch
from kvbaton.protos.v1.relay_pb2_grpc import RelayStub
from kvbaton.protos.v1.router_pb2 import Event, GenerateRequest, ResumeRequest

MAX_RELAYED_BYTES = 64 << 10  # a larger request would delay the others, so it gets its own gRPC call
IDLE_SECONDS = 60


class MultiplexedCall:
    def __init__(self, cancel: Callable[[], None]) -> None:
        self.cancel = cancel
        self._events: deque[Event] = deque()
        self._unread: dict[int, Event] = {}  # each choice's queued event that has tokens
        self._error: grpc.aio.AioRpcError | None = None
        self._ended = False
        self._changed = asyncio.Event()

    async def read(self) -> Event | None:
        while not (self._events or self._ended):
            self._changed.clear()
            await self._changed.wait()
        if self._events:
            event = self._events.popleft()
            if event.token_ids:
                del self._unread[event.choice]
            return event
        if self._error:
            raise self._error
        return None

    def receive(self, event: Event) -> None:
        """Merges each choice's unread events, so a slow reader blocks nobody and buffers only its output."""
        if (earlier := self._unread.get(event.choice)) is not None:
            self._events.remove(earlier)
            text = earlier.text + event.text
            reasoning = earlier.reasoning + event.reasoning
            offset = earlier.offset
            if event.HasField("progress"):
                earlier.ClearField("progress")
            earlier.MergeFrom(event)
            earlier.text, earlier.reasoning, earlier.offset, event = text, reasoning, offset, earlier
        self._events.append(event)
        if event.token_ids:
            self._unread[event.choice] = event
        self._ended = event.HasField("usage")
        self._changed.set()

    def fail(self, error: grpc.aio.AioRpcError) -> None:
        if not self._ended:
            self._error, self._ended = error, True
            self._changed.set()


class Relay:
    """One Relay stream. Once it has `ended`, after a failure or by being idle, create a new one."""

    def __init__(self, channel: grpc.aio.Channel, metadata: Metadata) -> None:
        self._ids = itertools.count(1)
        self._calls: dict[int, MultiplexedCall] = {}
        self._outbox: asyncio.Queue[RelayedCall] = asyncio.Queue()
        self._stream = RelayStub(channel).Carry(metadata=metadata)
        self._tasks = [asyncio.create_task(loop) for loop in (self._read(), self._write())]
        self.ended = False

    def call(self, request: GenerateRequest | ResumeRequest) -> MultiplexedCall:
        id = next(self._ids)

        def cancel() -> None:
            if self._calls.pop(id, None):
                self._outbox.put_nowait(RelayedCall(id=id))

        new = isinstance(request, GenerateRequest)
        self._outbox.put_nowait(RelayedCall(id=id, **{"generate" if new else "resume": request}))  # type: ignore[arg-type]
        return self._calls.setdefault(id, MultiplexedCall(cancel))

    async def _write(self) -> None:
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # `_read` sees the failure too
            while not self.ended:
                try:
                    await self._stream.write(await within(IDLE_SECONDS, self._outbox.get()))
                except TimeoutError:
                    self.ended = not self._calls
            self._stream.cancel()

    async def _read(self) -> None:
        error = grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, grpc.aio.Metadata(), grpc.aio.Metadata())
        try:
            while isinstance(replies := await self._stream.read(), ReplyBatch):
                for reply in replies.replies:
                    if not (call := self._calls.get(reply.id)):
                        continue
                    if reply.HasField("failure"):
                        f = reply.failure
                        self._calls.pop(reply.id).fail(
                            rpc.as_rpc_error(KvbatonError(f.message, Code[f.code], f.param, f.retry_after))
                        )
                    else:
                        call.receive(reply.event)
                        if reply.event.HasField("usage"):
                            del self._calls[reply.id]
        except grpc.aio.AioRpcError as failure:
            error = failure
        finally:
            self.ended = True
            self._tasks[1].cancel()
            while self._calls:
                self._calls.popitem()[1].fail(error)
