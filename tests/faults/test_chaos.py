"""Kills and freezes groups, ranks, routers and Redis under load. `make chaos` runs it for ten minutes."""

import asyncio
import itertools
import os
import random
import signal
import time
from collections import Counter
from contextlib import aclosing, suppress

import openai
import psutil
import pytest

from kvbaton import AsyncClient, Code, KvbatonError
from tests.support.mesh import Mesh

SECONDS = int(os.environ.get("CHAOS_SECONDS", "0"))
SEED = int(os.environ.get("CHAOS_SEED", "0"))
FAULTS, REQUESTS = (50, 1000) if SECONDS else (16, 100)
MODEL = os.environ.get("CHAOS_MODEL", "qwen3_5" if SECONDS else "llama3")
CLIENTS = 10
KINDS = ("decode", "router", "prefill", "decode", "redis", "rank")
FLAGS = ["--prefill", 2, "--decode", 2, "--routers", 2, "--remote-prefill", "always"]
# The pools are so small that caches evict and streams are preempted.
FLAGS += ["--max-batch-tokens", 64, "--kv-blocks", 160]


def random_request(rng):
    options = {"max_tokens": rng.randint(1, 400), "seed": rng.getrandbits(32), "n": rng.choice([1, 1, 1, 3])}
    options |= rng.choice(
        [{}, {"temperature": 0}, {"top_p": 0.8, "frequency_penalty": 0.5}, {"stop": ["ab", "z "]}]
    )
    return rng.choices(range(256), k=rng.randint(1, 600)), options | {"ignore_eos": True}


class Chaos:
    def __init__(self, mesh, client, requests):
        self.mesh, self.client, self.requests = mesh, client, requests
        self.http = openai.AsyncOpenAI(base_url=f"http://{mesh.http}/v1", api_key="none", max_retries=0)
        self.counts = Counter()
        self.deadline = time.monotonic() + SECONDS

    @property
    def over(self):
        enough = self.counts["faults"] >= FAULTS and self.counts["equal"] >= REQUESTS
        return enough and time.monotonic() > self.deadline

    async def send(self, rng):
        while not self.over:
            prompt, options, expected = rng.choice(self.requests)
            texts, way = [""] * options["n"], rng.choice(["grpc"] * 4 + ["http"] * 4 + ["leave", "cancel"])
            if way == "http":
                stream = await self.http.completions.create(
                    model="tiny", prompt=prompt, stream=True, extra_body=options
                )
                async for chunk in stream:
                    texts[chunk.choices[0].index] += chunk.choices[0].text
            elif not await self._grpc(prompt, options, texts, way, rng.randint(0, 20)):
                assert all(whole.startswith(text) for whole, text in zip(expected, texts, strict=True))
                self.counts["cancelled"] += 1
                continue
            assert texts == expected
            self.counts["equal"] += 1

    async def _grpc(self, prompt, options, texts, way, events):
        """Returns whether the answer is whole."""
        try:
            async with aclosing(self.client.stream(prompt, **options)) as stream:
                async for event in stream:
                    texts[event.choice] += event.text
                    if (events := events - 1) == -1 and way == "leave":
                        return False
                    if events == -1 and way == "cancel":
                        with suppress(KvbatonError):  # its router, or Redis, may be away just now
                            await self.client.cancel(event.request_id)
        except KvbatonError as error:
            if (way, error.code) != ("cancel", Code.CANCELLED):
                raise
            return False
        return True

    async def strike(self, rng):
        async with asyncio.TaskGroup() as thaws:
            for turn in itertools.count():
                await asyncio.sleep(rng.uniform(1, 5))
                if self.over:
                    return
                kind, number = KINDS[turn % len(KINDS)], rng.choice([signal.SIGKILL, signal.SIGSTOP])
                choice, pause = rng.random(), rng.uniform(0.2, 6)
                if victims := await self._ready(kind):
                    with suppress(psutil.NoSuchProcess):
                        victim = psutil.Process(victims[int(choice * len(victims))])
                        victim.send_signal(number)
                        thaws.create_task(self._thaw(victim, pause))
                        self.counts.update(["faults", f"{kind} {number.name}"])

    async def _ready(self, kind):
        """Only this mesh's own processes."""
        own = self.mesh.descendants()
        with suppress(KvbatonError, psutil.NoSuchProcess):
            if kind == "redis":
                return [pid for pid in own if psutil.Process(pid).name() == "redis-server"]
            status = await self.client.status()
            pids = [router["pid"] for router in status["routers"] if kind == "router"]
            pids += [group["pids"][0] for group in status["groups"] if kind == group["role"]]
            pids += [pid for group in status["groups"] for pid in group["pids"][1:] if kind == "rank"]
            return [pid for pid in pids if pid in own]
        return []

    async def _thaw(self, victim, pause):
        try:
            await asyncio.sleep(pause)
        finally:
            with suppress(psutil.NoSuchProcess):
                victim.resume()


@pytest.mark.slow
@pytest.mark.timeout(SECONDS + 600)
async def test_no_request_fails_or_changes_whatever_dies_or_freezes(tiny):
    rng = random.Random(SEED)
    with Mesh(tiny(MODEL), *FLAGS, "--prefill-pp", 2) as mesh:
        async with AsyncClient(mesh.grpc) as client:
            requests = [random_request(rng) for _ in range(60)]
            calm = [(*r, [c.text for c in (await client.generate(r[0], **r[1])).choices]) for r in requests]
            chaos = Chaos(mesh, client, calm)
            async with chaos.http, asyncio.TaskGroup() as tasks:
                tasks.create_task(chaos.strike(random.Random(rng.random())))
                for _ in range(CLIENTS):
                    tasks.create_task(chaos.send(random.Random(rng.random())))
        mesh.wait_until_whole(4, 2)
        mesh.assert_clean()
    print(dict(sorted(chaos.counts.items())))
