import json
import os

import pytest

from tests.support.devices import cuda_host, tpu_host
from tests.support.mesh import run
from tests.support.shapes import write_shape


def test_a_plain_host_has_no_problems_and_shows_where_each_rank_would_go(tiny, tmp_path):
    done = run("doctor", tiny(), "--tensor-parallel-size", 3, "--pp", 2, "--root", tmp_path)
    rows = [line.split()[-3:] for line in done.stdout.splitlines() if line[:1].isdigit()]
    heads = [["0-2", "0"], ["3-5", "0-1"], ["6-7", "1"]]
    assert rows == [[layers, *own] for layers in ("0-2", "3-4") for own in heads]
    assert (done.returncode, "No problems found" in done.stdout) == (0, True)


@pytest.mark.slow
def test_it_shows_each_rank_s_whole_experts(tiny, tmp_path):
    done = run("doctor", tiny("minimax_m2"), "--tp", 3, "--enable-expert-parallel", "--root", tmp_path)
    assert [line.split()[-1] for line in done.stdout.splitlines() if line[:1].isdigit()] == [
        "0-2",
        "3-4",
        "5-6",
    ]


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


def test_a_hybrid_s_state_is_counted_and_its_heads_are_those_of_attention(tmp_path):
    flags = [write_shape(tmp_path, "0.8B"), "--root", tmp_path, "--tp", 2, "--pp", 8]
    environment = os.environ | {"KVBATON_KV_BLOCKS": "1000", "KVBATON_MEMORY": str(64 << 30)}
    report = json.loads(run("doctor", *flags, "--json", env=environment).stdout)
    plan, heads = report["plan"], [(rank["heads"], rank["kv_heads"]) for rank in report["plan"]["ranks"]]
    assert heads[:4] == [("", ""), ("", ""), ("0-3", "0"), ("4-7", "1")]  # only layer 3 of the first six
    assert report["model"]["state_bytes"] == 18 * 16 * (128 * 128 + 3 * 3 * 128) * 4
    assert (plan["state_blocks"], plan["most_sequences"]) == (105, 8)
    text = run("doctor", *flags, env=environment).stdout
    assert "19.27 MiB, in 105 KV blocks" in text
    assert (
        "KV for 16,000 tokens, less 1,680 for each sequence's recurrent state, so at most 8 can run" in text
    )


def test_a_pool_too_small_for_one_sequence_is_a_problem(tmp_path):
    environment = os.environ | {"KVBATON_KV_BLOCKS": "200", "KVBATON_MEMORY": str(64 << 30)}
    done = run("doctor", write_shape(tmp_path, "0.8B"), "--root", tmp_path, env=environment)
    assert (done.returncode, "Problem: A KV pool of 200 blocks is too small" in done.stdout) == (1, True)


@pytest.mark.slow
def test_serve_refuses_such_a_pool_too(tiny):
    done = run("serve", tiny("qwen3_5"), "--port", 0, "--grpc-port", 0, "--kv-blocks", 2)
    assert (done.returncode, "A KV pool of 2 blocks is too small" in done.stderr) == (1, True)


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
