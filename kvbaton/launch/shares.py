"""Divides a host's cores among its groups."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Share:
    cores: tuple[int, ...]
    threads: int


def divide_cores(cores: Sequence[int], threads: int, groups: int) -> list[Share]:
    """Even shares of `threads`. The first groups, which prefill and so gain most, take what is left over."""
    counts = [max(threads // groups + (index < threads % groups), 1) for index in range(groups)]
    if threads < len(cores):  # a quota on time: others run on these cores too, so let the kernel place us
        return [Share(tuple(cores), count) for count in counts]
    if groups > len(cores):  # neighbours in the list, and so groups of one role, share a core
        return [Share((cores[index * len(cores) // groups],), 1) for index in range(groups)]
    return [
        Share(tuple(cores[sum(counts[:i]) : sum(counts[: i + 1])]), count) for i, count in enumerate(counts)
    ]
