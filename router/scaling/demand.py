"""How many groups each pool should have: pure functions of the load that the groups report.

Load is counted in groups' worth of work, which hardly depends on how many groups share it. A pool that has
just changed its size therefore sees the same load as before, and has no reason to change back.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kvbaton.protos.v1.types_pb2 import GroupInfo, Load

GROW_AFTER, SHRINK_AFTER = 2, 12  # windows in a row
FULL = 0.8  # of a decode group; the rest is for its streams to grow in
SLACK = 1.3  # between the load at which a pool grows and that at which it shrinks again
FEW = 6  # streams. A pool that grew for the time of so few would seem idle afterwards, and shrink again.


@dataclass(frozen=True)
class Demand:
    """Of one pool in one window, in groups. Any size between the two will do."""

    needs: float
    could_use: float


def prefill_demand(busy: float, backlog: float, ttft_target: float) -> Demand:
    """`busy` groups' worth of time went to prompts, and those that waited were `backlog` seconds' work.

    The pool is to clear its backlog in half the target. But a queue needs only a square root's worth of
    spare groups: a wait that remains then is a prompt's own length, which more groups do not shorten.
    """
    ample = busy + math.sqrt(busy)
    return Demand(min(backlog / (ttft_target / 2), ample), SLACK * ample)


def fullness(info: GroupInfo, load: Load, tpot_target: float) -> float:
    """The share of a decode group that its streams take, of whichever runs out first: time, KV or seats.

    Prompts do not count. They slow the streams and reserve blocks because the other pool is behind.
    """
    spare = max(tpot_target - load.quickest_step, load.quickest_step / 4)  # some, if no step meets it
    return max(
        min((load.stream_step - load.quickest_step) / spare, FULL * load.streams / FEW),
        load.stream_tokens / (info.kv_blocks_total * info.block_size),
        load.streams / info.max_sequences,
    )


def decode_demand(filled: float) -> Demand:
    """`filled` is the sum of the groups' fullness."""
    return Demand(filled / FULL, SLACK * filled / FULL)


def wanted_groups(history: Sequence[Demand], current: int, fewest: int) -> int:
    """The size nearest to the current one that the load allows. `history` ends with the latest window."""
    wanted = current
    if len(history) >= SHRINK_AFTER:
        wanted = min(wanted, math.ceil(max(demand.could_use for demand in history[-SHRINK_AFTER:])))
    if len(history) >= GROW_AFTER:
        wanted = max(wanted, math.ceil(min(demand.needs for demand in history[-GROW_AFTER:])))
    return max(wanted, fewest)
