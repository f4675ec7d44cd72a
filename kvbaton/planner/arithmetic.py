"""The rate that a layout could sustain if requests came evenly. It prunes layouts, and bounds a search."""

from bisect import bisect_right
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from typing import NamedTuple

from kvbaton.engine.core.cost_model import StepSize
from kvbaton.engine.planning.pool_room import PoolRoom
from kvbaton.engine.sharding import Layout
from kvbaton.planner.layouts import GroupSize, MeshLayout, size_group
from kvbaton.planner.scenario import Scenario

FRACTIONS = 16  # a mean batch need not be a whole number


class Limit(StrEnum):
    """What keeps a layout from serving more."""

    PREFILL = "prefill"
    DECODE = "decode steps"
    KV_MEMORY = "KV memory"
    SEQUENCES = "--max-sequences"
    TRANSFER = "KV transfer"


class Rate(NamedTuple):
    requests: float  # a second
    limit: Limit

    def times(self, factor: float) -> "Rate":
        return Rate(self.requests * factor, self.limit)


@dataclass(frozen=True)
class GroupRates:
    """Of one group, in each part that it may play."""

    size: GroupSize
    prefill: Rate
    decode: Rate
    both: Rate
    transfer: Rate  # at either end
    lone_step: float  # seconds, for one stream


@dataclass(frozen=True)
class Capacity:
    likely: Rate  # if each pool does only its own work
    most: Rate  # if decode groups also compute prompts, and KV moves at once
    groups: dict[str, GroupRates]  # by role


class Arithmetic:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._group_rates = cache(self._compute_group_rates)

    def capacity(self, layout: MeshLayout) -> Capacity:
        """Raises if a group does not fit."""
        scenario, prefill, decode = self._scenario, layout.prefill, layout.decode
        # On CPUs the pools lend each other all idle cores, so the decode groups may have them all.
        sharing = (layout.ranks, scenario.budget / decode.groups) if scenario.on_cpus else (1, 1)
        groups: dict[str, GroupRates] = {
            role: self._group_rates(pool.each, *sharing) for role, pool in layout.pools.items()
        }
        unsplit = groups["decode"].both.times(decode.groups)
        if not prefill.groups:
            return Capacity(unsplit, unsplit, groups)
        if scenario.on_cpus:
            return Capacity(unsplit, max(unsplit, self._rate_on_own_cores(layout)), groups)
        prompts = groups["prefill"].prefill.times(prefill.groups)
        streams = groups["decode"].decode.times(decode.groups)
        transfers = (groups[role].transfer.times(pool.groups) for role, pool in layout.pools.items())
        helped = Rate(prompts.requests + unsplit.requests, Limit.PREFILL)
        return Capacity(min(prompts, streams, *transfers), min(helped, streams), groups)

    def _rate_on_own_cores(self, layout: MeshLayout) -> Rate:
        """It can exceed the rate on shared cores, since the serial parts of the pools' steps overlap."""
        prefill, decode = layout
        cores = self._scenario.budget / layout.ranks
        prompts = self._group_rates(prefill.each, layout.ranks, cores).prefill
        streams = self._group_rates(decode.each, layout.ranks, cores).decode
        return min(prompts.times(prefill.groups), streams.times(decode.groups))

    def _compute_group_rates(self, each: Layout, groups_on_host: int, cores: float) -> GroupRates:
        scenario, mean = self._scenario, self._scenario.mean
        size = size_group(scenario, each, groups_on_host)
        sizes, costs = size.sizes, scenario.group_costs(each, cores)
        steps = max(mean.output - 1, 1e-3)  # for each request. Its first token comes with its prompt.

        def seconds(streams: float, prompts: float) -> float:
            """Of a step with a token for each stream, and the work of so many whole prompts."""
            context = streams * mean.context
            tokens, pairs = streams + prompts * mean.uncached, context + prompts * mean.attention_pairs
            return costs.seconds(StepSize(round(tokens), round(context), round(pairs)), streams + prompts)

        def with_streams(prompts_per_stream: float) -> Rate:
            unshared = mean.context * mean.uncached / mean.prompt  # cached prefixes are shared
            by_memory = PoolRoom.of(scenario.config.cache, sizes).sequences(unshared * mean.context_share)
            room, limit = min(
                (scenario.settings.max_sequences, Limit.SEQUENCES), (by_memory, Limit.KV_MEMORY)
            )
            batches = [n / FRACTIONS for n in range(1, int(FRACTIONS * max(room / each.pp, 1)) + 1)]
            target = scenario.targets.tpot
            if seconds(1, 0) > target and mean.output > 1:
                return Rate(0, Limit.DECODE)
            count = bisect_right(batches, target, key=lambda n: seconds(n, n * prompts_per_stream))
            batch = batches[count - 1] if count else 0
            step = seconds(batch, batch * prompts_per_stream)
            if count < len(batches):
                limit = Limit.PREFILL if not count or step > 2 * seconds(batch, 0) else Limit.DECODE
            # With answers of very few tokens, most steps have no stream.
            return Rate(each.pp * batch / steps / step if count else prefill.requests, limit)

        in_full_step = sizes.max_batch_tokens / mean.uncached
        prefill = Rate(each.pp * in_full_step / seconds(0, in_full_step), Limit.PREFILL)
        handed_off = size.token_bytes * mean.uncached * mean.hand_off_share + size.state
        transfer = Rate(scenario.platform.kv_bandwidth / handed_off, Limit.TRANSFER)
        both = min(with_streams(1 / steps), prefill)
        return GroupRates(size, prefill, with_streams(0), both, transfer, seconds(1, 0))
