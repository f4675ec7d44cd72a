"""Implements `Ranks` for a group whose ranks are separate processes."""

import asyncio
from collections import Counter
from collections.abc import Iterable
from copy import copy

from kvbaton.common import rpc
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.engine.distributed.rank_client import RankClient
from kvbaton.engine.distributed.wire import pack
from kvbaton.engine.planning.sizing import EngineSizes
from kvbaton.engine.step import StepInput, StepOutput
from kvbaton.kvtransfer.memory import wait_for_writes
from kvbaton.kvtransfer.plan import Slots
from kvbaton.protos.v1.rank_pb2 import DiskResult, DiskTask, Loaded, PullKv, RankCommand, RankResult
from kvbaton.protos.v1.transfer_pb2 import KvEndpoint, KvLease, KvLocation, Range


class RemoteRanks:
    def __init__(self, loaded: Iterable[tuple[RankClient, Loaded]], sizes: EngineSizes) -> None:
        self.sizes = sizes
        in_order = sorted(loaded, key=lambda pair: (pair[1].info.stage, pair[1].info.position))
        self._clients = [client for client, _ in in_order]
        self._kv_endpoints = [each.kv_endpoint for _, each in in_order]
        self.infos = [each.info for _, each in in_order]
        self.pipeline_depth = self.infos[-1].stage + 1
        # Only the rank that samples answers a step. Its answer implies that every rank has finished with the
        # step's blocks, because each stage's all-reduces wait for all ranks of that stage.
        self._sampler = self._clients[-1 - self.infos[-1].position]

    def endpoints(self, server: rpc.Server, address: str) -> list[KvEndpoint]:
        return self._kv_endpoints

    async def open_lease(self, lease: KvLease) -> None:
        await self._call_all(RankCommand(open_lease=lease), fills_pool=False)

    def close_lease(self, lease_id: bytes) -> None:
        for client in self._clients:
            client.send(RankCommand(close_lease=lease_id))

    def run(self, step: StepInput) -> asyncio.Future[StepOutput]:
        message = pack(step)
        for client in self._clients:
            if client is not self._sampler and not step.on_draft_model:
                client.send(RankCommand(step=message))
        return asyncio.ensure_future(_step_output(self._sampler.call(RankCommand(step=message))))

    async def pull(self, location: KvLocation, part: int, tokens: range, into: Slots) -> Counter[str]:
        positions = Range(start=tokens.start, stop=tokens.stop)
        pull = PullKv(location=location, part=part, tokens=positions, into_slots=into.ravel().tolist())
        pulled = [result.pulled for result in await self._call_all(RankCommand(pull=pull), fills_pool=True)]
        if error := next((each.error for each in pulled if each.error), None):
            raise KvbatonError(error, Code.UNAVAILABLE)
        return sum((Counter(dict(each.bytes_by_transport)) for each in pulled), Counter())

    async def use_disk(self, task: DiskTask) -> list[DiskResult]:
        results = await self._call_all(RankCommand(disk=task), fills_pool=task.kind == DiskTask.KIND_LOAD)
        return [result.disk for result in results]

    async def _call_all(self, command: RankCommand, fills_pool: bool) -> list[RankResult]:
        commands = {client: copy(command) for client in self._clients}
        futures = [client.call(each) for client, each in commands.items()]
        try:
            await asyncio.wait(futures)
        except asyncio.CancelledError:
            for client, each in commands.items():
                client.send(RankCommand(cancel=each.id))
            if fills_pool:  # a rank may do so until it has answered
                await wait_for_writes(futures)
            raise
        return [future.result() for future in futures]


async def _step_output(result: asyncio.Future[RankResult]) -> StepOutput:
    sampled = (await result).sampled
    lists = sampled.tokens[:], sampled.logprobs[:], sampled.top_ids[:], sampled.top_logprobs[:]
    return StepOutput(*lists, sampled.seconds)
