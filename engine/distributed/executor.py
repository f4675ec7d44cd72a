"""The interface to whatever starts a group's rank processes: local subprocesses, or Ray."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from kvbaton.engine.devices.hardware import Node
from kvbaton.engine.planning.group_plan import GroupPlan

PlanGroupFn = Callable[[Sequence[Node]], GroupPlan]


@dataclass(frozen=True)
class RankProcess:
    address: str  # of its Rank gRPC service
    advertised_host: str  # the host name by which other groups reach it
    wait: Callable[[], Awaitable[str]]  # waits until the process exits, and describes how it did


class Executor(Protocol):
    def launch(self, plan: PlanGroupFn) -> AbstractAsyncContextManager[tuple[GroupPlan, list[RankProcess]]]:
        """Detects the nodes, calls `plan` on them, and starts a `serve_rank` process for each placement.

        The processes are stopped when the context exits.
        """
