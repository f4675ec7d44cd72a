import json

import pytest

from tests.support.devices import cuda_host, tpu_host
from tests.support.mesh import run


def test_a_plain_host_has_no_problems_and_shows_where_each_rank_would_go(tiny, tmp_path):
    done = run("doctor", tiny(), "--tensor-parallel-size", 3, "--pp", 2, "--root", tmp_path)
    rows = [line.split()[-3:] for line in done.stdout.splitlines() if line[:1].isdigit()]
    heads = [["0-2", "0"], ["3-5", "0-1"], ["6-7", "1"]]
    assert rows == [[layers, *own] for layers in ("0-2", "3-4") for own in heads]
    assert (done.returncode, "No problems found" in done.stdout) == (0, True)


def test_a_fit_is_not_claimed_for_devices_of_unknown_memory(tiny, tmp_path):
    report = json.loads(run("doctor", tiny(), "--json", "--root", cuda_host(tmp_path, 1)).stdout)
    plan, model = (
        report["plan"],
        json.loads(run("doctor", tiny(), "--json", "--device", "cpu").stdout)["model"],
    )
    on_gpu = report["model"]["weight_bytes"]
    assert (list(on_gpu), on_gpu["none"]) == (["none", "int8", "int4"], model["weight_bytes"]["none"])
    assert model["weight_bytes"]["none"] == 4 * model["parameters"] > 6 * model["weight_bytes"]["int4"]
    assert model["kv_bytes_per_token"] == {"auto": 640, "fp8": 160}
    assert ("No local file gives their memory" in plan["summary"], plan["kv_tokens"]) == (True, None)


def test_missing_device_nodes_are_a_problem(tmp_path):
    done = run("doctor", "--json", "--root", tpu_host(tmp_path, "v5p", 4, nodes=0))
    report = json.loads(done.stdout)
    assert (done.returncode, report["device"], report["count"], len(report["problems"])) == (1, "xla", 0, 1)
    assert "usable: 0" in run("doctor", "--root", tmp_path).stdout


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--pp", 6], "more stages than this model's 5 layers"),
        (["--device", "cuda"], "needs 1 GPU, but this host has 0 GPUs"),
        (["--ray-address", "127.0.0.1:1"], "No Ray cluster answers at 127.0.0.1:1"),
    ],
)
def test_what_does_not_fit_is_a_problem(tiny, tmp_path, flags, problem):
    done = run("doctor", tiny(), "--json", "--root", tmp_path, *flags)
    assert done.returncode == 1
    assert problem in json.loads(done.stdout)["problems"][0]


def test_xla_s_cpu_device_has_float16_and_no_quantization(tiny, tmp_path):
    done = run("doctor", tiny(), "--json", "--root", tmp_path, "--device", "xla", "--dtype", "float16")
    assert list(json.loads(done.stdout)["model"]["weight_bytes"]) == ["none"]
    assert "no float16" not in done.stdout


@pytest.mark.parametrize("generation", ["v3", "tpu7x"])
def test_a_tpu_that_cannot_start_is_one_problem(tiny, tmp_path, generation):
    report = json.loads(run("doctor", tiny(), "--json", "--root", tpu_host(tmp_path, generation, 4)).stdout)
    (problem,) = report["problems"]
    assert f"TPU {generation} is not supported" in problem
    on_cpus = run("doctor", tiny(), "--json", "--root", tmp_path, "--device", "cpu")
    assert (on_cpus.returncode, problem in json.loads(on_cpus.stdout)["notes"]) == (0, True)
