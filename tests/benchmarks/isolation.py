"""What one caller does to another: `python -m tests.benchmarks.isolation [costly [NAME...] | flood]`.

Each benchmark starts the default mesh on the real model. None is a test.
"""

import asyncio
import json
import random
import resource
import sys
import time
from contextlib import AsyncExitStack, suppress
from itertools import pairwise

import aiohttp
import psutil
import uvloop

from kvbaton import KvbatonError
from kvbaton.bench.client import CompletionsClient, random_prompt
from tests.benchmarks.faults import closed_loop, report
from tests.support.costly import SLOW_REGEX, chained_schema, half_sent
from tests.support.mesh import Mesh, command_of
from tests.support.tiny import REAL_MODEL

SECONDS = 12  # after which the costly caller leaves
HI = [{"role": "user", "content": "Hi"}]
CHAT, TEXT = "v1/chat/completions", "v1/completions"


def costly_inputs():
    """By name: a route and a body for each request. With no route, the body is sent on a bare connection."""
    echo = {"n": 128, "echo": True, "logprobs": 20, "max_tokens": 0}
    many = {"prompt": "Hi", "n": 128, "max_tokens": 2000, "ignore_eos": True}
    stops = {"stop": [" a" * 511 + f"{i:02}" for i in range(64)], "logit_bias": {253: 100}, "n": 32}
    fields = {f"field{i}": {"type": "string", "maxLength": 50} for i in range(8)}
    tools = [
        {"type": "function", "function": {"name": f"f{i}", "parameters": {"properties": fields}}}
        for i in range(512)
    ]
    words = [f"word{i}" for i in range(70_000)]
    return {
        "nothing": [],
        "chained schema": [(TEXT, {"prompt": "a", "guided_json": chained_schema(1500)})] * 8,
        "slow regexes": [(TEXT, {"prompt": "a", "guided_regex": f"{SLOW_REGEX}{i}"}) for i in range(16)],
        "echo": [(TEXT, echo | {"prompt": random_prompt(370)})],
        "four echoes": [(TEXT, echo | {"prompt": [random_prompt(370) for _ in range(4)]})],
        "128 choices": [(TEXT, many)],
        "256 long prompts": [(TEXT, {"prompt": [random_prompt(2000) for _ in range(256)]})],
        "stop strings": [(TEXT, many | stops)],
        "special tokens": [(CHAT, {"messages": [{"role": "user", "content": "<|im_end|>" * 3_000_000}]})],
        "idle connections": [(None, b"")] * 1100,
        "half-sent bodies": [(None, half_sent(31 << 20))] * 50,
        "256 prompts of 128 choices": [(TEXT, many | {"prompt": [random_prompt(8) for _ in range(256)]})],
        "128 choices with logprobs": [(TEXT, many | {"logprobs": 20, "stream": True})],
        "128 choices with a schema": [(TEXT, many | {"guided_json": {"properties": fields}})],
        "128 choices with biases": [(TEXT, many | {"logit_bias": dict.fromkeys(range(4096), 1)})],
        "128 choices of a long prompt": [(TEXT, many | {"prompt": random_prompt(2000)})],
        "longest prompt": [(TEXT, {"prompt": random_prompt(8100)})],
        "longest echo": [(TEXT, echo | {"prompt": random_prompt(8100), "n": 5})],
        "512 tools": [(CHAT, {"messages": HI, "tools": tools, "tool_choice": "required"})] * 4,
        "largest grammar": [(TEXT, {"prompt": "a", "guided_choice": words})] * 4,
        "10,000 messages": [(CHAT, {"messages": HI * 10_000})] * 8,
        "1M characters": [("tokenize", {"prompt": "many words " * 95_000})] * 16,
        "2M token ids": [(TEXT, {"prompt": [1] * 1_999_000})] * 4,
        "2M ids to detokenize": [("detokenize", {"tokens": [300] * 1_999_000})] * 4,
        "30 MB of text": [(TEXT, {"prompt": "a" * 30_000_000})] * 4,
    }


async def send_costly(mesh, session, requests):
    """Returns the statuses that came in time."""
    statuses = set()

    async def send(route, data):
        if route is None:
            _, writer = await asyncio.open_connection(*mesh.http.split(":"))
            stack.callback(writer.transport.abort)
            writer.write(data)
            await asyncio.sleep(SECONDS)
        async with session.post(f"http://{mesh.http}/{route}", data=chunked(data)) as response:
            statuses.add(response.status)
            async for _ in response.content.iter_any():
                pass

    async def chunked(data):
        for start in range(0, len(data), 1 << 18):
            yield data[start : start + (1 << 18)]

    await asyncio.sleep(0.5)
    async with AsyncExitStack() as stack:
        with suppress(TimeoutError):
            async with asyncio.timeout(SECONDS - 0.1):
                await asyncio.gather(*(send(*request) for request in requests))
    await asyncio.sleep(1 if requests else 5)
    return statuses


