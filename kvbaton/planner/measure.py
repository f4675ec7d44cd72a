"""Measures costs by timing requests to a mesh: a running one, or one that is started for it on this host.

The requests go through the gateway, so the costs include all that the front takes from the same cores.
"""

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from statistics import fmean, median
from typing import Any, cast

from kvbaton.bench.client import CompletionsClient, open_session, random_prompt
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.model.cache import STATES_HELD
from kvbaton.common.model.config import ModelConfig
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.model.fingerprint import config_fingerprint
from kvbaton.common.settings import ServeSettings
from kvbaton.engine.core.cost_model import StepSize
from kvbaton.engine.devices.detect import this_host
from kvbaton.engine.devices.hardware import DEVICE_NOUNS, DeviceKind, pluralize
from kvbaton.engine.devices.host import format_ranges
from kvbaton.engine.kernels.capabilities import capabilities_for
from kvbaton.engine.planning.pool_room import PoolRoom
from kvbaton.engine.planning.sizing import PROCESS_BYTES, rank_needs
from kvbaton.launch.child_process import ChildProcess, spawn, stop
from kvbaton.launch.partition import memory_for_groups
from kvbaton.planner.costs import TCP_BANDWIDTH, Platform, kv_share
from kvbaton.planner.fit import Observation, fit

ROUNDS = 4
PROMPT_SECONDS, DECODE_SECONDS = 1.5, 0.6  # roughly, for the longest prompt and for each batch of streams
MAX_PROMPT = 8192
CPU_KV_BLOCKS, CPU_STATES = 1024, 64  # in each pool of a mesh that is started on CPUs
STREAM_BLOCKS = 8  # of KV, for each stream of a batch
TEMPERATURE = 2  # so that answers do not repeat themselves, and no draft is accepted

Group = dict[str, Any]  # as in the status


