"""Divides a host's cores among its ranks."""

from collections.abc import Sequence
from dataclasses import dataclass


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
