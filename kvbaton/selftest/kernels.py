"""Runs each kernel of a back end, and the same on the plain torch reference."""

from collections.abc import Callable
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvbaton.common.model.rope import Rope
from kvbaton.engine.kernels.interface import Backend
from kvbaton.engine.kernels.reference import TorchBackend
from kvbaton.engine.kernels.specs import (
    AttentionSpec,
    CacheShape,
    ExpertWeights,
    PageShape,
    RmsNorm,
    RouterSpec,
    StepLimits,
)
from kvbaton.engine.kernels.weights import QuantizedWeights
from kvbaton.engine.models.rope import cos_sin_table
from kvbaton.engine.step import (
    LOGIT_ADJUSTMENT,
    SAMPLING_PARAMS,
    ForwardBatch,
    Ints,
    SampleParams,
    SamplingBatch,
)
from kvbaton.selftest.report import Mismatch, Skipped

LIMITS = StepLimits(rows=128, samples=8, sequences=8, max_model_len=128)
DTYPE, WIDTH = torch.bfloat16, 256
MAX_ERROR = 0.02  # relative; rounding to bfloat16 gives about 0.005

Kernel = Callable[[Backend], list[Tensor]]  # makes random inputs, and returns the results on the host


def check_kernel(kernel: Kernel, backend: Backend) -> str:
    if isinstance(backend, TorchBackend):
        raise Skipped("these kernels are the reference")

    def results(of: Backend) -> list[Tensor]:
        torch.manual_seed(0)
        return kernel(of)

    pairs = zip(results(backend), results(TorchBackend()), strict=True)
    error = float(torch.stack([(ours - plain).norm() / plain.norm() for ours, plain in pairs]).max())
    if not error <= MAX_ERROR:
        raise Mismatch(f"error {error:.2g}, where {MAX_ERROR} is allowed")
    return f"error {error:.2g}"


def _on_host(x: Tensor) -> Tensor:
    return x.cpu().to(torch.float32, copy=True)


def _ints(*values: int) -> Ints:
    return np.array(values, np.int32)


def _weights(outputs: int = WIDTH, inputs: int = WIDTH) -> Tensor:
    return torch.randn(outputs, inputs).mul(inputs**-0.5).to(DTYPE)


def _norm(width: int = WIDTH) -> RmsNorm:
    return RmsNorm(torch.rand(width) + 0.5, 1e-5)


def _inputs(backend: Backend) -> list[Tensor]:
    """As of a decode step and of a prompt, which may take different kernels."""
    return [backend.upload(torch.randn(rows, WIDTH)) for rows in (1, 80)]


def _lookup(backend: Backend) -> list[Tensor]:
    return [_on_host(backend.matrix(_weights()).lookup(_ints(3, 255, 0)))]


def _product(backend: Backend) -> list[Tensor]:
    matrix = backend.matrix(_weights(), torch.randn(WIDTH))
    return [_on_host(matrix.add_to(backend.upload(torch.randn(x.shape)), x)) for x in _inputs(backend)]


def _gated_product(backend: Backend) -> list[Tensor]:
    matrix, norm = backend.activated_matrix([_weights(), _weights()]), _norm()
    return [_on_host(matrix.project(x, norm)) for x in _inputs(backend)]


def _quantized_product(backend: Backend) -> list[Tensor]:
    values, groups = torch.randint(16, (WIDTH, WIDTH), dtype=torch.uint8), torch.arange(WIDTH) // 128
    scales, zeros = torch.rand(WIDTH, 2).half() / 64, torch.randint(16, (WIDTH, 2)).half()
    matrix = backend.matrix(QuantizedWeights(4, values, scales, zeros, groups, 16, DTYPE))
    return [_on_host(matrix.project(x)) for x in _inputs(backend)]


def _experts(backend: Backend) -> list[Tensor]:
    router = RouterSpec(_norm(), _weights(4).float(), top_k=2, renormalize=True)
    experts = [
        ExpertWeights([_weights(32).float(), _weights(32).float()], _weights(WIDTH, 32).float())
        for _ in range(4)
    ]
    mixture = backend.experts(router, experts, "silu")  # in float32, or rounding could choose other experts
    return [_on_host(mixture.project(x)) for x in _inputs(backend)]


def _attention(backend: Backend) -> list[Tensor]:
    cache, results = backend.kv_cache(CacheShape((PageShape(1, 2, 128, queries_per_kv=4),), 256, DTYPE)), []
    attention = AttentionSpec(0, (0, 4, 8), cos_sin_table(Rope(), 128, 128), None, _norm(128), _norm(128))
    tables = torch.randperm(16).int().numpy()[None]
    for starts, lengths in [((0, 0), (100, 9)), ((100, 9), (1, 1))]:
        rows, row_starts = sum(lengths), _ints(0, *accumulate(lengths))
        batch = cache.prepare(
            ForwardBatch(np.zeros(rows, np.int32), row_starts, _ints(*starts), _ints(0, 8, 16), tables, 16)
        )
        qkv = F.pad(torch.randn(rows, 12 * 128), (0, 0, 0, len(batch.tokens) - rows))
        results.append(_on_host(cache.attend(backend.upload(qkv), attention, batch))[:rows])
    return results


def _kv_copies(backend: Backend) -> list[Tensor]:
    cache, slots = (
        backend.kv_cache(CacheShape((PageShape(2, 2, 128),), 256, DTYPE)),
        torch.randperm(256)[:90].int().numpy(),
    )
    cache.write(slots, range(2), range(2), torch.randn(2, 2, 90, 2, 128).to(DTYPE))
    cache.read(slots[10:], range(1, 2), range(1, 2), wire := torch.empty(1, 2, 80, 1, 128, dtype=DTYPE))
    return [wire.float()]


def _sampler(backend: Backend) -> list[Tensor]:
    samples = [
        SampleParams(),
        SampleParams(num_adjustments=1),
        SampleParams(mask_index=0),
        SampleParams(temperature=0.8, uniform=0.3),
        SampleParams(temperature=1, uniform=0.6, top_k=40, top_p=0.9, min_p=0.01),
    ]
    params = np.array([each._replace(wants_logprob=1) for each in samples], SAMPLING_PARAMS)
    rows, adjustments = _ints(*range(len(samples))), np.array([(7, 1, 100)], LOGIT_ADJUSTMENT)
    logits = backend.select_rows(backend.upload(torch.randn(len(rows), 10_000) * 4), rows)
    sampled = backend.sample(logits, SamplingBatch(rows, params, adjustments, (b"\x10" * 1250,)))
    return [F.one_hot(torch.tensor(sampled.tokens), 10_000).float(), torch.tensor(sampled.logprobs)]


KERNELS: dict[str, Kernel] = {
    "embedding lookup": _lookup,
    "matrix product": _product,
    "norm and gated product": _gated_product,
    "4-bit product": _quantized_product,
    "mixture of experts": _experts,
    "attention": _attention,
    "KV copies": _kv_copies,
    "sampler": _sampler,
}
