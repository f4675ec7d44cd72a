"""How many groups each pool should have: pure functions of the load that the groups report.

Load is measured as the number of groups that it would keep busy, which hardly depends on how many groups
share it. So a pool that has just been resized sees the same load as before, and does not oscillate.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kvbaton.protos.v1.types_pb2 import GroupInfo, Load

WINDOWS_TO_GROW, WINDOWS_TO_SHRINK = 2, 12  # windows in a row
TARGET_UTILIZATION = 0.8  # of a decode group; the rest leaves its sequences room to grow
HYSTERESIS = 1.3  # the ratio of the load at which a pool grows to the load at which it shrinks again
# Step time alone grows the decode pool only above this many sequences per group. With fewer, the larger
# pool would look idle and shrink again.
MIN_SEQUENCES_TO_GROW = 6


@dataclass(frozen=True)
class Demand:
    """The range of sizes that suits one pool's load in one window."""

    min_groups: float
    max_groups: float


def prefill_demand(busy_groups: float, backlog: float, ttft_target: float) -> Demand:
    """`busy_groups` is the time spent on prompts per second. `backlog` is the seconds of queued prompt work.

    The pool should clear its backlog in half the TTFT target. But by the square-root staffing rule, a queue
    needs only sqrt(busy_groups) spare groups. Any delay beyond that comes from a prompt's own length, which
    more groups do not shorten.
    """
    enough = busy_groups + math.sqrt(busy_groups)
    return Demand(min(backlog / (ttft_target / 2), enough), HYSTERESIS * enough)


def decode_utilization(info: GroupInfo, load: Load, tpot_target: float) -> float:
    """How full a decode group is, by its scarcest resource: step time, KV cache or --max-sequences.

    Only decoding sequences count. Prompts also take time and blocks here, but only because the prefill pool
    is behind.
    """
    # The second term keeps this positive when even the fastest step misses the target.
    spare_seconds = max(tpot_target - load.quickest_step, load.quickest_step / 4)
    return max(
        min(
            (load.stream_step - load.quickest_step) / spare_seconds,
            TARGET_UTILIZATION * load.streams / MIN_SEQUENCES_TO_GROW,
        ),
        load.stream_tokens / (info.kv_blocks_total * info.block_size),
        load.streams / info.max_sequences,
    )


def decode_demand(utilization: float) -> Demand:
    """`utilization` is the sum of `decode_utilization` over the groups."""
    return Demand(utilization / TARGET_UTILIZATION, HYSTERESIS * utilization / TARGET_UTILIZATION)


def wanted_groups(history: Sequence[Demand], current: int, minimum: int) -> int:
    """The size nearest to the current one that the load allows. `history` ends with the latest window."""
    wanted = current
    if len(history) >= WINDOWS_TO_SHRINK:
        wanted = min(wanted, math.ceil(max(demand.max_groups for demand in history[-WINDOWS_TO_SHRINK:])))
    if len(history) >= WINDOWS_TO_GROW:
        wanted = max(wanted, math.ceil(min(demand.min_groups for demand in history[-WINDOWS_TO_GROW:])))
    return max(wanted, minimum)
