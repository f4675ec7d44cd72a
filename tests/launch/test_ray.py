"""Tests on a real two-node Ray cluster.

Commands run in a folder that holds a broken kvbaton package, which no Ray worker may import.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import torch

from kvbaton.launch.private_folder import private_folder
from kvbaton.launch.private_ray import isolated_environments
from tests.support.devices import cuda_host, tpu_host, tree
from tests.support.mesh import EXACT, Mesh, Process, alive, fresh_prompt, run, wait_until
from tests.support.scaling import assert_scales_and_updates
from tests.support.tiny import assert_half_precision_parity, assert_parity

pytestmark = pytest.mark.slow
SUPPORT = Path(__file__).parents[1] / "support"
SCRIPT = [Path(sys.executable).with_name("kvbaton")]


@dataclass
class Cluster:
    address: str
    variables: dict
    folder: Path
    roots: list

    def run(self, *arguments, command=SCRIPT):
        options = {
            "env": os.environ | self.variables,
            "cwd": self.folder,
            "capture_output": True,
            "text": True,
        }
        return subprocess.run([*command, *map(str, arguments)], timeout=200, check=False, **options)

    def doctor(self, *flags):
        return json.loads(self.run("doctor", "--json", "--ray-address", self.address, *flags).stdout)

    def claims(self, model, kind, *sizes):
        done = self.run(
            model, self.address, kind, *sizes, command=[sys.executable, SUPPORT / "ray_claims.py"]
        )
        assert done.returncode == 0, done.stderr
        return list(map(json.loads, done.stdout.splitlines()))

    def start(self, kind, *arguments):
        flags = ["--executor", "ray", "--ray-address", self.address]
        return kind(*arguments, *flags, command=SCRIPT, env=self.variables, cwd=self.folder)


@pytest.fixture(scope="module")
def running_cluster(tmp_path_factory):
    folder = tree(
        tmp_path_factory.mktemp("ray"), {"kvbaton/__init__.py": "raise RuntimeError('the wrong package')"}
    )
    with private_folder() as home:
        shared, cluster_only = isolated_environments(Path(home))
        with Process(
            SUPPORT / "ray_cluster.py",
            folder,
            command=[sys.executable, "-P"],
            env=shared | cluster_only,
            cwd=folder,
        ) as ray:
            yield Cluster(ray.wait_for(r"ready at (\S+)")[1], shared, folder, [folder / "0", folder / "1"])


@pytest.fixture
def cluster(running_cluster):
    for root in running_cluster.roots:
        shutil.rmtree(root, ignore_errors=True)
        root.mkdir()
    return running_cluster


def test_chips_device_nodes_and_rays_resources_are_compared_node_by_node(cluster, tiny):
    tpu_host(cluster.roots[0], "v5p", 4)
    tpu_host(cluster.roots[1], "v5p", 4, nodes=0)
    report = cluster.doctor()
    assert (report["device"], report["count"], len(report["problems"])) == ("xla", 4, 1)
    assert "0 have a device node (/dev/vfio/N). Create the VM with" in report["problems"][0]
    assert any("4 chips on PCI and 4 device nodes, and Ray lists 0 TPU" in note for note in report["notes"])

    tree(cluster.roots[1], {f"dev/vfio/{group}": "" for group in range(10, 14)})
    too_many, all_eight = cluster.claims(tiny(), "xla", 16, 8)
    assert "this slice has 8 chips on 2 hosts. What fits: TP 1, 2, 4 or 8" in too_many
    assert len(set(map(tuple, all_eight))) == 8


def test_each_device_of_a_host_that_joined_twice_is_used_once(cluster, tiny):
    for root in cluster.roots:
        tree(cuda_host(root, 3), {"proc/sys/kernel/random/boot_id": "one"})
    report = cluster.doctor()
    assert (report["count"], "has joined Ray 2 times" in "".join(report["notes"])) == (3, True)
    first, second, third = cluster.claims(tiny(), "cuda", 2, 1, 1)
    assert first + second == [["one", "0"], ["one", "1"], ["one", "2"]]
    assert "3 GPUs on 1 host, of which 0 free" in third


def test_the_latency_benchmark_runs_on_the_drivers_install(cluster, tiny):
    with cluster.start(Mesh, tiny("mistral"), "--tp", 2, "--kv-blocks", 600, "--kernels", "portable") as mesh:
        shape = ["--input-len", 1000, "--output-len", 100, "--n", 2, "--batch-size", 2, "--num-iters", 1]
        assert "batch mean" in run("bench", "latency", "--url", mesh.http, *shape).stdout
        assert_parity(
            mesh.model,
            prompt := fresh_prompt(50),
            mesh.client.generate(prompt, max_tokens=8, **EXACT).choices[0],
        )
        assert {rank["kernels"] for group in mesh.groups() for rank in group["ranks"]} == {"native portable"}
        assert mesh.received()


@pytest.mark.timeout(600)
def test_a_cluster_whose_cpus_are_all_taken_scales_and_updates_under_load(cluster, tiny):
    with cluster.start(Mesh, tiny(), "--kv-blocks", 512, "--remote-prefill", "always") as mesh:
        assert_scales_and_updates(mesh, tiny(seed=1), cluster.run)


def test_a_node_with_another_install_is_named_in_one_line(cluster, tiny):
    tree(cluster.roots[1], {"torch-1.0.dist-info/METADATA": "Name: torch\nVersion: 1.0"})
    (problem,) = cluster.doctor()["problems"]
    node = problem.partition(" differs")[0]
    done = cluster.run("decode", tiny(), "--tp", 2, "--pp", 3, "--ray-address", cluster.address)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert (
        f"on {node} differs from its group's process: torch is 1.0, not {torch.__version__}." in done.stderr
    )


@pytest.mark.parametrize("tied", [False, True])
def test_only_the_last_of_four_stages_has_an_lm_head(cluster, tiny, tied):
    flags = ["--pp", 4, "--dtype", "float16", "--block-size", 128, "--kv-blocks", 8]
    with cluster.start(Mesh, tiny("qwen2", tie_word_embeddings=tied), *flags) as mesh:
        (choice,) = mesh.client.generate(prompt := fresh_prompt(150), max_tokens=60, **EXACT).choices
        assert_half_precision_parity(mesh.model, prompt, choice, torch.float16)
        assert mesh.received() == 150 * 5 * 2 * 16 * 2
        assert 2 in {len({rank["node"] for rank in group["ranks"]}) for group in mesh.groups()}


def test_waiting_for_capacity_times_out_and_a_killed_driver_frees_its_actors(cluster, tiny):
    def start_error(*flags):
        return cluster.run(
            "decode", tiny(), "--ray-address", cluster.address, "--start-timeout", 1, *flags
        ).stderr

    assert "needs 10 CPUs, but the Ray cluster has 8 free of 8 on 2 nodes" in start_error(
        "--tp", 2, "--pp", 5
    )
    with cluster.start(Mesh, tiny(), "--prefill", 0, "--tp", 2) as mesh:
        message = start_error("--tp", 2, "--pp", 4)
        assert "Waited 1 s (--start-timeout) for room. TP=2 x PP=4 needs 8 CPUs, but" in message
        pids = mesh.group("decode")["pids"]
        os.kill(pids[0], signal.SIGKILL)
        wait_until(lambda: not any(map(alive, pids)), "the ranks to die", 10)


@pytest.mark.parametrize(("signum", "cause"), [(signal.SIGKILL, ""), (signal.SIGSTOP, "has been silent")])
def test_a_dead_or_frozen_actor_ends_its_group(cluster, tiny, signum, cause):
    with cluster.start(Mesh, tiny(), "--prefill", 0, "--pp", 2) as mesh:
        pids = mesh.group("decode")["pids"]
        os.kill(pids[1], signum)
        mesh.wait_for(rf"Rank 0 on node .* \(pid {pids[1]}\) {cause}", 20)
        wait_until(lambda: not any(map(alive, pids)), "the group to end", 20)


def test_a_private_cluster_keeps_to_loopback_and_dies_with_its_parent(tiny):
    with Process("decode", tiny(), "--executor", "ray") as group:
        group.wait_for("ready at")
        descendants = psutil.Process(group.process.pid).children(recursive=True)
        endpoints = {
            endpoint.ip
            for p in descendants
            for c in p.net_connections()
            for endpoint in (c.laddr, c.raddr)
            if endpoint
        }
        assert {ip.removeprefix("::ffff:") for ip in endpoints} <= {"127.0.0.1", "::1"}
        home = descendants[0].environ()["HOME"]
        group.process.kill()
        wait_until(lambda: not any(alive(p.pid) for p in descendants), "Ray to die", 10)
    assert Path(home).name.startswith("kvbaton-")
    wait_until(lambda: not Path(home).exists(), "its folder to be removed", 10)
