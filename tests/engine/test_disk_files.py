"""The disk tier's folder: its bound, its order of eviction, and damage to it."""

import errno
import os
import random
import subprocess
import sys
import time

import pytest

from kvbaton import KvbatonError
from kvbaton.engine.kv import disk_files
from kvbaton.engine.kv.disk_files import PAGE_BYTES, SUBFOLDER, CorruptFile, DiskFiles

DATA = memoryview(random.Random(0).randbytes(PAGE_BYTES - 16))  # a file of one page
WRITER = """
import itertools, os, pathlib, sys
from kvbaton.engine.kv.disk_files import DiskFiles
files = DiskFiles(pathlib.Path(sys.argv[1]), int(sys.argv[2]))
for number in itertools.count():
    files.write({f"{os.getpid()}-{number}": memoryview(bytes(50_000))})
    number or print(flush=True)
"""


def names(folder):
    return {path.name for path in (folder / SUBFOLDER).iterdir()} - {"usage"}


def used(folder):
    return sum(-(-path.stat().st_size // PAGE_BYTES) * PAGE_BYTES for path in (folder / SUBFOLDER).iterdir())


def age(folder, *oldest_first):
    for seconds, name in enumerate(oldest_first):
        os.utime(folder / SUBFOLDER / name, (seconds, seconds))


@pytest.mark.parametrize("seed", range(5))
def test_writers_that_share_a_folder_never_pass_its_bound(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(disk_files, "MAX_CANDIDATES", 3)
    rng, bound = random.Random(seed), 20 * PAGE_BYTES + 100
    writers = [DiskFiles(tmp_path, bound) for _ in range(3)]
    for _ in range(300):
        files, name = rng.choice(writers), str(rng.randrange(40))
        data = memoryview(name.encode() * 200 * int(name))
        files.write({name: data})
        assert files.read(name, len(data)) == data
        assert used(tmp_path) <= bound
        files.touch(str(rng.randrange(40)))
        files.remove([str(rng.randrange(100))])
        if rng.random() < 0.05:
            (tmp_path / SUBFOLDER / "usage").write_bytes(rng.randbytes(rng.choice([0, 24])))


def test_the_least_recently_used_goes_first_whoever_wrote_it(tmp_path):
    DiskFiles(tmp_path, 1 << 20).write(dict.fromkeys("abc", DATA))
    (tmp_path / SUBFOLDER / "another-version").write_bytes(b"?")
    (tmp_path / "the-users-own").write_bytes(bytes(1 << 20))
    age(tmp_path, "a", "another-version", "b", "c")
    (files := DiskFiles(tmp_path, 5 * PAGE_BYTES)).write({})
    assert files.touch("a")
    assert files.write(dict.fromkeys("de", DATA)) == 2 * len(DATA)
    assert (names(tmp_path), files.write({"a": DATA})) == (set("acde"), 0)
    DiskFiles(tmp_path, 2 * PAGE_BYTES).write({})
    assert (len(names(tmp_path)), (tmp_path / "the-users-own").exists()) == (1, True)


def test_files_are_for_their_owner_alone_also_after_the_folder_is_deleted(tmp_path):
    (folder := tmp_path / "new" / SUBFOLDER).mkdir(0o777, parents=True)
    files = DiskFiles(tmp_path / "new", 1 << 20)
    for _ in range(2):
        files.write({"a": DATA})
        assert {path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())} == {0o700, 0o600}
        subprocess.run(["rm", "-r", tmp_path / "new"], check=True)
        assert not files.has("a")


def test_any_damage_to_a_file_is_noticed(tmp_path):
    (files := DiskFiles(tmp_path, 1 << 20)).write(dict.fromkeys("ab", DATA))
    path, rng = tmp_path / SUBFOLDER / "a", random.Random(0)
    good = path.read_bytes()
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in [0, *rng.sample(range(4096), 50)]]
    for content in [b"", good[:-1], good + b"\0", bytes(4096), path.with_name("b").read_bytes(), *flipped]:
        path.write_bytes(content)
        with pytest.raises(CorruptFile):
            files.read("a", len(DATA))


def test_a_full_disk_is_an_error_and_makes_room_for_later_files(tmp_path, monkeypatch):
    def rename_unless_full(*paths):
        if len(names(tmp_path)) > 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        rename(*paths)

    rename, files = os.rename, DiskFiles(tmp_path, 1 << 20)
    monkeypatch.setattr(os, "rename", rename_unless_full)
    files.write(dict.fromkeys("abc", DATA))
    age(tmp_path, *"abc")
    with pytest.raises(OSError, match="No space"):
        files.write({"d": DATA})
    files.write({"d": DATA})
    assert names(tmp_path) == set("cd")


def test_a_path_that_cannot_be_a_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(KvbatonError, match=r"--kv-disk cannot be used: .*Not a directory"):
        DiskFiles(tmp_path / "file", 1 << 20)


@pytest.mark.slow
def test_writers_that_are_killed_leave_whole_files_within_the_bound(tmp_path):
    command = [sys.executable, "-c", WRITER, tmp_path, "1000000"]
    writers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    for writer in writers:
        with writer:
            assert writer.stdout.readline()
            time.sleep(0.05)
            writer.kill()
    assert 900_000 < used(tmp_path) <= 1_000_000
    files = DiskFiles(tmp_path, 1_000_000)
    assert {bytes(files.read(name, 50_000)) for name in names(tmp_path) - {"partial"}} == {bytes(50_000)}


def test_a_link_in_place_of_the_subfolder_is_refused(tmp_path):
    (tmp_path / "documents").mkdir()
    (tmp_path / SUBFOLDER).symlink_to("documents")
    with pytest.raises(KvbatonError, match="is a symbolic link"):
        DiskFiles(tmp_path, 1 << 20)
