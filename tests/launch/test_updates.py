"""One name is one model: `serve` pins its files, and `update` changes the weights or says that it has not."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvbaton import Completion
from tests.support.faults import start_stream
from tests.support.hub import mock_hub
from tests.support.mesh import EXACT, Mesh, alive, fresh_prompt, frozen, http, run, wait_until
from tests.support.scaling import generating_model

pytestmark = pytest.mark.slow
ONE_GROUP = ["--prefill", 0, "--kv-blocks", 512]
CHAT = [{"role": "user", "content": "Hi"}]


def model_of(mesh, models):
    choice = mesh.client.generate(prompt := fresh_prompt(20), max_tokens=5, **EXACT).choices[0]
    return generating_model(prompt, choice, models)


def replace_weights(folder, model):
    """As safetensors saves: by renaming a new file."""
    os.replace(shutil.copy(model / "model.safetensors", folder.parent), folder / "model.safetensors")


def update(mesh, *arguments):
    done = run("update", *arguments, "--address", mesh.grpc)
    return done.returncode, done.stdout + done.stderr


def test_restarted_services_serve_the_files_that_serve_started_with(tiny, adapter, tmp_path):
    model, lora = shutil.copytree(tiny(), tmp_path / "model"), adapter(tiny())
    (template := tmp_path / "own.jinja").write_text("{{ messages[0].content }}!")
    flags = ["--decode", 2, "--lora", f"sql={lora}", "--chat-template", template]
    with Mesh(model, *ONE_GROUP, *flags) as mesh:

        def answers():
            def ask(name):
                return tuple(
                    mesh.client.generate(CHAT, model=name, max_tokens=30, **EXACT).choices[0].logprobs
                )

            with ThreadPoolExecutor(8) as pool:
                return set(pool.map(ask, ["sql", "tiny"] * 12))

        before, pids = answers(), [mesh.groups()[0]["pids"][0], mesh.routers()[0]["pid"]]
        shutil.copytree(adapter(tiny(), seed=1), lora, dirs_exist_ok=True)
        replace_weights(model, tiny(seed=1))
        template.write_text("another")
        for name in ("tokenizer.json", "config.json"):
            (model / name).unlink()
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not any(map(alive, pids)), "their ends")
        mesh.wait_until_whole(2)
        assert (len(before), answers(), mesh.client.status()["problems"]) == (2, before, [])
        assert all(group["prompt_seconds"] for group in mesh.groups())

        shutil.copytree(tiny(), model, dirs_exist_ok=True)
        assert "Nothing has changed" not in update(mesh, model)[1]  # it has read the adapter again
        assert (len(after := answers()), len(after & before)) == (2, 1)


def test_a_group_does_not_restart_on_weights_that_were_overwritten_in_place(tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    with Mesh(model, *ONE_GROUP) as mesh:
        shutil.copy(tiny(seed=1) / "model.safetensors", model)
        os.kill(mesh.group("decode")["pids"][0], signal.SIGKILL)
        mesh.wait_for("weights have been overwritten. Put the old ones back, or serve the new ones")
        assert http(f"http://{mesh.http}/health")[0] == 503
        assert update(mesh, model)[0] == 0
        assert model_of(mesh, [tiny(), tiny(seed=1)]) == tiny(seed=1)

        group = mesh.group("decode")["id"]
        assert ("Nothing has changed" in update(mesh, model)[1], mesh.group("decode")["id"]) == (True, group)
        assert "Nothing has changed" in update(mesh, tiny(seed=1))[1]


def test_an_update_asks_the_hub_and_prints_the_commit(tiny, tmp_path):
    a, b = "a" * 40, "b" * 40
    commits, refs = {a: tiny(), b: tiny(seed=1)}, {"main": a, "old": a}
    with mock_hub("owner/model", commits, refs) as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path)}
        with Mesh("owner/model", *ONE_GROUP, env=env) as mesh:
            assert f"at commit {a}" in mesh.output
            refs["main"] = b
            for flags, commit, changes in [
                ([], b, True),
                ([], b, False),
                (["--revision", "old"], a, True),
                ([], b, True),
            ]:
                status, output = update(mesh, "owner/model", *flags)
                assert (status, f"at commit {commit}" in output, "Nothing has changed" in output) == (
                    0,
                    True,
                    not changes,
                )
                assert model_of(mesh, commits.values()) == commits[commit]
            commits["c" * 40], refs["main"] = tiny("mistral"), "c" * 40
            assert "differs from the served model" in update(mesh, "owner/model")[1]
            assert (tmp_path / "models--owner--model/refs/main").read_text() == b  # for the next `serve`
            hub.is_away = True
            status, output = update(mesh, "owner/model")
            assert (status, "Could not download owner/model" in output) == (1, True)


def test_an_update_asks_the_hub_for_the_adapters_too(tiny, adapter, tmp_path):
    commits, refs = (
        {name * 40: adapter(tiny(), seed=seed) for seed, name in enumerate("ab")},
        {"main": "a" * 40},
    )
    with mock_hub("owner/sql", commits, refs) as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path)}
        with Mesh(tiny(), *ONE_GROUP, "--lora", "sql=owner/sql", env=env) as mesh:
            before, refs["main"] = mesh.group("decode")["adapters"], "b" * 40
            assert "Nothing has changed" not in update(mesh, tiny())[1]
            assert mesh.group("decode")["adapters"] != before


def test_a_stream_outlives_the_last_old_group_and_its_router_during_an_update(tiny, tmp_path):
    model, prompt = shutil.copytree(tiny(), tmp_path / "model"), fresh_prompt(30)
    with Mesh(model, *ONE_GROUP, "--liveness-timeout", 60) as mesh:
        options, old = EXACT | {"max_tokens": 3000}, mesh.group("decode")
        expected = mesh.client.generate(prompt, **options).choices
        stream, events = start_stream(mesh.client, prompt, **options)
        with frozen(*old["pids"]):
            replace_weights(model, tiny(seed=1))
            mesh.client.update(str(model))
            wait_until(lambda: any("only finishes" in g["problem"] for g in mesh.groups()), "standby", 60)
            assert "different weights" in " ".join(mesh.client.status()["problems"])
            assert model_of(mesh, [tiny(), tiny(seed=1)]) == tiny(seed=1)
            for pid in (old["pids"][0], mesh.routers()[0]["pid"]):
                os.kill(pid, signal.SIGKILL)
        assert Completion.of([*events, *stream]).choices == expected
        wait_until(lambda: mesh.client.scale()["done"], "the update", 60)
        wait_until(lambda: not mesh.client.status()["problems"], "the mix to end")
        assert mesh.group("decode")["fingerprint"]["weights"] != old["fingerprint"]["weights"]
