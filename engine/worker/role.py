"""What the prefill and decode roles share: commands from the routers go to the scheduler, and the
engine's output goes back to them in reports."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from kvbaton.common import rpc
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.service import log
from kvbaton.common.settings import RoleName, WorkerSettings
from kvbaton.engine.core.loop import Engine
from kvbaton.engine.core.outputs import ChunkOutput
from kvbaton.engine.core.request import EngineRequest
from kvbaton.engine.core.sequence import Sequence, SequenceState
from kvbaton.engine.planning.sizing import EngineSizes
from kvbaton.engine.sharding import Layout
from kvbaton.engine.worker.intake import Intake
from kvbaton.engine.worker.router_connection import RouterConnection, RouterConnections
from kvbaton.engine.worker.transfers import Transfers
from kvbaton.protos.v1 import types_pb2
from kvbaton.protos.v1.transfer_pb2 import KvEndpoint
from kvbaton.protos.v1.types_pb2 import GroupInfo
from kvbaton.protos.v1.worker_pb2 import AddRequest, Command, Report


@dataclass(frozen=True)
class WorkerContext:
    """What a role is given of its group."""

    info: GroupInfo
    engine: Engine
    kv_endpoints: list[KvEndpoint]
    vocabulary: int
    settings: WorkerSettings
    dialer: rpc.Dialer


def describe_sizes(sizes: EngineSizes, settings: WorkerSettings) -> GroupInfo:
    """The part of a group's info that gives its layout and capacity."""
    return GroupInfo(
        tp=settings.tp,
        pp=settings.pp,
        expert_parallel=Layout.of(settings).expert_parallel,
        dtype=sizes.dtype,
        kv_dtype=sizes.kv_dtype,
        block_size=sizes.block_size,
        kv_blocks_total=sizes.num_blocks,
        state_pages=sizes.state_pages,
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
        self.routers = RouterConnections()
        self.transfers = Transfers(
            self.engine, worker.info, worker.kv_endpoints, worker.settings, worker.dialer, self.forget_if_done
        )
        self._router_of: dict[EngineRequest, RouterConnection] = {}
        self._intake = Intake(self.name, worker.info, worker.vocabulary)
        worker.info.shares_prefixes = True
        worker.info.max_draft_tokens = worker.engine.max_draft_tokens
        worker.info.draft_model = worker.settings.draft_model or ""
        self.engine.metrics.requests.set_function(lambda: len(self.requests))

    @abstractmethod
    def add_to(self, server: rpc.Server) -> None: ...

    def admit(self, add: AddRequest, sequence: Sequence) -> None:
        """Gives a new request's sequence to the scheduler, to be computed here."""
        sequence.request.kv_sources = self.transfers.prefix_sources(add, sequence)
        self.scheduler.add(sequence)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.engine.run(self))
            if self.transfers.disk:
                tasks.create_task(self.transfers.disk.write_behind())

    # From the routers

    async def Attach(self, commands: AsyncIterator[Command], context: rpc.Context) -> None:
        router = RouterConnection(self.worker.info, list(self.scheduler.kv.pool.cached))
        self.engine.wake()
        try:
            await self.routers.serve(
                router, commands, context, self._handle, self.worker.settings.liveness_timeout
            )
        finally:
            for request in [request for request, owner in self._router_of.items() if owner is router]:
                self.abort(request)

    def handle_command(self, request: EngineRequest, command: Command) -> None:
        if command.HasField("abort"):
            if self.draining.is_set() and any(s.num_computed for s in self.scheduler.sequences_of(request)):
                self.transfers.leases.last_wanted = self.engine.clock()
            self.abort(request, command.abort.choice if command.abort.HasField("choice") else None)

    def abort(self, request: EngineRequest, choice: int | None = None) -> None:
        for sequence in [
            s for s in self.scheduler.sequences_of(request) if choice is None or s.choices == [choice]
        ]:
            self.scheduler.finish(sequence)
        if not self.scheduler.sequences_of(request):
            self.transfers.cancel(request)
        self.forget_if_done(request)

    def _handle(self, router: RouterConnection, command: Command) -> None:
        try:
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
        except Exception as error:
            self._fail(router, command.attempt_id, error)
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
        self.admit(
            add, Sequence(request, add.choices[:], tokens, add.num_tokens_to_isolate, self.engine.clock())
        )

    # From the engine

    def on_allocated(self, sequence: Sequence) -> None:
        request, cached = sequence.request, sequence.request.num_cached_tokens or 0
        self.engine.metrics.cached_tokens.inc(cached)
        if self.transfers.disk:
            self.transfers.disk.on_pool_hit(sequence, cached)
        if not request.is_handed_off:  # else its prefill group counts the hit
            num_bytes = self.scheduler.kv.spec.bytes_needed(cached, self.worker.info.kv_dtype)
            self.engine.load_meter.count_hit("pool", cached, num_bytes)
        if request.num_prefix_tokens and sequence.state is SequenceState.RECEIVING:
            self.transfers.fetch_prefix(sequence, partial(self._on_fetched, sequence))
        else:
            self.on_ready(sequence, cached)

    def _on_fetched(self, sequence: Sequence) -> None:
        if sequence.state is SequenceState.RECEIVING:
            self.scheduler.finish_fetching(sequence)
            self.on_ready(sequence, sequence.num_computed)

    def on_ready(self, sequence: Sequence, cached: int) -> None:
        """A request has its blocks, and all of its prefix that any cache had."""
        request = sequence.request
        request.span.add_event("has its blocks", cached_tokens=cached)
        self._router_of[request].report.allocated.add(attempt_id=request.attempt_id, cached_tokens=cached)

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
        if self.transfers.disk:
            self.transfers.disk.on_cache_changes(cache_changes)
        self.routers.flush(state, cache_changes)

    async def wait_until_reported(self) -> None:
        await self.routers.wait_until_written()

    async def Follow(self, _: Any, context: rpc.Context) -> None:
        await self.transfers.leases.follow(context)

    def forget_if_done(self, request: EngineRequest) -> None:
        if (
            not self.scheduler.sequences_of(request)
            and request not in self.transfers
            and request in self._router_of
        ):
            del self.requests[request.attempt_id], self._router_of[request]
            request.span.end(preemptions=request.num_preemptions)
            self.engine.wake()

    # Health and draining

    @property
    def ready(self) -> bool:
        """False if every router finds it incompatible, so that a rolling update keeps the old groups."""
        return self.routers.want_this_group and not self.draining.is_set()

    def drain(self) -> None:
        self.draining.set()
        self.engine.wake()

    async def wait_until_drained(self) -> None:
        """The routers move the requests that they can to other groups, and the rest finish here."""
        await asyncio.sleep(0.1 if self.routers else 0)  # for requests that are already on their way
        with suppress(TimeoutError):
            async with asyncio.timeout(self.worker.settings.drain_timeout):
                while self._has_work():  # noqa: ASYNC110
                    await asyncio.sleep(0.02)
        if self.transfers.disk:
            await self.transfers.disk.flush()

    def _has_work(self) -> bool:
        return bool(self.requests) or self.transfers.leases.is_wanted or not self.routers.all_written
