"""A mesh's layout, and the memory that `serve` would give its groups."""

import re
from dataclasses import dataclass
from typing import NamedTuple, Self

from kvbaton.common.errors import Code, KvbatonError, excerpt
from kvbaton.common.settings import RoleName
from kvbaton.engine.planning.group_plan import check_model_impl
from kvbaton.engine.planning.sizing import EngineSizes, plan_sizes, rank_needs
from kvbaton.engine.sharding import Layout
from kvbaton.planner.scenario import Scenario

_POOL = r"(\d{1,6})(?:tp([1-9]\d{0,2}))?(?:pp([1-9]\d{0,2}))?"


class Pool(NamedTuple):
    groups: int
    each: Layout = Layout()

    @property
    def ranks(self) -> int:
        return self.groups * self.each.ranks

    def __str__(self) -> str:
        sizes = {"tp": self.each.tp, "pp": self.each.pp}
        return str(self.groups) + "".join(f"{name}{n}" for name, n in sizes.items() if n > 1 and self.groups)


class MeshLayout(NamedTuple):
    prefill: Pool
    decode: Pool

    @classmethod
    def parse(cls, text: str) -> Self:
        found = re.fullmatch(f"{_POOL}\\+{_POOL}", "".join(text.lower().split()))
        if not (found and int(found[4])):
            raise KvbatonError(
                f"--layout is {excerpt(text)}. Give the prefill groups plus the decode groups, such as 1+2, "
                "0+1 or 2tp2+1tp4pp2."
            )
        numbers = [int(number) for number in found.groups("1")]
        return cls(*(Pool(groups, Layout(tp, pp)) for groups, tp, pp in (numbers[:3], numbers[3:])))

    @property
    def pools(self) -> dict[RoleName, Pool]:
        """Those that have groups."""
        both: dict[RoleName, Pool] = {"prefill": self.prefill, "decode": self.decode}
        return {role: pool for role, pool in both.items() if pool.groups}

    @property
    def ranks(self) -> int:
        return self.prefill.ranks + self.decode.ranks

    def __str__(self) -> str:
        return f"{self.prefill}+{self.decode}"


@dataclass(frozen=True)
class GroupSize:
    sizes: EngineSizes
    weights: int  # bytes on its largest rank
    block: int  # bytes of a KV block on that rank
    state: int  # bytes of a recurrent state, on the rank that has most of it

    @property
    def token_bytes(self) -> float:
        return self.block / self.sizes.block_size


def size_group(scenario: Scenario, each: Layout, groups_on_host: int) -> GroupSize:
    """Raises if it does not fit. Groups on CPUs share the weights, and divide the rest of the memory."""
    config, platform = scenario.config, scenario.platform
    check_model_impl(config, each, platform.kind)
    settings = scenario.settings.model_copy(update={"tp": each.tp, "pp": each.pp})
    ranks = rank_needs(config, settings, platform.kind)
    needs = max(ranks, key=lambda rank: rank.weights)
    memory, weights = platform.memory, needs.weights[0]
    if scenario.on_cpus:
        memory = weights + (memory - weights) // groups_on_host
    sizes = plan_sizes(config, settings, memory, platform.kind)
    if sizes.max_model_len < scenario.longest_request:
        raise KvbatonError(
            f"A group's KV pool holds {sizes.max_model_len:,} tokens, and a request has up to "
            f"{scenario.longest_request:,}. Give it more memory, or lower --max-model-len.",
            Code.RESOURCE_EXHAUSTED,
        )
    return GroupSize(sizes, weights, needs.block, max(rank.state for rank in ranks))
