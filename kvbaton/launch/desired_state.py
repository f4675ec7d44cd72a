"""The pool sizes and the model that an operator asks for, and their translation into group specs."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.model.adapters import fetch_latest_adapters
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.model.fingerprint import differences, router_fingerprint
from kvbaton.common.model.hub import latest_commit, local_folder
from kvbaton.common.settings import RoleName, ServeSettings, WorkerSettings
from kvbaton.engine.devices import host
from kvbaton.engine.devices.core_shares import divide_cores
from kvbaton.engine.devices.core_table import UNPINNED
from kvbaton.engine.devices.detect import this_host
from kvbaton.engine.planning.sizing import PROCESS_BYTES, plan_sizes, rank_needs
from kvbaton.launch.core_rights import CoreRights
from kvbaton.launch.partition import memory_for_groups, plan_group_settings, shares_host, weight_copies
from kvbaton.launch.pinned_model import PinnedModel
from kvbaton.launch.reconcile import Capacity, GroupSpec


@dataclass(frozen=True)
class DesiredState:
    prefill: int | None  # None, only at start-up, means 1 if there are enough devices and 0 otherwise
    decode: int
    model: PinnedModel
    weights_version: int = 0  # incremented by each `kvbaton update` that finds other files
    previous_version: int | None = None  # the one that the last update found

    @property
    def sizes(self) -> dict[str, int]:
        return {"prefill": self.prefill or 0, "decode": self.decode}


class GroupSpecBuilder:
    def __init__(self, settings: ServeSettings, files: ModelFiles, folder: Path) -> None:
        """`folder` is for the pinned files."""
        self._settings, self._folder, self._numbers = settings, folder, itertools.count(1)
        # Detected once, before any group has taken some of the host's memory.
        self._node = node = this_host(cores=settings.cores)
        self._description = self._describe(files)
        devices = [device.name for device in node.hardware.devices(node.hardware.kind)]
        self.capacity = Capacity(memory_for_groups(settings, node), devices, kind=node.hardware.kind)
        # Under a CPU quota, the table has as many cores as that allows, and they are no particular ones.
        cpu, node_of = node.hardware.cpu, host.numa_node_of_cpus()
        cpus = cpu.cores if cpu.threads == len(cpu.cores) else [UNPINNED] * cpu.threads
        self.core_rights = CoreRights(cpus, [node_of[each] for each in cpus])

    def specs(self, desired: DesiredState) -> list[GroupSpec]:
        """A new spec for each group of the desired state. Raises if they do not fit this host."""
        wanted = {"prefill": desired.prefill, "decode": desired.decode, "lora": desired.model.lora}
        groups = plan_group_settings(
            self._settings.model_copy(update=wanted), desired.model.files, self._node
        )
        cores, ranks = self._node.hardware.cpu.threads, sum(group.tp * group.pp for _, group in groups)
        shares, specs = iter(divide_cores(range(cores), cores, ranks)), []
        for role, group in groups:
            owned = tuple(next(shares).cores for _ in range(group.tp * group.pp))
            lends = not group.on_ray and shares_host(group, self._node)
            specs.append(replace(self._spec(role, group, desired), core_shares=owned, lends=lends))
        return specs

    def open_update(self, model: str, revision: str | None) -> PinnedModel:
        """Opens the model for a rolling update, and checks that only its weights differ.

        Routers are not restarted by an update, so everything that they read from the model must stay the
        same.
        """
        commit = None if local_folder(model) else latest_commit(model, revision)
        files = ModelFiles.open(model, commit, self._settings.max_model_len, self._settings.model_impl)
        if changed := differences(self._description, self._describe(files)):
            raise KvbatonError(
                f"{model} differs from the served model in {', '.join(changed)}, and an update changes only "
                "the weights. Start another mesh for it.",
                Code.FAILED_PRECONDITION,
                "model",
            )
        fetch_latest_adapters(self._settings)
        return PinnedModel(files, self._settings, self._folder, revision or "main")

    def _describe(self, files: ModelFiles) -> dict[str, str]:
        context = files.config.resolve_max_model_len(self._settings.max_model_len)
        return router_fingerprint(files, self._settings) | {"context length": str(context)}

    def _spec(self, role: RoleName, settings: WorkerSettings, desired: DesiredState) -> GroupSpec:
        files = desired.model.files
        # Given the hub name, the new group downloads the weights itself while the old groups keep serving.
        if desired.weights_version and files.repository:
            settings = settings.model_copy(update={"model": files.repository, "revision": files.commit})
        spec = GroupSpec(next(self._numbers), role, desired.weights_version, settings)
        if settings.ray_address:
            return replace(spec, ray_share=settings.ray_share)
        if settings.devices or not settings.memory:
            return spec
        ranks = rank_needs(files.config, settings)
        blocks = plan_sizes(files.config, settings, settings.memory // len(ranks)).num_blocks
        empty = PROCESS_BYTES * len(ranks)
        return replace(
            spec,
            weights=weight_copies(settings, files.config, self._node),
            empty_bytes=empty,
            full_bytes=empty + blocks * sum(rank.block for rank in ranks),
        )
