"""Keeps a model's and its adapters' files as `serve` first read them, for the services that start later.

Small files and adapters are copied. Files of weights are too large for that, so they are held open, which
outlasts their deletion or replacement. If one is overwritten in place, a group sees that by its digest.
"""

import os
import shutil
import tempfile
import weakref
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.adapters import Adapter, check_tokenizers, open_adapters
from kvbaton.common.model.files import ADAPTER_CONFIG, SMALL_FILES, ModelFiles
from kvbaton.common.model.fingerprint import digest
from kvbaton.common.model.hub import set_cached_revision
from kvbaton.common.settings import ServeSettings


class PinnedModel:
    """Its copies are removed once nothing refers to it."""

    def __init__(
        self, source: ModelFiles, settings: ServeSettings, parent: Path, revision: str | None = None
    ) -> None:
        """`revision` is the one that an update has named."""
        self._revision = revision
        self.source = self.files = source
        self.name, self.lora = source.repository or str(source.folder), settings.lora
        folder, self._held = Path(tempfile.mkdtemp(dir=parent)), ExitStack()
        self._held.callback(shutil.rmtree, folder, ignore_errors=True)
        weakref.finalize(self, self._held.close)
        adapters = open_adapters(settings, source.config)
        check_tokenizers(adapters, source, settings.chat_template)
        # The other hosts of a Ray cluster cannot see these copies, so there only the digests are pinned.
        if not settings.ray_address:
            self.lora = tuple(_copy_adapter(each, folder / f"adapter-{i}") for i, each in enumerate(adapters))
            adapters = open_adapters(settings.model_copy(update={"lora": self.lora}), source.config)
            if not source.repository:  # a commit on the hub never changes
                self.files = replace(source, folder=copy_small_files(source, folder / "model"))
                self._hold_weights()
        self.adapters_digest = digest({adapter.name: adapter.digest for adapter in adapters})
        self._version = self._version_of_source()

    @property
    def source_is_unchanged(self) -> bool:
        with suppress(OSError, KvbatonError):
            return self._version == self._version_of_source()
        return False

    def on_served(self) -> None:
        """Call once an update has succeeded. The next `serve` then starts from the same commit."""
        if self.source.repository and self._revision:
            set_cached_revision(self.source.folder, self._revision)

    def has_same_files_as(self, other: "PinnedModel") -> bool:
        """It reads no weights, so it is false for a copy."""
        same_adapters = self.adapters_digest == other.adapters_digest
        return (self.name, self._version) == (other.name, other._version) and same_adapters

    def _version_of_source(self) -> object:
        if self.source.repository:
            return self.source.commit
        small = filter(Path.is_file, (self.source.folder / name for name in SMALL_FILES))
        stats = map(Path.stat, [*self.source.weights(), *small])
        return [(s.st_dev, s.st_ino, s.st_size, s.st_ctime_ns) for s in stats]

    def _hold_weights(self) -> None:
        for path in self.source.weights():
            link = self.files.folder / path.relative_to(self.source.folder)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(f"/proc/{os.getpid()}/fd/{self._held.enter_context(path.open('rb')).fileno()}")


def copy_small_files(files: ModelFiles, folder: Path) -> Path:
    """Copies all that a router reads, and returns the new folder."""
    for name in SMALL_FILES:
        if (files.folder / name).is_file():
            copy_file(files.folder / name, folder / name)
    return folder


def copy_file(source: Path, target: Path) -> Path:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        return shutil.copyfile(source, target)
    except OSError as error:
        raise KvbatonError(f"Cannot copy {source} to {target.parent}: {error.strerror}.") from None


def _copy_adapter(adapter: Adapter, folder: Path) -> str:
    """Returns the copy as a value of --lora."""
    for path in (adapter.weights, adapter.weights.with_name(ADAPTER_CONFIG)):
        copy_file(path, folder / path.name)
    return f"{adapter.name}={folder}"
