"""KV transfer between two network namespaces, at Llama 3 8B's shape: `python -m tests.benchmarks.transfer`.

One core reads the source's KV cache and another writes the target's, as on two hosts. Pytest does not run it.
"""

import asyncio
import os
import subprocess
import sys
import time
from statistics import median

import torch
import uvloop

from kvbaton.common import rpc
from kvbaton.engine.devices.core_table import UNPINNED, RankCores
from kvbaton.engine.kernels.native.backend import NativeBackend
from kvbaton.engine.kernels.native.graph_runner import CpuGraphRunner
from kvbaton.engine.kernels.native.variants import usable_variants
from kvbaton.engine.kernels.specs import CacheShape, PageShape
from kvbaton.engine.kv.transfer_memory import KvCacheMemory
from kvbaton.kvtransfer.nixl import NixlAgent
from kvbaton.kvtransfer.plan import slot_mapping
from kvbaton.kvtransfer.puller import TRANSPORTS, KvPuller
from kvbaton.kvtransfer.source import KvSource
from kvbaton.protos.v1.transfer_pb2 import KvLease, KvLocation
from tests.support.engine import held_by_rank
from tests.support.namespaces import UNSHARE

TOKENS, TOKENS_PER_PULL = 4096, 512
# UCX finds the interfaces in /sys, so each namespace mounts its own.
OWN_NETWORK = ["--net", "--mount", "sh", "-c", 'mount -t sysfs sysfs /sys && exec "$@"', "sh"]
THIS_SCRIPT = [sys.executable, "-m", "tests.benchmarks.transfer"]


def kv_memory(core):
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[core]])
    cache = NativeBackend(CpuGraphRunner(usable_variants()[0], RankCores.unshared([UNPINNED]), 1)).kv_cache(
        CacheShape((PageShape(32, 8, 128),), TOKENS, torch.bfloat16)
    )
    return KvCacheMemory(cache, held_by_rank(range(32), range(8), 128), "bfloat16")


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


async def source(transport):
    ip(
        f"link add name wire type veth peer name wire netns {os.getppid()}",
        "address add 192.0.2.1/24 dev wire",
        "link set wire up",
        "link set lo up",
    )
    print("linked", flush=True)
    sys.stdin.readline()  # UCX needs both ends of the link to be up
    memory = kv_memory(0)
    await memory.write(
        slot_mapping([range(TOKENS)], 16, range(TOKENS)),
        memory.held.slices[0],
        memoryview(bytearray(TOKENS << 17)),
        "bfloat16",
    )
    async with rpc.listen("192.0.2.1", 0) as server:
        nixl = NixlAgent(False, 10) if transport == "nixl" else None  # it must outlive the pulls
        source = KvSource(memory, transport, 10, nixl)
        endpoint = source.add_to(server, f"192.0.2.1:{server.port}")
        await server.start()
        source.open_lease(
            KvLease(id=b"all", block_size=16, pages=range(TOKENS // 16), starts=[0], tokens=TOKENS)
        )
        location = KvLocation(endpoints=[endpoint], kv_dtype="bfloat16", lease_id=b"all")
        print("location", location.SerializeToString().hex(), flush=True)
        await asyncio.to_thread(sys.stdin.read)


async def pull(transport):
    command = ["unshare", *OWN_NETWORK, *THIS_SCRIPT, "source", transport]
    child = await asyncio.create_subprocess_exec(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    await child.stdout.readuntil(b"linked")
    ip("address add 192.0.2.2/24 dev wire", "link set wire up", "link set lo up")
    child.stdin.write(b"\n")
    await child.stdout.readuntil(b"location ")  # NIXL prints its own lines first
    location = KvLocation.FromString(bytes.fromhex((await child.stdout.readline()).decode()))
    memory = kv_memory(-1)
    nixl, seconds = NixlAgent(False, 10) if transport == "nixl" else None, []
    puller = KvPuller(memory, transport, 10, nixl=nixl)
    for _ in range(5):
        started = time.perf_counter()
        for start in range(0, TOKENS, TOKENS_PER_PULL):
            tokens = range(start, start + TOKENS_PER_PULL)
            (used,) = await puller.pull(location, 0, tokens, slot_mapping([range(TOKENS // 16)], 16, tokens))
        seconds.append(time.perf_counter() - started)
    speed = TOKENS / median(seconds)
    print(f"{used}: {speed * 2**17 / 1e9:.2f} GB/s, {speed:,.0f} tokens/s")
    child.stdin.close()
    await child.wait()


if __name__ == "__main__":
    if len(sys.argv) == 1:
        # UCX is kept from the shared memory and the loopback that two hosts would not have.
        over_tcp = ["env", "UCX_TLS=tcp", "UCX_NET_DEVICES=wire"]
        for each in TRANSPORTS:
            subprocess.run([*UNSHARE, *OWN_NETWORK, *over_tcp, *THIS_SCRIPT, "pull", each], check=True)
    else:
        uvloop.run({"source": source, "pull": pull}[sys.argv[1]](sys.argv[2]))
