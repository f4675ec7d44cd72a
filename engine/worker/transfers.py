"""All KV that enters or leaves a group: hand-offs, prefixes from peers and for peers, and the disk.

A request has at most one transfer at a time. Its sequence keeps its blocks until that has ended.
"""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from kvbaton.common import rpc
from kvbaton.common.settings import WorkerSettings
from kvbaton.engine.core.kv_sources import FromPeer, KvSource, Received
from kvbaton.engine.core.loop import Engine
from kvbaton.engine.core.request import EngineRequest
from kvbaton.engine.core.sequence import Sequence
from kvbaton.engine.worker.disk_tier import DiskTier, disk_key
from kvbaton.engine.worker.kv_receiver import KvReceiver
from kvbaton.engine.worker.lease_service import LeaseService
from kvbaton.engine.worker.prefix_fetch import PrefixFetcher
from kvbaton.protos.v1.transfer_pb2 import KvEndpoint, KvLocation
from kvbaton.protos.v1.types_pb2 import GroupInfo
from kvbaton.protos.v1.worker_pb2 import AddRequest

T = TypeVar("T")


class Transfers:
    def __init__(
        self,
        engine: Engine,
        info: GroupInfo,
        endpoints: list[KvEndpoint],
        settings: WorkerSettings,
        dialer: rpc.Dialer,
        on_end: Callable[[EngineRequest], None],
    ) -> None:
        """`on_end` is called whenever a request's transfer has ended."""
        self._engine, self._kv, self._on_end = engine, engine.scheduler.kv, on_end
        pool, timeout = KvLocation(endpoints=endpoints, kv_dtype=info.kv_dtype), settings.transfer_timeout
        self.leases = LeaseService(engine, info.id, pool, timeout)
        self.disk = DiskTier(engine, disk_key(info, settings.kv_disk_salt)) if settings.kv_disk else None
        self._receiver = KvReceiver(engine, timeout, dialer)
        self._fetcher = PrefixFetcher(engine, self._receiver, self.disk)
        self._cancel: dict[EngineRequest, Callable[[], object]] = {}

    def __contains__(self, request: EngineRequest) -> bool:
        return request in self._cancel

    def prefix_sources(self, add: AddRequest, sequence: Sequence) -> list[KvSource]:
        """For a prompt that is to be computed here."""
        sources: list[KvSource] = [FromPeer(add.prefix)] if add.HasField("prefix") else []
        on_disk = self.disk.look_up(sequence) if self.disk else None
        return [*sources, on_disk] if on_disk else sources

    def fetch_prefix(self, sequence: Sequence, then: Callable[[], None]) -> None:
        """`then` is called in any case, once nothing writes to the sequence's blocks any more."""

        def finish(fetch: asyncio.Task[None]) -> None:
            then()
            if not fetch.cancelled():
                fetch.result()  # so that an unexpected error is logged

        self._run(sequence, self._fetcher.fetch(sequence), finish)

    def pull_hand_off(
        self, sequence: Sequence, address: str, then: Callable[[asyncio.Task[Received]], None]
    ) -> None:
        """As `fetch_prefix`. `address` is the prefill group's."""
        self._run(sequence, self._receiver.pull(sequence, address), then)

    def lease_hand_off(self, sequence: Sequence) -> None:
        self._begin(sequence, self.leases.lease_hand_off(sequence, partial(self._end, sequence)).end)

    def cancel(self, request: EngineRequest) -> None:
        if cancel := self._cancel.get(request):
            cancel()

    def _run(
        self, sequence: Sequence, work: Coroutine[Any, Any, T], then: Callable[[asyncio.Task[T]], None]
    ) -> None:
        def finish(task: asyncio.Task[T]) -> None:
            self._end(sequence)
            then(task)

        task = asyncio.create_task(work)
        task.add_done_callback(finish)
        self._begin(sequence, task.cancel)

    def _begin(self, sequence: Sequence, cancel: Callable[[], object]) -> None:
        self._kv.pin(sequence)
        self._cancel[sequence.request] = cancel

    def _end(self, sequence: Sequence) -> None:
        self._kv.unpin(sequence)
        del self._cancel[sequence.request]
        self._on_end(sequence.request)
        self._engine.wake()
