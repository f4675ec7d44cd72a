"""Times a model with random weights, beside what plain torch gets out of the same device."""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from statistics import median
from typing import NamedTuple

import numpy as np
import torch

from kvbaton.common import rpc
from kvbaton.common.addresses import join_address
from kvbaton.engine.core.batching import prepare_input
from kvbaton.engine.core.step_builder import Chunk
from kvbaton.engine.distributed.process_groups import ProcessGroups
from kvbaton.engine.kernels.interface import AsyncBackend, Runtime, StoringCache
from kvbaton.engine.kernels.specs import StepLimits
from kvbaton.engine.kv.cache_shape import cache_shape
from kvbaton.engine.kv.transfer_memory import CPU_PIECE_BYTES, DEVICE_PIECE_BYTES, KvCacheMemory
from kvbaton.engine.models.async_runner import AsyncModelRunner
from kvbaton.engine.models.loader import Loader
from kvbaton.engine.models.runner import ModelRunner
from kvbaton.engine.sharding import Shard
from kvbaton.engine.step import StepInput
from kvbaton.kvtransfer import source
from kvbaton.kvtransfer.puller import KvPuller
from kvbaton.protos.v1.transfer_pb2 import KvLease, KvLocation
from kvbaton.selftest.groups import new_sequence
from kvbaton.selftest.random_model import RandomCheckpoint, model_config

BLOCK_SIZE, REPEATS, TRANSFER_TIMEOUT = 16, 3, 60


class Workload(NamedTuple):
    shape: str  # one of random_model.SHAPES
    prompt: int  # tokens, which are also the context of the decode steps
    decode_steps: int
    on_cpu: bool = True


def choose_workload(free_memory: int | None) -> Workload:
    if free_memory is None:
        return Workload("135M", 256, 8)
    return Workload("8B" if free_memory > 22 << 30 else "1B", 2048, 32, on_cpu=False)


