"""Compiles the Triton kernels for real GPUs, without needing one. Triton's interpreter must be off."""

from dataclasses import replace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kvbaton.common.model.rope import Rope
from kvbaton.engine.kernels.cuda.backend import CudaBackend
from kvbaton.engine.kernels.specs import (
    AttentionSpec,
    CachedVector,
    CacheShape,
    ExpertWeights,
    HeadNorm,
    PageShape,
    RmsNorm,
    RouterSpec,
)
from kvbaton.engine.models.rope import cos_sin_table
from kvbaton.engine.step import LOGIT_ADJUSTMENT, SAMPLING_PARAMS, SamplingBatch
from tests.support.backends import FP8, LIMITS, InterpretedCudaDevice, batch_of, ints
from tests.support.quantized import random_minifloats
from tests.support.recurrent import Chunk, Layer, Pool

CAPABILITIES = (80, 90, 100, 120)
TYPES = {torch.float32: "*fp32", torch.float64: "*fp64", torch.bfloat16: "*bf16", torch.float16: "*fp16"}
TYPES |= {torch.int32: "*i32", torch.int16: "*i16", torch.uint8: "*u8"}
SHARED_BYTES = {80: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}  # sm_86 runs sm_80's code


class CompilingDevice(InterpretedCudaDevice):
    def __init__(self, capability):
        super().__init__()
        self.capability = capability

    def launch(self, kernel, grid, *arguments, **options):
        given = dict(zip(kernel.arg_names, arguments, strict=True))
        constants = {p.name: given[p.name] for p in kernel.params if p.is_constexpr or given[p.name] is None}
        tensors = {name: TYPES[each.dtype] for name, each in given.items() if isinstance(each, torch.Tensor)}
        types = {name: "fp32" if isinstance(value, float) else "i32" for name, value in given.items()}
        aligned = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in tensors}
        source = ASTSource(
            kernel, types | tensors | dict.fromkeys(constants, "constexpr"), constants, aligned
        )
        compiled = triton.compile(source, GPUTarget("cuda", self.capability, 32), options)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= SHARED_BYTES[self.capability], (kernel, compiled.metadata.shared)
        print(kernel.__name__, f"sm_{self.capability}")


def launch_every_kernel(device):
    plain, int4 = CudaBackend(device, LIMITS), CudaBackend(device, LIMITS, "int4")
    weights, norm = torch.ones(256, 1024).bfloat16(), RmsNorm(torch.ones(1024), 1e-6)
    for backend, rows in [(plain, 1), (int4, 32), (int4, 200)]:
        backend.activated_matrix([weights, weights]).project(torch.ones(rows, 1024), norm)
    for format, rows in [("mxfp4", 200), ("nvfp4", 1), ("fp8", 32)]:
        plain.matrix(random_minifloats(format, 256, 1024, torch.bfloat16)).project(torch.ones(rows, 1024))
    plain.matrix(weights).lookup(ints([0]))
    sigmoid = RouterSpec(norm, weights[:12].float(), 2, True, 2.5, torch.zeros(12), 3, 2)
    plain.experts(sigmoid, [ExpertWeights([weights], weights.T)] * 12, "relu2").project(torch.ones(1, 1024))
    plain.activated_matrix([weights], "relu2").project(torch.ones(1, 1024))
    expert = ExpertWeights([weights, weights], weights.T)
    plain.experts(RouterSpec(norm, weights[:2], 2, True), [expert] * 2, "silu").project(torch.ones(32, 1024))
    sampling = SamplingBatch(ints([0]), np.zeros(1, SAMPLING_PARAMS), np.zeros(0, LOGIT_ADJUSTMENT))
    plain.sample(weights[:1], sampling)
    for dtype, kv_dtype, size in [(torch.bfloat16, FP8, 128), (torch.float32, torch.float32, 64)]:
        cache, norm = (
            plain.kv_cache(CacheShape((PageShape(1, 8, size, 2, 4),), 64, kv_dtype)),
            RmsNorm(torch.ones(size), 1e-6),
        )
        attention = AttentionSpec(
            0, tuple(range(0, 33, 4)), cos_sin_table(Rope(), size, 32), None, norm, norm
        )
        batch = cache.prepare(batch_of([(0, 1, [0]), (0, 2, [1])], 16))
        cache.attend(torch.ones(3, 48 * size, dtype=dtype), attention, batch)
    chunks = batch_of([(0, 1, [0], [2]), (0, 2, [1], [3])], 16)
    cache = plain.kv_cache(CacheShape((PageShape(1, 2, 512, 2, 8), PageShape(2, 2, 256)), 64, torch.bfloat16))
    wide = AttentionSpec(
        0, (0, 8, 16), cos_sin_table(Rope(), 512, 32), None, sinks=torch.ones(16), stores=False
    )
    cache.attend(torch.ones(3, 16 * 512).bfloat16(), wide, cache.prepare(chunks))
    cache = plain.kv_cache(CacheShape((PageShape(1, 1, 704, 1, 64),), 64, torch.bfloat16))  # as in GLM-5
    latent, batch = CachedVector(0, 0, range(576), cos_sin_table(Rope(), 64, 32), norm), cache.prepare(chunks)
    q, key = torch.ones(3, 64 * 512).bfloat16(), replace(latent, channels=range(576, 704))
    selected = cache.select_tokens(q[:, : 32 * 128], torch.ones(3, 32), key, 2048, batch)
    cache.attend_latent(q, q[:, : 64 * 64], latent, 0.1, selected, batch)
    for layer, rows in [  # heads of Qwen3.5, Granite 4 and LFM2
        (Layer("delta", (0, 0), 128, 128), 2),
        (Layer("mamba", (0, 0), 128, 64), 1),
        (Layer("conv", (0, 0), 0, 64, 3), 2),
    ]:
        pool = Pool(plain, layer, torch.bfloat16, blocks=1, head_size=256)
        pool.run([Chunk(0, rows, 0, [])], layer.inputs(rows).bfloat16())
    plain.normalize_heads(torch.ones(1, 48 * 64), torch.ones(1, 48), HeadNorm(norm, 64, 48, 0))


if __name__ == "__main__":
    for capability in CAPABILITIES:
        launch_every_kernel(CompilingDevice(capability))
