"""Quantized weights and the fp8 KV cache, on each native variant, against plain torch."""

import pytest
import torch

from kvbaton.common.model.rope import Rope
from kvbaton.engine.kernels.grouped import quantize_rows, regroup
from kvbaton.engine.kernels.native.quantize import quantize_groups
from kvbaton.engine.kernels.specs import AttentionSpec, CacheShape, PageShape, RmsNorm
from kvbaton.engine.kernels.torch_ops import saturate
from kvbaton.engine.kernels.weights import widen
from kvbaton.engine.models.rope import cos_sin_table
from kvbaton.engine.quantization import GroupFormat
from tests.support.backends import FP8, NATIVE, attend, batch_of, ints, make_backend
from tests.support.quantized import random_integers

reference = make_backend("torch")


def dequantized(weights):
    """Of what `quantize_groups` returns."""
    size = weights.format.group_size
    scales, zeros = (each.float().repeat_interleave(size, 1) for each in (weights.scales, weights.zeros))
    return ((weights.values - zeros) * scales)[:, : weights.inputs]


@pytest.mark.parametrize("variant", NATIVE)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 64, 64), (5, 33, 259), (13, 14336, 70), (550, 96, 200)]
)
def test_int8_products_match_the_dequantized_weights(variant, rows, inputs, outputs):
    torch.manual_seed(0)
    backend, (gate, up) = make_backend(variant, 3, "int8"), torch.randn(2, outputs, inputs) * inputs**-0.5
    x, bias, norm = torch.randn(rows, inputs), torch.randn(outputs), RmsNorm(torch.rand(inputs) + 0.5, 1e-5)
    gate[0], x[-1] = inputs**-0.5, 1  # the largest possible sum
    rounded = [torch.mul(*quantize_rows(weights)) for weights in (gate, up)]
    assert ((rounded[0] - gate).abs() <= gate.abs().amax(1, keepdim=True) / 253).all()
    for ours, plain in [
        (backend.matrix(gate, bias).project(x), reference.matrix(rounded[0], bias).project(x)),
        (
            backend.activated_matrix([gate, up]).project(x, norm),
            reference.activated_matrix(rounded).project(x, norm),
        ),
    ]:
        assert ((ours - plain).abs() <= 2e-3 * plain.abs().amax(1, keepdim=True)).all()
    assert torch.equal(backend.matrix(gate).lookup(ints([0, outputs - 1])), rounded[0][[0, -1]])


@pytest.mark.parametrize("variant", NATIVE)
@pytest.mark.parametrize("activation_bits", [8, 16])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "group_size", "reordered", "scale_dtype"),
    [
        (1, 64, 64, 64, False, torch.float16),
        (5, 33, 259, 32, True, torch.bfloat16),
        (11, 1300, 70, 1024, False, torch.float32),
        (300, 700, 100, 128, True, torch.float16),
        (7, 200, 40, 48, False, torch.bfloat16),
    ],
)
def test_grouped_products_match_the_dequantized_weights(
    variant, activation_bits, bits, rows, inputs, outputs, group_size, reordered, scale_dtype
):
    torch.manual_seed(0)
    backend, groups = (
        make_backend(variant, 3),
        (torch.randperm if reordered else torch.arange)(inputs) // group_size,
    )
    gate, up = (random_integers(bits, activation_bits, outputs, groups, scale_dtype) for _ in range(2))
    order = regroup(gate, activation_bits).order
    limits = {(8, 8, "avx2"): 64, (8, 8, "avx512"): 64, (4, 8, "avx512_bf16"): 120}
    limit = limits.get((bits, activation_bits, variant), 127)
    # These activations are quantized exactly, also after the norm, since each run has the largest value.
    x, bias = torch.randint(-limit, limit + 1, (rows, inputs)) / limit, torch.randn(outputs)
    x[:, slice(0, None, 32) if order is None else order[::32]] = -1
    x[1:2] = 1  # with the first output, the largest possible sum
    norm = RmsNorm(torch.randn(inputs).sign() / 2, 1e-5)
    plain_gate, plain_up = widen(gate), widen(up)
    for ours, plain in [
        (backend.matrix(gate, bias).project(x) - bias, reference.matrix(plain_gate).project(x)),
        (
            backend.activated_matrix([gate, up]).project(x, norm),
            reference.activated_matrix([plain_gate, plain_up]).project(x, norm),
        ),
    ]:
        assert ((ours - plain).abs() <= 2e-4 * plain.abs().amax(1, keepdim=True)).all()
    assert torch.equal(backend.matrix(gate).lookup(ints([0, outputs - 1])), plain_gate[[0, -1]])


