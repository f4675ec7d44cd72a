"""Runs a mesh's groups, and reconciles them with the latest desired state. reconcile.py picks the steps."""

import asyncio
import signal
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO, NamedTuple

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.service import log
from kvbaton.common.settings import FromLauncher, ServeSettings
from kvbaton.common.watchdog import within
from kvbaton.engine.devices.weight_files import hold_weight_files
from kvbaton.launch.child_process import stop
from kvbaton.launch.desired_state import DesiredState, GroupSpecBuilder
from kvbaton.launch.pinned_model import PinnedModel
from kvbaton.launch.reconcile import (
    Capacity,
    GroupSpec,
    count_ranks,
    dry_run,
    next_action,
    reuse_running_groups,
)
from kvbaton.launch.routers import MeshRouters
from kvbaton.launch.service_forks import ServiceForkServer
from kvbaton.launch.supervisor import FROZEN_AFTER_TIMEOUTS, SupervisedService
from kvbaton.protos.v1.launcher_pb2 import MESH_PHASE_UNSPECIFIED, MeshPhase, MeshState


class _Digests(NamedTuple):
    weights: str
    adapters: str


@dataclass
class _ManagedGroup:
    spec: GroupSpec
    service: SupervisedService
    model: PinnedModel
    given: FromLauncher
    on_standby: bool = False  # see `standby` in launcher.proto
    address: str = ""  # empty until it is ready
    supervisor_task: asyncio.Task[None] | None = None
    weight_files: list[BinaryIO] = field(default_factory=list)  # kept open, for a restart to find


