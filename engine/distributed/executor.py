"""What a group needs of whoever starts its ranks."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from kvbaton.engine.devices.hardware import Node
from kvbaton.engine.planning.group_plan import GroupPlan

Planner = Callable[[Sequence[Node]], GroupPlan]


@dataclass(frozen=True)
class RankProcess:
    address: str  # of its Rank service
    advertised_host: str  # by which other groups reach it
    ended: Callable[[], Awaitable[str]]  # waits for its end, and says what it was


class Executor(Protocol):
    def launch(self, plan: Planner) -> AbstractAsyncContextManager[tuple[GroupPlan, list[RankProcess]]]:
        """Surveys its nodes, and runs `serve_rank` in a process for each seat of the plan until the exit."""
