import json
import socket
import subprocess
import sys

import pytest
import torch

from kvbaton.common.model.files import ModelFiles
from kvbaton.common.settings import WorkerSettings
from kvbaton.engine.devices.detect import detect
from kvbaton.engine.kernels.native.cache import NativeKvCache
from kvbaton.engine.kernels.runtimes import CpuRuntime
from kvbaton.selftest import checks, groups, kernels
from kvbaton.selftest.random_model import write_tiny_model
from kvbaton.selftest.report import Report
from kvbaton.selftest.speed import Workload
from tests.support.backends import make_backend
from tests.support.mesh import run

GROUP_CHECKS = ["a whole model", "hand-off", "failover"]
SPEED_CHECKS = ["model for timing", "prefill", "decode", "KV transfer"]
WITH_ONLY_THE_ENGINES_IMPORTS = """
import sys
sys.modules.update(dict.fromkeys(["redis", "ray", "fastapi", "uvicorn", "transformers", "llguidance"]))
from kvbaton.cli.main import main
main()
"""


def run_checks(folder, runtime, timing=False):
    write_tiny_model(folder)
    files, report = ModelFiles.open(str(folder)), Report(detect(), print)
    settings = WorkerSettings.without_env(model=str(folder), device="cpu", **groups.SETTINGS)
    checks.check_kernels(report, runtime, "cpu")
    checks.check_groups(report, runtime, files, settings, checks.reference_tokens(files, settings))
    if timing:
        checks.check_speed(report, runtime, Workload("tiny", 16, 1), 1)
    return report


@pytest.mark.slow
def test_it_passes_on_the_cpu_and_writes_a_report(tmp_path):
    command = [sys.executable, "-c", WITH_ONLY_THE_ENGINES_IMPORTS, "selftest", "--device", "cpu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(text := (tmp_path / "kvbaton-selftest.json").read_text())
    names = ["collectives", "device", *kernels.KERNELS, *GROUP_CHECKS, *SPEED_CHECKS]
    assert [(each["check"], each["status"]) for each in report["results"]] == [(n, "passed") for n in names]
    assert (report["version"], report["packages"]["torch"]) == (1, torch.__version__)
    assert f'"{socket.gethostname()}"' not in text


@pytest.mark.slow
def test_it_passes_on_the_triton_kernels(tmp_path):
    class TritonRuntime(CpuRuntime):
        def backend(self, limits):
            return make_backend("triton", limits=limits)

    assert not run_checks(tmp_path, TritonRuntime(WorkerSettings(model="")), timing=True).failed


def test_a_broken_kernel_fails_its_own_line_and_those_that_use_it(tmp_path, monkeypatch):
    write = NativeKvCache.write
    monkeypatch.setattr(NativeKvCache, "write", lambda self, slots, *rest: write(self, slots // 2, *rest))
    report = run_checks(tmp_path, CpuRuntime(WorkerSettings(model="")))
    assert [result.check for result in report.failed] == ["KV copies", "hand-off"]


@pytest.mark.slow
def test_a_failure_is_printed_and_gives_exit_status_1(tmp_path):
    broken = "from kvbaton.engine.kernels.native.matrix import PackedMatrix\nPackedMatrix.lookup = None\n"
    arguments = ["selftest", "--device", "cpu", "--no-timing", "--report", tmp_path / "report"]
    command = [sys.executable, "-c", broken + WITH_ONLY_THE_ENGINES_IMPORTS, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
    assert done.returncode == 1
    assert "Failed: collectives, embedding lookup, a whole model." in done.stdout
    assert "Traceback" in (tmp_path / "report").read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--device", "npu"], "this host has 0"), (["--report", "/nowhere/report"], "Name another file")],
)
def test_what_cannot_start_is_refused_in_one_line(tmp_path, flags, cause):
    done = run("selftest", *flags, cwd=tmp_path)
    assert (done.returncode, cause in done.stderr, done.stderr.count("\n")) == (1, True, 1)
    assert not list(tmp_path.iterdir())
