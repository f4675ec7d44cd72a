import json
import os
import subprocess
import sys

import pytest

from kvbaton.engine.devices.detect import detect
from tests.support.devices import TPU_IDS, cuda_host, pci, tpu_host, tree

WITHOUT_SOCKETS = """
import sys
def forbid(event, _):
    if event.startswith("socket.") and event != "socket.gethostname":
        raise RuntimeError(event)
from kvbaton.cli.main import main
sys.addaudithook(forbid)
try:
    main()
finally:
    assert not {"torch", "torch_xla", "torch_npu", "ray"} & set(sys.modules)
"""


def names(root, **variables):
    return [device.name for device in detect(root, None, variables).accelerators.devices]


def test_a_v5litepod_8_is_found_and_planned_with_sockets_forbidden(tmp_path, tiny):
    arguments = ["doctor", tiny(), "--tp", "8", "--json", "--root", tpu_host(tmp_path, "v5litepod", 8)]
    stale = {"TPU_PROCESS_BOUNDS": "2,2,2", "TPU_ACCELERATOR_TYPE": "v5litepod-4"}
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_SOCKETS, *arguments],
        capture_output=True,
        env=os.environ | stale,
        check=False,
    )
    assert (done.returncode, done.stderr) == (0, b"")
    report = json.loads(done.stdout)
    assert (report["device"], report["count"], report["problems"]) == ("xla", 8, [])
    slice = report["nodes"][0]["accelerators"]["tpu"]
    assert (slice["type"], slice["hosts"], slice["megacore"]) == ("v5litepod-8", 1, False)
    assert report["plan"]["ranks"][5]["environment"] == {
        "PJRT_DEVICE": "TPU",
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": "v5litepod-8",
        "TPU_HOST_BOUNDS": "1,1,1",
        "TPU_CHIPS_PER_HOST_BOUNDS": "2,4,1",
        "TPU_TOPOLOGY": "2x4",
        "TPU_TOPOLOGY_WRAP": "false,false,false",
        "TPU_TOPOLOGY_ALT": "false",
        "TPU_WORKER_ID": "0",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_VISIBLE_CHIPS": "5",
        "TPU_PROCESS_PORT": "8481",
        "TPU_PROCESS_ADDRESSES": ",".join(f"localhost:{port}" for port in range(8476, 8484)),
        "TPU_PROCESS_BOUNDS": None,
        "TPU_CHIPS_PER_PROCESS_BOUNDS": None,
        "CLOUD_TPU_TASK_ID": None,
    }


@pytest.mark.parametrize("generation", TPU_IDS)
@pytest.mark.parametrize("nodes", [4, 3, 0])
def test_a_chip_is_usable_only_with_its_device_node(tmp_path, generation, nodes):
    hardware = detect(tpu_host(tmp_path, generation, 4, nodes), None, {})
    found = hardware.accelerators
    assert (hardware.kind, found.model, found.on_pci, len(found.devices)) == (
        "xla",
        f"TPU {generation}",
        4,
        nodes,
    )
    assert found.tpu.megacore == (generation in ("v4", "v5p"))
    expected = ["runtime version"] * (nodes < 4) + ["not supported"] * (generation in ("v2", "v3", "tpu7x"))
    assert all(words in problem for words, problem in zip(expected, found.problems, strict=True))


def test_a_slice_is_described_by_environment_variables(tmp_path):
    variables = {"TPU_ACCELERATOR_TYPE": "v5p-16", "TPU_WORKER_ID": "1", "TPU_VISIBLE_CHIPS": "2,3"}
    slice = detect(tpu_host(tmp_path, "v5p", 4), None, variables).accelerators.tpu
    assert (slice.type, slice.hosts, slice.worker_id, names(tmp_path, **variables)) == (
        "v5p-16",
        2,
        1,
        ["2", "3"],
    )
    assert detect(tmp_path, None, {}).accelerators.tpu.hosts is None


@pytest.mark.parametrize(
    ("value", "usable", "problems"),
    [("2, 0", ["2", "0"], 0), ("", [], 0), ("-1", [], 0), ("1,7,2", ["1"], 1), ("GPU-3a", ["GPU-3a"], 0)],
)
def test_cuda_visible_devices(tmp_path, value, usable, problems):
    hardware = detect(cuda_host(tmp_path, 4), None, {"CUDA_VISIBLE_DEVICES": value})
    assert [device.name for device in hardware.devices("cuda")] == usable
    assert (len(hardware.accelerators.problems), hardware.kind) == (problems, "cuda" if usable else "cpu")


def test_a_container_numbers_its_own_gpus_from_zero(tmp_path):
    found = detect(cuda_host(tmp_path, 8, minors=[2, 5]), None, {}).accelerators
    assert [(d.name, d.id) for d in found.devices] == [("0", "GPU-2abc"), ("1", "GPU-5abc")]
    assert (found.model, found.on_pci, found.problems) == ("NVIDIA H100", 8, ())


def test_gpus_without_a_driver_are_a_problem(tmp_path):
    assert (
        "Install the NVIDIA driver" in detect(cuda_host(tmp_path, 1, []), None, {}).accelerators.problems[0]
    )


def test_ascend(tmp_path):
    tree(tmp_path, {f"dev/davinci{n}": "" for n in [*range(16), "_manager"]})
    assert names(tmp_path) == list(map(str, range(16)))
    assert names(tmp_path, ASCEND_RT_VISIBLE_DEVICES="12,3") == ["12", "3"]
    assert names(tmp_path, ASCEND_RT_VISIBLE_DEVICES="") == []


def test_other_devices_of_the_same_vendors_are_not_accelerators(tmp_path):
    pci(tpu_host(tmp_path, "v4", 0), "0000:09:00.0", vendor="0x19e5", class_="0x020000")
    assert detect(tmp_path, None, {}).accelerators is None


def test_cores_are_listed_by_numa_node_within_the_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)))
    files = {"proc/meminfo": "MemAvailable: 1024 kB", "proc/cpuinfo": "model name : X\nflags : sse avx2"}
    files |= {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "300000 100000"}
    files |= {f"sys/devices/system/node/node{i}/cpulist": cores for i, cores in enumerate(["0,2,4", "1,3,5"])}
    cpu = detect(tree(tmp_path, files), None, {}).cpu
    assert (cpu.cores, cpu.numa_nodes, cpu.threads) == ((0, 2, 4, 1, 3, 5), 2, 3)
    assert (cpu.model, cpu.instruction_sets, cpu.memory) == ("X", ("avx2",), 2**20)
