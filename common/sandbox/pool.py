"""Shares a sandbox's workers among requests, so that slow work never holds up quick work.

Work first gets a short time limit. If it passes that, it is killed and starts again at the next level, which
has a longer limit, a lower priority and a queue of its own. Within a level, the API keys take turns.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from kvbaton.common import limits
from kvbaton.common.errors import KvbatonError
from kvbaton.common.fair_semaphore import FairSemaphore
from kvbaton.common.sandbox.process import WorkerDied

T = TypeVar("T")
R = TypeVar("R")


class Level(NamedTuple):
    seconds: float  # of CPU time
    niceness: int
    workers: int


LEVELS = (Level(0.05, 0, 4), Level(0.5, 5, 2), Level(limits.SANDBOX_SECONDS, 10, 2))
MAX_IDLE = 16
MAX_IDLE_BYTES = 64 << 20  # a worker that has grown beyond this is not used again
USUAL_BYTES = 16 << 20  # of a worker
MAX_TOTAL_BYTES = 2 * limits.SANDBOX_BYTES  # that the workers of all sessions use beyond the usual


class Worker(Protocol):
    """A `WorkerProcess`, or the simulation's stand-in."""

    memory_bytes: int

    async def call(self, seconds: float, niceness: int, work: Callable[[Any], object]) -> Any: ...

    def close(self) -> None: ...


class WorkerSource(Protocol):
    async def fork(self) -> Worker: ...

    def close(self) -> None: ...


@dataclass(frozen=True, eq=False)
class Session:
    """One request's hold on a worker."""

    tenant: str
    worker: Worker
    level: int  # an index into LEVELS


class TooCostly(KvbatonError):
    def __init__(self) -> None:
        cost = f"{limits.SANDBOX_SECONDS} s or {limits.SANDBOX_BYTES >> 20} MiB"
        super().__init__(
            f"The prompt or its constraint needs over {cost} to process, or nests too deeply. Simplify it."
        )


class Sandbox(Generic[T]):
    """Work is a function that takes its worker's copy of a T. It and its result must be picklable.
    Cancelling a call kills its worker."""

    def __init__(self, source: WorkerSource) -> None:
        self._source = source
        self._openings = [FairSemaphore(level.workers) for level in LEVELS]
        self._calls = [FairSemaphore(level.workers) for level in LEVELS]
        self._idle: list[Worker] = []
        self.sessions: set[Session] = set()

    async def run(self, tenant: str, work: Callable[[T], R]) -> R:
        """Raises what the work raises, or `TooCostly`."""
        session, result = await self.open(tenant, work)
        self.release(session)
        return result

    async def open(self, tenant: str, work: Callable[[T], R], first_level: int = 0) -> tuple[Session, R]:
        """Like `run`, but keeps the worker, with whatever the work stored in it, until `release`."""
        for level in range(first_level, len(LEVELS)):
            async with self._openings[level].hold(tenant):
                worker = self._idle.pop() if self._idle and not level else await self._source.fork()
                self.sessions.add(session := Session(tenant, worker, level))
                try:
                    with suppress(WorkerDied):
                        return session, await self._call(session, work)
                except Exception:
                    self.release(session)
                    raise
        raise TooCostly

    async def call(self, session: Session, work: Callable[[T], R]) -> R:
        """One call at a time, each within the limit of the session's level. After `WorkerDied` the session
        has ended, and the caller may open another at the next level."""
        async with self._calls[session.level].hold(session.tenant):
            return await self._call(session, work)

    def release(self, session: Session) -> None:
        """It must have no call in progress."""
        worker = session.worker
        reusable = session in self.sessions and not session.level and worker.memory_bytes < MAX_IDLE_BYTES
        self.sessions.discard(session)
        if reusable and len(self._idle) < MAX_IDLE:
            self._idle.append(worker)
        else:
            worker.close()

    def close(self) -> None:
        for session in list(self.sessions):
            self._kill(session)
        while self._idle:
            self._idle.pop().close()
        self._source.close()

    async def _call(self, session: Session, work: Callable[[T], R]) -> R:
        before, level = max(session.worker.memory_bytes, USUAL_BYTES), LEVELS[session.level]
        try:
            result: R | Exception = await session.worker.call(level.seconds, level.niceness, work)
        except BaseException:
            self._kill(session)
            raise
        if session.worker.memory_bytes > before:
            while sum(max(s.worker.memory_bytes - USUAL_BYTES, 0) for s in self.sessions) > MAX_TOTAL_BYTES:
                self._kill(max(self.sessions, key=lambda each: each.worker.memory_bytes))
        if isinstance(result, Exception):
            raise result
        return result

    def _kill(self, session: Session) -> None:
        self.sessions.discard(session)
        session.worker.close()
