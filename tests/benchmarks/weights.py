"""Measures what shared weights save: `python -m tests.benchmarks.weights MODEL`. It is not a test."""

import os
import signal
import sys
import time
from statistics import median

import psutil

from kvbaton.bench.client import random_prompt
from kvbaton.launch.supervisor import STABLE_SECONDS
from tests.benchmarks.faults import report
from tests.support.mesh import Mesh, wait_until

SMALL = ["--quantization", "int8", "--kv-blocks", 128, "--max-model-len", 1024]


def pss_mb(mesh):
    """Of all its processes, after a few requests."""
    for _ in range(3):
        mesh.client.generate(random_prompt(256), max_tokens=8)
    pids = [mesh.process.pid, *mesh.descendants()]
    return sum(psutil.Process(pid).memory_full_info().pss for pid in pids) / 1e6


def restart_seconds(mesh):
    """From killing the decode group until the router reports its successor as ready."""
    time.sleep(STABLE_SECONDS)  # so that the restart is not backed off
    killed, started = mesh.group("decode"), time.perf_counter()
    os.kill(killed["pids"][0], signal.SIGKILL)
    wait_until(
        lambda: any(g["id"] != killed["id"] and g["state"] == "ready" for g in mesh.groups("decode")),
        "a new decode group",
    )
    return time.perf_counter() - started


def main(model):
    with Mesh(model, *SMALL, "--prefill", 0) as mesh:
        one = pss_mb(mesh)
    with Mesh(model, *SMALL) as mesh:
        two = pss_mb(mesh)
        report("PSS", one_group_mb=one, two_groups_mb=two, ratio=two / one)
        report("restart", seconds=median(restart_seconds(mesh) for _ in range(3)))


if __name__ == "__main__":
    main(sys.argv[1])
