"""`kvbaton scale`, `update` and `--autoscale`, on running meshes."""

import json
import os
import shutil
import signal

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from kvbaton import Client, Code, Completion, KvbatonError
from tests.support.faults import start_stream
from tests.support.load import steady_load
from tests.support.mesh import (
    EXACT,
    Mesh,
    Process,
    alive,
    code_of,
    fresh_prompt,
    frozen,
    metric,
    run,
    wait_until,
    weight_files_of,
)
from tests.support.scaling import assert_scales_and_updates, generating_model

FEW_CORES = ["--cores", ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))]


@pytest.mark.slow
def test_scaling_and_an_update_under_load_fail_no_request(tiny):
    with Mesh(tiny(), "--kv-blocks", 512, "--remote-prefill", "always", *FEW_CORES) as mesh:
        assert_scales_and_updates(mesh, tiny(seed=1), run)


@pytest.mark.slow
def test_a_resize_moves_cores_in_place_and_all_groups_use_one_copy_of_the_weights(tiny):
    def threads():
        return [group["ranks"][0]["threads"] for group in mesh.groups()]

    def weight_files():
        return set.union(*(weight_files_of(group["pids"][0]) for group in mesh.groups()))

    with Mesh(tiny(seed=2), "--prefill", 0, "--kv-blocks", 64, *FEW_CORES) as mesh:
        (only,), (cores,) = weight_files(), threads()
        os.kill(mesh.group("decode")["pids"][0], signal.SIGKILL)
        mesh.wait_until_whole(1)
        expected = mesh.client.generate(prompt := fresh_prompt(65), max_tokens=9, **EXACT).choices
        decode = mesh.group("decode")["id"]

        assert run("scale", "--prefill", 1, "--address", mesh.grpc).returncode == 0
        wait_until(lambda: threads() == [1, 1], "the decode group to give up a core")
        again = mesh.client.generate(prompt, max_tokens=9, **EXACT)
        assert (mesh.group("decode")["id"], again.usage.cached_tokens, again.choices) == (
            decode,
            64,
            expected,
        )
        assert weight_files() == {only}

        assert run("scale", "--prefill", 0, "--address", mesh.grpc).returncode == 0
        wait_until(lambda: threads() == [cores], "the decode group to get it back")
        status = mesh.client.status()
        assert [event["kind"] for event in status["events"][-3:]] == ["resize", "drain", "drain"]
        assert status["events"][-3]["message"] == "The prefill pool is resized from 1 to 0."
        assert status["problems"] == []


@pytest.mark.slow
def test_an_update_without_redis_finishes_old_streams_and_the_old_folder_can_be_deleted(tiny, tmp_path):
    old = shutil.copytree(tiny(), tmp_path / "old")
    with Mesh(old, "--prefill", 0, "--kv-blocks", 2048, env={"PATH": ""}) as mesh:
        assert mesh.client.status()["redis"] == "none"
        first, prompt = mesh.group("decode"), fresh_prompt(30)
        mesh.client.update(str(tiny(seed=1)))

        def answer():
            stream, events = start_stream(mesh.client, prompt, max_tokens=2500, **EXACT)
            rest = [(event, "Draining decode group 1" in mesh.output) for event in stream]
            return Completion.of(events + [event for event, _ in rest]).choices[0], rest[0][1] < rest[-1][1]

        with steady_load(answer, 2) as answers:
            wait_until(lambda: mesh.client.scale()["done"], "the update", 120)
        assert not alive(first["pids"][0])
        models = [
            generating_model(prompt, choice, [old, tiny(seed=1)]) for choice, spanned in answers if spanned
        ]
        assert old in models

        shutil.rmtree(old)
        assert mesh.client.generate(prompt, choice=["yes"], logprobs=True).choices[0].text == "yes"
        os.kill(mesh.routers()[0]["pid"], signal.SIGKILL)
        choice = mesh.client.generate(prompt, max_tokens=5, **EXACT).choices[0]
        assert generating_model(prompt, choice, [tiny(seed=1)])


@pytest.mark.slow
def test_updates_that_are_rolled_back_or_superseded_or_that_lose_their_router(tiny, tmp_path):
    damaged = shutil.copytree(tiny(), tmp_path / "damaged")
    os.truncate(damaged / "model.safetensors", 1000)
    with Mesh(tiny(), "--prefill", 0, "--kv-blocks", 64) as mesh:
        before = mesh.group("decode")["id"]
        done = run("update", "damaged", "--address", mesh.grpc, cwd=tmp_path)
        assert (done.returncode, "model.safetensors is damaged" in done.stderr) == (1, True)
        assert (mesh.group("decode")["id"], mesh.client.scale()["model"]) == (before, str(tiny()))

        others = mesh.services()
        mesh.client.update(str(tiny(seed=1)))
        (loading,) = wait_until(lambda: mesh.services() - others, "the new group")
        with frozen(loading):
            mesh.client.update(str(tiny()))
        wait_until(lambda: mesh.client.scale()["done"], "the end of the update")
        starts = mesh.output.count("Starting decode group")
        with frozen(*mesh.fork_servers()):  # this one is superseded before its group has a process
            mesh.client.update(str(tiny(seed=1)))
            wait_until(lambda: mesh.output.count("Starting decode group") > starts, "the start")
            mesh.client.update(str(tiny()))
        assert run("scale", "--prefill", 1, "--address", mesh.grpc).returncode == 0
        assert mesh.output.count("has drained") == 2  # only the old groups: no superseded one served

        with Process("update", tiny(seed=1), "--address", mesh.grpc) as update:
            update.wait_for("Going to")
            os.kill(mesh.routers()[0]["pid"], signal.SIGKILL)
            assert update.process.wait(120) == 0


