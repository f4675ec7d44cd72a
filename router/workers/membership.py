"""Turns the comings and goings of groups into events, and knows how many groups each pool should have."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

from kvbaton.common.limits import MAX_GROUPS
from kvbaton.common.service import log
from kvbaton.common.settings import ROLES, RoleName
from kvbaton.protos.v1.types_pb2 import ROLE_PREFILL
from kvbaton.router.workers.events import EventLog
from kvbaton.router.workers.group import WorkerGroup

START_UP_SECONDS = 5  # groups that a router finds this soon were there before it
MISSED_SECONDS = 3600  # how long a lost group that nothing replaces counts towards its pool's size


class _Departure(NamedTuple):
    id: str
    address: str
    time: float
    was_lost: bool  # or else it drained


class Membership:
    def __init__(self, events: EventLog, listed: Mapping[RoleName, int], clock: Callable[[], float]) -> None:
        """`listed` counts the groups that the router's settings name."""
        self._events, self._listed, self._clock = events, listed, clock
        self._started = clock()
        self._launched: dict[RoleName, int] = {}  # the sizes that `kvbaton serve` maintains
        self._departed = {role: deque[_Departure](maxlen=MAX_GROUPS) for role in ROLES}  # and not replaced

    def size(self, role: RoleName, ready: int) -> int:
        """The groups that the pool should have. With none ready, a lost one is never forgotten."""
        since = self._clock() - MISSED_SECONDS
        missed = sum(each.was_lost and (each.time > since or not ready) for each in self._departed[role])
        return max(self._listed[role], self._launched.get(role, 0), ready + missed, int(role == "decode"))

    def on_launcher_size(self, role: RoleName, size: int) -> None:
        if (before := self._launched.get(role, size)) != size:
            message = f"The {role} pool is resized from {before} to {size}."
            self._events.add("resize", role, message, logged=False)  # `serve` logs its steps
            self._departed[role].clear()
        self._launched[role] = size

    def on_joined(self, group: WorkerGroup) -> None:
        id, role = group.info.id, _role_of(group)
        departed = self._departed[role]
        # A restart keeps its address under `serve`, and may have a new one elsewhere.
        candidates = [each for each in departed if each.address == group.info.address]
        candidates += [each for each in departed if each.was_lost]
        if candidates and not group.problem:
            departed.remove(old := candidates[0])
            what = "answers again" if old.id == id else f"has replaced {old.id}"
            self._events.add("restart", id, f"{id} {what}, after {self._clock() - old.time:.1f} s.")
        elif self._clock() > self._started + START_UP_SECONDS:
            self._events.add("join", id, f"{id} joined the {role} pool.")
        else:
            log.debug("%s joined", id)

    def on_draining(self, group: WorkerGroup) -> None:
        self._events.add("drain", group.info.id, f"{group.info.id} is draining.")

    def on_left(self, group: WorkerGroup, is_silent: bool) -> None:
        id, has_drained = group.info.id, group.draining and not is_silent
        if not group.problem:
            departure = _Departure(id, group.info.address, self._clock(), not group.draining)
            self._departed[_role_of(group)].append(departure)
        if has_drained:
            self._events.add("drain", id, f"{id} has drained.")
        else:
            self._events.add("loss", id, f"{id} was lost: it {'fell silent' if is_silent else 'went away'}.")


def _role_of(group: WorkerGroup) -> RoleName:
    return "prefill" if group.info.role == ROLE_PREFILL else "decode"
