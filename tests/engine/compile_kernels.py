"""Compiles the Triton kernels for real GPUs, without needing one. Triton's interpreter must be off."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

from kvbaton.common.rope_config import Rope
from kvbaton.engine.kernels.cuda.backend import CudaBackend
from kvbaton.engine.kernels.interface import AttentionSpec, CacheShape, RmsNorm
from kvbaton.engine.models.rope import cos_sin_table
from tests.support.backends import LIMITS, InterpretedCudaDevice, batch_of

TYPES = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.int32: "*i32"}
SHARED_BYTES = 99 << 10  # the smallest shared memory limit of any GPU since sm_80


def compile_instead(kernel, *arguments, grid, warmup, **options):
    given = dict(zip(kernel.arg_names, arguments, strict=True))
    constants = {p.name: given[p.name] for p in kernel.params if p.is_constexpr}
    tensors = {name: TYPES[value.dtype] for name, value in given.items() if isinstance(value, torch.Tensor)}
    types = {name: "fp32" if isinstance(value, float) else "i32" for name, value in given.items()}
    aligned = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in tensors}
    source = ASTSource(kernel, types | tensors | dict.fromkeys(constants, "constexpr"), constants, aligned)
    for capability in (80, 90):
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= SHARED_BYTES, (kernel.__name__, compiled.metadata.shared)
        print(kernel.__name__, f"sm_{capability}")


if __name__ == "__main__":
    JITFunction.run = compile_instead
    backend = CudaBackend(InterpretedCudaDevice(), LIMITS)
    for dtype, size in [(torch.bfloat16, 128), (torch.float32, 64)]:
        norm, ones = RmsNorm(torch.ones(size), 1e-6), torch.ones(8, 4096, dtype=dtype)
        backend.gated_matrix(ones, ones).project(torch.ones(3, 4096), RmsNorm(torch.ones(4096), 1e-6))
        cache = backend.kv_cache(CacheShape(1, 8, size, 64, dtype, 16, 4))
        attention = AttentionSpec(
            0, tuple(range(0, 33, 4)), cos_sin_table(Rope(), size, 32), None, norm, norm
        )
        batch = cache.prepare(batch_of([(0, 1, [0]), (0, 2, [1])], 16))
        cache.attend(torch.ones(3, 48 * size, dtype=dtype), attention, batch)
