"""What one router and one Redis can carry: `python -m tests.benchmarks.capacity placement|front`.

Neither is a test.
"""

import asyncio
import random
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median, quantiles

import psutil
import uvloop

from kvbaton import AsyncClient
from kvbaton.common import rpc
from kvbaton.common.block_hash import extend_hashes
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.model.fingerprint import config_fingerprint
from kvbaton.common.sandbox.pool import Sandbox
from kvbaton.common.settings import RoutingSettings
from kvbaton.protos.v1.router_pb2 import GenerateRequest
from kvbaton.protos.v1.types_pb2 import ROLE_DECODE, GroupInfo, Load
from kvbaton.protos.v1.worker_pb2 import Report
from kvbaton.protos.v1.worker_pb2_grpc import DecodeServicer, add_DecodeServicer_to_server
from kvbaton.router.requests.admission import Admission
from kvbaton.router.requests.dispatcher import Dispatcher
from kvbaton.router.requests.timings import RequestTimes
from kvbaton.router.text.tokenizer import Tokenizer
from kvbaton.simulation.sandbox import InlineWorker
from tests.benchmarks.faults import report
from tests.support.mesh import Process
from tests.support.registry import simulated_registry
from tests.support.tiny import REAL_MODEL

STEP_SECONDS = 0.025


def tokens(count):
    return random.choices(range(1000, 40_000), k=count)


async def placement():
    """From an admitted request to its start at both groups, with the hashing of its 2,048 tokens.

    Every group has the system prompt and 32 conversations cached, and half the requests continue one.
    """
    settings, system = RoutingSettings(model=REAL_MODEL), tokens(256)
    tokenizer = Tokenizer.open(ModelFiles.open(REAL_MODEL), 8192)
    for each in (5, 50, 500):
        registry, conversations = simulated_registry(each, each), []
        for group in registry.groups.values():
            conversations += (own := [system + tokens(1024) for _ in range(32)])
            cached = [block for prompt in own for block in extend_hashes([], prompt, 16)]
            load = Load(
                running=random.randrange(64), pending_tokens=random.randrange(4000), prompt_speed=20_000
            )
            registry.on_report(group, Report(cached=cached, load=load))
        admission, dispatcher, times = (
            Admission(settings, tokenizer, Sandbox(InlineWorker(tokenizer)), registry.decode),
            Dispatcher(registry, settings),
            [],
        )
        for turn in range(2000):
            prompt = ((random.choice(conversations) if turn % 2 else system) + tokens(2048))[:2048]
            call = GenerateRequest(tokens={"ids": prompt}, sampling={"max_tokens": 256})
            request, started = (
                await admission.admit("", call, RequestTimes(time.monotonic, 0)),
                time.perf_counter(),
            )
            dispatcher.add(request)
            (attempt,) = dispatcher.attempts[request]
            attempt.on_allocated(attempt._decode, 0)
            times.append(1000 * (time.perf_counter() - started))
            dispatcher.remove(request)
            for group in filter(None, (attempt._decode, attempt._prefill)):
                registry.on_report(group, Report(load=group.load, requests_seen=group._requests_sent))
                while not group.commands.empty():
                    group.commands.get_nowait()
        report(f"{2 * each} groups", median_ms=median(times), p99_ms=quantiles(times, n=100)[-1])


class SimulatedGroup(DecodeServicer):
    """Speaks the worker protocol, and gives each attempt a token a step."""

    def __init__(self, info):
        self.info = info

    async def Attach(self, commands, context):
        left, starts, woken = {}, 0, asyncio.Event()

        async def read():
            nonlocal starts
            async for command in commands:
                if command.HasField("add_request"):
                    left[command.attempt_id], starts = command.add_request.sampling.max_tokens, starts + 1
                woken.set()  # also by the router's heartbeat, which thus gets a report in reply

        await context.write(Report(info=self.info))
        reading = asyncio.create_task(read())
        while not reading.done():
            await (asyncio.sleep(STEP_SECONDS) if left else woken.wait())
            woken.clear()
            made = [{"attempt_id": attempt, "id": 1000} for attempt in left]
            left = {attempt: count - 1 for attempt, count in left.items() if count > 1}
            await context.write(Report(tokens=made, requests_seen=starts, load=Load(running=len(left))))


async def front():
    """The cores that a real router and a real Redis take, in front of simulated groups."""
    fingerprint = config_fingerprint(ModelFiles.open(REAL_MODEL))
    # groups, streams, and the tokens of each prompt and answer
    for shape in [(200, 0, 0, 0), (32, 32, 16, 400), (4, 256, 16, 400), (4, 16, 1024, 2)]:
        with tempfile.TemporaryDirectory() as folder:
            await measure_front(Path(folder, "redis"), fingerprint, *shape)


async def measure_front(socket, fingerprint, groups, streams, prompt_tokens, answer_tokens):
    async with AsyncExitStack() as stack:
        addresses, made, finished = [], 0, 0
        for number in range(groups):
            server = await stack.enter_async_context(rpc.listen("127.0.0.1", 0))
            addresses.append(f"127.0.0.1:{server.port}")
            sizes = {"block_size": 16, "kv_blocks_total": 30_000, "max_tokens": 8192, "max_sequences": 256}
            info = GroupInfo(
                id=str(number), role=ROLE_DECODE, address=addresses[-1], fingerprint=fingerprint, **sizes
            )
            add_DecodeServicer_to_server(SimulatedGroup(info), server.grpc)
            await server.start()
        redis = stack.enter_context(
            Process("--port", 0, "--unixsocket", socket, "--save", "", command=["redis-server"])
        )
        flags = [
            "--grpc-port",
            0,
            "--redis-url",
            f"unix://{socket}",
            "--decode-addresses",
            ",".join(addresses),
        ]
        router = stack.enter_context(Process("router", REAL_MODEL, *flags))
        address = (await asyncio.to_thread(router.wait_for, r"ready at (\S+)"))[1]
        client = await stack.enter_async_context(AsyncClient(address, relayed=True))
        await asyncio.sleep(2)

        async def keep_asking():
            nonlocal made, finished
            while True:
                async for event in client.stream(tokens(prompt_tokens), max_tokens=answer_tokens):
                    made += len(event.token_ids)
                finished += 1

        def counts():
            used = [sum(psutil.Process(each.process.pid).cpu_times()[:2]) for each in (router, redis)]
            return time.perf_counter(), made, finished, *used

        clients = [asyncio.create_task(keep_asking()) for _ in range(streams)]
        await asyncio.sleep(2)
        before = counts()
        await asyncio.sleep(8)
        seconds, *totals = (now - then for now, then in zip(counts(), before, strict=True))
        assert len((await client.status())["groups"]) == groups
        for each in clients:
            each.cancel()
        names = ["tokens_a_second", "requests_a_second", "router_cores", "redis_cores"]
        rates = {name: total / seconds for name, total in zip(names, totals, strict=True)}
        report(f"{groups} groups, {streams} streams of {prompt_tokens} / {answer_tokens}", **rates)


if __name__ == "__main__":
    uvloop.run({"placement": placement, "front": front}[sys.argv[1]]())
