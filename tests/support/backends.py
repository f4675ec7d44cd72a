"""Back ends, and an engine without gRPC services, for tests that need no mesh."""

import functools
import os
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from importlib.util import find_spec

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from kvbaton.common.model.adapters import open_adapters
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.model.rope import Rope
from kvbaton.common.settings import EngineSettings
from kvbaton.engine.core.batching import prepare_input
from kvbaton.engine.core.sequence import Draft
from kvbaton.engine.devices.core_table import UNPINNED, RankCores
from kvbaton.engine.distributed.process_groups import ProcessGroups
from kvbaton.engine.kernels.cuda.device import CudaDevice
from kvbaton.engine.kernels.interface import AsyncBackend
from kvbaton.engine.kernels.native.backend import NativeBackend
from kvbaton.engine.kernels.native.graph_runner import CpuGraphRunner
from kvbaton.engine.kernels.native.variants import usable_variants
from kvbaton.engine.kernels.reference import TorchBackend
from kvbaton.engine.kernels.specs import AttentionSpec, CacheShape, PageShape, StepLimits
from kvbaton.engine.kernels.static.backend import StaticBackend
from kvbaton.engine.kernels.static.device import TorchDevice
from kvbaton.engine.kv.cache_shape import cache_shape
from kvbaton.engine.models.adapter_reader import AdapterReader
from kvbaton.engine.models.async_runner import AsyncModelRunner
from kvbaton.engine.models.checkpoint import Checkpoint
from kvbaton.engine.models.loader import Loader
from kvbaton.engine.models.rope import cos_sin_table
from kvbaton.engine.models.runner import ModelRunner
from kvbaton.engine.sharding import Shard
from kvbaton.engine.step import ForwardBatch
from tests.support.emulated_arm import emulate
from tests.support.engine import new_scheduler, new_sequence

NATIVE = emulate() if os.environ.get("EMULATE_ARM") else usable_variants()
# For costly tests: `make quick` runs them on the fastest variant alone.
NATIVE_PARAMS = [NATIVE[0], *(pytest.param(variant, marks=pytest.mark.slow) for variant in NATIVE[1:])]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
FP8, QUANTIZATIONS = torch.float8_e4m3fn, ["int8", "int4", "w8a8", "w4a8"]
# Triton's interpreter takes milliseconds for each program, so some tests give it less to do.
INTERPRETED = not torch.cuda.is_available()
LIMITS = StepLimits(rows=600, samples=600, sequences=64, max_model_len=1024)
# The accelerator back ends that can run here. Triton's uses a GPU if there is one, or else its interpreter.
DEVICES = (
    [pytest.param("xla", marks=pytest.mark.xla)]
    if find_spec("torch_xla")
    else ["static", pytest.param("triton", marks=pytest.mark.slow)]
)


class InterpretedCudaDevice(CudaDevice):
    """A CUDA device for Triton's interpreter.

    A replay calls the captured function again, so it uses the tensors from capture time, as a CUDA graph
    does.
    """

    num_sms = 3

    def __init__(self):
        TorchDevice.__init__(self, torch.device("cpu"))

    def pinned_like(self, like):
        return torch.empty(like.shape, dtype=like.dtype)

    def pin(self, host):
        pass

    def start_download(self, values):
        return values.clone().cpu

    def on_copy_stream(self):
        return nullcontext()

    def capture_graph(self, work):
        return work


@functools.cache
def xla_device():
    from kvbaton.engine.kernels.xla.device import XlaDevice

    return XlaDevice()


def native_backend(variant, cores, max_rows, quantization="none"):
    return NativeBackend(CpuGraphRunner(variant, cores, max_rows), quantization)


def make_backend(name, threads=2, quantization="none", limits=LIMITS):
    if name == "triton":
        from kvbaton.engine.kernels.cuda.backend import CudaBackend
        from tests.support.interpreter import patch_interpreter

        patch_interpreter()
        device = CudaDevice(0) if torch.cuda.is_available() else InterpretedCudaDevice()
        return CudaBackend(device, limits, quantization)
    if name == "xla":
        from kvbaton.engine.kernels.xla.backend import XlaBackend

        return XlaBackend(xla_device(), limits, None)
    if name == "static":
        return StaticBackend(TorchDevice(torch.device("cpu")), limits)
    return (
        TorchBackend()
        if name == "torch"
        else native_backend(name, RankCores.unshared([UNPINNED] * threads), limits.rows, quantization)
    )


def ints(values):
    return np.array(values, np.int32)


def batch_of(chunks, block_size):
    """Each chunk is (first position, tokens, its blocks in each table...)."""
    return ForwardBatch(
        tokens=ints([0] * sum(c[1] for c in chunks)),
        row_starts=ints(np.cumsum([0, *(c[1] for c in chunks)])),
        start_positions=ints([c[0] for c in chunks]),
        table_starts=ints(np.cumsum([0, *(len(c[2]) for c in chunks)])),
        block_tables=np.hstack([ints(c[2:]) for c in chunks]),
        block_size=block_size,
    )


