"""The commands, as people run them."""

import json
import os
import shutil
import signal
import socket
import tempfile
from pathlib import Path

import pytest

import kvbaton
from kvbaton import KvbatonError
from kvbaton.launch.data_folder import responses_folder
from kvbaton.launch.private_folder import private_folder
from tests.support.mesh import EXACT, Mesh, Process, alive, free_port, fresh_prompt, http, run, wait_until
from tests.support.tiny import REAL_MODEL, assert_parity


def test_status_and_chat(mesh):
    table = run("status", "--address", mesh.grpc).stdout
    assert all(group["id"] in table for group in mesh.groups())
    assert json.loads(run("status", "--json", env=os.environ | {"KVBATON_ADDRESS": mesh.grpc}).stdout)[
        "ready"
    ]

    turns, options = [{"role": "user", "content": "one"}], {"temperature": 0, "max_tokens": 5}
    first = mesh.client.generate(turns, **options).text
    turns += [{"role": "assistant", "content": first}, {"role": "user", "content": "two"}]
    second = mesh.client.generate(turns, **options).text
    chat = run(
        "chat",
        "--address",
        mesh.grpc,
        "--temperature",
        0,
        "--max-tokens",
        5,
        input=b"one\ntwo\n/new\none\n",
        text=False,
    )
    assert chat.stdout.decode() == f"{first}\n{second}\n{first}\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--block-size", 20], "--block-size (KVBATON_BLOCK_SIZE): must be a multiple of 16"),
        (["--decode", 0], "--decode (KVBATON_DECODE)"),
        (["--prefill-max-batch-tokens", 20000], "--prefill-max-batch-tokens (KVBATON_PREFILL_MAX"),
        (["--host", "0.0.0.0"], "Set --api-key, or pass --insecure"),
        (["--api-key", "two words"], "--api-key (KVBATON_API_KEY): must have"),
        (["--key-name", "a"], "--key-name (KVBATON_KEY_NAME): has 1 values for 0 API keys"),
        (["--tls-cert", "/no/file", "--tls-key", "/no/file"], "cannot be used"),
        (["--decode-pp", 6], "PP=6 is more stages than this model's 5 layers"),
        (["--tp", 9], "TP=9 is more ranks than this model's 8 heads"),
        (["--max-model-len", 9000], "more than this model's 8192"),
        (["--memory", "100MB"], "before any KV"),
        (["--cores", "9999"], "not among this process's cores"),
        (["--redis-url", "redis://127.0.0.1:1"], "Check --redis-url"),
    ],
)
def test_serve_says_in_one_line_why_it_cannot_start(tiny, arguments, message):
    done = run("serve", tiny(), "--port", 0, "--grpc-port", 0, *arguments)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert message in done.stderr


