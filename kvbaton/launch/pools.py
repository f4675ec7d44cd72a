"""Runs a mesh's groups, and walks them to whatever goal was set last."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.service import log
from kvbaton.common.settings import ServeSettings
from kvbaton.launch.child import stop
from kvbaton.launch.desired_state import Goal, Planner
from kvbaton.launch.reconcile import Room, Slot, count_ranks, keeping_what_fits, next_move, rehearse
from kvbaton.launch.supervisor import FROZEN_AFTER, Supervised
from kvbaton.protos.v1.launcher_pb2 import GroupAddresses


@dataclass
class _Member:
    slot: Slot
    service: Supervised
    address: str = ""  # once it is ready
    keeper: asyncio.Task[None] | None = None


class Pools:
    def __init__(
        self, settings: ServeSettings, planner: Planner, goal: Goal, common: dict[str, object]
    ) -> None:
        """`common` has the settings that every group gets."""
        self._planner, self._common = planner, common
        self._silence = FROZEN_AFTER * settings.liveness_timeout
        self._on_cluster = settings.ray_address is not None  # whose room only its groups can see
        self._members: dict[int, _Member] = {}
        self._due = asyncio.Event()
        self.goal = self._reached = goal
        self.done, self.problem = True, ""
        self.on_cpus = True
        self.roster_changed = asyncio.Condition()

    def roster(self) -> GroupAddresses:
        roster = GroupAddresses()
        for member in self._members.values():
            if member.address:
                getattr(roster, member.slot.role).append(member.address)
        return roster

    async def start(self, slots: list[Slot]) -> None:
        async with asyncio.TaskGroup() as tasks:
            for slot in slots:
                tasks.create_task(self._start(slot))

    async def aim_at(self, goal: Goal) -> None:
        """Refuses what cannot be done. Otherwise `run` does it."""
        wanted = await self._wanted(goal)
        rehearse(self._running(), wanted, self._planner.room, self._on_cluster)
        self.goal, self.done, self.problem = goal, False, ""
        self._due.set()
        for number in self._members.keys() - {slot.number for slot in wanted}:
            if not self._members[
                number
            ].address:  # it may be hours from ready, with weights that nobody wants
                self._members[number].service.process.send(signal.SIGTERM)

    async def run(
        self, in_service: Callable[[list[str]], Awaitable[object]], reached: Callable[[Goal], None]
    ) -> None:
        """`in_service` returns once the routers use the groups at these addresses."""
        async with asyncio.TaskGroup() as keepers:
            for member in self._members.values():
                member.keeper = keepers.create_task(member.service.run(self._silence))
            while await self._due.wait():
                self._due.clear()
                goal = self.goal
                try:
                    await self._walk(goal, keepers, in_service)
                except KvbatonError as error:
                    log.warning("The change has failed: %s", error.message)
                    if goal is self.goal:
                        self.problem += (
                            f" Going back failed too. {error.message}" if self.problem else error.message
                        )
                    if goal is self.goal and goal is not self._reached:
                        self.goal = self._reached
                        self._due.set()
                else:
                    if goal is self.goal:
                        log.info("The mesh has %d prefill and %d decode groups.", goal.prefill, goal.decode)
                        self._reached = goal
                        reached(goal)
                self.done = not self._due.is_set()

    async def stop(self) -> None:
        await stop(member.service.process for member in self._members.values())

    async def _walk(
        self, goal: Goal, keepers: asyncio.TaskGroup, in_service: Callable[[list[str]], Awaitable[object]]
    ) -> None:
        room, wanted = self._planner.room, await self._wanted(goal)
        while goal is self.goal and (move := next_move(self._running(), wanted, room, self._on_cluster)):
            slot = move.slot
            log.info("%s %s group %d.", "Starting" if move.starts else "Draining", slot.role, slot.number)
            if not move.starts:
                await self._retire(self._members[slot.number])
                continue
            try:
                member = await self._start(slot)
                await in_service([member.address])
            except KvbatonError as error:
                failed = self._members[slot.number]
                await self._retire(failed)
                if goal is self.goal:
                    room = self._tighter(room, wanted, slot, failed.service.process.refusal or error)
            else:
                member.keeper = keepers.create_task(member.service.run(self._silence))

    def _tighter(self, room: Room, wanted: list[Slot], slot: Slot, error: KvbatonError) -> Room:
        """A full cluster can still be updated, if an old group goes before a new one comes."""
        running = self._running()
        if self._on_cluster and error.code is Code.RESOURCE_EXHAUSTED and room.seat(slot, running):
            room = replace(room, ranks=count_ranks([*running, slot]) - 1)
            if count_ranks(wanted) <= room.ranks:
                return room
        raise KvbatonError(f"A new {slot.role} group did not start: {error.message}", error.code)

    async def _wanted(self, goal: Goal) -> list[Slot]:
        planned = [self._as_placed(slot) for slot in await asyncio.to_thread(self._planner.slots, goal)]
        return keeping_what_fits(planned, self._running(), self._planner.room)

    def _running(self) -> list[Slot]:
        return [replace(self._as_placed(m.slot), down=m.service.down) for m in self._members.values()]

    def _as_placed(self, slot: Slot) -> Slot:
        return slot if self.on_cpus else replace(slot, ray_share=0)

    async def _start(self, slot: Slot) -> _Member:
        name, settings = f"{slot.role} group {slot.number}", slot.settings.model_copy(update=self._common)
        member = self._members[slot.number] = _Member(slot, Supervised(name, slot.role, settings))
        member.address = await member.service.address()
        await self._publish()
        return member

    async def _retire(self, member: _Member) -> None:
        """The group bounds its own draining."""
        if member.keeper:
            member.keeper.cancel()
            await asyncio.wait([member.keeper])
        member.service.process.send(signal.SIGTERM)
        await member.service.process.ended_or_frozen(self._silence)
        del self._members[member.slot.number]
        await self._publish()

    async def _publish(self) -> None:
        async with self.roster_changed:
            self.roster_changed.notify_all()
