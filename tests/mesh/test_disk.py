"""The disk tier under real groups and ranks. tests/simulation/test_disk.py has its logic."""

import fcntl
import os
import signal

import pytest

from kvbaton import Completion
from kvbaton.engine.kv.disk_files import SUBFOLDER
from tests.support.faults import start_stream
from tests.support.in_process import InProcessMesh
from tests.support.mesh import EXACT, Mesh, alive, fresh_prompt, frozen, run, wait_until
from tests.support.tiny import assert_parity

pytestmark = pytest.mark.slow
FLAGS = ["--kv-blocks", 64, "--remote-prefill", "always"]


def wait_for_files(folder, count):
    def found():
        files = [path for path in (folder / SUBFOLDER).iterdir() if len(path.name) == 40]
        return len(files) >= count and files

    return wait_until(found, f"{count} files")


def restart_groups(mesh):
    for pid in (pids := [group["pids"][0] for group in mesh.groups()]):
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not any(map(alive, pids)), "the groups to die")
    mesh.wait_until_whole(2)


def test_ranks_load_after_a_restart_and_recompute_after_damage(tiny, tmp_path):
    def cached_tokens():
        done = mesh.client.generate(prompt, max_tokens=8, **EXACT)
        assert done.choices == computed.choices
        mesh.assert_clean()
        return done.usage.cached_tokens

    with Mesh(tiny(), *FLAGS, "--kv-disk", tmp_path, "--prefill-tp", 2) as mesh:
        computed = mesh.client.generate(prompt := fresh_prompt(200), max_tokens=8, **EXACT)
        files = wait_for_files(tmp_path, 3 * 12)
        restart_groups(mesh)
        assert (cached_tokens(), mesh.group("prefill")["disk_hit_tokens"]) == (192, 192)
        assert "192 on disk" in run("status", "--address", mesh.grpc).stdout
        restart_groups(mesh)
        for path in files:
            data = bytearray(path.read_bytes())
            data[-1] ^= 1
            path.write_bytes(data)
        assert (cached_tokens(), mesh.total("prefill", "kvbaton_disk_faults_total", fault="corrupt")) == (
            0,
            1,
        )


def test_a_long_prompt_of_a_windowed_model_outlives_a_restart_in_a_pool_of_half_its_length(tiny, tmp_path):
    """Only the last layer sees the whole prompt, so the first pipeline stage has nothing of that part."""
    model, prompt = tiny("gemma3", sliding_window_pattern=5), fresh_prompt(1000)
    flags = ["--kv-blocks", 32, "--max-batch-tokens", 32, "--remote-prefill", "always", "--prefill-pp", 2]
    with Mesh(model, *flags, "--kv-disk", tmp_path) as mesh:
        computed = mesh.client.generate(prompt, max_tokens=8, **EXACT)
        assert_parity(model, prompt, computed.choices[0])
        assert mesh.received() == 2 * 2 * 16 * 4 * (1000 + 4 * (1000 - 960))
        wait_for_files(tmp_path, 62 + 3 * 2)  # three ranks have windowed layers
        restart_groups(mesh)
        loaded = mesh.client.generate(prompt, max_tokens=8, **EXACT)
        assert (loaded.usage.cached_tokens, loaded.choices) == (992, computed.choices)
        assert mesh.group("prefill")["disk_hit_bytes"] == 2 * 2 * 16 * 4 * (992 + 4 * 32)
        mesh.assert_clean()


def test_a_group_whose_rank_freezes_while_it_writes_is_replaced(tiny, tmp_path):
    flags = ["--prefill", 0, "--tp", 2, "--kv-blocks", 256, "--liveness-timeout", 2, "--kv-disk", tmp_path]
    with Mesh(tiny(), *flags) as mesh, (tmp_path / SUBFOLDER / "usage").open("a") as usage:
        fcntl.flock(usage, fcntl.LOCK_EX)  # so that the ranks' writes have not ended
        stream, events = start_stream(mesh.client, fresh_prompt(100), max_tokens=2000, **EXACT)
        wait_until(lambda: mesh.computed("decode") > 200, "blocks to write")
        with frozen(mesh.group("decode")["pids"][-1]):
            assert len(Completion.of([*events, *stream]).choices[0].token_ids) == 2000


def test_another_mesh_reads_only_kv_with_the_same_bits(tiny, tmp_path):
    def cached_tokens(model, num_files, **settings):
        with InProcessMesh(
            model, kv_disk=str(tmp_path), kv_blocks=64, remote_prefill="always", **settings
        ) as mesh:
            done = mesh.client.generate(prompt, max_tokens=2, **EXACT)
            wait_for_files(tmp_path, num_files)
            return done.usage.cached_tokens, done.choices, mesh.group("decode")["rounded_kv_dtype"]

    prompt = fresh_prompt(100)
    assert cached_tokens(tiny(), 6, prefill_kv_dtype="fp8")[::2] == (0, "fp8")
    hits, computed, rounded_to = cached_tokens(tiny(), 12)
    assert (hits, rounded_to) == (0, "")
    assert cached_tokens(tiny(), 18, kernels="torch")[0] == cached_tokens(tiny("qwen2"), 24)[0] == 0
    assert cached_tokens(tiny(), 24)[:2] == (96, computed)


def test_a_folder_that_cannot_be_used_stops_the_start(tiny, tmp_path):
    (tmp_path / "file").touch()
    done = run("decode", tiny(), "--kv-disk", tmp_path / "file")
    assert (done.returncode, "--kv-disk cannot be used" in done.stderr) == (1, True)