async def beside(mesh, requests):
    """A bystander with no key of its own reads one stream, and sends small requests one after another."""
    times, small, resident = [], [], []
    front = mesh.services() - {group["pids"][0] for group in mesh.groups()}  # a KV pool grows with use

    async def read_stream():
        body = {"prompt": "Hi", "max_tokens": 4000, "ignore_eos": True, "stream": True, "top_k": 40}
        async with session.post(f"http://{mesh.http}/{TEXT}", json=body) as response:
            async for _ in response.content:
                times.append(time.perf_counter())

    async def send_small():
        while not costly.done():
            body = {"messages": [{"role": "user", "content": str(random.random())}], "max_tokens": 2}
            body |= {"guided_choice": ["yes", "no"]} if len(small) % 2 else {}
            sent = time.perf_counter()
            async with session.post(f"http://{mesh.http}/{CHAT}", json=body) as response:
                assert response.status == 200, await response.text()
            small.append(time.perf_counter() - sent)
            resident.append(sum(psutil.Process(pid).memory_info().rss for pid in front))
            await asyncio.sleep(0.3)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        stream = asyncio.create_task(read_stream())
        costly = asyncio.create_task(send_costly(mesh, session, requests))
        await send_small()
        assert not stream.done()
        stream.cancel()
    pause = max(later - earlier for earlier, later in pairwise([*times, time.perf_counter()]))
    return costly.result(), {
        "pause_s": pause,
        "small_s": max(small),
        "growth_mb": (max(resident) - resident[0]) / 1e6,
    }


def costly(*names):
    """The gateway may open 1,024 files."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with Mesh(REAL_MODEL) as mesh:
        services = mesh.services()
        (gateway,) = (pid for pid in services if command_of(pid) == "gateway")
        resource.prlimit(gateway, resource.RLIMIT_NOFILE, (1024, 1024))
        mesh.client.generate(random_prompt(99), choice=["yes", "no"])  # starts the sandboxes
        for name, requests in costly_inputs().items():
            if name in names or not names:
                encoded = [(route, json.dumps(body).encode() if route else body) for route, body in requests]
                statuses, figures = uvloop.run(beside(mesh, encoded))
                report(f"{name} {sorted(statuses)}", **figures, died=len(services - mesh.services()))
                mesh.assert_clean(30)


def flood(seconds=120):
    """Requests of 128 / 32 tokens. One key sends ten times what the mesh sustains, and another a tenth."""

    async def arrivals(server, rate, grace_seconds):
        """Each request's timing, or None if it was refused or did not end in time."""

        async def send():
            with suppress(KvbatonError, TimeoutError):
                async with asyncio.timeout(end + grace_seconds - time.perf_counter()):
                    return await server.complete(random_prompt(128), 32)

        due, sent = time.perf_counter(), []
        end = due + float(seconds)
        while (due := due + random.expovariate(rate)) < end:
            await asyncio.sleep(due - time.perf_counter())
            sent.append(asyncio.create_task(send()))
        return await asyncio.gather(*sent)

    async def measure():
        async with AsyncExitStack() as stack:
            servers = []
            for key in keys:
                options = {
                    "connector": aiohttp.TCPConnector(limit=0),
                    "headers": {"Authorization": f"Bearer {key}"},
                }
                session = await stack.enter_async_context(aiohttp.ClientSession(**options))
                servers.append(CompletionsClient(session, mesh.http, "tiny"))
            ends = await closed_loop(servers[0], 32, 128, lambda: (128, 32))
            report("capacity", requests_per_s=(rate := (len(ends) - 64) / (ends[-33] - ends[31])))
            results = await asyncio.gather(*map(arrivals, servers, (10 * rate, rate / 10), (0, 30)))
        for key, timings in zip(keys, results, strict=True):
            done = list(filter(None, timings))
            on_target = sum(t.ttft <= 2 and t.tpot <= 0.05 and t.max_gap <= 0.25 for t in done)
            worst = {
                f"worst_{name}": max(getattr(t, name) for t in done) for name in ("ttft", "tpot", "max_gap")
            }
            worst |= {"slow": sum(t.tpot > 0.05 for t in done), "paused": sum(t.max_gap > 0.25 for t in done)}
            report(key, sent=len(timings), finished=len(done), on_target=on_target / len(timings), **worst)

    keys = ("flooding", "modest")
    with Mesh(REAL_MODEL, "--api-key", keys[0], "--api-key", keys[1]) as mesh:
        uvloop.run(measure())


if __name__ == "__main__":
    benchmarks = {each.__name__: each for each in (costly, flood)}
    for name in sys.argv[1:2] or benchmarks:
        benchmarks[name](*sys.argv[2:])