@pytest.mark.slow
def test_an_invalid_scale_or_update_is_refused_at_once_and_changes_nothing(mesh, tiny, tmp_path):
    client, before = mesh.client, mesh.client.scale()
    assert (
        before.items()
        >= {"prefill": 1, "decode": 1, "model": str(tiny()), "done": True, "problem": ""}.items()
    )
    for sizes in ({"decode": 0}, {"prefill": -1}, {"decode": 1001}, {"prefill": 2**40}):
        assert code_of(client.scale, **sizes) is Code.INVALID_ARGUMENT
    with pytest.raises(KvbatonError, match=r"A rank needs .* before any KV"):
        client.scale(1000, 1000)
    for model in ("", "/no/such/folder", "/" + "x" * 300, "/a\0b", str(tmp_path)):
        assert code_of(client.update, model) is Code.INVALID_ARGUMENT
    with pytest.raises(KvbatonError, match="differs from the served model in config, rope"):
        client.update(str(tiny("mistral")))
    retuned = shutil.copytree(tiny(), tmp_path / "retuned")
    (retuned / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(KvbatonError, match="differs from the served model in chat template"):
        client.update(str(retuned))
    config = json.loads((retuned / "config.json").read_text())
    (retuned / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 999}))
    with pytest.raises(KvbatonError, match="context length"):
        client.update(str(retuned))
    assert client.scale() == before


@pytest.mark.slow
def test_without_a_launcher_the_error_says_how_to_scale(tiny, redis_url):
    with (
        Process("router", tiny(), "--grpc-port", 0, "--redis-url", redis_url) as router,
        Client(address := router.wait_for(r"ready at (\S+)")[1]) as client,
    ):
        assert code_of(client.update, "m") is Code.FAILED_PRECONDITION
        assert "kubectl scale" in run("scale", "--decode", 2, "--address", address).stderr


@pytest.mark.slow
@pytest.mark.parametrize("part", ["config", "chat template"])
def test_a_group_of_another_model_turns_unready_so_that_a_rollout_stops(tiny, tmp_path, part):
    model = shutil.copytree(tiny("mistral") if part == "config" else tiny(), tmp_path / "model")
    (model / "chat_template.jinja").write_text("{{ messages }}")
    with Process("decode", model, "--grpc-port", 0, "--kv-blocks", 64) as group:
        address = group.wait_for(r"ready at (\S+)")[1]
        with grpc.insecure_channel(address) as channel:

            def ready():
                return HealthStub(channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING

            assert ready()
            with Process("router", tiny(), "--grpc-port", 0, "--decode-addresses", address) as router:
                router.wait_for(f"differs from the router's model in .*{part}")
                wait_until(lambda: not ready(), "the group to turn unready")


@pytest.mark.slow
def test_the_autoscaler_follows_a_load_that_shifts_from_long_prompts_to_long_outputs(tiny):
    flags = ["--autoscale", "--max-prefill", 2, "--max-decode", 2, "--scaling-window", 0.5]
    flags += ["--ttft-target", 0.02, "--tpot-target", 1, "--remote-prefill", "always", "--kv-blocks", 512]
    with Mesh(tiny(), *flags, "--max-sequences", 8, *FEW_CORES) as mesh:
        sizes = [(1, 1)]

        def reaches(desired, prompt_tokens, tokens):
            def has_reached():
                rollout = mesh.client.scale()
                if (now := (rollout["prefill"], rollout["decode"])) != sizes[-1]:
                    sizes.append(now)
                return rollout["done"] and now == desired

            def request():
                return mesh.client.generate(fresh_prompt(prompt_tokens), max_tokens=tokens, ignore_eos=True)

            with steady_load(request, 8):
                wait_until(has_reached, f"pools of {desired}", 120)
                router = mesh.routers()[0]["metrics_address"]
                return metric(router, "kvbaton_wanted_groups", role="prefill" if tokens < 9 else "decode")

        assert reaches((2, 1), 1500, 2) >= 2
        assert reaches((1, 2), 4, 900) >= 2
        assert sizes in ([(1, 1), (2, 1), between, (1, 2)] for between in [(2, 2), (1, 1)])
        assert code_of(mesh.client.scale, decode=1) is Code.FAILED_PRECONDITION
