import gc
import os
import secrets
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from kvbaton.engine.devices.weight_files import hold_weight_files
from tests.support.backends import NATIVE, OfflineEngine, make_backend
from tests.support.mesh import weight_files_of
from tests.support.quantized import random_minifloats, write_compressed, write_fp8, write_grouped
from tests.support.tiny import KINDS

WEIGHTS, X = torch.randn(2, 300, 200).bfloat16(), torch.randn(3, 200)


def load(description, quantization="none", finish=True):
    """Returns whether the weights were packed already, and a matrix of them."""
    backend = make_backend(NATIVE[0], quantization=quantization)
    shared = backend.share_weights(description, WEIGHTS.nbytes)
    matrix = backend.activated_matrix([*WEIGHTS.to("meta" if shared.was_complete else "cpu")])
    if finish:
        shared.finish()
    return shared.was_complete, matrix


@pytest.fixture
def description():
    return secrets.token_hex()


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_a_second_rank_uses_the_first_ones_weights(description, quantization):
    expected = make_backend(NATIVE[0], quantization=quantization).activated_matrix([*WEIGHTS]).project(X)
    loaded = [
        load(description, quantization),
        load(description, quantization),
        load(f"not {description}", quantization),
    ]
    assert [was_packed for was_packed, _ in loaded] == [False, True, False]
    assert all(matrix.project(X).equal(expected) for _, matrix in loaded)


@pytest.mark.parametrize("kind", KINDS)
def test_a_second_rank_of_each_family_gives_the_first_ones_tokens(tiny, description, kind):
    engines = []
    for is_second in (False, True):
        backend = make_backend(NATIVE[0], threads=1)
        shared = backend.share_weights(description, 0)
        engines.append(OfflineEngine(tiny(kind), backend, shapes_only=is_second))
        shared.finish()
    first, second = (engine.generate(([1, 2, 3], {"max_tokens": 2})) for engine in engines)
    assert first == second


def test_a_rank_that_expects_other_matrices_fails(description):
    _, _first = load(description)
    with pytest.raises(RuntimeError, match="expects shared weights of"):
        make_backend(NATIVE[0]).share_weights(description, 0).finish()


@pytest.mark.parametrize("format", ["mxfp4", "fp8"])
def test_a_second_rank_needs_only_the_shapes_of_minifloats(description, format):
    weights = random_minifloats(format, 300, 200, torch.bfloat16, skipped=5)
    first, second = make_backend(NATIVE[0]), make_backend(NATIVE[0])
    shared = first.share_weights(description, WEIGHTS.nbytes)
    expected = first.matrix(weights).project(X)
    shared.finish()
    assert second.share_weights(description, WEIGHTS.nbytes).was_complete
    assert second.matrix(replace(weights, values=weights.values.to("meta"))).project(X).equal(expected)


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


ATTACH = """
import sys, torch
from kvbaton.common.model.adapters import open_adapters
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.settings import EngineSettings
from kvbaton.engine.devices.core_table import UNPINNED, RankCores
from kvbaton.engine.kernels.native.backend import NativeBackend
from kvbaton.engine.kernels.native.graph_runner import CpuGraphRunner
from kvbaton.engine.models.adapter_reader import AdapterReader
from kvbaton.engine.models.checkpoint import Checkpoint
from kvbaton.engine.models.loader import Loader
from kvbaton.engine.sharding import Shard

graph_runner = CpuGraphRunner(sys.argv[1], RankCores.unshared([UNPINNED]), 8)
for model, *lora in (argument.split() for argument in sys.argv[2:]):
    files = ModelFiles.open(model)
    adapters = list(map(AdapterReader, open_adapters(EngineSettings(model=model, lora=lora), files.config)))
    for quantization in ("none", "int8", "int4"):
        backend, checkpoint = NativeBackend(graph_runner, quantization), Checkpoint(files.weights())
        Loader(Shard(files.config), checkpoint, backend, torch.bfloat16, None, True, adapters).decoder(8)
assert "sympy" not in sys.modules
"""


@pytest.mark.slow
def test_using_packed_weights_does_not_import_torchs_compiler(tiny, adapter, tmp_path):
    """That import would double the time that a group takes to restart."""
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
    models = [
        f"{tiny('phi4')} a={adapter(tiny('phi4'))}",
        tiny("granitemoe"),
        f"{tiny('qwen3_5')} a={adapter(tiny('qwen3_5'))}",
        tiny("nemotron_h"),
        tiny("lfm2"),
        write_grouped(tiny("qwen3_next"), tmp_path / "d", gptq, ["in_proj_ba"])[0],
        write_grouped(tiny("phi4"), tmp_path / "a", gptq)[0],
        write_grouped(tiny("qwen3_moe"), tmp_path / "b", gptq, same_order=False)[0],
        write_fp8(tiny(), tmp_path / "c", None)[0],
        write_compressed(
            tiny(intermediate_size=128), tmp_path / "e", "NVFP4", [("FP8", [r"re:.*\.(k|up)_proj"], {})]
        )[0],
    ]
    subprocess.run([sys.executable, "-c", ATTACH, NATIVE[0], *map(str, models)], check=True)
