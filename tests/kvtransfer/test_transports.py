"""The contract that every transport must meet, tested against a real gRPC server."""

import asyncio
import functools
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress

import grpc
import numpy as np
import pytest
import torch

from kvbaton import KvbatonError
from kvbaton.common import rpc
from kvbaton.common.watchdog import within
from kvbaton.engine.kernels.specs import CacheShape, PageShape
from kvbaton.engine.kv.transfer_memory import KvCacheMemory
from kvbaton.kvtransfer import peers
from kvbaton.kvtransfer.nixl import NixlAgent
from kvbaton.kvtransfer.plan import slot_mapping, to_message
from kvbaton.kvtransfer.puller import KvPuller
from kvbaton.kvtransfer.segment import SharedSegment, map_segment
from kvbaton.kvtransfer.source import NUM_STAGING_BUFFERS, KvSource
from kvbaton.kvtransfer.tcp import Connection
from kvbaton.protos.v1.transfer_pb2 import KvLease, KvLocation, PullRequest, Segment
from kvbaton.protos.v1.transfer_pb2_grpc import KvTransferStub
from tests.support.backends import NATIVE, make_backend
from tests.support.engine import held_by_rank
from tests.support.mesh import free_port
from tests.support.namespaces import UNSHARE, needs_namespaces

