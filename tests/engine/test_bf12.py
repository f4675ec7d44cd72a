"""bfloat16 weights in 12 bits must give the very bits that they give in 16."""

import secrets

import pytest
import torch

from kvbaton.engine.kernels.native import packing
from kvbaton.engine.kernels.specs import ExpertWeights, RmsNorm, RouterSpec
from tests.support.backends import NATIVE, ints, make_backend

VARIANT = "avx512_bf16"
pytestmark = pytest.mark.skipif(VARIANT not in NATIVE, reason=f"only {VARIANT} packs into 12 bits")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def weights(outputs, inputs, scale=0.05, zeros=2e-4):
    """Exceptions are at the first step, at the last two, and at random ones."""
    values = torch.randn(outputs, inputs) * (torch.rand(outputs, inputs) > zeros)
    values[0, 0], values[-1, -1], values[-1, -3] = 1e3, -1e-9, 0
    return (values * scale).bfloat16()


def bits_of(matrix):
    return matrix._matrix.bits or 16


def in_both_formats(monkeypatch, make):
    in_12_bits = make(make_backend(VARIANT, 3))
    monkeypatch.setattr(packing, "_MAX_EXCEPTIONS", -1)
    return in_12_bits, make(make_backend(VARIANT, 1))


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize(("outputs", "inputs"), [(5, 128), (259, 96), (70, 2144)])
def test_products_are_those_of_16_bits_for_any_number_of_rows(monkeypatch, parts, outputs, inputs):
    gate_up = [weights(outputs, inputs), weights(outputs, 2 * inputs)[:, :inputs]][:parts]  # a view, as in TP
    ours, plain = in_both_formats(monkeypatch, lambda backend: backend.activated_matrix(gate_up))
    assert (bits_of(ours), bits_of(plain)) == (12, 16)
    expected = plain.project(x := torch.randn(300, inputs))
    for rows in (*range(1, 8), 13, 19, 300):
        assert ours.project(x[-rows:].clone()).equal(expected[-rows:])


@pytest.mark.parametrize("scale", [1e-38, 0.05, 1e37])
def test_every_value_is_read_back_exactly(scale):
    """That includes zeros, subnormals, infinities and NaNs, with the window at either end of the range."""
    table = weights(1030, 1024, scale, zeros=0)
    table[64:128] = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16).view(64, 1024)
    matrix = make_backend(VARIANT).matrix(table)
    assert bits_of(matrix) == 12
    for tokens in (range(515), range(515, 1030)):
        found = matrix.lookup(ints(tokens)).view(torch.int32)
        assert found.equal(table[tokens].view(torch.int16).int() << 16)


def test_a_matrix_with_no_exception_takes_three_quarters_of_the_memory():
    backend, values = make_backend(VARIANT), (torch.rand(256, 512) + 1).bfloat16()
    shared = backend.share_weights(secrets.token_hex(), 0)
    before = shared.zeros(1).data_ptr()
    matrix = backend.matrix(values)
    assert shared.zeros(1).data_ptr() - before == pytest.approx(0.75 * values.nbytes, abs=512)
    assert matrix.lookup(ints([0, 255])).equal(values[[0, 255]].float())


def test_experts_may_differ_in_format(monkeypatch):
    router = RouterSpec(RmsNorm(torch.ones(128), 1e-5), torch.randn(3, 128) / 9, 2, True)
    experts = [
        ExpertWeights([weights(96, 128, zeros=zeros) for _ in range(2)], weights(128, 96))
        for zeros in (0, 0.5, 0)
    ]
    ours, plain = in_both_formats(monkeypatch, lambda backend: backend.experts(router, experts, "silu"))
    assert [each.bits for each in ours._gate_ups] == [12, 0, 12]
    assert ours.project(x := torch.randn(20, 128)).equal(plain.project(x))


def test_a_second_rank_finds_each_format_from_shapes_alone():
    all_weights = [weights(300, 224), weights(300, 224, zeros=0.01), weights(300, 224, 50)]
    description, x, results = secrets.token_hex(), torch.randn(3, 224), []
    for device in ("cpu", "meta"):
        backend = make_backend(VARIANT)
        shared = backend.share_weights(description, 0)
        matrices = [backend.matrix(each.to(device)) for each in all_weights]
        shared.finish()
        assert list(map(bits_of, matrices)) == [12, 16, 12]
        results.append((backend, torch.cat([each.project(x).clone() for each in matrices])))
    assert results[0][1].equal(results[1][1])
