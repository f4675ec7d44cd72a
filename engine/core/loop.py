"""The step loop: schedule a step, have the ranks run it, and update the scheduler with its output.

While sequences only decode, the next step is queued behind the running one, so the ranks never wait for
Python. But a step with drafts (drafts/) is scheduled only when the last has ended.

All of a group's state lives on one event loop, and only the ranks' arithmetic runs elsewhere, so nothing
here needs a lock.
"""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

from kvbaton.common import rpc
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.grammars import Grammars
from kvbaton.common.model.cache import CacheSpec
from kvbaton.common.sampling import with_defaults
from kvbaton.common.sandbox.pool import Sandbox
from kvbaton.common.settings import EngineSettings
from kvbaton.common.watchdog import within
from kvbaton.engine.core.batching import prepare_draft_input, prepare_input
from kvbaton.engine.core.drafts.draft_model import DraftModel
from kvbaton.engine.core.drafts.drafter import Drafter
from kvbaton.engine.core.grammar_masks import GrammarMasks
from kvbaton.engine.core.load_meter import LoadMeter
from kvbaton.engine.core.metrics import WorkerMetrics
from kvbaton.engine.core.outputs import ChunkOutput
from kvbaton.engine.core.policy import SchedulingPolicy
from kvbaton.engine.core.request import EngineRequest
from kvbaton.engine.core.scheduler import Scheduler
from kvbaton.engine.core.sequence import Sequence
from kvbaton.engine.core.step_builder import Chunk, size_of
from kvbaton.engine.kernels.capabilities import capabilities_of
from kvbaton.engine.kv.manager import KvManager
from kvbaton.engine.kv.states import in_place
from kvbaton.engine.planning.sizing import EngineSizes
from kvbaton.engine.step import StepInput, StepOutput
from kvbaton.kvtransfer.plan import Slots
from kvbaton.protos.v1.rank_pb2 import DiskResult, DiskTask
from kvbaton.protos.v1.transfer_pb2 import KvEndpoint, KvLease, KvLocation
from kvbaton.protos.v1.types_pb2 import RankInfo, Sampling

MAX_STEP_SECONDS = 600
WARM_UP_TOKENS = 64
DEFAULT_DRAFT_TOKENS = 16


class Ranks(Protocol):
    """All the ranks of a group: one `Rank` in this process, or `RemoteRanks` (both in distributed/)."""

    pipeline_depth: int  # steps that can run at once; steps end in order
    infos: list[RankInfo]
    sizes: EngineSizes

    def endpoints(self, server: rpc.Server, address: str) -> list[KvEndpoint]:
        """Where their KV can be pulled from. A rank in this process serves it on the group's own server."""

    async def open_lease(self, lease: KvLease) -> None:
        """Once it returns, every rank serves the lease's blocks, and no others. It may be opened again."""

    def close_lease(self, lease_id: bytes) -> None:
        """It takes effect before any later step or pull."""

    def run(self, step: StepInput) -> asyncio.Future[StepOutput]: ...

    async def pull(self, location: KvLocation, part: int, tokens: range, into: Slots) -> Counter[str]:
        """Returns the bytes by transport. However it ends, no rank writes to the slots `into` afterwards."""

    async def use_disk(self, task: DiskTask) -> list[DiskResult]:
        """Each rank's result. However it ends, no rank writes to the task's blocks afterwards."""


class EngineListener(Protocol):
    """Receives what the engine produces. worker/role.py implements it."""

    def on_allocated(self, sequence: Sequence) -> None:
        """A request has got its first blocks."""

    def on_receiver_preempted(self, request: EngineRequest) -> None:
        """A request that waited for a hand-off's KV has been preempted."""

    def on_outputs(self, outputs: list[ChunkOutput]) -> None: ...

    def on_grammar_error(self, request: EngineRequest, error: Exception) -> None: ...

    def flush_reports(self) -> None:
        """Nothing more will happen until a step ends or the engine is woken."""

    async def wait_until_reported(self) -> None: ...


class _StepInFlight(NamedTuple):
    chunks: list[Chunk]
    output: asyncio.Future[StepOutput]
    start_time: float  # of its scheduling, for which streams wait too
    is_ahead: bool  # it was queued behind another, so it really started later


