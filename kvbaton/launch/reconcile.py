"""Which group to start or retire next, on the way from the groups that run to those that are wanted.

Pure. Scaling and a rolling update are the same walk: a new group comes before an old one goes wherever
there is room, and the last working decode group never goes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.settings import RoleName, WorkerSettings


@dataclass(frozen=True)
class Slot:
    """A group as the launcher plans it."""

    number: int
    role: RoleName
    release: int  # rises with each update of the weights
    settings: WorkerSettings
    ray_share: float = 0  # of a Ray cluster's CPUs
    empty_bytes: int = 0  # of this host's memory, at its start
    full_bytes: int = 0  # and once its KV pool has filled
    down: bool = False  # it has crashed, and is not back yet

    @property
    def devices(self) -> list[str]:
        return self.settings.devices.split(",") if self.settings.devices else []

    @property
    def shape(self) -> object:
        """What a running group cannot change. One with accelerators does not mind its cores."""
        s = self.settings
        return self.role, self.release, self.ray_share, len(self.devices) or (s.cores, s.threads)


@dataclass(frozen=True)
class Room:
    memory: int
    devices: Sequence[str]
    ranks: float = float("inf")  # once a cluster has shown that it holds no more

    def seat(self, slot: Slot, running: Sequence[Slot]) -> Slot | None:
        """`slot` on free devices, if it fits beside the others."""
        free = [name for name in self.devices if not any(name in other.devices for other in running)]
        fits = (
            len(slot.devices) <= len(free)
            and slot.empty_bytes + sum(other.full_bytes for other in running) <= self.memory
            and slot.ray_share + sum(other.ray_share for other in running) < 1.001
            and count_ranks([slot, *running]) <= self.ranks
        )
        own = {"devices": ",".join(free[: len(slot.devices)]) or None}
        return replace(slot, settings=slot.settings.model_copy(update=own)) if fits else None


@dataclass(frozen=True)
class Move:
    slot: Slot
    starts: bool


def count_ranks(slots: Sequence[Slot]) -> int:
    return sum(slot.settings.tp * slot.settings.pp for slot in slots)


def keeping_what_fits(planned: Sequence[Slot], running: Sequence[Slot], room: Room) -> list[Slot]:
    """`planned`, with a running group in each place that it can fill.

    Those were sized for other company, so if memory is then short, only the ones within their share stay.
    """
    for frugal in (False, True):
        left, wanted = sorted(running, key=lambda slot: slot.down), []
        for slot in planned:
            alike = [s for s in left if s.shape == slot.shape]
            wanted.append(next((s for s in alike if not frugal or s.full_bytes <= slot.full_bytes), slot))
            left = [s for s in left if s is not wanted[-1]]
        if sum(slot.full_bytes for slot in wanted) <= room.memory:
            break
    return wanted


def next_move(
    running: Sequence[Slot], wanted: Sequence[Slot], room: Room, insist: bool = False
) -> Move | None:
    """With `insist`, a group that seems to have no room is tried anyway, when nothing else is left."""
    staying, present = {slot.number for slot in wanted}, {slot.number for slot in running}
    surplus = [slot for slot in running if slot.number not in staying]
    extra = {role: _count(running, role) - _count(wanted, role) for role in ("prefill", "decode")}
    # At most one group more than is wanted in each pool. Decode comes first, since it can serve alone.
    due = [slot for slot in wanted if slot.number not in present and extra[slot.role] <= 0]
    first = min(due, key=lambda slot: slot.role != "decode", default=None)
    if first and (seated := room.seat(first, running)):
        return Move(seated, starts=True)

    def turn(slot: Slot) -> tuple[bool, bool, int, bool]:
        """One whose successor has come goes first, to keep the pools in step. Else prefill makes room."""
        replaced = extra[slot.role] > 0
        return not slot.down, not replaced, -_count(surplus, slot.role) * replaced, slot.role != "prefill"

    working = _count([slot for slot in running if not slot.down], "decode")
    if spare := [slot for slot in surplus if slot.role == "prefill" or slot.down or working > 1]:
        return Move(min(spare, key=turn), starts=False)
    if surplus and not first:
        raise KvbatonError(
            "No other decode group stays up. See the log of `kvbaton serve`.", Code.UNAVAILABLE
        )
    if first and not insist:
        raise KvbatonError(
            f"There is no room for a new {first.role} group beside the last decode group, which cannot "
            "stop without an outage. Restart `kvbaton serve` with the new settings.",
            Code.FAILED_PRECONDITION,
        )
    return Move(first, starts=True) if first else None


def rehearse(running: Sequence[Slot], wanted: Sequence[Slot], room: Room, insist: bool = False) -> list[Move]:
    """All the moves, or a refusal before any is made."""
    moves = []
    while move := next_move(running, wanted, room, insist):
        moves.append(move)
        running = [*running, move.slot] if move.starts else [s for s in running if s != move.slot]
    return moves


def _count(slots: Sequence[Slot], role: str) -> int:
    return sum(slot.role == role for slot in slots)