HEAD_SIZE, SLOTS = 64, 2048
WHOLE = held_by_rank(range(4), range(4), HEAD_SIZE)
(KV_SLICE,) = WHOLE.slices
LEASE = KvLease(
    id=b"lease", block_size=32, pages=torch.randperm(SLOTS // 32).tolist(), starts=[0], tokens=SLOTS
)
# UCX listens on every interface, so the last test runs NIXL's cases again where there is only loopback.
HAS_ONLY_LOOPBACK = [name for _, name in socket.if_nameindex()] == ["lo"]
TRANSPORTS = ["nixl"] * HAS_ONLY_LOOPBACK + ["shared_memory", "tcp", "grpc"]


@functools.cache
def pulling_agent():
    return NixlAgent(True, 10)


def puller_for(kv, transport):
    return KvPuller(kv, transport, 10, nixl=pulling_agent() if transport == "nixl" else None)


def memory(kernels, dtype, held=WHOLE):
    (kv_slice,) = held.slices
    shape = CacheShape(
        (PageShape(len(kv_slice.layers), len(kv_slice.heads), HEAD_SIZE),), SLOTS, getattr(torch, dtype)
    )
    copy_executor = ThreadPoolExecutor(1) if kernels == "static" else None
    return KvCacheMemory(make_backend(kernels).kv_cache(shape), held, dtype, copy_executor)


async def contents(kv, slots):
    out = torch.empty(
        len(kv.held.slices[0].layers),
        2,
        len(slots),
        len(kv.held.slices[0].heads),
        HEAD_SIZE,
        dtype=getattr(torch, kv.dtype),
    )
    await kv.read(slots, kv.held.slices[0], memoryview(out.view(torch.uint8).numpy()))
    return out


@asynccontextmanager
async def serving(kv, transport="shared_memory", io_timeout=10):
    nixl = NixlAgent(True, io_timeout) if transport == "nixl" else None
    async with rpc.listen("127.0.0.1", 0) as server:
        (source := KvSource(kv, transport, io_timeout, nixl)).open_lease(LEASE)
        endpoint = source.add_to(server, f"127.0.0.1:{server.port}")
        await server.start()
        yield KvLocation(endpoints=[endpoint], kv_dtype=kv.dtype, lease_id=LEASE.id)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(
    ("kernels", "dtype"),
    [(NATIVE[0], "float32"), (NATIVE[0], "bfloat16"), ("torch", "float16"), ("static", "bfloat16")],
)
async def test_a_slice_arrives_in_the_pullers_own_layout_and_dtype(transport, kernels, dtype):
    source, target = (
        memory(NATIVE[-1], "float32"),
        memory(kernels, dtype, held_by_rank(range(1, 4), range(2, 4), HEAD_SIZE)),
    )
    tokens, kv = range(16, 2000), torch.randn(4, 2, 1984, 4, HEAD_SIZE)  # several pieces in any transport
    async with serving(source, transport) as location:
        await source.write(
            slot_mapping([LEASE.pages], 32, tokens), KV_SLICE, memoryview(kv.numpy()), "float32"
        )
        into = slot_mapping([torch.randperm(SLOTS // 16).tolist()], 16, tokens)
        bytes_by_transport = await puller_for(target, transport).pull(location, 0, tokens, into)
    assert torch.equal(await contents(target, into), kv[1:, :, :, 2:].to(getattr(torch, dtype)))
    assert bytes_by_transport == {transport: kv[1:, :, :, 2:].numel() * 4}


async def test_a_cancelled_copy_ends_only_once_the_device_has_stopped_writing():
    copy_executor, busy = ThreadPoolExecutor(1), threading.Event()
    copy_executor.submit(busy.wait)
    cache = make_backend("static").kv_cache(CacheShape((PageShape(4, 4, HEAD_SIZE),), SLOTS, torch.float32))
    kv, ones = (
        KvCacheMemory(cache, WHOLE, "float32", copy_executor),
        torch.ones(4, 2, 1, 4, HEAD_SIZE),
    )
    copy = asyncio.create_task(
        kv.write(slot := np.zeros((1, 1), np.int32), KV_SLICE, memoryview(ones.numpy()), "float32")
    )
    try:
        for _ in range(2):
            assert not (await asyncio.wait([copy], timeout=0.02))[0]
            copy.cancel()
    finally:
        busy.set()
    with pytest.raises(asyncio.CancelledError):
        await copy
    assert torch.equal(await contents(kv, slot), ones)


async def test_each_transport_that_cannot_be_used_falls_back_to_the_next():
    async def transports_used():
        puller = KvPuller(memory("torch", "float32"), "shared_memory", 10)
        return [*await puller.pull(location, 0, range(4), np.arange(4, dtype=np.int32)[:, None])]

    async with serving(memory("torch", "float32")) as location:
        (endpoint,) = location.endpoints
        endpoint.segment.nonce = endpoint.segment.nonce[:4] + bytes(12)
        assert await transports_used() == ["tcp"]
        endpoint.tcp_secret = bytes(16)
        with pytest.raises(KvbatonError):
            await transports_used()
        endpoint.tcp_port = free_port()
        assert await transports_used() == ["grpc"]


async def test_tcp_is_used_again_after_a_failed_connection(monkeypatch, caplog):
    async def open_unless_slow(*arguments):
        if network_is_slow:
            raise TimeoutError
        return await real_open(*arguments)

    async def transports_used():
        return [*await puller.pull(location, 0, range(4), np.arange(4, dtype=np.int32)[:, None])]

    real_open, network_is_slow = Connection.open, True
    monkeypatch.setattr(Connection, "open", open_unless_slow)
    monkeypatch.setattr(peers, "RECONNECT_SECONDS", 0.01)
    puller = KvPuller(memory("torch", "float32"), "tcp", 10)
    async with serving(memory("torch", "float32")) as location:
        assert [await transports_used(), await transports_used()] == [["grpc"]] * 2
        network_is_slow = False
        async with asyncio.timeout(10):
            while await transports_used() != ["tcp"]:
                pass
    assert caplog.text.count("by gRPC until TCP port") == 1


def test_a_descriptor_that_is_not_a_segment_is_never_opened():
    own = SharedSegment(10)
    own.memory[:2] = b"kv"
    assert bytes(map_segment(own.description)[:2]) == b"kv"
    assert map_segment(Segment(pid=own.description.pid, descriptor=1, nonce=own.description.nonce)) is None
    own.close()
    assert map_segment(own.description) is None


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_a_pull_outside_a_lease_or_from_a_dead_source_is_an_error(transport):
    puller, into = puller_for(memory("torch", "float32"), transport), np.arange(4, dtype=np.int32)[:, None]
    async with serving(memory(NATIVE[0], "float32"), transport) as location:
        for tokens in (range(SLOTS - 3, SLOTS + 1), range(-4, 0)):
            with pytest.raises(KvbatonError, match=r"only the tokens from 0 to 2048|closed the connection"):
                await puller.pull(location, 0, tokens, into)
        for lease_id in (b"", b"another"):
            with pytest.raises(KvbatonError, match=r"lease is unknown|closed the connection"):
                await puller.pull(
                    KvLocation(endpoints=location.endpoints, kv_dtype="float32", lease_id=lease_id),
                    0,
                    range(4),
                    into,
                )
    with pytest.raises(KvbatonError):
        await puller.pull(location, 0, range(32, 36), into)


async def test_a_silent_puller_loses_its_staging_buffer_and_the_call():
    async with (
        serving(memory("torch", "float32"), io_timeout=0.1) as location,
        rpc.Dialer().channel(location.endpoints[0].address) as channel,
    ):
        call = KvTransferStub(channel).Pull()
        await call.write(
            PullRequest(lease_id=LEASE.id, tokens={"stop": 1}, slice=to_message(KV_SLICE), shared_memory=True)
        )
        assert (await call.read()).tokens == 1
        assert await within(10, call.code()) == grpc.StatusCode.DEADLINE_EXCEEDED


async def test_a_pull_ends_with_its_lease():
    kv = memory("torch", "float32")
    kv.piece_bytes = 1 << 17
    source = KvSource(kv, "shared_memory", 10)
    source.open_lease(LEASE)
    async with rpc.listen("127.0.0.1", 0) as server:
        address = source.add_to(server, f"127.0.0.1:{server.port}").address
        await server.start()
        async with rpc.Dialer().channel(address) as channel:
            call, request = KvTransferStub(channel).Pull(), {"slice": to_message(KV_SLICE)}
            await call.write(
                PullRequest(lease_id=LEASE.id, tokens={"stop": 64}, shared_memory=True, **request)
            )
            assert (await call.read()).tokens == 16
            source.close_lease(LEASE.id)
            await call.write(PullRequest())
            assert await within(10, call.code()) == grpc.StatusCode.NOT_FOUND


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_many_pulls_at_once_and_cancelled_ones_leave_each_other_alone(transport):
    source, target = memory(NATIVE[0], "float32"), memory(NATIVE[0], "float32")
    source.piece_bytes, kv = 1 << 17, torch.randn(4, 2, SLOTS, 4, HEAD_SIZE)  # four pieces for each pull
    puller, slots = puller_for(target, transport), np.arange(SLOTS, dtype=np.int32)[:, None]

    def pull_all():
        parts = (range(start, start + 64) for start in range(0, SLOTS, 64))
        return asyncio.gather(*(puller.pull(location, 0, part, slots[part]) for part in parts))

    async with serving(source, transport) as location:
        await source.write(
            slot_mapping([LEASE.pages], 32, range(SLOTS)), KV_SLICE, kv.numpy().data, "float32"
        )
        for seconds in (0, 0.002, 0.01, 0.03):
            with suppress(TimeoutError):
                await within(seconds, pull_all())
        assert {used for each in await pull_all() for used in each} == {transport}
    assert torch.equal(await contents(target, slots), kv)


if HAS_ONLY_LOOPBACK:

    async def test_nixl_exposes_nothing_once_a_pull_has_ended_and_is_not_needed_at_both_ends():
        source, into = memory("torch", "float32"), np.arange(SLOTS, dtype=np.int32)[:, None]
        await source.write(into, KV_SLICE, torch.ones(4, 2, SLOTS, 4, HEAD_SIZE).numpy().data, "float32")
        nixl, plain = (puller_for(memory("torch", "float32"), each) for each in ("nixl", "tcp"))
        async with serving(source, "nixl") as location, serving(source, "tcp") as without_nixl:
            assert [*await nixl.pull(location, 0, range(SLOTS), into)] == ["nixl"]
            (endpoint,), size = location.endpoints, NUM_STAGING_BUFFERS * source.piece_bytes
            async with pulling_agent().read(endpoint.nixl, 0, size) as staging:
                assert not np.frombuffer(staging, np.uint8).any()
            with pytest.raises(ConnectionError):
                async with pulling_agent().read(endpoint.nixl, size, 16):
                    pass
            assert [*await nixl.pull(location, 0, range(SLOTS), into)] == ["nixl"]
            assert [*await nixl.pull(without_nixl, 0, range(SLOTS), into)] == ["tcp"]
            assert [*await plain.pull(location, 0, range(SLOTS), into)] == ["tcp"]

else:

    @pytest.mark.slow
    @needs_namespaces
    def test_the_rdma_transport_meets_the_contract_on_loopback():
        inside = [*UNSHARE, "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        command = [
            *inside,
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-pno:cacheprovider",
            __file__,
            "-k",
            "nixl",
        ]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert (done.returncode, "7 passed" in done.stdout) == (0, True), done.stdout + done.stderr
