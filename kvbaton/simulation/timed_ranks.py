"""A group's ranks for predicting speed. Steps and pulls take their predicted time, and there is no KV."""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kvbaton.common import rpc
from kvbaton.engine.core.cost_model import StepSize
from kvbaton.engine.planning.sizing import EngineSizes
from kvbaton.engine.step import StepInput, StepOutput
from kvbaton.kvtransfer.plan import Slots
from kvbaton.protos.v1.rank_pb2 import DiskResult, DiskTask
from kvbaton.protos.v1.transfer_pb2 import KvEndpoint, KvLease, KvLocation
from kvbaton.protos.v1.types_pb2 import RankInfo
from kvbaton.simulation.processors import Processor


@dataclass
class Link:
    """A group's way to the others. It carries one pull at a time."""

    token_seconds: list[float]  # for each part of the cache. A recurrent state has rows in place of tokens.
    busy_until: float = 0

    def carry(self, part: int, tokens: int, now: float) -> float:
        """Returns when they will have passed."""
        self.busy_until = max(self.busy_until, now) + tokens * self.token_seconds[part]
        return self.busy_until


class TimedRanks:
    """Implements the engine's `Ranks`."""

    def __init__(
        self,
        sizes: EngineSizes,
        pipeline_depth: int,
        step_work: Callable[[StepSize, int], float],
        processor: Processor,
        links: dict[str, Link],
        address: str,
        token: int,
    ) -> None:
        """`step_work` also takes the number of samples, which are all `token`. `links` are by address."""
        self.sizes, self.pipeline_depth, self.infos = sizes, pipeline_depth, [RankInfo(kernels="simulated")]
        self._step_work, self._processor, self._token = step_work, processor, token
        self._links, self._address = links, address
        self.num_steps = 0

    def endpoints(self, server: rpc.Server, address: str) -> list[KvEndpoint]:
        return [KvEndpoint(address=address)]

    async def open_lease(self, lease: KvLease) -> None:
        """They have no KV to serve."""

    def close_lease(self, lease_id: bytes) -> None:
        pass

    def run(self, step: StepInput) -> asyncio.Future[StepOutput]:
        def finish(seconds: float) -> None:
            if not output.cancelled():
                sampled = [self._token] * samples, [0.0] * samples
                output.set_result(StepOutput(*sampled, seconds=seconds))

        output: asyncio.Future[StepOutput] = asyncio.get_running_loop().create_future()
        starts, counts = step.batch.start_positions.astype(np.int64), np.diff(step.batch.row_starts)
        size = StepSize(len(step.batch.tokens), int(starts.sum()), int(counts @ (starts + counts // 2)))
        samples, self.num_steps = len(step.sampling.rows), self.num_steps + 1
        self._processor.run(self._step_work(size, samples), finish)
        return output

    async def pull(self, location: KvLocation, part: int, tokens: range, into: Slots) -> Counter[str]:
        now, ends = asyncio.get_running_loop().time(), (location.endpoints[0].address, self._address)
        await asyncio.sleep(max(self._links[end].carry(part, len(tokens), now) for end in ends) - now)
        return Counter()

    async def use_disk(self, task: DiskTask) -> list[DiskResult]:
        raise NotImplementedError("No disk is timed.")