class SpeedChecks:
    def __init__(self, runtime: Runtime, workload: Workload, threads: int) -> None:
        self._runtime, self._workload, self._threads = runtime, workload, threads
        self._config, self._on_cpu = model_config(workload.shape), workload.on_cpu
        self._kv_bytes = self._config.cache.bytes_needed(workload.prompt, "bfloat16")

    def load(self) -> str:
        shard, prompt = Shard(self._config), self._workload.prompt
        backend = self._backend = self._runtime.backend(StepLimits(prompt, 8, 1, prompt))
        decoder = Loader(shard, RandomCheckpoint(), backend, torch.bfloat16).decoder(prompt)
        self._cache = backend.kv_cache(
            cache_shape(shard, 2 * prompt // BLOCK_SIZE, BLOCK_SIZE, torch.bfloat16)
        )
        runner = AsyncModelRunner if isinstance(backend, AsyncBackend) else ModelRunner
        self._runner = runner(backend, decoder, self._cache, ProcessGroups(shard), defer=True)
        return f"Llama's {self._workload.shape} shape in bfloat16, with {prompt:,} tokens of context"

    def prefill(self) -> str:
        c, prompt, step = self._config, self._workload.prompt, self._step(0)
        seconds = _seconds(lambda: self._runner.run(step))
        operations = prompt * (2 * c.layer_parameters + c.pair_operations * prompt / 2)
        if isinstance(self._cache, StoringCache):  # the last layer then does little but store KV
            operations *= 1 - 1 / len(c.layers)
        # torch's bfloat16 is far slower than float32 on most CPUs.
        size, dtype = (1024, torch.float32) if self._on_cpu else (8192, torch.bfloat16)
        square = self._backend.upload(torch.randn(size, size).to(dtype))
        with self._all_threads():
            limit = product_rate(square)
        product = f"a large {str(dtype).removeprefix('torch.')} product"
        rate = _share(operations / seconds, limit, "GFLOP/s", product)
        return f"{prompt / seconds:,.0f} tokens/s: {rate}"

    def decode(self) -> str:
        c, runner, steps = self._config, self._runner, self._workload.decode_steps
        step = self._step(self._workload.prompt - 1)

        def run_steps() -> None:
            """As in a group, a device that can do so has the next step queued."""
            finish: Callable[[], object] = tuple
            for _ in range(steps):
                if isinstance(runner, AsyncModelRunner):
                    finish_last, finish = finish, runner.start(step)
                    finish_last()
                else:
                    runner.run(step)
            finish()

        seconds, read = _seconds(run_steps) / steps, 2 * (c.parameters - c.vocabulary * c.hidden)
        table = self._backend.upload(torch.ones(min(read, 2 << 30) // 4))
        with self._all_threads():
            limit = read_rate(table)
        rate = _share((read + self._kv_bytes) / seconds, limit, "GB/s", "a plain read")
        return f"{1 / seconds:,.0f} tokens/s: {rate}"

    def transfer(self) -> str:
        seconds, size = asyncio.run(self._time_transfer()), self._kv_bytes
        on_device = self._backend.upload(torch.ones(size, dtype=torch.uint8))
        on_host = torch.ones(size, dtype=torch.uint8, pin_memory=on_device.is_cuda)
        limit = size / _seconds(lambda: on_host.copy_(on_device)) / 2
        rate = _share(size / seconds, limit, "GB/s", "a plain copy to the host and back")
        return f"{self._workload.prompt / seconds:,.0f} tokens/s: {rate}"

    async def _time_transfer(self) -> float:
        """From one half of the cache to the other, through shared memory, as between two groups."""
        c, prompt, times = self._config, self._workload.prompt, []
        size = CPU_PIECE_BYTES if self._on_cpu else DEVICE_PIECE_BYTES
        with (
            ThreadPoolExecutor(1, "read", self._runtime.init_thread) as reader,
            ThreadPoolExecutor(1, "write", self._runtime.init_thread) as writer,
        ):
            ours, theirs = (
                KvCacheMemory(self._cache, Shard(c).cache, "bfloat16", thread, size)
                for thread in ((None, None) if self._on_cpu else (writer, reader))
            )
            sender = source.KvSource(theirs, "shared_memory", TRANSFER_TIMEOUT)
            puller, into = (
                KvPuller(ours, "shared_memory", TRANSFER_TIMEOUT),
                np.arange(prompt, dtype=np.int32)[:, None],
            )
            async with rpc.listen("127.0.0.1", 0) as server:
                endpoint = sender.add_to(server, join_address("127.0.0.1", server.port))
                await server.start(source.SERVICE)
                lease = KvLease(
                    id=secrets.token_bytes(16), block_size=prompt, pages=[1], starts=[0], tokens=prompt
                )
                sender.open_lease(lease)
                location = KvLocation(endpoints=[endpoint], kv_dtype="bfloat16", lease_id=lease.id)
                for _ in range(REPEATS + 1):
                    started = time.perf_counter()
                    await puller.pull(location, 0, range(prompt), into)
                    times.append(time.perf_counter() - started)
        return median(times[1:])

    def _step(self, start: int) -> StepInput:
        prompt = self._workload.prompt
        tokens = torch.randint(self._config.vocabulary, (prompt,)).tolist()
        sequence = new_sequence(tokens, list(range(prompt // BLOCK_SIZE)), temperature=0)
        return prepare_input([Chunk(sequence, start, prompt, (0,))], BLOCK_SIZE)

    @contextmanager
    def _all_threads(self) -> Iterator[None]:
        torch.set_num_threads(self._threads)
        try:
            yield
        finally:
            self._runtime.init_thread()


def product_rate(square: torch.Tensor) -> float:
    """Operations a second, when torch multiplies this matrix by itself."""
    return 2 * len(square) ** 3 / _seconds(lambda: float(sum((square @ square)[0, 0] for _ in range(4)))) * 4


def read_rate(table: torch.Tensor) -> float:
    """Bytes a second, when torch adds up these values."""
    return table.nbytes / _seconds(lambda: float(sum(table.sum() for _ in range(8)))) * 8


def _seconds(work: Callable[[], object]) -> float:
    """The first run is left out, because it may compile."""

    def once() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return median([once() for _ in range(REPEATS + 1)][1:])


def _share(rate: float, limit: float, unit: str, of: str) -> str:
    return f"{rate / 1e9:,.1f} {unit}, which is {rate / limit:.0%} of {of} ({limit / 1e9:,.1f})"
