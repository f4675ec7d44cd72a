"""What is particular to the CUDA back end, on a GPU if there is one, and else in Triton's interpreter.

test_kernels.py has the contract that it shares with the other back ends.
"""

import os
import re
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from kvbaton.common.model.rope import Rope
from kvbaton.engine.core.batching import prepare_input
from kvbaton.engine.kernels.specs import (
    AttentionSpec,
    CacheShape,
    ExpertWeights,
    PageShape,
    RmsNorm,
    RouterSpec,
    StepLimits,
)
from kvbaton.engine.kernels.torch_ops import saturate
from kvbaton.engine.kernels.weights import widen
from kvbaton.engine.models.rope import cos_sin_table
from tests.benchmarks import gpu
from tests.support.backends import (
    FP8,
    INTERPRETED,
    NATIVE,
    OfflineEngine,
    attend,
    batch_of,
    ints,
    make_backend,
)
from tests.support.engine import new_sequence
from tests.support.mesh import fresh_prompt
from tests.support.quantized import random_integers
from tests.support.tiny import assert_parity

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
reference = make_backend("torch")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_near(ours, expected, error):
    assert (ours.cpu().float() - expected).norm() <= error * expected.norm()


def test_every_kernel_compiles_for_ampere_hopper_and_blackwell(tmp_path):
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.engine.compile_kernels"]
    done = subprocess.run(command, env=variables, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    source = "".join(path.read_text() for path in (ROOT / "engine/kernels/cuda").glob("*.py"))
    kernels = re.findall(r"def (\w+_kernel)\(", source)
    assert set(done.stdout.splitlines()) == {f"{k} sm_{sm}" for k in kernels for sm in (80, 90, 100, 120)}


@pytest.mark.parametrize("num_sms", [1, 1000])  # which decides the height of a tile
@pytest.mark.parametrize("rows", [1, 32] if INTERPRETED else [1, 16, 17, 32, 50, 200])
@pytest.mark.parametrize("quantization", ["int4"] if INTERPRETED else ["int8", "int4"])
def test_each_size_of_tile(num_sms, rows, quantization):
    backend, (gate, up) = make_backend("triton", 1, quantization), torch.randn(2, 136, 512).bfloat16() / 20
    backend.device.num_sms, native = num_sms, make_backend(NATIVE[0], 1, quantization)
    x, norm = torch.randn(rows, 512), RmsNorm(torch.rand(512) + 0.5, 1e-5)
    expected = native.activated_matrix([gate, up]).project(x, norm)
    assert_near(backend.activated_matrix([gate, up]).project(backend.upload(x), norm), expected, 1e-2)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("format", [4, 8])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "group_size", "reordered"),
    [(1, 512, 64, 128, False), (20, 33, 70, 32, True), (130, 200, 40, 48, False)],
)
def test_quantized_weights_stay_quantized(dtype, error, format, rows, inputs, outputs, group_size, reordered):
    def random_weights():
        return replace(random_integers(format, 16, outputs, groups, torch.float16), dtype=dtype)

    backend, groups = (
        make_backend("triton"),
        (torch.randperm if reordered else torch.arange)(inputs) // group_size,
    )
    gate, up, x, bias = random_weights(), random_weights(), torch.randn(rows, inputs), torch.randn(outputs)
    plain_gate, plain_up = (widen(replace(each, dtype=torch.float32)) for each in (gate, up))
    norm, residual = RmsNorm(torch.rand(inputs) + 0.5, 1e-5), torch.randn(rows, outputs)
    matrix, gated = backend.matrix(gate, bias), backend.activated_matrix([gate, up], "gelu_pytorch_tanh")
    assert (matrix.weights.is_plain, gated.weights.is_plain) == (False, False)
    expected = reference.matrix(plain_gate, bias).add_to(residual, x)
    assert_near(matrix.add_to(backend.upload(residual.clone()), backend.upload(x)), expected, error)
    expected = reference.activated_matrix([plain_gate, plain_up], "gelu_pytorch_tanh").project(x, norm)
    assert_near(gated.project(backend.upload(x), norm), expected, error)
    assert_near(backend.matrix(gate, sensitive=True).lookup(ints([3, 0])), plain_gate[[3, 0]], error)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
@pytest.mark.parametrize("sensitive", [False, True])
def test_weights_are_rounded_as_on_a_cpu(quantization, sensitive):
    weights, x = torch.randn(40, 300) * torch.rand(300), torch.randn(3, 300)
    ours, native = (make_backend(name, 1, quantization) for name in ("triton", NATIVE[0]))
    matrix = ours.matrix(weights, sensitive=sensitive)
    assert not matrix.weights.is_plain
    assert_near(matrix.project(ours.upload(x)), native.matrix(weights, sensitive=sensitive).project(x), 2e-4)


@pytest.mark.parametrize(("quantization", "error"), [("none", 1e-5), ("int4", 0.2)])
@pytest.mark.parametrize(("rows", "count", "top_k"), [(2, 11, 3), (70, 3, 2)])
def test_experts(quantization, error, rows, count, top_k):
    router = RouterSpec(RmsNorm(torch.rand(60) + 0.5, 1e-5), torch.randn(count, 60) / 9, top_k, rows > 2)
    experts = [ExpertWeights([*torch.randn(2, 40, 60) / 9], torch.randn(60, 40)) for _ in range(count)]
    backend, x = make_backend("triton", quantization=quantization), torch.randn(rows, 60)
    ours, expected = (
        backend.experts(router, experts, "silu"),
        reference.experts(router, experts, "silu").project(x),
    )
    x[0] = torch.nan  # as a row of padding may be
    assert_near(ours.project(backend.upload(x))[1:], expected[1:], error)


