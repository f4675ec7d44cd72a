"""Divides a host's cores among its ranks."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Share:
    cores: tuple[int, ...]
    threads: int


def divide_cores(cores: Sequence[int], threads: int, ranks: int) -> list[Share]:
    """Even shares of `threads`. The first ranks, which prefill and so gain most, take what is left over."""
    counts = [max(threads // ranks + (index < threads % ranks), 1) for index in range(ranks)]
    if threads < len(cores):  # a quota on time: others run on these cores too, so let the kernel place us
        return [Share(tuple(cores), count) for count in counts]
    if ranks > len(cores):  # neighbours in the list, and so ranks of one role, share a core
        return [Share((cores[index * len(cores) // ranks],), 1) for index in range(ranks)]
    return [
        Share(tuple(cores[sum(counts[:i]) : sum(counts[: i + 1])]), count) for i, count in enumerate(counts)
    ]
