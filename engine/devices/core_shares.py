"""Divides a host's cores among its ranks, and decides which of the others each rank may borrow."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from enum import IntEnum


@dataclass(frozen=True)
class CoreShare:
    cores: tuple[int, ...]
    threads: int


def divide_cores(cores: Sequence[int], threads: int, ranks: int) -> list[CoreShare]:
    """Divides `threads` evenly. The first ranks get the remainder, since they prefill and so gain most."""
    counts = [max(threads // ranks + (index < threads % ranks), 1) for index in range(ranks)]
    # Under a CPU quota other processes use these cores too, so no rank is pinned to particular ones.
    if threads < len(cores):
        return [CoreShare(tuple(cores), count) for count in counts]
    if ranks > len(cores):  # adjacent ranks, which usually have the same role, share a core
        return [CoreShare((cores[index * len(cores) // ranks],), 1) for index in range(ranks)]
    return [
        CoreShare(tuple(cores[sum(counts[:i]) : sum(counts[: i + 1])]), count)
        for i, count in enumerate(counts)
    ]


class Right(IntEnum):
    """A rank's right to a core. The kernels' cores.h has the same values."""

    FORBIDDEN = 0
    BORROWABLE = 1  # while no other rank uses it
    OWNED = 2


@dataclass(frozen=True)
class CoreClaim:
    """A rank that lends and borrows."""

    owned: Sequence[int]  # indices of cores
    stage: Hashable  # equal for the ranks of one pipeline stage of one group
    is_prefill: bool


def rights_of(
    claims: Sequence[CoreClaim], numa_nodes: Sequence[int], reserved: Collection[int] = ()
) -> list[list[Right]]:
    """For each claim, its right to each core. `numa_nodes` has each core's node. Nobody borrows `reserved`.

    Decoding is bound by memory, so a decode rank borrows only on the NUMA nodes that have its weights.
    Prefill is bound by arithmetic, and gains from any core. The ranks of a stage run at the same time and
    wait for the slowest, so each may borrow an equal part.
    """
    lent, rows = [core for core in range(len(numa_nodes)) if core not in reserved], []
    for claim in claims:
        stage = [other for other in claims if other.stage == claim.stage]
        busy = {core for other in stage for core in other.owned}
        row = [Right.FORBIDDEN] * len(numa_nodes)
        for core in (core for core in lent if core not in busy):
            near = [other for other in stage if numa_nodes[core] in {numa_nodes[own] for own in other.owned}]
            if (borrowers := near or stage * claim.is_prefill) and borrowers[core % len(borrowers)] is claim:
                row[core] = Right.BORROWABLE
        for core in claim.owned:
            row[core] = Right.OWNED
        rows.append(row)
    return rows
