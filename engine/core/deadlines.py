"""The order of prompts that gives most of them a first token in time.

First come, first served makes one late prompt the cause of a whole queue of them. Moore and
Hodgson's rule sets the longest aside instead, whenever the next would be late.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

PATIENCE = 5  # targets. A prompt that has waited so long lets no other pass, so none starves.

T = TypeVar("T")


def order_by_deadline(
    prompts: Sequence[T], waited: Callable[[T], float], takes: Callable[[T], float], target: float
) -> list[T]:
    """`prompts` are oldest first, and the times are in seconds."""
    overdue, in_time, busy = [], dict[T, float](), 0.0
    for prompt in prompts:
        if waited(prompt) >= PATIENCE * target:
            overdue.append(prompt)
            continue
        in_time[prompt] = takes(prompt)
        busy += in_time[prompt]
        if waited(prompt) + busy > target:
            busy -= in_time.pop(max(in_time, key=in_time.__getitem__))
    return list(dict.fromkeys([*overdue, *in_time, *prompts]))
