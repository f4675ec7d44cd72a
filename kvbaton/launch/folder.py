"""A folder for sockets and logs that only this user can enter."""

import tempfile


def private_folder() -> tempfile.TemporaryDirectory[str]:
    # Not TMPDIR, if that is too long: a socket's path has 107 bytes, and Ray adds 70 of its own.
    parent = None if len(tempfile.gettempdir()) < 16 else "/tmp"
    return tempfile.TemporaryDirectory(prefix="kvbaton-", dir=parent, ignore_cleanup_errors=True)
