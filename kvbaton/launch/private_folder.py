"""A temporary folder that only this user can enter. It is removed even if this process is killed."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_PREFIX, _LOCK = "kvbaton-", "owner.lock"
# In the background, it waits for the pipe to close, which happens however this process ends.
_REMOVE_LATER = 'exec 3<&0; (read _ <&3; exec /bin/rm -rf "$0") &'


@contextmanager
def private_folder() -> Iterator[str]:
    # A long TMPDIR is not used: a Unix socket's path is limited to 107 bytes, and Ray appends 70.
    parent = Path(tempfile.gettempdir() if len(tempfile.gettempdir()) < 16 else "/tmp")
    _remove_abandoned(parent)
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True) as folder,
        open(f"{folder}/new.lock", "w") as lock,
        ExitStack() as stack,
    ):
        fcntl.flock(lock, fcntl.LOCK_EX)
        stack.callback(os.close, directory := os.open(folder, os.O_RDONLY))
        fcntl.flock(directory, fcntl.LOCK_SH)  # or systemd-tmpfiles would delete its files after some days
        os.rename(lock.name, f"{folder}/{_LOCK}")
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
            if folder.lstat().st_uid == os.geteuid():
                with (folder / _LOCK).open() as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
