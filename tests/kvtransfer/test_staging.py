"""What it costs a device to stage KV, counted and not timed."""

import asyncio
from collections import Counter
from contextlib import aclosing

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kvbaton.common.model.cache import KvSlice
from kvbaton.engine.kernels.specs import CacheShape, PageShape
from kvbaton.engine.kv.transfer_memory import DEVICE_PIECE_BYTES, KvCacheMemory
from kvbaton.kvtransfer.plan import split
from kvbaton.kvtransfer.staging import Staging
from tests.support.backends import make_backend
from tests.support.engine import held_by_rank

LLAMA_8B, TOKEN_BYTES = held_by_rank(range(32), range(8), 128), 128 << 10


class CountedOperations(TorchDispatchMode):
    """Counts the torch operations that move data, which on a device are its launches and copies."""

    def __init__(self, counts):
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if not operation.is_view and not operation.__name__.startswith(("empty", "lift_fresh", "_to_copy")):
            self._counts[operation.__name__.partition(".")[0]] += 1
        return operation(*arguments, **options or {})


async def stage_8000_tokens(backend, monkeypatch, counted_methods):
    """Returns the counts, and the address of each buffer that was filled."""
    cache = backend.kv_cache(CacheShape((PageShape(32, 8, 128),), 64, torch.bfloat16))
    counts, buffers = Counter(), []
    for name in counted_methods:
        method = getattr(backend.device, name)
        monkeypatch.setattr(backend.device, name, lambda *a, n=name, m=method: counts.update([n]) or m(*a))
    memory = KvCacheMemory(cache, LLAMA_8B, "bfloat16", piece_bytes=DEVICE_PIECE_BYTES)
    staging, slots = Staging(memory, DEVICE_PIECE_BYTES, 2), np.arange(8000, dtype=np.int32)[:, None] % 64
    with CountedOperations(counts):
        async for piece in staging.read(split(slots, TOKEN_BYTES, DEVICE_PIECE_BYTES), *LLAMA_8B.slices):
            buffers.append(piece.offset)
            await asyncio.sleep(0)  # as a send does
    return counts, buffers


@pytest.mark.slow
async def test_cuda_stages_8000_tokens_of_an_8b_model_with_63_launches_and_waits(monkeypatch):
    counts, buffers = await stage_8000_tokens(make_backend("triton"), monkeypatch, ["pin", "on_copy_stream"])
    # One copy of each piece is of its slots, and the other goes straight into the pinned buffer.
    assert counts == {"pin": 1, "index_select": 63, "copy_": 2 * 63, "on_copy_stream": 63}
    assert buffers == ([DEVICE_PIECE_BYTES, 0] * 32)[:63]


@pytest.mark.slow
async def test_a_compiling_device_stages_them_with_63_programs(monkeypatch):
    counts, _ = await stage_8000_tokens(make_backend("static"), monkeypatch, ["jit", "upload", "wait"])
    assert (counts["jit"], counts["upload"], counts["wait"], counts["copy_"]) == (63, 63, 0, 63)


class NumberedMemory:
    """Each token's KV is its slot's number."""

    kv_slice, dtype = KvSlice(0, range(1), range(1), 1), "fp8"

    def __init__(self):
        self.reads = []

    def pin(self, buffer):
        pass

    async def read(self, slots, kv_slice, into):
        self.reads.append(int(slots[0]))
        await asyncio.sleep(0)
        into[:] = bytes([slots[0]]) * 2


async def test_the_next_piece_is_copied_meanwhile_and_no_buffer_is_lost_or_waited_for():
    staging, pieces = Staging(memory := NumberedMemory(), 2, 2), np.arange(5)[:, None]
    for last in range(5):
        memory.reads.clear()
        async with aclosing(staging.read(pieces, memory.kv_slice, needs_offset=True)) as staged:
            for number in range(last + 1):
                piece = await anext(staged)
                for _ in range(3):
                    await asyncio.sleep(0)
                assert (piece.data[0], memory.reads[-1]) == (number, min(number + 1, 4))
            others = [(each.data[0], each.offset) async for each in staging.read(pieces[:1], memory.kv_slice)]
            assert (others == [(0, None)]) == (last < 4)
        await asyncio.sleep(0)