def test_a_taken_port_is_named(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = run("serve", tiny(), "--port", 0, "--grpc-port", taken.getsockname()[1])
    assert "Address already in use. Change --grpc-port" in done.stderr


@pytest.mark.slow
def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(tmp_path):
    done = run(
        "serve",
        "distilbert/distilgpt2",
        "--model-impl=native",
        "--port",
        0,
        "--grpc-port",
        0,
        env=os.environ | {"HF_HUB_CACHE": str(tmp_path)},
    )
    assert "model_type gpt2 is not supported" in done.stderr
    assert list(tmp_path.rglob("config.json"))
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.slow
def test_a_worker_that_cannot_load_stops_the_mesh_with_its_reason(tiny, tmp_path):
    weights = shutil.copytree(tiny(), tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    done = run("serve", weights.parent, "--port", 0, "--grpc-port", 0)
    assert done.returncode == 1
    assert "model.safetensors is damaged" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_nothing_behind(tiny, signum):
    shared_memory = set(os.listdir("/dev/shm"))
    with Mesh(tiny(), "--drain-timeout", 0.1) as mesh:
        assert mesh.client.generate("a", choice=["yes"]).text == "yes"  # starts the sandboxes
        next(
            stream := iter(
                mesh.openai.completions.create(
                    model="tiny",
                    prompt=fresh_prompt(50),
                    max_tokens=8000,
                    stream=True,
                    extra_body={"ignore_eos": True},
                )
            )
        )
        children, services = mesh.descendants(), mesh.services()
        folder = Path(mesh.redis_url.removeprefix("unix://")).parent
        assert (len(services), folder.stat().st_mode & 0o777) == (6, 0o700)
        os.killpg(mesh.process.pid, signum)
        status = mesh.process.wait(20)
        del stream
        if signum == signal.SIGKILL:
            wait_until(lambda: not folder.exists(), "the private folder to be removed", 10)
        else:
            assert (status, any(map(alive, services)), folder.exists()) == (0, False, False)
        wait_until(lambda: not any(map(alive, children)), "the children to die", 10)
    assert set(os.listdir("/dev/shm")) <= shared_memory


@pytest.mark.slow
def test_stored_responses_outlive_a_kill_and_a_restart(tiny, tmp_path):
    flags, state = ["--prefill", 0, "--kv-blocks", 64, "--port", port := free_port()], tmp_path / "state"
    env, request = {"XDG_STATE_HOME": str(state)}, {"model": "tiny", "input": "Hi", "max_output_tokens": 16}
    with Mesh(tiny(), *flags, env=env) as mesh:
        first = mesh.openai.responses.create(**request)
        mesh.openai.responses.create(**request | {"input": "not to be kept", "store": False})
        other = run("serve", tiny(), "--port", 0, "--grpc-port", 0, "--data-dir", state / f"kvbaton/{port}")
        assert (other.returncode, "a --data-dir of its own" in other.stderr) == (1, True)
        children = mesh.descendants()
        mesh.process.kill()
        wait_until(lambda: not any(map(alive, children)), "the children to die", 10)
    with Mesh(tiny(), *flags, env=env) as mesh:
        second = mesh.openai.responses.create(**request, previous_response_id=first.id)
    with Mesh(tiny(), *flags, env=env) as mesh:
        assert [mesh.openai.responses.retrieve(each.id) for each in (first, second)] == [first, second]
    kept = list((state / "kvbaton").rglob("*"))
    assert [path for path in kept if path.stat().st_mode & 0o077] == []
    assert not any(b"not to be kept" in path.read_bytes() for path in kept if path.is_file())


def test_a_data_folder_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(KvbatonError, match=r"Not a directory\. Give another --data-dir"):
        responses_folder(tmp_path / "file/data").__enter__()


def test_a_private_folder_that_nobody_holds_is_removed_by_the_next():
    with private_folder() as held:
        abandoned, unrelated = (
            Path(tempfile.mkdtemp(prefix="kvbaton-", dir=Path(held).parent)) for _ in "ab"
        )
        (abandoned / "owner.lock").touch()
        with private_folder():
            assert [os.path.exists(each) for each in (held, abandoned, unrelated)] == [True, False, True]
    unrelated.rmdir()


@pytest.mark.slow
def test_without_redis_it_serves_and_says_what_is_lost(tiny, tmp_path):
    with Mesh(tiny(), env={"PATH": str(tmp_path), "KVBATON_KV_BLOCKS": "33"}) as mesh:
        assert "not installed, so ended requests cannot be looked up" in mesh.output
        assert_parity(
            mesh.model,
            prompt := fresh_prompt(40),
            mesh.client.generate(prompt, max_tokens=5, **EXACT).choices[0],
        )
        assert (mesh.client.status()["redis"], mesh.group("decode")["kv_blocks_total"]) == ("none", 33)
        assert mesh.received()


@pytest.mark.slow
def test_standalone_services_find_each_other_through_redis_in_any_order(tiny, redis_url):
    ready, redis_flags = r"ready at (\S+)", ["--redis-url", redis_url]
    with Process("gateway", "--port", 0, *redis_flags) as gateway:
        health = f"http://{gateway.wait_for(ready)[1]}/health"
        assert http(health)[0] == 503
        with (
            Process("router", tiny(), "--grpc-port", 0, *redis_flags) as router,
            kvbaton.Client(router.wait_for(ready)[1]) as client,
        ):

            def received_after_a_request():
                assert_parity(
                    tiny(),
                    prompt := fresh_prompt(40),
                    client.generate(prompt, max_tokens=5, **EXACT).choices[0],
                )
                return client.status()["groups"][-1]["kv_bytes_received"]

            def wait_for_groups(count):
                wait_until(lambda: len(client.status()["groups"]) == count, f"{count} groups", 60)

            assert http(health)[0] == 503
            with Process("decode", tiny(), *redis_flags):
                wait_until(lambda: http(health)[0] == 200, "health", 60)
                with Process("prefill", tiny(seed=1), *redis_flags):
                    wait_for_groups(2)
                    assert received_after_a_request() == 0
                    assert "weights are not the router's" in client.status()["groups"][0]["problem"]
                    assert "different weights" in " ".join(client.status()["problems"])
                with Process("prefill", tiny(), *redis_flags):
                    wait_until(received_after_a_request, "a hand-off", 60)
            wait_for_groups(0)
            assert http(health)[0] == 503


@pytest.mark.slow
def test_the_real_model_streams_a_sensible_answer():
    with Mesh(REAL_MODEL) as mesh:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        stream = mesh.openai.chat.completions.create(
            model="tiny", messages=question, temperature=0, stream=True
        )
        chunks = [chunk.choices[0] for chunk in stream]
        assert "Paris" in "".join(chunk.delta.content for chunk in chunks)
        assert chunks[-1].finish_reason == "stop"
        assert all(group["kernels"].startswith("native") for group in mesh.groups())
        assert mesh.received(transport="shared_memory")