@pytest.mark.parametrize("rows", [1, 9] if INTERPRETED else [1, 9, 20, 300])
def test_experts_whose_matrices_have_different_formats(rows):
    def quantized():
        return replace(
            random_integers(4, 16, 64, torch.arange(256) // 32, torch.float16), dtype=torch.bfloat16
        )

    router = RouterSpec(RmsNorm(torch.ones(256), 1e-5), torch.randn(2, 256).bfloat16() / 16, 2, True)
    experts = [ExpertWeights([quantized(), quantized()], torch.randn(256, 64).bfloat16()) for _ in range(2)]
    backend, x = make_backend("triton"), torch.randn(rows, 256)
    ours, plain = (each.experts(router, experts, "silu") for each in (backend, reference))
    assert (ours.gate_up.weights.is_plain, ours.down.weights.is_plain) == (False, True)
    assert_near(ours.project(backend.upload(x)), plain.project(x), 2e-2)


def test_an_fp8_cache_rounds_and_attends_as_torch_does():
    backend, shape = make_backend("triton"), CacheShape((PageShape(1, 1, 40, 2, 2),), 112, FP8, 112)
    ours, plain = backend.kv_cache(shape), reference.kv_cache(shape)
    attention, qkv = AttentionSpec(0, (0, 2), cos_sin_table(Rope(), 40, 112), None), torch.randn(100, 160)
    qkv[:, 120:] *= 10.0 ** torch.randint(-4, 4, (100, 40))
    every_value = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    qkv[:3, 120:] = ((every_value[:-1] + every_value[1:]) / 2)[:120].view(3, 40)  # ties
    for chunk in [(0, 99, [0]), (99, 1, [0])]:
        rows, batch = qkv[chunk[0] :][: chunk[1]], batch_of([chunk], 112)
        assert_near(attend(backend, ours, rows, attention, batch), plain.attend(rows, attention, batch), 1e-4)
    wire, copy = torch.empty(1, 2, 100, 1, 40, dtype=FP8), backend.kv_cache(shape)
    ours.read(ints(range(100)), range(1), range(1), wire)
    assert torch.equal(wire[0, 1, :, 0].float(), saturate(qkv[:, 120:], FP8).float())
    copy.write(ints(range(100)), range(1), range(1), wire)
    assert torch.equal(*(attend(backend, cache, rows, attention, batch) for cache in (ours, copy)))


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("llama3", torch.float32), ("qwen3_5", torch.float32), ("mixtral", "int4")][: 3 - INTERPRETED],
)
def test_after_warm_up_nothing_is_captured_or_compiled(tiny, monkeypatch, kind, dtype):
    import triton

    limits = StepLimits(rows=16 if INTERPRETED else 300, samples=4, sequences=4, max_model_len=512)
    backend = make_backend("triton", 1, dtype if dtype == "int4" else "none", limits)
    engine = OfflineEngine(model := tiny(kind, num_hidden_layers=2), backend, dtype, batch_tokens=limits.rows)
    engine.runner.warm_up(16, lambda *_: None)
    backend.device.capture_graph = None
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: pytest.fail(call["repr"]))
    for length in [4] if INTERPRETED else [1, 4, 9, 20, 41, 150]:
        requests = [(fresh_prompt(length), {"max_tokens": tokens, "temperature": 0}) for tokens in (2, 3, 4)]
        for (prompt, _), generated in zip(requests, engine.generate(*requests), strict=True):
            if dtype != "int4":
                assert_parity(model, prompt, generated)


@contextmanager
def no_synchronisation():
    """On a GPU, torch raises at any call that waits for the device."""
    INTERPRETED or torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        INTERPRETED or torch.cuda.set_sync_debug_mode("default")


def test_a_step_is_queued_before_the_last_ones_tokens_are_known(tiny, monkeypatch):
    model, backend, calls = tiny(num_hidden_layers=2), make_backend("triton"), Counter()
    requests = [(fresh_prompt(n), {"max_tokens": m, "temperature": 0}) for n, m in [(5, 4), (9, 6)]]
    engine = OfflineEngine(model, backend)
    expected, scheduler = [each.token_ids for each in engine.generate(*requests)], engine.scheduler
    tokens = {new_sequence(prompt, **options): [] for prompt, options in requests}
    for name in ("upload", "start_download", "wait"):
        method = getattr(backend.device, name)
        monkeypatch.setattr(backend.device, name, lambda *a, n=name, m=method: calls.update([n]) or m(*a))

    def start(chunks):
        with no_synchronisation():
            return chunks, engine.runner.start(prepare_input(chunks, 16))

    def finish(chunks, wait):
        for output in scheduler.update(chunks, wait()):
            tokens[output.chunk.sequence] += [token.id for token in output.tokens]

    for sequence in tokens:
        scheduler.add(sequence)
    finish(*start(scheduler.schedule()))
    calls.clear()
    in_flight = [start(scheduler.schedule())]
    while in_flight:
        if ahead := scheduler.schedule_ahead(in_flight[0][0]):
            in_flight.append(start(ahead))
        finish(*in_flight.pop(0))
    assert list(tokens.values()) == expected
    # Each of the five steps uploads its tokens, its attention metadata and its sampling parameters.
    assert calls == {"upload": 3 * 5, "start_download": 5}


def test_the_accuracy_check_passes_at_a_tiny_shape(capsys):
    gpu.accuracy("tiny", prompt=32, tokens=6 if INTERPRETED else 32)
    assert "transformers" in capsys.readouterr().err
