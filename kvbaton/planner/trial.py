"""One trial of a layout at one rate, with the real router and groups on the simulated mesh.

Only a slice of a large layout is simulated: a few decode groups, and enough prefill groups to feed them. If
those prefill groups would feed further decode groups too, they get the further prompts as one-token requests.
"""

import asyncio
import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

from kvbaton.bench.client import Timing
from kvbaton.bench.goodput import STOP_SHARE, Trial, replay
from kvbaton.bench.traffic import Request, with_prompts
from kvbaton.common import rpc
from kvbaton.common.errors import KvbatonError
from kvbaton.common.settings import ServeSettings
from kvbaton.engine.planning.sizing import EngineSizes
from kvbaton.planner.arithmetic import Capacity, Limit
from kvbaton.planner.layouts import GroupSize, MeshLayout
from kvbaton.planner.scenario import MAX_REQUESTS, Scenario
from kvbaton.protos.v1 import router_pb2 as pb
from kvbaton.router.requests.caller import Caller
from kvbaton.simulation.mesh import SimulatedMesh
from kvbaton.simulation.processors import Devices, Processor, SharedCores
from kvbaton.simulation.ranks import Costs, fake_cache
from kvbaton.simulation.services import SimulatedGroup
from kvbaton.simulation.timed_ranks import Link, TimedRanks

MAX_SLICE_GROUPS, SLICE_STREAMS = 4, 64  # a slice has further decode groups while they hold so few streams
# A trial's least length, in targets for a first token. It may end with a queue that is one target long, and
# pass. So it lets through a rate that is a twentieth above what the layout can sustain.
TRIAL_TTFTS = 20
NETWORK = Costs(latency=(0.0001, 0.0003))


@dataclass(frozen=True)
class Outcome:
    rate: float
    trial: Trial
    limit: Limit | None  # the commonest cause of a miss
    peak_kv_blocks: dict[str, int]  # of any one group, by role
    steps_per_second: float  # of all the layout's groups


def slice_of(scenario: Scenario, layout: MeshLayout, capacity: Capacity) -> MeshLayout:
    if scenario.on_cpus:  # the groups share the cores, so none can be left out
        return layout
    prefill, decode = layout
    streams = capacity.most.requests / decode.groups * scenario.mean.output * scenario.targets.tpot
    wanted = SLICE_STREAMS // max(min(round(streams), scenario.settings.max_sequences), 1)
    groups = min(max(wanted, 1), MAX_SLICE_GROUPS, decode.groups)
    feeding = math.ceil(prefill.groups * groups / decode.groups)
    return MeshLayout(prefill._replace(groups=feeding), decode._replace(groups=groups))


