"""Products with MXFP4, NVFP4 and FP8 weights as they are stored, against plain torch on the widened ones."""

from dataclasses import replace

import pytest
import torch

from kvbaton.common.errors import KvbatonError
from kvbaton.engine.kernels.specs import ExpertWeights, RmsNorm, RouterSpec
from kvbaton.engine.kernels.weights import join_rows, widen
from tests.support.backends import DEVICES, NATIVE, ints, make_backend
from tests.support.quantized import MINIFLOATS, random_integers, random_minifloats

reference = make_backend("torch")
DTYPES = [torch.float32, torch.bfloat16]


def exact(weights):
    return widen(replace(weights, dtype=torch.float32))


def assert_near(ours, expected, error=2e-5):
    assert ((ours.cpu().float() - expected).abs() <= error * expected.abs().amax(1, keepdim=True)).all()


def check_products(backend, format, dtype, rows, inputs, outputs, skipped, error=2e-5):
    """The activations are exact in bfloat16, so a weight that was rounded to that would show."""
    torch.manual_seed(0)
    gate, up = (random_minifloats(format, outputs, inputs, dtype, skipped) for _ in range(2))
    x, bias, residual = (
        torch.randn(*shape).bfloat16().float() for shape in [(rows, inputs), (outputs,), (rows, outputs)]
    )
    ours = backend.matrix(gate, bias).add_to(backend.upload(residual.clone()), backend.upload(x))
    assert_near(ours, residual + x @ exact(gate).T + bias, error)
    norm, x = RmsNorm((torch.rand(inputs) + 0.5).bfloat16().float(), 1e-9), 2 * x.sign()
    expected = reference.activated_matrix([exact(gate), exact(up)]).project(x, norm)
    ours = backend.activated_matrix([gate, up]).project(backend.upload(x), norm)
    assert_near(ours, expected, error + torch.finfo(ours.dtype).eps)
    looked_up = backend.matrix(gate, sensitive=True).lookup(ints([outputs - 1, 0]))
    assert_near(looked_up, exact(gate)[[-1, 0]], 1e-6)


@pytest.mark.parametrize("variant", NATIVE)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", MINIFLOATS)
def test_native_products(variant, dtype, format):
    backend, last = make_backend(variant, 2), MINIFLOATS[format][1] - 1
    for shape in [(1, 64, 64, 0), (5, 33, 259, last), (13, 1300, 70, 5), (280, 96, 40, 0), (2, 1, 3, 3)]:
        check_products(backend, format, dtype, *shape)


@pytest.mark.parametrize("variant", NATIVE)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", ["mxfp4", "fp8"])
def test_every_value_is_widened_exactly(variant, dtype, format):
    weights = random_minifloats(format, 256, 32, dtype)
    values = torch.arange(256, dtype=torch.uint8)[:, None].expand_as(weights.values)
    values = values if format == "mxfp4" else values.where(values & 127 != 127, 0)
    weights = replace(weights, values=values, output_scales=torch.ones(256))
    matrix = make_backend(variant, 1).matrix(weights)
    for rows in (4, 32):
        assert matrix.project(torch.eye(32)[:rows]).equal(exact(weights).T[:rows])


@pytest.mark.parametrize("variant", NATIVE)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8"])
def test_a_row_has_the_same_product_in_a_batch_of_any_size(variant, dtype, format):
    matrix = make_backend(variant, 2).matrix(random_minifloats(format, 100, 700, dtype, 11))
    whole = matrix.project(x := torch.randn(300, 700)).clone()
    for rows in (*range(1, 15), 264):
        assert torch.equal(matrix.project(x[-rows:].clone()), whole[-rows:])


def test_parts_in_different_formats_are_joined_with_no_weight_changed():
    floats = [random_minifloats(format, 5, 96, torch.float32) for format in MINIFLOATS]
    integers = [random_integers(bits, 16, 5, torch.arange(96) // 32, torch.float16) for bits in (4, 8)]
    for parts, bits in [(floats[:2], 4), (floats, 8), (integers, 8)]:
        joined, expected = join_rows(parts), torch.cat(list(map(widen, parts)))
        assert joined.bits == bits
        assert widen(joined).equal(expected)
        assert_near(make_backend(NATIVE[0]).matrix(joined).lookup(ints(range(len(joined)))), expected, 1e-6)


def test_only_8_bit_floats_are_rounded_by_quantization():
    for format, is_kept in [("mxfp4", True), ("fp8", False)]:
        weights = random_minifloats(format, 8, 128, torch.float32)
        stored, asked = (make_backend(NATIVE[0], 1, each).matrix(weights) for each in ("none", "int4"))
        assert stored.lookup(ints([0])).equal(asked.lookup(ints([0]))) == is_kept


def random_experts(formats, dtype):
    router = RouterSpec(RmsNorm(torch.ones(64), 1e-5), (torch.randn(len(formats), 64) / 8).to(dtype), 2, True)
    return router, [
        ExpertWeights(
            [random_minifloats(format, 24, 64, dtype) for _ in range(2)],
            random_minifloats(format, 64, 24, dtype, 7),
        )
        for format in formats
    ]


@pytest.mark.parametrize("kernels", [*NATIVE, *DEVICES])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8"])
def test_experts(kernels, format):
    torch.manual_seed(0)
    backend, (router, experts) = make_backend(kernels), random_experts([format] * 3, torch.float32)
    ours, plain = (each.experts(router, experts, "silu") for each in (backend, reference))
    for x in (torch.randn(1, 64), torch.randn(16, 64)):
        assert_near(ours.project(backend.upload(x)), plain.project(x), 1e-4)


if "static" in DEVICES:  # Triton is not installed beside torch_xla

    @pytest.mark.slow
    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("format", MINIFLOATS)
    def test_triton_products(dtype, format):
        backend = make_backend("triton")
        assert not backend.matrix(random_minifloats(format, 8, 64, dtype)).weights.is_plain
        # With blocks of 8, a tile has two scales for a row. They go into the weights, which rounds those.
        error = 1e-2 if (format, dtype) == ("fp8 in small blocks", torch.bfloat16) else 2e-5
        for shape in [(1, 512, 32, 0), (70, 75, 40, 7)]:
            check_products(backend, format, dtype, *shape, error)

    @pytest.mark.slow
    def test_cuda_refuses_a_layer_whose_experts_differ_in_format():
        with pytest.raises(KvbatonError, match="different formats"):
            make_backend("triton").experts(*random_experts(["mxfp4", "nvfp4"], torch.float32), "silu")
