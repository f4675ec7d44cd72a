"""A folder for sockets and logs that only this user can enter."""

import tempfile


def private_folder() -> tempfile.TemporaryDirectory[str]:
    # A long TMPDIR is not used: a Unix socket's path is limited to 107 bytes, and Ray appends 70.
    parent = None if len(tempfile.gettempdir()) < 16 else "/tmp"
    return tempfile.TemporaryDirectory(prefix="kvbaton-", dir=parent, ignore_cleanup_errors=True)