async def measure_host(files: ModelFiles, settings: ServeSettings) -> Platform:
    node = this_host()
    kind, cpu = node.hardware.kind, node.hardware.cpu
    own: dict[str, object] = {"port": 0, "grpc_port": 0, "draft_tokens": 0, "log_level": "error"}
    if kind == "cpu":  # small pools are soon in memory, as any are in a mesh that has run for a while
        own["kv_blocks"] = cpu_kv_blocks(files.config, settings, memory_for_groups(settings, node))
        own["max_model_len"] = None
    print("Starting a mesh on this host, to measure it", file=sys.stderr)
    async with _private_mesh(settings.model_copy(update=own)) as url:
        groups, observations = await _observe(files, settings, url, None)
    if kind == "cpu" and (half := cpu.cores[: cpu.threads // 2]):
        # A step is not twice as slow on half the cores, since they draw most of the memory's bandwidth.
        print("Starting a mesh on half of the cores", file=sys.stderr)
        own |= {"prefill": 0, "cores": format_ranges(half)}
        async with _private_mesh(settings.model_copy(update=own)) as url:
            observations += (await _observe(files, settings, url, None))[1]
    platform = replace(_platform(files, settings, groups, observations), source="host")
    if kind != "cpu":
        return replace(platform, count=len(node.hardware.devices(kind)))
    description = f"{cpu.model}; {platform.description}"
    return replace(platform, description=description, memory=memory_for_groups(settings, node))


def cpu_kv_blocks(config: ModelConfig, settings: ServeSettings, memory: int) -> int:
    """Recurrent states take at most an eighth of the memory that the weights leave."""
    (needs,) = rank_needs(config, settings.model_copy(update={"tp": 1, "pp": 1}))
    for_states = CPU_STATES * needs.state_pages // config.cache.pages_per_block
    blocks = CPU_KV_BLOCKS + min(for_states, max(memory - sum(needs.weights), 0) // 8 // needs.block)
    return min(settings.kv_blocks or blocks, blocks)


async def measure_mesh(files: ModelFiles, settings: ServeSettings, url: str, api_key: str | None) -> Platform:
    return _platform(files, settings, *await _observe(files, settings, url, api_key))


async def _observe(
    files: ModelFiles, settings: ServeSettings, url: str, api_key: str | None
) -> tuple[list[Group], list[Observation]]:
    async with open_session(api_key) as session:
        server = CompletionsClient(session, url, None)
        groups = _ready_groups(await server.status(), files, settings)
        if any(group["running"] for group in groups):
            print("The mesh is serving other requests, so it will seem slower than it is.", file=sys.stderr)
        observations = await _Prober(server, groups, files.config, settings).run()
        return _ready_groups(await server.status(), files, settings), observations


def _platform(
    files: ModelFiles, settings: ServeSettings, groups: list[Group], observations: list[Observation]
) -> Platform:
    decode, (unit, serial, request) = groups[-1], fit(observations)
    kind = cast(DeviceKind, decode["device"])
    count = sum(_units(group) for group in groups)
    (whole,) = rank_needs(files.config, settings.model_copy(update={"tp": 1}), kind)
    token_bytes = whole.block / settings.block_size
    fraction = settings.kv_memory_fraction or capabilities_for(kind, settings).kv_memory_fraction
    # The memory with which `serve` would have given the groups their pools.
    sharing, parts = (groups, 1) if kind == "cpu" else ([decode], len(decode["ranks"]))
    kv_bytes = token_bytes * sum(group["kv_blocks_total"] * group["block_size"] for group in sharing)
    memory = (whole.weights[0] + kv_bytes / fraction) / parts + PROCESS_BYTES * len(sharing)
    pulled = max(group["pull_speed"] / len(group["ranks"]) for group in groups)
    # That is in tokens a second, and its time includes the state that comes with each prompt.
    prompt = fmean(sum(step.tokens for step in o.steps) for o in observations if o.is_whole_request)
    units = pluralize(count, "core" if kind == "cpu" else DEVICE_NOUNS[kind])
    return Platform(
        source="mesh",
        description=f"{units}, {decode['kernels']} kernels, {decode['dtype']}",
        kind=kind,
        count=count,
        memory=int(memory),
        unit=unit,
        serial=serial,
        request=request,
        kv_bandwidth=pulled * (token_bytes + whole.state / prompt) or TCP_BANDWIDTH,
    )


class _Prober:
    """Times lone prompts of several lengths, and batches of streams with short and with long contexts."""

    def __init__(
        self, server: CompletionsClient, groups: list[Group], config: ModelConfig, settings: ServeSettings
    ) -> None:
        self._config = config
        self._server, self._decode = server, [group for group in groups if group["role"] == "decode"]
        first, decode = groups[0], self._decode[0]
        on_cpus = decode["device"] == "cpu"
        self._chunk = (
            settings.max_batch_tokens or capabilities_for(decode["device"], settings).max_batch_tokens
        )
        # A stream costs more in a full batch than small batches suggest, so the last is nearly full.
        self._batches = (4, 12, 30, 60 if on_cpus else 120)
        pool = PoolRoom.from_status(config.cache, decode)
        streams = int(pool.sequences(STREAM_BLOCKS * pool.block_size))
        self._max_batch = self._max_cached = max(min(decode["max_sequences"], streams), 1)
        # The prompts of all rounds must stay cached beside a batch of streams. Their states may take half.
        kv_part = 1.0
        if pool.state_blocks:
            kv_part, with_snapshots = 0.5, int(pool.blocks / 2 / (STATES_HELD * pool.state_blocks))
            self._max_cached = max(min(self._max_batch, with_snapshots), 1)
        tokens = (int(kv_part * PoolRoom.from_status(config.cache, g).tokens) // 12 for g in groups)
        rooms = (*tokens, *(g["max_tokens"] for g in groups))
        self._max_prompt = max(min(MAX_PROMPT, min(rooms) - 64), 64)
        self._prompt_units = _usable_units(first, groups, [first]) / first["pp"]
        self._decode_units = _usable_units(decode, groups, self._decode) / decode["pp"]

    async def run(self) -> list[Observation]:
        await self._server.complete(random_prompt(32), 2)
        first = await self._server.complete(random_prompt(64), 8)
        longest = int(min(max(PROMPT_SECONDS * 64 / first.ttft, 256), self._max_prompt))
        tokens, observations = int(min(max(DECODE_SECONDS / first.tpot, 8), 48)), []
        cached: list[list[int]] = []
        for turn in range(ROUNDS):
            print(f"Measuring, round {turn + 1} of {ROUNDS}", file=sys.stderr)
            # Each has one token beyond its full blocks, so that all the rest is cached afterwards.
            prompts = [random_prompt(longest // part // 16 * 16 + 1) for part in (1, 2, 4, 16)]
            observations += [await self._time_prompt(prompt) for prompt in prompts]
            cached += prompts
            # The sizes differ by round, since a batch that just fills a kernel's tiles is unusually cheap.
            for size in (1, *(size + turn for size in self._batches)):
                streams = [random_prompt(1) for _ in range(min(size, self._max_batch))]
                observations.append(await self._time_streams(streams, tokens if size < 30 else tokens // 2))
            # No two in a group share a prefix, whose KV would be read from the processor's cache.
            streams = cached[: self._max_cached]
            if self._config.cache.state:  # the batches' snapshots may have evicted theirs
                await self._time_streams(streams, 2)
            observations.append(await self._time_streams(streams, tokens))
        return observations

    async def _time_prompt(self, prompt: list[int]) -> Observation:
        starts = range(0, len(prompt), self._chunk)
        chunks = ((start, min(self._chunk, len(prompt) - start)) for start in starts)
        steps = [self._within_windows(StepSize().plus(start, n), start + n / 2) for start, n in chunks]
        return Observation(steps, 1, (await self._server.complete(prompt, 1)).ttft, self._prompt_units, True)

    async def _time_streams(self, prompts: list[list[int]], tokens: int) -> Observation:
        """Every decode group gets that many."""
        sent = prompts * len(self._decode)
        timings = await asyncio.gather(
            *(self._server.complete(p, tokens, temperature=TEMPERATURE) for p in sent)
        )
        in_step = max(len(prompts) // self._decode[0]["pp"], 1)
        context = (sum(map(len, prompts)) // len(prompts) + tokens // 2) * in_step
        seconds = max(median(timing.tpot for timing in timings), 1e-6)
        step = self._within_windows(StepSize(in_step, context, context), context / in_step)
        return Observation([step], in_step, seconds, self._decode_units, False)

    def _within_windows(self, size: StepSize, position: float) -> StepSize:
        share = kv_share(self._config, position)
        return StepSize(size.tokens, round(size.kv_reads * share), round(size.attention_pairs * share))


def _ready_groups(status: dict[str, Any], files: ModelFiles, settings: ServeSettings) -> list[Group]:
    """The prefill groups come first."""
    groups = sorted(
        (g for g in status["groups"] if g["state"] == "ready"), key=lambda g: g["role"] == "decode"
    )
    if not status["ready"]:
        raise KvbatonError("The mesh is not ready. See `kvbaton status`.", Code.UNAVAILABLE)
    fingerprint = groups[-1]["fingerprint"]
    if fingerprint["config"] != config_fingerprint(files)["config"]:
        raise KvbatonError(f"The mesh at --url serves {status['model']}, which has another shape. Name that.")
    if (theirs := fingerprint["quantization"]) != settings.quantization:
        raise KvbatonError(f"The mesh at --url has --quantization {theirs}. Give the same.")
    if len({group["device"] for group in groups}) > 1:
        raise KvbatonError("The mesh at --url has several kinds of device. Measure one that has one kind.")
    return groups


def _units(group: Group) -> int:
    return sum(rank["threads"] if group["device"] == "cpu" else 1 for rank in group["ranks"])


def _usable_units(group: Group, groups: list[Group], busy: list[Group]) -> float:
    """Its own cores or devices, and its part of the cores that it can borrow while only `busy` work."""
    if not (table := group["core_table_id"]):
        return _units(group)
    return sum(_units(g) for g in groups if g["core_table_id"] == table) / sum(
        g["core_table_id"] == table for g in busy
    )


@asynccontextmanager
async def _private_mesh(settings: ServeSettings) -> AsyncIterator[str]:
    """Runs `kvbaton serve`, and gives its URL."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KVBATON_")}
    command = [sys.executable, "-m", "kvbaton", "serve"]
    with spawn(command, environment | settings.environment(), stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            lines = (line.decode() for line in process.stdout)
            ready = await asyncio.to_thread(next, (line for line in lines if "OpenAI API" in line), "")
            if not ready:
                raise KvbatonError(
                    "No mesh starts on this host, for the reason above. Or give --gpu or --url."
                )
            yield ready.split()[-1]
        finally:
            await stop([ChildProcess("serve", process)], signal.SIGINT)
