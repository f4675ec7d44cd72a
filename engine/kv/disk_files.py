"""The files of the disk tier: a folder of bounded size, which any number of processes share.

A file is a checksum and then its data. The checksum covers the name too, so a file that is torn, changed or
renamed is never mistaken for good data. Nothing is synced, because losing a file only costs a recompute.

Readers take no lock. A writer locks the file `usage`, which counts the folder's bytes. It adds to that count
before it writes, so the count is never too low, wherever a process dies. Listing the folder corrects it.
The least recently used files are evicted first, by their time of modification.

An embedded store would have an index that can be corrupted, and a log that grows beyond the bound.
"""

import errno
import fcntl
import heapq
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from xxhash import xxh3_128, xxh3_128_digest

from kvbaton.common.errors import KvbatonError

SUBFOLDER = "kvbaton-kv"  # so that nothing else in the user's folder is ever evicted
PAGE_BYTES = 4096  # a file counts as whole pages
CHECKSUM_BYTES = 16
MAX_CANDIDATES = 1 << 16  # for eviction, that are kept from one listing of the folder
LOCK_SECONDS = 10  # that a writer waits for another, which may be frozen
_USAGE, _PARTIAL = "usage", "partial"


class CorruptFile(Exception):
    pass


class DiskFiles:
    """Every method blocks. Only one thread may call `write`."""

    def __init__(self, parent: Path, max_bytes: int) -> None:
        self._folder, self._max_bytes = parent / SUBFOLDER, max_bytes
        self._candidates: list[tuple[int, str]] | None = None  # time of last use and name; the oldest last
        self._used = 0  # bytes; valid under the lock
        try:
            self._make_folder()
        except OSError as error:
            raise KvbatonError(f"--kv-disk cannot be used: {error}. Give a folder of this user's.") from None

    def can_hold(self, data_bytes: int) -> bool:
        return PAGE_BYTES + _on_disk(CHECKSUM_BYTES + data_bytes) <= self._max_bytes

    def touch(self, name: str) -> bool:
        """Marks the file as just used. False if there is none."""
        try:
            os.utime(self._folder / name, follow_symlinks=False)
        except FileNotFoundError:
            return False
        return True

    def has(self, name: str) -> bool:
        return os.access(self._folder / name, os.F_OK)

    def read(self, name: str, size: int) -> memoryview:
        """Raises CorruptFile or OSError."""
        with open(self._folder / name, "rb", buffering=0, opener=_open_private) as file:
            is_ours = os.fstat(file.fileno()).st_uid == os.geteuid()
            content = memoryview(os.pread(file.fileno(), CHECKSUM_BYTES + size + 1, 0))
        checksum, data = content[:CHECKSUM_BYTES], content[CHECKSUM_BYTES:]
        if not is_ours or len(data) != size or checksum != _checksum(name, data):
            raise CorruptFile(f"{self._folder / name} is corrupt")
        return data

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(OSError):
                os.unlink(self._folder / name)

    def write(self, files: Mapping[str, memoryview]) -> int:
        """Writes those that do not exist, and returns their bytes. Raises OSError.

        With no files, it only evicts what is beyond the bound.
        """
        written = 0
        with self._locked() as usage:
            self._reserve(usage, 0)
            for name, data in files.items():
                if not self.touch(name):
                    self._reserve(usage, size := _on_disk(CHECKSUM_BYTES + len(data)))
                    try:
                        self._write_file(name, data)
                    except OSError as error:
                        self._give_up_write(usage, size, error)
                        raise
                    written += len(data)
        return written

    def _make_folder(self) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        if self._folder.is_symlink():  # the other files in its target would be evicted
            raise NotADirectoryError(f"{self._folder} is a symbolic link")
        if (status := self._folder.stat()).st_uid != os.geteuid():
            raise PermissionError(f"{self._folder} belongs to another user")
        if status.st_mode & 0o077:
            self._folder.chmod(0o700)

    @contextmanager
    def _locked(self) -> Iterator[int]:
        """Yields the descriptor of `usage`. The folder may have been deleted since the last call."""
        self._make_folder()
        usage = _open_private(self._folder / _USAGE, os.O_RDWR | os.O_CREAT)
        try:
            _lock(usage)
            stored = os.pread(usage, 8 + CHECKSUM_BYTES, 0)
            self._used = int.from_bytes(stored[:8], "little")
            if self._candidates is None or stored != _encode_usage(self._used):
                self._list_folder()
            yield usage
        finally:
            os.close(usage)

    def _reserve(self, usage: int, size: int) -> None:
        self._evict_down_to(self._max_bytes - size)
        self._used += size
        os.pwrite(usage, _encode_usage(self._used), 0)

    def _write_file(self, name: str, data: memoryview) -> None:
        """It gets its name when it is whole, so that no reader takes it for corrupt."""
        with open(self._folder / _PARTIAL, "wb", opener=_open_private) as file:
            file.writelines([_checksum(name, data), data])
        os.rename(self._folder / _PARTIAL, self._folder / name)

    def _give_up_write(self, usage: int, size: int, error: OSError) -> None:
        self.remove([_PARTIAL])
        self._used -= size
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # a full disk must not keep old files for ever
            self._evict_down_to(max(self._used - self._used // 10 - size, PAGE_BYTES))
        self._reserve(usage, 0)

    def _evict_down_to(self, max_bytes: int) -> None:
        while self._used > max_bytes:
            if not self._candidates:
                if not self._list_folder():
                    return
                continue
            last_use, name = self._candidates.pop()
            with suppress(FileNotFoundError):
                if (status := os.lstat(self._folder / name)).st_mtime_ns == last_use:
                    os.unlink(self._folder / name)
                    self._used -= _on_disk(status.st_size)

    def _list_folder(self) -> bool:
        """False if it has nothing to evict."""
        files, self._used = [], PAGE_BYTES
        with os.scandir(self._folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if entry.name != _USAGE and not entry.is_dir(follow_symlinks=False):
                        status = entry.stat(follow_symlinks=False)
                        files.append((status.st_mtime_ns, entry.name))
                        self._used += _on_disk(status.st_size)
        self._candidates = heapq.nsmallest(MAX_CANDIDATES, files)[::-1]
        return bool(files)


def _lock(descriptor: int) -> None:
    deadline = time.monotonic() + LOCK_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.005)
    raise TimeoutError(f"another process has been writing to the folder for {LOCK_SECONDS} s")


def _open_private(path: str | Path, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_CLOEXEC, 0o600)


def _checksum(name: str, data: memoryview) -> bytes:
    checksum = xxh3_128(name.encode())
    checksum.update(data)
    return checksum.digest()


def _encode_usage(used: int) -> bytes:
    count = used.to_bytes(8, "little")
    return count + xxh3_128_digest(count)


def _on_disk(size: int) -> int:
    return size + -size % PAGE_BYTES
