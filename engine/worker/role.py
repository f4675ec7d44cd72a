"""What the prefill and decode roles share: commands from the routers go to the scheduler, and the
engine's output goes back to them in reports."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

from kvbaton.common import rpc
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.service import log
from kvbaton.common.settings import RoleName, WorkerSettings
from kvbaton.common.watchdog import Watchdog
from kvbaton.engine.core.loop import Engine
from kvbaton.engine.core.outputs import ChunkOutput
from kvbaton.engine.core.request import EngineRequest
from kvbaton.engine.core.sequence import Sequence, SequenceState
from kvbaton.engine.planning.sizing import EngineSizes
from kvbaton.engine.worker.disk_tier import DiskTier, disk_key
from kvbaton.engine.worker.intake import Intake
from kvbaton.engine.worker.kv_receiver import KvReceiver
from kvbaton.engine.worker.lease_service import LeaseService
from kvbaton.engine.worker.prefix_fetch import PrefixFetch
from kvbaton.engine.worker.router_connection import RouterConnection
from kvbaton.protos.v1 import types_pb2
from kvbaton.protos.v1.transfer_pb2 import KvEndpoint, KvLocation
from kvbaton.protos.v1.types_pb2 import GroupInfo
from kvbaton.protos.v1.worker_pb2 import AddRequest, Command, Report

MAX_REPORT_WAIT_SECONDS = 0.5  # how long a router that reads slowly may hold up an isolated step
MOVE_SECONDS = 1.0  # that a draining group waits for the next pull of its moved streams' KV


@dataclass(frozen=True)
class WorkerContext:
    """What a role is given of its group."""

    info: GroupInfo
    engine: Engine
    kv_endpoints: list[KvEndpoint]
    vocabulary: int
    token_bytes: int  # of one token's KV
    settings: WorkerSettings
    dialer: rpc.Dialer


def describe_sizes(sizes: EngineSizes, settings: WorkerSettings) -> GroupInfo:
    """The part of a group's info that gives its layout and capacity."""
    return GroupInfo(
        tp=settings.tp,
        pp=settings.pp,
        dtype=sizes.dtype,
        kv_dtype=sizes.kv_dtype,
        block_size=sizes.block_size,
        kv_blocks_total=sizes.num_blocks,
        max_tokens=sizes.max_model_len,
        max_sequences=settings.max_sequences,
    )


