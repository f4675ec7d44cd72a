"""Several rank processes, driven as one."""

import asyncio
from collections import Counter
from collections.abc import Iterable

from kvbaton.common import rpc
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.engine.distributed.rank_client import RankClient
from kvbaton.engine.distributed.wire import pack
from kvbaton.engine.planning.sizing import Sizes
from kvbaton.engine.step import Ints, StepInput, StepOutput
from kvbaton.protos.v1.rank_pb2 import Loaded, Order, Outcome, PullKv
from kvbaton.protos.v1.transfer_pb2 import KvEndpoint, KvLocation, Span


class RemoteRanks:
    def __init__(self, loaded: Iterable[tuple[RankClient, Loaded]], sizes: Sizes) -> None:
        self.sizes = sizes
        in_order = sorted(loaded, key=lambda pair: (pair[1].info.stage, pair[1].info.position))
        self._members = [member for member, _ in in_order]
        self._holders = [each.holder for _, each in in_order]
        self.infos = [each.info for _, each in in_order]
        self.pipeline_depth = self.infos[-1].stage + 1
        # Its tokens imply that every rank has finished with the step's blocks: its stage's sums
        # waited for them all, as each earlier stage's did for its own.
        self._sampler = self._members[-1 - self.infos[-1].position]

    def endpoints(self, server: rpc.Server, address: str) -> list[KvEndpoint]:
        return self._holders

    def run(self, step: StepInput) -> asyncio.Future[StepOutput]:
        message = pack(step)
        for member in self._members:
            if member is not self._sampler:
                member.tell(Order(step=message))
        return asyncio.ensure_future(_sampled(self._sampler.ask(Order(step=message))))

    async def pull(self, location: KvLocation, tokens: range, into: Ints) -> Counter[str]:
        pull = PullKv(
            location=location, tokens=Span(start=tokens.start, stop=tokens.stop), into=into.tolist()
        )
        orders = {member: Order(pull=pull) for member in self._members}
        outcomes = [member.ask(order) for member, order in orders.items()]
        try:
            await asyncio.wait(outcomes)
        except asyncio.CancelledError:
            for member, order in orders.items():
                member.tell(Order(abandon=order.id))
            await asyncio.wait(outcomes)  # until then a rank may still write
            raise
        results = [outcome.result().pulled for outcome in outcomes]
        if problem := next((result.problem for result in results if result.problem), None):
            raise KvbatonError(problem, Code.UNAVAILABLE)
        return sum((Counter(dict(result.carried)) for result in results), Counter())


async def _sampled(outcome: asyncio.Future[Outcome]) -> StepOutput:
    sampled = (await outcome).sampled
    return StepOutput(sampled.tokens[:], sampled.logprobs[:], sampled.top_ids[:], sampled.top_logprobs[:])
