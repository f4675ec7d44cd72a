"""A sandbox whose workers run in this process, at once and with no limits."""

import copy
from collections.abc import Callable
from typing import Any, Self

from kvbaton.common.errors import KvbatonError


class InlineWorker:
    """It is also the source of further workers. Each has a shallow copy of the object."""

    memory_bytes = 0

    def __init__(self, target: object) -> None:
        self._target = target

    async def fork(self) -> Self:
        return type(self)(copy.copy(self._target))

    async def call(self, seconds: float, niceness: int, work: Callable[[Any], object]) -> Any:
        try:
            return work(self._target)
        except KvbatonError as error:
            return error

    def close(self) -> None:
        pass