class RoleService(ABC):
    """The base of the Prefill and Decode gRPC services.

    It keeps a request until its sequences have finished and its KV transfer has ended.
    """

    kind: ClassVar[types_pb2.Role.ValueType]
    name: ClassVar[RoleName]
    service: ClassVar[str]

    def __init__(self, worker: WorkerContext) -> None:
        self.worker, self.engine, self.scheduler = worker, worker.engine, worker.engine.scheduler
        self.requests: dict[int, EngineRequest] = {}  # by attempt id
        self.draining = asyncio.Event()
        self.rank_threads: list[int] = []  # see `Report`
        self._routers: list[RouterConnection] = []
        self._router_of: dict[EngineRequest, RouterConnection] = {}
        self._cancel_transfer: dict[EngineRequest, Callable[[], object]] = {}
        self._intake = Intake(self.name, worker.info, worker.vocabulary)
        info, s, timeout = worker.info, worker.settings, worker.settings.transfer_timeout
        pool = KvLocation(endpoints=worker.kv_endpoints, kv_dtype=info.kv_dtype)
        self.leases = LeaseService(self.engine, info.id, pool, timeout)
        self.receiver = KvReceiver(self.engine, timeout, worker.dialer)
        self._disk = DiskTier(self.engine, disk_key(info, s.kv_disk_salt)) if s.kv_disk else None
        worker.info.shares_prefixes = True
        worker.info.max_draft_tokens = worker.engine.max_draft_tokens
        worker.info.draft_model = worker.settings.draft_model or ""
        self.engine.metrics.requests.set_function(lambda: len(self.requests))

    @abstractmethod
    def add_to(self, server: rpc.Server) -> None: ...

    @abstractmethod
    def begin_hand_off(self, sequence: Sequence) -> None:
        """The sequence of a request with `hand_off` has got its blocks."""

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.engine.run(self))
            if self._disk:
                tasks.create_task(self._disk.write_behind())

    # From the routers

    async def Attach(self, commands: AsyncIterator[Command], context: rpc.Context) -> None:
        router = RouterConnection(self.worker.info, list(self.scheduler.kv.pool.cached))
        watchdog = Watchdog(self.worker.settings.liveness_timeout)

        async def read() -> None:
            async for command in commands:
                watchdog.feed()
                try:
                    self._handle(router, command)
                except Exception as error:
                    self._fail(router, command.attempt_id, error)

        self._routers.append(router)
        self.engine.wake()
        loops = (read(), watchdog.expired(), router.write_reports(context), router.send_heartbeats())
        tasks = list(map(asyncio.create_task, loops))
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._routers.remove(router)
            for request in [request for request, owner in self._router_of.items() if owner is router]:
                self.abort(request)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def handle_command(self, request: EngineRequest, command: Command) -> None:
        if command.HasField("abort"):
            if self.draining.is_set() and any(s.num_computed for s in request.sequences):
                self.leases.last_wanted = self.engine.clock()
            self.abort(request, command.abort.choice if command.abort.HasField("choice") else None)

    def abort(self, request: EngineRequest, choice: int | None = None) -> None:
        for sequence in [s for s in request.sequences if choice is None or s.choices == [choice]]:
            self.scheduler.finish(sequence)
        if not request.sequences:
            self.cancel_transfer(request)
        self.forget_if_done(request)

    def _handle(self, router: RouterConnection, command: Command) -> None:
        if command.HasField("add_request"):
            self._add_request(router, command.attempt_id, command.add_request)
        elif command.HasField("drain"):
            self.drain()
        elif command.HasField("incompatible"):
            router.compatible = False
        elif request := self.requests.get(command.attempt_id):
            self.handle_command(request, command)
        else:  # a heartbeat, or a command for a request that has just ended
            return
        self.engine.wake()

    def _add_request(self, router: RouterConnection, attempt_id: int, add: AddRequest) -> None:
        router.requests_seen += 1
        same_key = [request for request in self.requests.values() if request.key == add.request_key]
        if any(request.epoch > add.epoch for request in same_key):
            router.report.dropped.add(attempt_id=attempt_id, superseded=True)
            return
        try:
            if attempt_id in self.requests:
                raise KvbatonError("The attempt has already started.")
            self._intake.check(add)
        except KvbatonError as error:
            router.report.dropped.add(attempt_id=attempt_id, reason=error.message)
            return
        for older in [request for request in same_key if request.epoch < add.epoch]:
            self._router_of[older].report.dropped.add(attempt_id=older.attempt_id, superseded=True)
            self.abort(older)
        request = self._intake.request(attempt_id, add)
        tokens = request.prompt + add.output_token_ids[:]
        self.requests[attempt_id], self._router_of[request] = request, router
        sequence = Sequence(request, add.choices[:], tokens, add.num_tokens_to_isolate, self.engine.clock())
        if self._disk and not self._is_handed_kv(request):
            self._disk.look_up(sequence)
        self.scheduler.add(sequence, receives_kv=self._is_handed_kv(request))

    def _is_handed_kv(self, request: EngineRequest) -> bool:
        return request.hand_off and self.kind == types_pb2.ROLE_DECODE

    # From the engine

    def on_allocated(self, sequence: Sequence) -> None:
        request, cached = sequence.request, sequence.request.num_cached_tokens or 0
        self.engine.metrics.cached_tokens.inc(cached)
        if not self._is_handed_kv(request):
            self.engine.load_meter.count_hit("pool", cached, cached * self.worker.token_bytes)
        if self._disk:
            self._disk.on_pool_hit(sequence.block_hashes[: cached // self.scheduler.kv.block_size])
        if request.num_prefix_tokens and sequence.state is SequenceState.RECEIVING:
            self._fetch_prefix(sequence)
        else:
            self._report_allocated(sequence, cached)

    def _report_allocated(self, sequence: Sequence, cached: int) -> None:
        request = sequence.request
        request.span.add_event("has its blocks", cached_tokens=cached)
        self._router_of[request].report.allocated.add(attempt_id=request.attempt_id, cached_tokens=cached)
        if request.hand_off:
            self.begin_hand_off(sequence)

    def on_outputs(self, outputs: list[ChunkOutput]) -> None:
        for output in outputs:
            request = output.chunk.sequence.request
            report = self._router_of[request].report
            if output.prompt_scores:
                first = output.chunk.start + 1
                report.prompt_scores.add(
                    attempt_id=request.attempt_id, first_position=first, scores=output.prompt_scores
                )
            report.tokens.extend(output.tokens)
        for output in outputs:
            self.forget_if_done(output.chunk.sequence.request)

    def on_receiver_preempted(self, request: EngineRequest) -> None:
        if router := self._router_of.get(request):
            router.report.dropped.add(attempt_id=request.attempt_id, reason="It is full.", preempted=True)
            self.abort(request)

    def on_grammar_error(self, request: EngineRequest, error: Exception) -> None:
        self._fail(self._router_of[request], request.attempt_id, error)

    def _fail(self, router: RouterConnection, attempt_id: int, error: Exception) -> None:
        """Ends that attempt alone."""
        if isinstance(error, KvbatonError):
            invalid = error.code is Code.INVALID_ARGUMENT
            router.report.dropped.add(attempt_id=attempt_id, reason=error.message, invalid=invalid)
        else:
            log.error("An attempt has failed", exc_info=error)
            router.report.dropped.add(attempt_id=attempt_id, reason="It failed. Its log has the cause.")
        if request := self.requests.get(attempt_id):
            self.abort(request)
        self.engine.wake()

    def flush_reports(self) -> None:
        isolated = self.scheduler.isolated
        state = Report(
            load=self.engine.load_meter.read(self.engine.clock()),
            isolated_attempt_id=isolated.request.attempt_id if isolated else 0,
            draining=self.draining.is_set(),
            rank_threads=self.rank_threads,
        )
        cache_changes = self.scheduler.kv.pool.take_changes()
        if self._disk:
            self._disk.on_cache_changes(cache_changes)
        for router in self._routers:
            router.flush(state, cache_changes)

    async def wait_until_reported(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(MAX_REPORT_WAIT_SECONDS):
                for router in list(self._routers):
                    await router.written.wait()

    # KV transfers

    async def Follow(self, _: Any, context: rpc.Context) -> None:
        await self.leases.follow(context)

    def _fetch_prefix(self, sequence: Sequence) -> None:
        def on_end() -> None:
            self.unpin_after_transfer(sequence)
            if sequence.state is SequenceState.RUNNING:
                self._report_allocated(sequence, sequence.num_computed)

        fetch = PrefixFetch(self.engine, self.receiver, self._disk, sequence, on_end)
        self.pin_for_transfer(sequence, fetch.cancel)

    def pin_for_transfer(self, sequence: Sequence, cancel: Callable[[], object]) -> None:
        """The sequence keeps its blocks until `unpin_after_transfer`. Call that even after `cancel`."""
        self.scheduler.kv.pin(sequence)
        self._cancel_transfer[sequence.request] = cancel

    def cancel_transfer(self, request: EngineRequest) -> None:
        if cancel := self._cancel_transfer.get(request):
            cancel()

    def unpin_after_transfer(self, sequence: Sequence) -> None:
        self.scheduler.kv.unpin(sequence)
        del self._cancel_transfer[sequence.request]
        self.forget_if_done(sequence.request)
        self.engine.wake()

    def forget_if_done(self, request: EngineRequest) -> None:
        if not request.sequences and request not in self._cancel_transfer and request in self._router_of:
            del self.requests[request.attempt_id], self._router_of[request]
            request.span.end(preemptions=request.num_preemptions)
            self.engine.wake()

    # Health and draining

    @property
    def ready(self) -> bool:
        """False if every router finds it incompatible, so that a rolling update keeps the old groups."""
        wanted = not self._routers or any(router.compatible for router in self._routers)
        return wanted and not self.draining.is_set()

    def drain(self) -> None:
        self.draining.set()
        self.engine.wake()

    async def wait_until_drained(self) -> None:
        """The routers move the requests that they can to other groups, and the rest finish here."""
        await asyncio.sleep(0.1 if self._routers else 0)  # for requests that are already on their way
        with suppress(TimeoutError):
            async with asyncio.timeout(self.worker.settings.drain_timeout):
                while self._has_work():  # noqa: ASYNC110
                    await asyncio.sleep(0.02)
        if self._disk:
            await self._disk.flush()

    def _has_work(self) -> bool:
        is_kv_wanted = len(self.leases) or self.engine.clock() < self.leases.last_wanted + MOVE_SECONDS
        return bool(self.requests or is_kv_wanted) or not all(r.written.is_set() for r in self._routers)