def attend(backend, cache, qkv, attention, batch):
    batch = cache.prepare(batch)
    padded = backend.upload(F.pad(qkv, (0, 0, 0, len(batch.tokens) - len(qkv)), value=torch.nan))
    return cache.attend(padded, attention, batch).cpu()[: len(qkv)].float().clone()


def check_block_tables(backend, make_cache, dtype):
    """A full and a windowed layer have the same place in a page. Page 0 is not theirs, and is all NaN."""
    torch.manual_seed(0)
    shape = CacheShape((PageShape(1, 1, 32, queries_per_kv=2),) * 2, 29 * 16, dtype)
    full = AttentionSpec(0, (0, 2), cos_sin_table(Rope(), 32, 112), None)
    layers = full, replace(full, window=20, table=1)
    kept, freed = make_cache(shape), make_cache(shape)
    apart = [make_backend("torch").kv_cache(shape) for _ in layers]
    freed.write(ints(range(16)), range(1), range(1), torch.full((1, 2, 16, 1, 32), torch.nan, dtype=dtype))
    tables = 1 + torch.randperm(28).view(2, 2, 7).numpy()  # [sequence, table, block]
    for step in [[(0, 70), (0, 35)], [(70, 29), (35, 1)], [(99, 1), (36, 1)]]:
        passed, chunks = tables.copy(), []
        for (start, rows), (first, second) in zip(step, passed, strict=True):
            second[: max(start - 19, 0) // 16] = 0
            chunks.append((start, rows, first, second, [0] * 7))  # a table that this cache does not use
        whole = [(*chunk, *pages) for chunk, pages in zip(step, tables, strict=True)]
        for layer, plain in zip(layers, apart, strict=True):
            qkv = torch.randn(sum(rows for _, rows in step), 4 * 32)
            expected = plain.attend(qkv, replace(layer, table=0), batch_of(whole, 16))
            ours = attend(backend, freed, qkv, layer, batch_of(chunks, 16))
            assert torch.equal(ours, attend(backend, kept, qkv, layer, batch_of(whole, 16)))
            torch.testing.assert_close(ours, expected, atol=1e-5 if dtype == torch.float32 else 6e-2, rtol=0)


@dataclass
class Generated:
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)


class OfflineEngine:
    def __init__(
        self,
        model,
        kernels,
        dtype=torch.float32,
        threads=2,
        block_size=16,
        blocks=256,
        batch_tokens=256,
        lora=(),
        shapes_only=False,
    ):
        """`kernels` is a back end, or the name of one. `dtype` may be a quantization, or "fp8" for KV.

        `lora` is the folders of adapters 1, 2 and so on, which a request's option `adapter` picks.
        """
        files, limits = ModelFiles.open(str(model)), StepLimits(max(batch_tokens, 128), 128, 64, 1024)
        quantization = dtype if dtype in QUANTIZATIONS else "none"
        backend = (
            make_backend(kernels, threads, quantization, limits) if isinstance(kernels, str) else kernels
        )
        kv_dtype = FP8 if dtype == "fp8" else None
        dtype = torch.bfloat16 if isinstance(dtype, str) else dtype
        c = files.config
        settings = EngineSettings.without_env(model="", lora=[f"{i}={path}" for i, path in enumerate(lora)])
        adapters = list(map(AdapterReader, open_adapters(settings, c)))
        decoder = Loader(
            Shard(c), Checkpoint(files.weights()), backend, dtype, None, shapes_only, adapters
        ).decoder(1024)
        shape = cache_shape(Shard(c), blocks, block_size, kv_dtype or dtype)
        if state_pages := shape.state.pages if shape.state else 0:  # `blocks` are for KV, beside eight states
            blocks += 8 * state_pages
            shape = cache_shape(Shard(c), blocks, block_size, kv_dtype or dtype)
        self.cache = backend.kv_cache(shape)
        runner = AsyncModelRunner if isinstance(backend, AsyncBackend) else ModelRunner
        self.runner = runner(backend, decoder, self.cache, ProcessGroups(Shard(c)))
        self.scheduler = new_scheduler(
            blocks, block_size, batch_tokens, 64, c.cache.with_state_pages(state_pages)
        )

    def generate(self, *requests, draft_for=lambda sequence: ()):
        """Each request is (prompt, Sampling's fields), and optionally the output tokens so far."""
        generated = {}
        for prompt, options, *earlier_output in requests:
            sequence = new_sequence(prompt, *earlier_output, **{"seed": 1, "logprobs": True} | options)
            generated[sequence] = Generated()
            self.scheduler.add(sequence)
        while True:
            for sequence in generated:
                sequence.draft = Draft(tuple(draft_for(sequence)))
            if not (chunks := self.scheduler.schedule()):
                break
            step = prepare_input(chunks, self.scheduler.kv.block_size)
            for output in self.scheduler.update(chunks, self.runner.run(step)):
                for token in output.tokens:
                    generated[output.chunk.sequence].token_ids.append(token.id)
                    generated[output.chunk.sequence].logprobs.append(token.score.logprob)
        return list(generated.values())
