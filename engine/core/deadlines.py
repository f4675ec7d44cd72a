"""Orders prompts so that as many as possible get their first token within the TTFT target.

In arrival order, one long prompt can make all those behind it late. The Moore-Hodgson algorithm avoids
that: whenever the next prompt would be late, it moves the longest so far to the end.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

OVERDUE_AFTER = 5  # TTFT targets. A prompt that has waited this long goes first, so none starves.

T = TypeVar("T")


def order_by_deadline(
    prompts: Sequence[T], waited: Callable[[T], float], duration: Callable[[T], float], target: float
) -> list[T]:
    """`prompts` are oldest first, and the times are in seconds."""
    overdue, in_time, busy = [], dict[T, float](), 0.0
    for prompt in prompts:
        if waited(prompt) >= OVERDUE_AFTER * target:
            overdue.append(prompt)
            continue
        in_time[prompt] = duration(prompt)
        busy += in_time[prompt]
        if waited(prompt) + busy > target:
            busy -= in_time.pop(max(in_time, key=in_time.__getitem__))
    return list(dict.fromkeys([*overdue, *in_time, *prompts]))
