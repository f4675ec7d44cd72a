"""What an operator wants of the pools, checked and turned into groups."""

import itertools
from dataclasses import dataclass, replace

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.fingerprint import description_fingerprint, differences
from kvbaton.common.model_files import ModelFiles
from kvbaton.common.settings import RoleName, ServeSettings, WorkerSettings
from kvbaton.engine.devices.detect import this_host
from kvbaton.engine.planning.sizing import PROCESS_BYTES, plan_sizes, rank_bytes
from kvbaton.launch.groups import memory_for_groups, plan_groups
from kvbaton.launch.reconcile import Room, Slot
from kvbaton.router.text.chat_template import ChatTemplate, special_tokens


@dataclass(frozen=True)
class Goal:
    prefill: int | None  # None leaves it to the devices, at the start
    decode: int
    files: ModelFiles
    release: int = 0


class Planner:
    def __init__(self, settings: ServeSettings, files: ModelFiles) -> None:
        self._settings, self._numbers = settings, itertools.count(1)
        self._node = node = this_host(cores=settings.cores)  # now, while the groups take none of its memory
        self._description = self._describe(files)
        devices = [device.name for device in node.hardware.devices(node.hardware.kind)]
        self.room = Room(memory_for_groups(settings, node), devices)

    def slots(self, goal: Goal) -> list[Slot]:
        sizes = {"prefill": goal.prefill, "decode": goal.decode}
        groups = plan_groups(self._settings.model_copy(update=sizes), goal.files, self._node)
        return [self._slot(role, settings, goal) for role, settings in groups]

    def successor(self, model: str) -> ModelFiles:
        """The routers stay through an update, so all that they read of the model must stay too."""
        files = ModelFiles.open(model)
        if apart := differences(self._description, self._describe(files)):
            raise KvbatonError(
                f"{model} differs from the served model in {', '.join(apart)}, and an update changes only "
                "the weights. Start another mesh for it.",
                Code.FAILED_PRECONDITION,
                "model",
            )
        if not files.repository:
            files.weights()
        return files

    def _describe(self, files: ModelFiles) -> dict[str, str]:
        return description_fingerprint(files) | {
            "context length": str(files.config.context_within(self._settings.max_model_len)),
            "chat template": ChatTemplate(files, self._settings.chat_template).source,
            "special tokens": repr((sorted(files.eos_ids()), sorted(special_tokens(files).items()))),
        }

    def _slot(self, role: RoleName, settings: WorkerSettings, goal: Goal) -> Slot:
        if goal.release and goal.files.repository:  # the group fetches the weights, while the mesh serves on
            settings = settings.model_copy(update={"model": goal.files.repository})
        slot = Slot(next(self._numbers), role, goal.release, settings)
        if settings.ray_address:
            return replace(slot, ray_share=settings.ray_share)
        if settings.devices or not settings.memory:
            return slot
        ranks = rank_bytes(goal.files.config, settings)
        blocks = plan_sizes(goal.files.config, settings, settings.memory // len(ranks)).blocks
        empty = sum(PROCESS_BYTES + weights for weights, _ in ranks)
        return replace(slot, empty_bytes=empty, full_bytes=empty + blocks * sum(block for _, block in ranks))