class PoolManager:
    def __init__(
        self,
        settings: ServeSettings,
        spec_builder: GroupSpecBuilder,
        desired: DesiredState,
        fork_server: ServiceForkServer,
    ) -> None:
        self._spec_builder, self._fork_server = spec_builder, fork_server
        self._common_settings: dict[str, object] = {}
        self._heartbeat_timeout = FROZEN_AFTER_TIMEOUTS * settings.liveness_timeout
        # The launcher does not know an external Ray cluster's capacity. Only a group that tries to start
        # finds out.
        self._on_ray_cluster = settings.ray_address is not None
        self._groups: dict[int, _ManagedGroup] = {}
        self._needs_reconcile = asyncio.Event()
        self.desired = self.reached = desired
        self.done, self.problem = True, ""  # the state of the latest rollout
        self.on_cpus = True  # whether every group runs on CPUs; set once the first groups are ready
        self.state_changed = asyncio.Condition()
        self._phase = MESH_PHASE_UNSPECIFIED
        self._digests: dict[int, _Digests] = {}  # by weights version, once a group has loaded it
        self._drain_timeout = settings.drain_timeout

    @property
    def update_changes_nothing(self) -> bool:
        before, after = self.desired.previous_version, self.desired.weights_version
        return before in self._digests and self._digests[before] == self._digests.get(after)

    def state(self) -> MeshState:
        state = MeshState(phase=self._phase, sizes=self.desired.sizes)
        for group in self._groups.values():
            if group.address:
                getattr(state, group.spec.role).append(group.address)
            if group.on_standby:
                state.standby.append(group.address)
        return state

    async def set_phase(self, phase: MeshPhase.ValueType) -> None:
        self._phase = phase
        await self._notify_watchers()

    def pin_weights(self, status: dict[str, Any]) -> None:
        """Takes a router's status. From now on, a group starts only with the weights that these groups have,
        and its packed weights stay in memory if it crashes."""
        described = {group["address"]: group for group in status["groups"]}
        for group in self._groups.values():
            if info := described.get(group.address):
                found = _Digests(info["fingerprint"]["weights"], group.model.adapters_digest)
                pinned = self._digests.setdefault(group.spec.weights_version, found)
                group.given = replace(group.given, weights_digest=pinned.weights)
                group.service.update_settings(model=group.spec.settings.model, from_launcher=group.given)
                group.weight_files = group.weight_files or hold_weight_files(info["pids"])

    async def start(self, specs: list[GroupSpec], common_settings: dict[str, object]) -> None:
        """`common_settings` are applied to these groups, and to all later ones."""
        self._common_settings = common_settings
        self._spec_builder.core_rights.update(specs)
        async with asyncio.TaskGroup() as tasks:
            for spec in specs:
                tasks.create_task(self._start(spec, self.desired.model))

    async def set_desired(self, desired: DesiredState) -> None:
        """Raises if the state cannot be reached. Otherwise it returns at once, and `run` does the rollout."""
        wanted = await self._wanted_specs(desired)
        dry_run(self._running_specs(), wanted, self._spec_builder.capacity, self._on_ray_cluster)
        self.desired, self.done, self.problem = desired, False, ""
        self._needs_reconcile.set()
        for number in self._groups.keys() - {spec.number for spec in wanted}:
            # An unwanted group that is still starting is stopped, since it might load for hours.
            if not self._groups[number].address:
                self._groups[number].service.process.send_signal(signal.SIGTERM)
        await self._notify_watchers()

    async def run(self, routers: MeshRouters) -> None:
        """Supervises the groups and carries out each rollout. A failed one is rolled back."""
        async with asyncio.TaskGroup() as supervisors:
            for group in self._groups.values():
                group.supervisor_task = supervisors.create_task(group.service.run(self._heartbeat_timeout))
            while await self._needs_reconcile.wait():
                self._needs_reconcile.clear()
                desired = self.desired
                try:
                    await self._reconcile(desired, supervisors, routers)
                except KvbatonError as error:
                    log.warning("The change has failed: %s", error.message)
                    if desired is self.desired:
                        self.problem += (
                            f" Going back failed too. {error.message}" if self.problem else error.message
                        )
                    if desired is self.desired and desired is not self.reached:
                        self.desired = self.reached
                        self._needs_reconcile.set()
                        await self._notify_watchers()
                else:
                    if desired is self.desired:
                        log.info(
                            "The mesh has %d prefill and %d decode groups.", desired.prefill, desired.decode
                        )
                        self.reached = desired
                        desired.model.on_served()
                self.done = not self._needs_reconcile.is_set()

    async def stop(self) -> None:
        await stop(group.service.process for group in self._groups.values())

    async def _reconcile(
        self, desired: DesiredState, supervisors: asyncio.TaskGroup, routers: MeshRouters
    ) -> None:
        capacity, wanted = self._spec_builder.capacity, await self._wanted_specs(desired)
        self._move_cores(wanted)
        while desired is self.desired and (
            action := next_action(self._running_specs(), wanted, capacity, self._on_ray_cluster)
        ):
            spec = action.spec
            log.info("%s %s group %d.", "Starting" if action.is_start else "Draining", spec.role, spec.number)
            if not action.is_start:
                await self._retire(self._groups[spec.number], routers)
                continue
            self._spec_builder.core_rights.update([*self._running_specs(), spec])
            try:
                group = await self._start(spec, desired.model)
                self.pin_weights(await routers.wait_for_groups([group.address]))
            except KvbatonError as error:
                if not (failed := self._groups.get(spec.number)):  # it could not even be forked
                    raise
                await self._drain(failed)
                if desired is self.desired:
                    capacity = self._reduce_capacity(
                        capacity, wanted, spec, failed.service.process.start_error or error
                    )
            else:
                group.supervisor_task = supervisors.create_task(group.service.run(self._heartbeat_timeout))

    def _move_cores(self, wanted: list[GroupSpec]) -> None:
        """Gives the groups that stay their new cores."""
        for spec in wanted:
            if (group := self._groups.get(spec.number)) and spec.lends:
                group.spec = group.spec.with_cores_of(spec)
                group.service.update_settings(cores=spec.settings.cores, threads=spec.settings.threads)
        self._spec_builder.core_rights.update(self._running_specs())

    def _reduce_capacity(
        self, capacity: Capacity, wanted: list[GroupSpec], spec: GroupSpec, error: KvbatonError
    ) -> Capacity:
        """Called when a group has failed to start. Returns a smaller capacity to retry with, or raises.

        If a Ray cluster turns out to be full, a rollout can still succeed by draining an old group before it
        starts each new one.
        """
        running = self._running_specs()
        if self._on_ray_cluster and error.code is Code.RESOURCE_EXHAUSTED and capacity.fit(spec, running):
            capacity = replace(capacity, ranks=count_ranks([*running, spec]) - 1)
            if count_ranks(wanted) <= capacity.ranks:
                return capacity
        raise KvbatonError(f"A new {spec.role} group did not start: {error.message}", error.code)

    async def _wanted_specs(self, desired: DesiredState) -> list[GroupSpec]:
        planned = [
            self._with_effective_ray_share(spec)
            for spec in await asyncio.to_thread(self._spec_builder.specs, desired)
        ]
        return reuse_running_groups(planned, self._running_specs(), self._spec_builder.capacity)

    def _running_specs(self) -> list[GroupSpec]:
        return [
            replace(self._with_effective_ray_share(g.spec), down=g.service.down)
            for g in self._groups.values()
        ]

    def _with_effective_ray_share(self, spec: GroupSpec) -> GroupSpec:
        """A group on accelerators is not limited by its share of the cluster's CPUs."""
        return spec if self.on_cpus else replace(spec, ray_share=0)

    async def _start(self, spec: GroupSpec, model: PinnedModel) -> _ManagedGroup:
        """The core table must have its rows."""
        desired, pinned = self.desired, self._digests.get(spec.weights_version)
        given = FromLauncher(
            core_table=self._spec_builder.core_rights.setting_for(spec),
            weights_digest=pinned.weights if pinned else None,
            adapters_digest=model.adapters_digest,
        )
        own: dict[str, object] = {"from_launcher": given}
        if not pinned and not model.source.repository and model.source_is_unchanged:
            own["model"] = model.name  # so that an error in a file names it as the user knows it
        settings = spec.settings.model_copy(update=self._common_settings | own)
        name = f"{spec.role} group {spec.number}"
        service = await SupervisedService(name, spec.role, settings, self._fork_server).start()
        group = self._groups[spec.number] = _ManagedGroup(spec, service, model, given)
        if desired is not self.desired:  # `set_desired` could not see it yet
            service.process.send_signal(signal.SIGTERM)
        group.address = await group.service.address()
        await self._notify_watchers()
        return group

    async def _retire(self, group: _ManagedGroup, routers: MeshRouters) -> None:
        """The last decode group with old weights is still restarted for as long as a request needs them."""
        spec, signum = group.spec, signal.SIGTERM
        kind = spec.role, spec.weights_version
        is_last = sum((s.role, s.weights_version) == kind for s in self._running_specs()) == 1
        if is_last and spec.role == "decode":
            group.on_standby = True
            await self._notify_watchers()
            try:
                await within(self._drain_timeout, routers.wait_for_old_requests())
            except TimeoutError:
                signum = signal.SIGINT
        await self._drain(group, signum)

    async def _drain(self, group: _ManagedGroup, signum: signal.Signals = signal.SIGTERM) -> None:
        """There is no timeout here, because the group itself enforces --drain-timeout."""
        if group.supervisor_task:
            group.supervisor_task.cancel()
            await asyncio.wait([group.supervisor_task])
        group.service.process.send_signal(signum)
        await group.service.process.wait_for_exit_or_freeze(self._heartbeat_timeout)
        del self._groups[group.spec.number]
        for file in group.weight_files:
            file.close()
        await self._notify_watchers()

    async def _notify_watchers(self) -> None:
        async with self.state_changed:
            self.state_changed.notify_all()
