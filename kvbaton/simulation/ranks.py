"""A group's ranks with a fake model, whose steps take virtual time and almost no real time.

It has a layer for each block table of the real model, with the same window. A token's KV in a layer is one
number, which depends on the token and on all the KV that the layer sees, read through its block table. If the
real model is a hybrid, a recurrent layer comes first, whose state is one number for all the tokens so far. So
stale, missing or misplaced KV or state changes the answer, as it would with a real model. The draft model is
the same model, but wrong for a quarter of all contexts.
"""

import asyncio
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from kvbaton.common import rpc
from kvbaton.common.model.cache import (
    STATE_ROW,
    CachePart,
    CacheSpec,
    KvSlice,
    LayerCache,
    LayerState,
    RankCache,
    StatePart,
)
from kvbaton.engine.kv.disk_files import DiskFiles
from kvbaton.engine.kv.rank_disk import RankDisk
from kvbaton.engine.planning.sizing import EngineSizes
from kvbaton.engine.step import ForwardBatch, SampleParams, SamplingBatch, StateBatch, StepInput, StepOutput
from kvbaton.kvtransfer.memory import KvMemory
from kvbaton.kvtransfer.plan import Slots
from kvbaton.kvtransfer.puller import KvPuller
from kvbaton.kvtransfer.source import KvSource
from kvbaton.protos.v1.rank_pb2 import DiskResult, DiskTask
from kvbaton.protos.v1.transfer_pb2 import KvEndpoint, KvLease, KvLocation
from kvbaton.protos.v1.types_pb2 import RankInfo

DECISIVE_BIAS = 50  # if any tokens have a logit bias of at least this, one of them is sampled
STATE_PAGES, STATE_ROWS = 3, 2  # A state is the sum of the first slots of its pages, one for each row.


@dataclass(frozen=True)
class Costs:
    """Virtual seconds."""

    step: float = 0.002
    token: float = 0.0001  # for each token that a step computes
    draft_model: float = 0.1  # a pass of the draft model, as a share of the model's step
    transfer_token: float = 0.00005  # for each token's KV that is pulled
    disk_task: float = 0.0005
    latency: tuple[float, float] = (0.0001, 0.001)  # the least and the most, for a message
    restart: float = 0.25  # from a process's end until it starts again


def fake_cache(real: CacheSpec) -> CacheSpec:
    """The same parts and pages, but a page has one layer, with one float32 each of K and V for a token."""

    def fake(part: CachePart) -> CachePart:
        layers = range(real.pages_per_block)[real.tables_of(part)]
        return replace(part, layers=tuple(layers), stores=LayerCache(1, 1, part.stores.keeps))

    stores, layers = LayerState(1, STATE_ROWS * STATE_ROW), (real.pages_per_block,)
    state = StatePart(real.state.index, layers, stores, 1, STATE_PAGES) if real.state else None
    return CacheSpec(tuple(map(fake, real.parts)), state)


class _FakeKv:
    """A pool of one 64-bit number for each slot."""

    dtype, piece_bytes = "float32", 4096

    def __init__(self, cache: CacheSpec, pages: int, block_size: int, costs: Costs) -> None:
        self.held = RankCache(cache, tuple(part.whole for part in cache.all_parts))
        self.values, self._block_size, self._costs = np.zeros(pages * block_size, np.int64), block_size, costs

    def pin(self, buffer: memoryview) -> None:
        """There is no device."""

    async def read(self, slots: Slots, kv_slice: KvSlice, into: memoryview) -> None:
        await asyncio.sleep(self._costs.transfer_token * slots.size / self.held.spec.pages_per_block)
        if kv_slice.state_rows:
            _state_rows(into)[:] = self.values[self._state_slots(slots)]
        else:
            halves = self.values[slots.T.ravel()].view(np.int32).reshape(-1, len(slots), 2)
            into[:] = halves.swapaxes(1, 2).tobytes()

    async def write(self, slots: Slots, kv_slice: KvSlice, data: memoryview, dtype: str) -> None:
        if kv_slice.state_rows:
            self.values[self._state_slots(slots)] = _state_rows(data)
        else:
            halves = np.frombuffer(data, np.int32).reshape(-1, 2, len(slots)).swapaxes(1, 2)
            self.values[slots.T.ravel()] = halves.ravel().view(np.int64)

    def _state_slots(self, slots: Slots) -> Slots:
        return slots // STATE_ROWS * self._block_size + slots % STATE_ROWS


