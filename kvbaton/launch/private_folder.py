"""A temporary folder that only this user can enter. It is removed even if this process is killed."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "kvbaton-"
_MARKER = "owner.lock"  # a folder with this file is locked for as long as it is in use
# In the background, it waits for the pipe to close, which happens however this process ends.
_REMOVE_LATER = 'exec 3<&0; (read _ <&3; exec /bin/rm -rf "$0") &'


@contextmanager
def private_folder() -> Iterator[str]:
    # A long TMPDIR is not used: a Unix socket's path is limited to 107 bytes, and Ray appends 70.
    parent = Path(tempfile.gettempdir() if len(tempfile.gettempdir()) < 16 else "/tmp")
    _remove_abandoned(parent)
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True) as folder,
        _locked(Path(folder)),  # which also keeps systemd-tmpfiles from deleting its files after some days
    ):
        Path(folder, _MARKER).touch()
        quiet = subprocess.DEVNULL
        command = ["/bin/sh", "-c", _REMOVE_LATER, folder]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
        ) as remover:
            remover.wait()
            yield folder


def _remove_abandoned(parent: Path) -> None:
    """Those whose remover died too, as when the host lost power."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if folder.lstat().st_uid == os.geteuid() and (folder / _MARKER).exists():
                with _locked(folder):
                    shutil.rmtree(folder)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Raises OSError if another holds the lock."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
