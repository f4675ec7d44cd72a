"""Groups on a real GPU, beside each other and beside groups on the CPU. One GPU is enough."""

import os
import signal
from contextlib import ExitStack

import pytest

import kvbaton
from tests.support.faults import busy_group, start_stream
from tests.support.mesh import EXACT, Mesh, MeshStatus, Process, fresh_prompt, metric, wait_until
from tests.support.tiny import assert_parity

pytestmark = pytest.mark.slow
SMALL = ["--max-batch-tokens", 64, "--kv-blocks", 128, "--max-sequences", 8]
SMALL += ["--liveness-timeout", 60]  # tests compile side by side


@pytest.mark.parametrize("transport", ["auto", "tcp", "grpc"])
@pytest.mark.parametrize(("on_gpu", "on_cpu"), [("prefill", "decode"), ("decode", "prefill")])
def test_kv_moves_between_a_gpu_and_cpus_with_another_layout(tiny, on_gpu, on_cpu, transport):
    flags = [f"--{on_gpu}-device", "cuda", f"--{on_cpu}-device", "cpu", f"--{on_cpu}-tp", 2]
    flags += ["--remote-prefill", "always", "--kv-transport", transport]
    with Mesh(tiny("qwen2"), *flags, *SMALL) as mesh:
        assert mesh.group(on_gpu)["kernels"] == "triton"
        for prompt in map(fresh_prompt, (3, 200)):
            assert_parity(mesh.model, prompt, mesh.client.generate(prompt, max_tokens=20, **EXACT).choices[0])
        assert mesh.computed("decode") == 2 * 19
        mesh.assert_clean()


def test_one_command_serves_on_the_gpu_with_a_schema_and_a_draft_model(tiny):
    draft = tiny("qwen3", num_hidden_layers=1)
    with Mesh(tiny("qwen3"), "--device", "auto", "--draft-model", draft, *SMALL) as mesh:
        assert {group["device"] for group in mesh.groups()} == {"cuda"}
        prompt, options = fresh_prompt(90), EXACT | {"max_tokens": 60, "logit_bias": {97: 100}}
        assert_parity(mesh.model, prompt, mesh.client.generate(prompt, **options).choices[0], greedy=False)
        done = mesh.client.generate(prompt, json_schema={"type": "boolean"}, max_tokens=30, n=3)
        assert {choice.text.strip() for choice in done.choices} <= {"true", "false"}
        mesh.assert_clean()


def test_an_evicted_prefix_comes_back_from_the_disk(tiny, tmp_path):
    with Mesh(tiny(), "--device", "cuda", "--prefill", 0, "--kv-disk", tmp_path, *SMALL) as mesh:
        for count, prompt in enumerate(prompts := [fresh_prompt(1500), fresh_prompt(2000)], 1):
            mesh.client.generate(prompt, max_tokens=1)
            wait_until(lambda count=count: len([*tmp_path.glob("*/*")]) > 93 * count, "the files")
        assert_parity(
            mesh.model, prompts[0], mesh.client.generate(prompts[0], **EXACT, max_tokens=9).choices[0]
        )
        assert mesh.group("decode")["disk_hit_tokens"] > 1400


def test_a_stream_outlives_its_gpu_group(tiny, redis_url):
    mesh, prompt = MeshStatus(), fresh_prompt(150)
    with ExitStack() as stack:
        flags = [tiny(), "--redis-url", redis_url, "--grpc-port", 0]
        router = stack.enter_context(Process("router", *flags, "--remote-prefill", "always"))
        for role in ("prefill", "decode", "decode"):
            stack.enter_context(Process(role, *flags, "--device", "cuda", *SMALL))
        mesh.client = stack.enter_context(kvbaton.Client(router.wait_for(r"ready at (\S+)")[1]))
        wait_until(lambda: len(mesh.groups()) == 3, "the groups", 200)
        stream, events = start_stream(mesh.client, prompt, max_tokens=1500, **EXACT)
        os.kill(busy_group(mesh, "decode")["pids"][0], signal.SIGKILL)
        (choice,) = kvbaton.Completion.of([*events, *stream]).choices
        assert len(choice.token_ids) == 1500
        assert_parity(tiny(), prompt, choice, greedy=False)
        assert metric(mesh.client.status()["routers"][0]["metrics_address"], "kvbaton_recoveries_total")