def _state_rows(wire: memoryview) -> NDArray[np.int64]:
    return np.frombuffer(wire, np.int64).reshape(-1, STATE_ROW // 2)[:, :STATE_PAGES]


class SimulatedRanks:
    """Implements the engine's `Ranks`."""

    def __init__(
        self,
        cache: CacheSpec,
        sizes: EngineSizes,
        pipeline_depth: int,
        vocabulary: int,
        costs: Costs,
        transfer_timeout: float,
        dialer: rpc.Dialer,
        weights: list[str],
        on_step: Callable[[StepInput], None],
        disk_files: DiskFiles | None,
    ) -> None:
        """`weights` names the base model's, and then each adapter's. Other names give other tokens.

        `cache` is from `fake_cache`. `on_step` is called as each step ends, to inject a crash.
        """
        self.sizes, self.pipeline_depth, self.infos = sizes, pipeline_depth, [RankInfo(kernels="simulated")]
        self._weights, self._on_step = [zlib.crc32(each.encode()) for each in weights], on_step
        self._vocabulary, self._costs = vocabulary, costs
        memory = self._open_memory(cache)
        self._source = KvSource(memory, "grpc", transfer_timeout)
        self._puller = KvPuller(memory, "grpc", transfer_timeout, dialer)
        self.disk = RankDisk(disk_files, memory, sizes.block_size) if disk_files else None
        self._offsets = np.arange(sizes.block_size)
        self._last_step_end, self._last_output = 0.0, StepOutput([], [])

    def endpoints(self, server: rpc.Server, address: str) -> list[KvEndpoint]:
        return [self._source.add_to(server, address)]

    async def open_lease(self, lease: KvLease) -> None:
        self._source.open_lease(lease)

    def close_lease(self, lease_id: bytes) -> None:
        self._source.close_lease(lease_id)

    async def pull(self, location: KvLocation, part: int, tokens: range, into: Slots) -> Counter[str]:
        return await self._puller.pull(location, part, tokens, into)

    async def use_disk(self, task: DiskTask) -> list[DiskResult]:
        assert self.disk
        await asyncio.sleep(self._costs.disk_task)
        return [await self.disk.run(task)]

    def run(self, step: StepInput) -> asyncio.Future[StepOutput]:
        """The KV is read and written at the step's end, so blocks that were freed too early show."""
        loop = asyncio.get_running_loop()
        output: asyncio.Future[StepOutput] = loop.create_future()

        def finish() -> None:
            self._on_step(step)
            if not output.cancelled():
                sampled = self._draft(step) if step.on_draft_model else self._step(step)
                output.set_result(replace(sampled, seconds=seconds))

        seconds = self._costs.step + self._costs.token * len(step.batch.tokens)
        seconds *= self._costs.draft_model if step.on_draft_model else 1
        self._last_step_end = max(loop.time() + seconds, self._last_step_end + seconds / self.pipeline_depth)
        loop.call_at(self._last_step_end, finish)
        return output

    def _open_memory(self, cache: CacheSpec) -> KvMemory:
        self._kv = _FakeKv(
            cache, self.sizes.num_blocks * cache.pages_per_block, self.sizes.block_size, self._costs
        )
        self._draft_kv = np.zeros_like(self._kv.values)
        return self._kv

    def _step(self, step: StepInput) -> StepOutput:
        contexts = self._forward(step.batch_after(self._last_output.tokens), self._kv.values)
        self._last_output = self._sample(contexts, step.sampling)
        return self._last_output

    def _draft(self, step: StepInput) -> StepOutput:
        contexts = self._forward(step.batch, self._draft_kv)
        return self._sample([context if context % 4 else 0 for context in contexts], step.sampling)

    def _forward(self, batch: ForwardBatch, kv: NDArray[np.int64]) -> list[int]:
        """Writes the KV of each row, and returns each row's sum of the KV that the last layer sees."""
        contexts, layers = [], [(part, layer) for part in self._kv.held.spec.parts for layer in part.layers]
        rows, tables, tokens = batch.row_starts.tolist(), batch.table_starts.tolist(), batch.tokens.tolist()
        for chunk, start in enumerate(batch.start_positions.tolist()):
            weights = self._weights[batch.adapters[chunk] if len(batch.adapters) else 0]
            hidden = tokens[rows[chunk] : rows[chunk + 1]]
            if batch.states:
                by_page = kv.reshape(-1, batch.block_size)[:, :STATE_ROWS]
                hidden = _recur(by_page, batch.states, chunk, start, rows[chunk], hidden)
            for part, layer in layers:
                pages = batch.block_tables[layer, tables[chunk] : tables[chunk + 1]]
                slots = (pages[:, None] * batch.block_size + self._offsets).ravel()
                hidden = _attend(part, kv, slots, start, hidden, weights)
            contexts += hidden
        return contexts

    def _sample(self, contexts: list[int], batch: SamplingBatch) -> StepOutput:
        output = StepOutput([], [])
        allowed = batch.allowed(self._vocabulary) if batch.masks else None
        for index, (row, params) in enumerate(zip(batch.rows.tolist(), batch.params, strict=True)):
            adjustments = batch.adjustments[params["first_adjustment"] :][: params["num_adjustments"]]
            # The two indices depend on the rest of the step, so they must not decide the token.
            given = SampleParams(*params.item())._replace(first_adjustment=0, mask_index=0, wants_logprob=0)
            drawn = given if given.temperature else ()
            number = hash((contexts[row], drawn, zlib.crc32(adjustments.tobytes())))
            token = number % self._vocabulary
            if len(adjustments) or params["mask_index"] >= 0:
                bias = np.zeros(self._vocabulary) if allowed is None else np.where(allowed[index], 0, -np.inf)
                bias[adjustments["token"]] += adjustments["offset"]
                candidates = np.flatnonzero(
                    bias >= DECISIVE_BIAS if bias.max() >= DECISIVE_BIAS else bias > -np.inf
                )
                token = int(candidates[number % len(candidates)])
            output.tokens.append(token)
            output.logprobs.append(-(number % 1024) / 128)
            output.top_ids.extend((token + rank) % self._vocabulary for rank in range(batch.num_top_logprobs))
            output.top_logprobs.extend(output.logprobs[-1] - rank for rank in range(batch.num_top_logprobs))
        return output


def _recur(
    by_page: NDArray[np.int64], states: StateBatch, chunk: int, start: int, first_row: int, inputs: list[int]
) -> list[int]:
    state, outputs = int(by_page[states.loads[chunk]].sum()) if start else 0, []
    for row, each in enumerate(inputs, first_row):
        outputs.append(state := hash((state, each)) & 0xFFFFFFFF)
        for pages in states.saves[states.save_rows == row]:
            by_page[pages] = state
        state *= STATE_PAGES * STATE_ROWS
    return outputs


def _attend(
    part: CachePart, kv: NDArray[np.int64], slots: Slots, start: int, inputs: list[int], weights: int
) -> list[int]:
    first, outputs = part.first_needed(start), []
    context = int(kv[slots[first:start]].sum())
    for position, each in enumerate(inputs, start):
        if first < part.first_needed(position):
            context, first = context - int(kv[slots[first]]), first + 1
        kv[slots[position]] = value = hash((weights, context, each)) & 0xFFFFFFFF
        outputs.append(context := context + value)
    return outputs
