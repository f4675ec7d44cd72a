"""The communicator for NCCL and HCCL, over gloo."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow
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
