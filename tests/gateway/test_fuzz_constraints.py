"""Fuzzes schemas, grammars and chat bodies. `FUZZ_CASES=100000 pytest -s` on this file runs more of them."""

import asyncio
import os
import random
from collections import Counter
from contextlib import suppress

import aiohttp
import psutil
import pytest

from kvbaton import AsyncClient, KvbatonError
from tests.support.fuzzing import case

CASES, CLIENTS = int(os.environ.get("FUZZ_CASES", 600)), 12
MAX_SECONDS, MAX_GROWTH_BYTES = 240, 4 << 30  # for a case, and for all of the mesh's processes


def resident_bytes(mesh):
    total = 0
    for pid in mesh.descendants():
        with suppress(psutil.NoSuchProcess):
            total += psutil.Process(pid).memory_info().rss
    return total


@pytest.mark.slow
@pytest.mark.timeout(300 + CASES // 10)
async def test_each_case_is_answered_or_refused_and_no_service_dies(mesh):
    seeds, statuses, services, resident = (
        iter(range(CASES)),
        Counter(),
        mesh.services(),
        [resident_bytes(mesh)],
    )

    async def send(route, body):
        if route:
            async with session.post(f"http://{mesh.http}/v1/{route}", json=body) as response:
                return 500 if b'"server_error"' in await response.read() else response.status
        try:
            await client.generate("a", **body)
        except KvbatonError as error:
            return error.code.http_status
        return 200

    async def send_all():
        for seed in seeds:
            (route, body), status = case(random.Random(seed)), "a hang"
            with suppress(TimeoutError):
                async with asyncio.timeout(MAX_SECONDS):
                    status = await send(route, {"max_tokens": 4, "seed": seed} | body)
            if status not in (200, 400):
                print(f"Seed {seed} got {status}: {body}", flush=True)
            statuses[status] += 1

    async def watch_memory():
        while statuses.total() < CASES:
            resident.append(resident_bytes(mesh))
            assert resident[-1] - resident[0] < MAX_GROWTH_BYTES
            await asyncio.sleep(0.5)

    async with aiohttp.ClientSession() as session, AsyncClient(mesh.grpc) as client:
        await asyncio.gather(watch_memory(), *(send_all() for _ in range(CLIENTS)))
    print(dict(statuses), f"peak growth: {(max(resident) - resident[0]) >> 20} MiB")
    assert statuses.keys() == {200, 400}
    assert min(statuses[200], statuses[400]) > CASES / 10
    assert mesh.services() == services
