import ctypes
import mmap
import os
import threading
import weakref

import numpy as np
import pytest
import torch

from kvbaton.engine.kernels.native import prefault
from kvbaton.engine.kernels.native.cache import MARGIN_TOKENS
from kvbaton.engine.kernels.native.prefault import PIECE_BYTES, Prefaulter
from kvbaton.engine.kernels.specs import CacheShape, PageShape
from tests.support.backends import NATIVE, make_backend
from tests.support.mesh import wait_until


class Pool:
    """Of 100 pieces, with a margin of 2 and a reserve of 10. The test says when a core is idle."""

    def __init__(self, is_idle):
        self.is_idle, self.touched, self.found_busy = is_idle, [], threading.Event()
        sizes = (pieces * PIECE_BYTES for pieces in (100, 2, 10))
        self.prefaulter = Prefaulter(
            lambda start, _: self.touched.append(start // PIECE_BYTES), *sizes, self.watch
        )

    def watch(self):
        if not self.is_idle:
            self.found_busy.set()
        return self.is_idle

    def use(self, start, stop):
        """Returns the thread that this starts."""
        before = set(threading.enumerate())
        self.prefaulter.use(start * PIECE_BYTES, stop * PIECE_BYTES)
        return set(threading.enumerate()) - before


def finish(threads):
    wait_until(lambda: not any(thread.is_alive() for thread in threads), "the thread to end")


def test_only_the_margin_is_touched_until_a_core_is_idle():
    threads = (pool := Pool(is_idle=False)).use(0, 1)
    assert pool.found_busy.wait(30)
    assert pool.touched == [0, 1, 2]
    pool.is_idle = True
    finish(threads)
    assert pool.touched == list(range(11))


def test_the_reserve_grows_with_use_and_ends_with_the_pool():
    pool = Pool(is_idle=True)
    for used, resident in [(1, 11), (8, 18), (3, 18), (15, 30), (60, 100)]:
        finish(pool.use(0, used))
        assert pool.touched == list(range(resident))


def test_memory_that_others_have_reserved_is_skipped():
    finish((pool := Pool(is_idle=True)).use(40, 42))
    assert pool.touched == list(range(40, 84))


def test_a_dropped_pool_ends_its_thread_though_no_core_is_ever_idle():
    threads = (pool := Pool(is_idle=False)).use(0, 1)
    assert threads
    del pool.prefaulter
    finish(threads)


@pytest.mark.parametrize(("own", "other", "is_idle"), [(1000, 0, True), (0, 1000, False)])
def test_only_a_core_that_the_thread_may_use_counts_as_idle(monkeypatch, own, other, is_idle):
    cpu = max(os.sched_getaffinity(0))
    readings = iter([{cpu: 5, cpu + 1: 5}, {cpu: 5 + own, cpu + 1: 5 + other}])
    ours, real = threading.current_thread(), prefault.idle_seconds  # other tests' pools may be watching too
    monkeypatch.setattr(
        prefault, "idle_seconds", lambda: next(readings) if threading.current_thread() is ours else real()
    )
    assert prefault.await_idle_core() == is_idle


def test_the_thread_is_never_the_one_to_free_a_pool():
    """torch aborts the process if Python exits while a daemon thread frees a tensor."""
    shape = CacheShape((PageShape(layers=1, heads=1, head_size=16),), slots=64, dtype=torch.bfloat16)
    cache = make_backend(NATIVE[0]).kv_cache(shape)
    held_by_thread, memory = cache._prefaulter, weakref.ref(cache._data)
    del cache
    assert memory() is None
    held_by_thread._touch(0, 1)


def is_resident(tensor):
    page, flags = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE, ctypes.create_string_buffer(1)
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(page), ctypes.c_size_t(1), flags) == 0
    return bool(flags.raw[0] & 1)


def test_received_kv_is_kept_while_the_memory_after_it_becomes_resident():
    shape = CacheShape((PageShape(layers=4, heads=8, head_size=64),), slots=1 << 17, dtype=torch.bfloat16)
    cache, slots = make_backend(NATIVE[0]).kv_cache(shape), np.arange(16, dtype=np.int32)
    sent = torch.randn(4, 2, 16, 8, 64).bfloat16()
    cache.write(slots, range(4), range(8), sent)
    by_slot = cache._data.view(shape.slots, -1)
    wait_until(lambda: is_resident(by_slot[MARGIN_TOKENS]), "the margin")
    assert not is_resident(by_slot[shape.slots // 2])
    cache.read(slots, range(4), range(8), found := torch.empty_like(sent))
    assert torch.equal(found, sent)