class SimulatedTrial:
    def __init__(self, scenario: Scenario, layout: MeshLayout, capacity: Capacity) -> None:
        self._scenario, self._layout, self._capacity = scenario, layout, capacity
        self._slice = slice_of(scenario, layout, capacity)
        # The share of all requests that each of the slice's pools gets.
        self._shares = {role: self._slice.pools[role].groups / p.groups for role, p in layout.pools.items()}
        self._decoded = self._shares["decode"] / max(self._shares.values())  # of the slice's requests
        state_pages = {role: capacity.groups[role].size.sizes.state_pages for role in layout.pools}
        self._mesh = SimulatedMesh(
            self._settings(),
            NETWORK,
            state_pages=state_pages,
            cache_for=lambda tp, pp: fake_cache(self._scenario.config.cache_for(tp, pp)),
        )
        self._ranks: dict[SimulatedGroup, TimedRanks] = {}
        self._causes, self._peak_kv_blocks, self._ids = Counter[Limit](), Counter[str](), count()
        self._attach_hardware()

    async def run(self, rate: float, may_stop: bool = True) -> Outcome:
        """With `may_stop`, it ends as soon as it has clearly failed."""
        targets, (whole, prompts_only) = self._scenario.targets, self._requests(rate)
        clock = asyncio.get_running_loop().time
        async with self._mesh.running(), asyncio.TaskGroup() as tasks:
            start = clock()
            others = tasks.create_task(replay(self._send, targets, with_prompts(prompts_only), math.inf))
            max_misses = STOP_SHARE * len(whole) if may_stop else math.inf
            trial = await replay(self._send_and_explain, targets, with_prompts(whole), max_misses)
            others.cancel()
        steps = sum(r.num_steps / self._shares[group.role_class.name] for group, r in self._ranks.items())
        limit = max(self._causes, key=self._causes.__getitem__, default=None)
        return Outcome(rate, trial, limit, dict(self._peak_kv_blocks), steps / (clock() - start))

    def _requests(self, rate: float) -> tuple[list[Request], list[Request]]:
        """A trial lasts several times as long as a request, so that groups fill and a queue can grow."""
        scenario, share, targets = self._scenario, self._shares["decode"], self._scenario.targets
        streams = min(
            rate * share * scenario.mean.output * targets.tpot,
            scenario.settings.max_sequences * self._slice.decode.groups,
        )
        number = max(scenario.requests, 2 * streams + TRIAL_TTFTS * rate * share * targets.ttft)
        number = min(round(number / self._decoded), MAX_REQUESTS)
        whole, prompts_only = [], []
        for index, each in enumerate(scenario.traffic.requests(number, rate * share / self._decoded)):
            if math.ceil((index + 1) * self._decoded) > math.ceil(index * self._decoded):
                whole.append(each)
            else:
                prompts_only.append(replace(each, output_tokens=1))
        return whole, prompts_only

    async def _send(self, prompt: list[int], tokens: int) -> Timing:
        """It calls the router's manager, since a simulated client would double the time of a trial."""
        clock, last = asyncio.get_running_loop().time, pb.Event()
        sent, times = clock(), list[float]()

        async def on_event(event: pb.Event) -> None:
            nonlocal last
            last = event
            if event.token_ids:
                times.append(clock() + self._scenario.platform.request)

        call = pb.GenerateRequest(request_id=str(next(self._ids)), tokens=pb.TokenIds(ids=prompt))
        call.sampling.max_tokens, call.sampling.ignore_eos = tokens, True
        await self._mesh.routers[0].router.manager.generate(call, Caller(""), on_event)
        phases = {"transfer": 1000 * last.timings.transfer, "decode": 1000 * last.timings.decode}
        return Timing(sent, times, tokens, last.usage.cached_tokens, phases)

    async def _send_and_explain(self, prompt: list[int], tokens: int) -> Timing:
        for group in self._mesh.groups:
            role, in_use = group.role_class.name, group.role.scheduler.kv.num_blocks_in_use
            self._peak_kv_blocks[role] = max(self._peak_kv_blocks[role], in_use)
        lack, targets = self._lack_of_room(), self._scenario.targets
        try:
            timing = await self._send(prompt, tokens)
        except KvbatonError:
            self._causes[lack or Limit.PREFILL] += 1
            raise
        if timing.ttft > targets.ttft:
            self._causes[lack or Limit.PREFILL] += 1
        elif not targets.met_by(timing):
            in_transfer = timing.phases["transfer"] >= max(1000 * timing.max_gap, 2000 * targets.tpot) - 1
            self._causes[lack or (Limit.TRANSFER if in_transfer else Limit.DECODE)] += 1
        return timing

    def _lack_of_room(self) -> Limit | None:
        """What keeps every decode group from taking a request, unless they mostly wait for prefill groups."""
        lack = None
        for scheduler in (group.role.scheduler for group in self._mesh.decode):
            running, is_full = scheduler.running, len(scheduler.running) >= scheduler.policy.max_sequences
            kv = scheduler.kv
            lacks_blocks = kv.pool.free < kv.spec.most_pages(
                round(self._scenario.mean.prompt), kv.block_size, 0
            )
            if not (is_full or lacks_blocks) or sum(s.num_output > 0 for s in running) < 0.75 * len(running):
                return None
            lack = Limit.SEQUENCES if is_full else Limit.KV_MEMORY
        return lack

    def _settings(self) -> ServeSettings:
        layout: dict[str, object] = {
            "prefill": self._slice.prefill.groups,
            "decode": self._slice.decode.groups,
        }
        for role, pool in self._slice.pools.items():
            sizes = self._capacity.groups[role].size.sizes
            layout |= {f"{role}_tp": pool.each.tp, f"{role}_pp": pool.each.pp}
            layout |= {f"{role}_kv_blocks": sizes.num_blocks, "max_batch_tokens": sizes.max_batch_tokens}
        return self._scenario.settings.model_copy(update=layout | {"draft_tokens": 0})

    def _attach_hardware(self) -> None:
        scenario, groups, links = self._scenario, self._mesh.groups, dict[str, Link]()
        token = self._mesh.tokenizer.encode_text("a")[-1]
        is_prefill = [group.role_class.name == "prefill" for group in groups]
        serial = scenario.platform.serial.step
        cores = SharedCores(scenario.budget, is_prefill, serial) if scenario.on_cpus else None

        def open_ranks(group: SimulatedGroup, on: Processor, sizes: EngineSizes, _: rpc.Dialer) -> TimedRanks:
            each = self._slice.pools[group.role_class.name].each
            work = scenario.group_costs(each).seconds
            self._ranks[group] = TimedRanks(sizes, each.pp, work, on, links, group.address, token)
            return self._ranks[group]

        for index, group in enumerate(groups):
            role = group.role_class.name
            processor = cores.processor_of(index) if cores else Devices(self._slice.pools[role].each.pp)
            group.open_ranks = partial(open_ranks, group, processor)
            # Nobody pulls the KV of the one-token requests, so their share of a prefill group's link is lost.
            bandwidth = scenario.platform.kv_bandwidth * (self._decoded if is_prefill[index] else 1)
            links[group.address] = self._link(self._capacity.groups[role].size, bandwidth)

    def _link(self, size: GroupSize, bandwidth: float) -> Link:
        config = self._scenario.config
        part_sizes = [part.whole.token_bytes(config.dtype) for part in config.cache.parts]
        token_bytes = [size.token_bytes * each / sum(part_sizes) for each in part_sizes]
        if state := self._mesh.cache.state:  # its few rows stand for the whole of a real state
            token_bytes.append(size.state / state.stores.rows)
        return Link([each / bandwidth for each in token_bytes])
