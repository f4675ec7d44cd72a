"""The files in memory through which a host's ranks share one copy of their packed weights.

Each is an anonymous file that a rank finds by name among the descriptors of this user's processes. So nobody
has to serve it or clean it up: it vanishes with the last process that has it open, however that ends.
"""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_NAME = "kvbaton-weights-"


def open_weight_file(key: str, size: int) -> BinaryIO:
    """The host's file for `key`, which is new and empty if nobody has one.

    Ranks that start together each make one before they look, and all choose the oldest.
    """
    own = os.fdopen(os.memfd_create(f"{_NAME}{key}-{time.monotonic_ns():020}"), "r+b")
    os.fchmod(own.fileno(), 0o600)
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
    own_name = os.readlink(f"/proc/self/fd/{own.fileno()}")
    if older := next(_open_oldest_first(pids, lambda name: key in name and name < own_name), None):
        own.close()
    file = older or own
    file.truncate(size)
    return file


def hold_weight_files(pids: Iterable[int]) -> list[BinaryIO]:
    """Opens the files that these processes have, so that their replacements find the weights still there."""
    return list(_open_oldest_first(pids, lambda _: True))


def _open_oldest_first(pids: Iterable[int], is_wanted: Callable[[str], bool]) -> Iterator[BinaryIO]:
    links = (link for pid in pids for link in _links_of(pid) if link[0].startswith(f"/memfd:{_NAME}"))
    for name, path in sorted(link for link in links if is_wanted(link[0])):
        with suppress(OSError):  # its process may have closed it since, and may have reused the number
            file = path.open("r+b")
            is_ours = os.fstat(file.fileno()).st_uid == os.geteuid()
            if is_ours and os.readlink(f"/proc/self/fd/{file.fileno()}") == name:
                yield file
            else:
                file.close()


def _links_of(pid: int) -> Iterator[tuple[str, Path]]:
    folder = Path(f"/proc/{pid}/fd")
    with suppress(OSError):
        for path in list(folder.iterdir()) if folder.stat().st_uid == os.geteuid() else ():
            with suppress(OSError):
                yield os.readlink(path), path
