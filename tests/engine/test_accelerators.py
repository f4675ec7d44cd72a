"""Checks of the CUDA and Ascend code that need no such device. test_kernels.py has the kernels' contract."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from kvbaton.engine.kernels.interface import StepLimits
from tests.benchmarks import gpu
from tests.support.backends import OfflineEngine, make_backend
from tests.support.mesh import fresh_prompt
from tests.support.tiny import assert_parity

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def test_the_triton_kernels_compile_for_ampere_and_hopper(tmp_path):
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.engine.compile_kernels"]
    done = subprocess.run(command, env=variables, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    kernels = ["rms_norm", "activation", "rotate_and_store", "attend", "merge"]
    assert set(done.stdout.splitlines()) == {f"{k}_kernel sm_{sm}" for k in kernels for sm in (80, 90)}


def test_warm_up_captures_every_graph_that_decoding_needs(tiny):
    backend = make_backend("triton", limits=StepLimits(rows=16, samples=4, sequences=4, max_model_len=64))
    engine = OfflineEngine(model := tiny(num_hidden_layers=2), backend, batch_tokens=16)
    engine.runner.warm_up(16, lambda *_: None)
    backend.device.capture_graph = None
    requests = [(fresh_prompt(4), {"max_tokens": tokens, "temperature": 0}) for tokens in (2, 3, 4)]
    for (prompt, _), generated in zip(requests, engine.generate(*requests), strict=True):
        assert_parity(model, prompt, generated)


def test_the_gpu_benchmark_passes_at_a_tiny_shape(capsys):
    gpu.measure(gpu.TINY)
    assert "single reads, GB/s" in capsys.readouterr().out


RANK_SCRIPT = """
import sys, torch
from kvbaton.engine.kernels.communicators import DeviceCommunicator, dist
rank = int(sys.argv[2])
communicator = DeviceCommunicator("gloo", torch.device("cpu"), dist.FileStore(sys.argv[1], 2), rank, 2)
print(communicator.add_to(torch.ones(1, 2), torch.full((1, 2), 10.0**rank)).tolist(), end=" ")
print(communicator.gather(torch.full((1, 2 - rank), float(rank)), (2, 1)).tolist())
dist.destroy_process_group()
"""


def test_the_device_communicator_sums_and_gathers_uneven_parts(tmp_path):
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    commands = [[sys.executable, "-c", RANK_SCRIPT, tmp_path / "store", str(rank)] for rank in range(2)]
    ranks = [subprocess.Popen(c, env=variables, stdout=subprocess.PIPE, text=True) for c in commands]
    try:
        assert {rank.communicate(timeout=100)[0].splitlines()[-1] for rank in ranks} == {
            "[[12.0, 12.0]] [[0.0, 0.0, 1.0]]"
        }
    finally:
        for rank in ranks:
            rank.kill()
