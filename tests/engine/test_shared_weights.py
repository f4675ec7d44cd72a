import gc
import os
import secrets

import pytest
import torch

from kvbaton.engine.devices.weight_files import hold_weight_files
from tests.support.backends import NATIVE, make_backend
from tests.support.mesh import weight_files_of

WEIGHTS, X = torch.randn(2, 300, 200).bfloat16(), torch.randn(3, 200)


def load(description, quantization="none", finish=True):
    """Returns whether the weights were packed already, and a matrix of them."""
    backend = make_backend(NATIVE[0], quantization=quantization)
    shared = backend.share_weights(description, WEIGHTS.nbytes)
    matrix = backend.gated_matrix(*WEIGHTS.to("meta" if shared.was_complete else "cpu"))
    if finish:
        shared.finish()
    return shared.was_complete, matrix


@pytest.fixture
def description():
    return secrets.token_hex()


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_a_second_rank_uses_the_first_ones_weights(description, quantization):
    expected = make_backend(NATIVE[0], quantization=quantization).gated_matrix(*WEIGHTS).project(X)
    loaded = [
        load(description, quantization),
        load(description, quantization),
        load(f"not {description}", quantization),
    ]
    assert [was_packed for was_packed, _ in loaded] == [False, True, False]
    assert all(matrix.project(X).equal(expected) for _, matrix in loaded)


def test_a_rank_that_stops_while_it_packs_holds_up_nobody(description):
    gc.collect()
    before = weight_files_of(os.getpid())
    loaded = [load(description, finish=False), load(description), load(description)]
    assert [was_packed for was_packed, _ in loaded] == [False, False, True]
    assert len(weight_files_of(os.getpid()) - before) == 1


def test_the_weights_last_as_long_as_somebody_holds_them(description):
    def was_packed():
        gc.collect()
        return load(description)[0]

    first = load(description)
    held = hold_weight_files([os.getpid()])
    del first
    assert was_packed()
    for file in held:
        file.close()
    assert not was_packed()
