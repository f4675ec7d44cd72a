"""Measures the mesh under faults and overload: `python -m tests.benchmarks.faults NAME...`.

Each benchmark starts a mesh of its own on the real model. None is a test.
"""

import asyncio
import random
import signal
import sys
import time
from itertools import pairwise
from statistics import median

import aiohttp
import psutil
import uvloop

from kvbaton import Client, KvbatonError
from kvbaton.bench.client import CompletionsClient, random_prompt
from tests.support.faults import busy_group, signalled
from tests.support.mesh import Mesh, command_of
from tests.support.tiny import REAL_MODEL

SAMPLING = {"ignore_eos": True, "top_k": 40}


def max_gap(client, prompt_tokens, tokens, at, strike):
    """`strike()` gives a context that lasts from token `at` to the end."""
    stream = client.stream(random_prompt(prompt_tokens), max_tokens=tokens, **SAMPLING)
    for _ in range(at + 1):
        next(stream)
    times = [time.perf_counter()]
    with strike():
        times += (time.perf_counter() for _ in stream)
    return max(later - earlier for earlier, later in pairwise(times))


def failover():
    """The pause in a stream of 512 tokens so far, with a spare of whatever is lost."""
    for pools in (["--decode", 2], ["--prefill", 0, "--decode", 2]):
        with Mesh(REAL_MODEL, *pools, "--routers", 2) as mesh:
            victims = {
                "decode group": lambda: busy_group(mesh, "decode")["pids"][0],
                "router": lambda: next(
                    router["pid"] for router in mesh.routers() if router["address"] == mesh.grpc
                ),
            }
            groups = len(mesh.groups())
            for name, victim in victims.items():
                for number in (signal.SIGKILL, signal.SIGSTOP):
                    pauses = []
                    for _ in range(3):
                        mesh.wait_until_whole(groups, 2)
                        with Client(mesh.grpc) as client:
                            pauses.append(
                                max_gap(client, 496, 80, 16, lambda v=victim, n=number: signalled(v(), n))
                            )
                    report(f"{pools} {name} {number.name}", pause_s=median(pauses), worst_s=max(pauses))


def busy():
    """Steps far longer than the liveness timeout, on ranks that share their cores."""
    with Mesh(REAL_MODEL, "--prefill-tp", 2, "--max-batch-tokens", 8192, "--kernels", "avx2") as mesh:
        ids, started = {group["id"] for group in mesh.groups()}, time.perf_counter()
        mesh.client.generate(random_prompt(8000), max_tokens=2)
        lost = mesh.router_total("kvbaton_recoveries_total") + len(
            ids - {group["id"] for group in mesh.groups()}
        )
        report("one step of 8,000 tokens", seconds=time.perf_counter() - started, groups_declared_dead=lost)


def overload(seconds=90):
    """Requests of 128 / 32 tokens: the rate that 64 clients sustain, then arrivals at ten times that."""

    async def measure(server):
        ends = await closed_loop(server, 64, 400, lambda: (128, 32))
        rate = (len(ends) - 128) / (ends[-65] - ends[63])
        done, refusals, failed = [], [], []

        async def send():
            sent = time.perf_counter()
            try:
                done.append((await server.complete(random_prompt(128), 32)).chunk_times[-1])
            except KvbatonError as error:
                (refusals if "429" in error.message else failed).append(time.perf_counter() - sent)

        due = started = time.perf_counter()
        async with asyncio.TaskGroup() as tasks:
            while (due := due + random.expovariate(10 * rate)) < started + seconds:
                await asyncio.sleep(due - time.perf_counter())
                tasks.create_task(send())
        during = sum(started + 15 < end < started + seconds for end in done) / (seconds - 15)
        report("overload", sustainable=rate, completions=during, share=during / rate, finished=len(done))
        refusals.sort()
        times = {"median_ms": 1000 * median(refusals), "p99_ms": 1000 * refusals[-len(refusals) // 100]}
        report("refusals", count=len(refusals), failed=len(failed), **times)

    with Mesh(REAL_MODEL) as mesh:
        with_server(mesh, measure)


def memory():
    """Each process's resident memory after a warm-up that fills the pools, and 5,000 requests later."""

    def load(requests):
        with_server(
            mesh,
            lambda server: closed_loop(
                server, 32, requests, lambda: (random.randint(17, 48), random.randint(2, 6))
            ),
        )
        return {p: p.memory_info().rss / 1e6 for p in map(psutil.Process, mesh.services())}

    with Mesh(REAL_MODEL, "--kv-blocks", 1024) as mesh:
        before, after = load(1000), load(5000)
        for process, size in before.items():
            name = command_of(process.pid) if process.name() != "redis-server" else "redis"
            report(name, before_mb=size, after_mb=after[process], growth=after[process] / size - 1)
        report("all", growth=sum(after.values()) / sum(before.values()) - 1)


async def closed_loop(server, clients, requests, shape):
    """Returns when each request ended, in order."""
    left, ends = iter(range(requests)), []

    async def client():
        for _ in left:
            prompt_tokens, tokens = shape()
            ends.append((await server.complete(random_prompt(prompt_tokens), tokens)).chunk_times[-1])

    await asyncio.gather(*(client() for _ in range(clients)))
    return ends


def with_server(mesh, use):
    async def run():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            return await use(CompletionsClient(session, mesh.http, "tiny"))

    return uvloop.run(run())


def report(name, **figures):
    print(f"{name}:", ", ".join(f"{key} {value:.4g}" for key, value in figures.items()), file=sys.stderr)


if __name__ == "__main__":
    benchmarks = {each.__name__: each for each in (failover, busy, overload, memory)}
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