@pytest.mark.parametrize("variant", NATIVE)
@pytest.mark.parametrize("activation_bits", [8, 16])
@pytest.mark.parametrize(("bits", "group_size"), [(4, 32), (4, 64), (4, 128), (8, 32), (8, 128)])
def test_a_row_has_the_same_grouped_product_in_a_batch_of_any_size(
    variant, activation_bits, bits, group_size
):
    weights = random_integers(bits, activation_bits, 70, torch.arange(600) // group_size, torch.float16)
    matrix, x = make_backend(variant, 2).matrix(weights), torch.randn(300, 600)
    x[-1], x[-2], x[-3] = 1, -1, x[-3].sign()  # the extremes of the quantized activations
    whole = matrix.project(x).clone()
    for rows in (*range(1, 48), 264):
        assert torch.equal(matrix.project(x[-rows:].clone()), whole[-rows:])


@pytest.mark.parametrize("variant", NATIVE)
def test_a_huge_activation_spoils_only_its_own_group(variant):
    weights, x = torch.randn(50, 1024), torch.randn(1, 1024)
    weights[:, :128], x[0, 5] = 0, 1e5
    ours = make_backend(variant, 1, "w8a8").matrix(weights).project(x)
    assert (ours - x @ weights.T).norm() < 0.02 * ours.norm()


@pytest.mark.parametrize("variant", NATIVE)
@pytest.mark.parametrize(("bits", "error"), [(4, 0.086), (8, 0.0056)])  # at 4 bits, plain rounding gives 0.09
def test_rounding_to_groups_loses_little(variant, bits, error):
    torch.manual_seed(0)
    weights = torch.randn(300, 1000) * 0.02
    weights[0], weights[1], weights[2] = 0, -3, weights[2] * 1e-9
    weights[3] = 0.01 - torch.rand(1000) / 8000  # all of a group round to the same value
    rounded = dequantized(quantize_groups(variant, weights, GroupFormat(bits, 64, 16)))
    assert (rounded - weights)[4:].norm() < error * weights[4:].norm()
    torch.testing.assert_close(rounded[:4], weights[:4], atol=1e-6, rtol=0.02)


@pytest.mark.parametrize("variant", NATIVE)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_row_is_rounded_the_same_alone_and_from_any_dtype(variant, dtype):
    weights, scales, format = torch.randn(7, 203).to(dtype), torch.rand(203) + 0.5, GroupFormat(4, 64, 8)
    whole = dequantized(quantize_groups(variant, weights, format, scales))
    for row, rounded in zip(weights, whole, strict=True):
        assert torch.equal(dequantized(quantize_groups(variant, row[None] / scales, format))[0], rounded)


@pytest.mark.parametrize("variant", NATIVE)
@pytest.mark.parametrize("quantization", ["int4", "w8a8", "w4a8"])
def test_a_nan_activation_reaches_all_of_its_own_row_and_no_other(variant, quantization):
    matrix, x = make_backend(variant, 1, quantization).matrix(torch.randn(50, 300)), torch.randn(48, 300)
    x[3, 77] = torch.nan
    assert torch.equal(matrix.project(x).isnan(), (torch.arange(48) == 3)[:, None].expand(48, 50))


@pytest.mark.parametrize("variant", NATIVE)
def test_inputs_with_small_weights_and_large_activations_lose_little_at_4_bits(variant):
    weights, x = torch.randn(200, 500), torch.randn(9, 500)
    weights[:, ::10], x[:, ::10] = weights[:, ::10] / 16, x[:, ::10] * 16
    matrix = make_backend(variant, 1, "int4").matrix(weights)
    assert (matrix.project(x) - x @ weights.T).norm() < 0.11 * (x @ weights.T).norm()  # else about 0.3
    assert (matrix.lookup(ints(range(200))) - weights).norm() < 0.1 * weights.norm()


@pytest.mark.parametrize("variant", NATIVE)
def test_an_fp8_cache_rounds_and_attends_as_torch_does(variant):
    torch.manual_seed(0)
    backend, shape = make_backend(variant), CacheShape((PageShape(1, 1, 40),), 304, FP8, 304)
    ours, plain = backend.kv_cache(shape), reference.kv_cache(shape)
    attention = AttentionSpec(0, (0, 2), cos_sin_table(Rope(), 40, 304), None)
    qkv = torch.randn(300, 160)
    qkv[:, 120:] *= 10.0 ** torch.randint(-4, 4, (300, 40))
    for chunk in [(0, 299, [0]), (299, 1, [0])]:
        rows, batch = qkv[chunk[0] :][: chunk[1]], batch_of([chunk], 304)
        expected = plain.attend(rows, attention, batch)
        torch.testing.assert_close(
            attend(backend, ours, rows, attention, batch), expected, atol=0.01, rtol=1e-3
        )
    wire, copy = torch.empty(1, 2, 300, 1, 40, dtype=FP8), backend.kv_cache(shape)
    ours.read(ints(range(300)), range(1), range(1), wire)
    assert torch.equal(wire[0, 1, :, 0].float(), saturate(qkv[:, 120:], FP8).float())
    copy.write(ints(range(300)), range(1), range(1), wire)
    assert torch.equal(*(attend(backend, cache, rows, attention, batch) for cache in (ours, copy)))