class Engine:
    def __init__(
        self,
        ranks: Ranks,
        cache: CacheSpec,
        settings: EngineSettings,
        grammars: Sandbox[Grammars],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.ranks, self.clock, sizes = ranks, clock, ranks.sizes
        policy = SchedulingPolicy(
            sizes.max_batch_tokens,
            settings.max_sequences,
            ranks.pipeline_depth,
            settings.tpot_target,
            settings.ttft_target,
        )
        kv = KvManager(
            cache.with_state_pages(sizes.state_pages),
            sizes.num_blocks,
            sizes.block_size,
            sizes.max_batch_tokens,
        )
        self.scheduler = Scheduler(kv, policy)
        self.load_meter = LoadMeter(self.scheduler)
        self.metrics = WorkerMetrics(self.scheduler, self.load_meter.hits)
        self.max_draft_tokens = _max_draft_length(settings, ranks)
        model = DraftModel(self._run_now, self.scheduler) if settings.draft_model else None
        self._drafter = Drafter(self.scheduler, self.max_draft_tokens, model, clock)
        self._masks = GrammarMasks(grammars, self.scheduler.sequences_of, self.wake)
        self._woken = asyncio.Event()
        self._in_flight: deque[_StepInFlight] = deque()
        self._last_step_was_isolated = False

    def wake(self, *_: object) -> None:
        """Call after any change to the scheduler."""
        self._woken.set()

    async def run(self, listener: EngineListener) -> None:
        while True:
            self._woken.clear()
            while self._in_flight and self._in_flight[0].output.done():
                listener.on_outputs(self._finish_step(self._in_flight.popleft()))
            await self._propose_drafts(listener)
            await self._update_masks(listener)
            self._drafter.choose_lengths()
            await self._start_steps(listener)
            if self.scheduler.allocate_for_receivers(self.clock()):
                self.wake()
            self._masks.update(self.scheduler.running)  # for those that have just got blocks
            self._report(listener)
            await self._woken.wait()

    async def warm_up(self) -> None:
        """Runs a few steps, which check that the ranks compute and give the cost model its first data."""
        kv, sizes = self.scheduler.kv, self.ranks.sizes
        longest = min(WARM_UP_TOKENS, sizes.max_batch_tokens, sizes.max_model_len)
        request = EngineRequest(0, [0] * longest, with_defaults(Sampling(max_tokens=1)))
        kv.allocate(sequence := Sequence(request, [0], request.prompt))
        for turn, count in enumerate([1, 1, longest]):
            chunks, start_time = (
                [Chunk(sequence, 0, count, (0,), state=in_place(sequence.tables.state, count))],
                self.clock(),
            )
            await self._run_now(prepare_input(chunks, kv.block_size))
            if turn:  # the first is slow: it records the kernels and touches their buffers
                self.scheduler.policy.cost_model.observe(size_of(chunks), self.clock() - start_time)
            if model := self._drafter.model:
                output = await self._run_now(prepare_draft_input(chunks, kv.block_size))
                if turn:
                    model.cost_model.observe(size_of(chunks), output.seconds)
        kv.free(sequence)

    async def watch_for_hung_step(self) -> None:
        """Raises if a step hangs. Heartbeats would not show that, since they do not wait for steps."""
        steps = self._in_flight
        while not (steps and self.clock() - steps[0].start_time > MAX_STEP_SECONDS):  # noqa: ASYNC110
            await asyncio.sleep(1)
        raise _hung_step()

    async def _run_now(self, step: StepInput) -> StepOutput:
        try:
            return await within(MAX_STEP_SECONDS, self.ranks.run(step))
        except TimeoutError:
            raise _hung_step() from None

    async def _propose_drafts(self, listener: EngineListener) -> None:
        depth, num_in_flight = self.ranks.pipeline_depth, len(self._in_flight)
        if self._drafter.model:  # the last step's tokens must not wait for its passes
            self._report(listener)
        if num_in_flight < depth or depth == 1:
            await self._drafter.propose(num_in_flight)

    async def _start_steps(self, listener: EngineListener) -> None:
        scheduler, in_flight, depth = self.scheduler, self._in_flight, self.ranks.pipeline_depth
        while len(in_flight) < depth and (chunks := scheduler.schedule(now := self.clock())):
            step = prepare_input(chunks, scheduler.kv.block_size)
            if scheduler.isolated or self._last_step_was_isolated:
                # If this step crashes the group, the routers must already know whether it was isolated.
                self._last_step_was_isolated = scheduler.isolated is not None
                self._report(listener)
                await listener.wait_until_reported()
            self._start(chunks, step, now, is_ahead=False)
        may_overlap = len(in_flight) == depth == 1 and not self._drafter.drafts_pay
        if may_overlap and (chunks := scheduler.schedule_ahead(in_flight[0].chunks, now := self.clock())):
            self._start(chunks, prepare_input(chunks, scheduler.kv.block_size), now, is_ahead=True)

    def _start(self, chunks: list[Chunk], step: StepInput, now: float, is_ahead: bool) -> None:
        output = self.ranks.run(step)
        output.add_done_callback(self.wake)
        self._in_flight.append(_StepInFlight(chunks, output, now, is_ahead))

    def _finish_step(self, step: _StepInFlight) -> list[ChunkOutput]:
        output, size, now = step.output.result(), size_of(step.chunks), self.clock()
        seconds = output.seconds if step.is_ahead else now - step.start_time
        self.load_meter.observe_step(step.chunks, seconds)
        if self.max_draft_tokens and all(chunk.is_decode for chunk in step.chunks):
            self._drafter.decode_times.observe(size, seconds)
        self.scheduler.policy.cost_model.observe(size, seconds)
        outputs = self.scheduler.update(step.chunks, output, now)
        drafted = sum(len(chunk.draft.tokens) for chunk in step.chunks)
        accepted = sum(each.num_accepted for each in outputs) if drafted else 0
        self.load_meter.count_drafts(drafted, accepted)
        self.metrics.observe_step(seconds, size.tokens, len(output.tokens), drafted, accepted)
        return outputs

    async def _update_masks(self, listener: EngineListener) -> None:
        for request, error in self._masks.take_failures():
            if self.scheduler.sequences_of(request):
                listener.on_grammar_error(request, error)
        self._masks.update(self.scheduler.running)
        await self._masks.wait_briefly()

    def _report(self, listener: EngineListener) -> None:
        for sequence in self.scheduler.take_allocated():
            listener.on_allocated(sequence)
        for sequence in self.scheduler.take_preempted_receivers():
            listener.on_receiver_preempted(sequence.request)
        listener.flush_reports()


def _hung_step() -> KvbatonError:
    return KvbatonError(f"A step has not ended in {MAX_STEP_SECONDS} s.", Code.UNAVAILABLE)


def _max_draft_length(settings: EngineSettings, ranks: Ranks) -> int:
    """Drafts are on by default only where they cannot change a token."""
    if settings.draft_tokens is not None:
        return settings.draft_tokens
    backend = capabilities_of(ranks.infos[0].kernels)
    return DEFAULT_DRAFT_TOKENS if settings.draft_model or backend.batch_invariant else 0
