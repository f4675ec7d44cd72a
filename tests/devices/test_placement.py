import random
from dataclasses import replace

import pytest

from kvbaton import KvbatonError
from kvbaton.engine.devices.detect import detect
from kvbaton.engine.devices.hardware import CpuInfo, Hardware, Node
from kvbaton.engine.devices.placement import place
from kvbaton.engine.sharding import Layout
from tests.support.devices import cuda_host, tpu_slice

BOUNDS = ("TPU_ACCELERATOR_TYPE", "TPU_TOPOLOGY", "TPU_HOST_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS")


def bounds(placements):
    return {tuple(p.environment[name] for name in BOUNDS) for p in placements}


def cpu_node(name, cpus, host=None):
    hardware = Hardware(host or name, name, CpuInfo("X", (), tuple(range(8)), 1, 8, 2**35))
    return Node(name, name, hardware, {"CPU": 8}, {"CPU": cpus})


def test_chips_that_ray_does_not_list_are_still_used(tmp_path):
    placements = place(tpu_slice(tmp_path, "v5p-16", 2), Layout(8), "xla")
    assert bounds(placements) == {("v5p-16", "2x2x2", "1,1,2", "2,2,1")}
    assert {p.environment["TPU_WORKER_HOSTNAMES"] for p in placements} == {"192.0.2.99,192.0.2.98"}


@pytest.mark.parametrize("tp", [16, 3])
def test_a_tp_size_that_does_not_fit_is_refused_with_the_sizes_that_do(tmp_path, tp):
    nodes = tpu_slice(tmp_path, "v5p-16", 2) + tpu_slice(tmp_path, "v5p-16", 2, name="other")
    with pytest.raises(KvbatonError, match=r"this slice has 8 chips on 2 hosts\. What fits: TP 1, 2, 4 or 8"):
        place(nodes, Layout(tp), "xla")


def test_a_tpu_stage_needs_hosts_of_one_slice_and_a_valid_topology(tmp_path):
    separate_slices = [
        replace(tpu_slice(tmp_path, "v5litepod-8", 1, 8, name=name)[0], slice_label=None) for name in "ab"
    ]
    with pytest.raises(KvbatonError, match="this slice has 8 chips on 1 host"):
        place(separate_slices, Layout(16), "xla")
    with pytest.raises(KvbatonError, match=r"12 chips on 3 hosts\. What fits: TP 1, 2 or 4,"):
        place(tpu_slice(tmp_path, "v4-32", 3), Layout(12), "xla")


def test_a_stage_on_several_hosts_is_a_whole_slice(tmp_path):
    """Worker ids do not say which hosts are neighbours."""
    with pytest.raises(KvbatonError, match=r"What fits: TP 1, 2, 4 or 32,"):
        place(tpu_slice(tmp_path, "v4-64", 8), Layout(8), "xla")


def test_a_stage_s_chips_start_at_a_multiple_of_its_size(tmp_path):
    (node,) = tpu_slice(tmp_path, "v6e-4", 1)
    first, *_, last = (device.id for device in node.hardware.devices("xla"))
    assert [p.device.name for p in place([replace(node, taken={first})], Layout(2), "xla")] == ["2", "3"]
    with pytest.raises(KvbatonError, match="start at a multiple of 2"):
        place([replace(node, taken={first, last})], Layout(2), "xla")


def test_more_threads_than_cores_leave_no_rank_without_one():
    placements = place([replace(cpu_node("a", 8), resources=None)], Layout(2), "cpu", threads=32)
    assert [p.share.cores for p in placements] == [(0, 1, 2, 3), (4, 5, 6, 7)]


def test_chips_without_device_nodes_are_named_with_the_fix(tmp_path):
    with pytest.raises(KvbatonError, match=r"4 TPU v5p chips, but 0 have a device node.*runtime version"):
        place(tpu_slice(tmp_path, "v5p-16", 2, nodes=0), Layout(4), "xla")


@pytest.mark.parametrize("seed", range(3))
def test_a_v4_64_plans_the_same_in_any_node_order(tmp_path, seed):
    nodes = tpu_slice(tmp_path, "v4-64", 8)
    shuffled = random.Random(seed).sample(nodes, 8)

    staged = place(shuffled, Layout(4, 8), "xla")
    expected = [(node, stage, i, 4) for stage, node in enumerate(nodes) for i in range(4)]
    assert [(p.node, p.stage, p.local_rank, p.local_size) for p in staged] == expected
    assert bounds(staged) == {("v4-8", "2x2x1", "1,1,1", "2,2,1")}
    assert {p.environment["TPU_WORKER_ID"] for p in staged} == {"0"}

    wide = place(shuffled, Layout(32), "xla")
    assert [
        (p.node, int(p.environment["TPU_WORKER_ID"]), p.local_rank, p.local_size) for p in wide
    ] == expected
    assert bounds(wide) == {("v4-64", "2x4x4", "1,2,4", "2,2,1")}


def test_two_stages_on_one_tpu_host_have_their_own_chips_and_ports(tmp_path):
    placements = place(tpu_slice(tmp_path, "v6e-8", 1, chips=8), Layout(2, 4), "xla")
    for name in ("TPU_VISIBLE_CHIPS", "TPU_PROCESS_PORT"):
        assert len({p.environment[name] for p in placements}) == 8
    assert placements[2].environment["TPU_PROCESS_ADDRESSES"] == "localhost:8478,localhost:8479"


def test_two_ray_nodes_on_one_host_never_share_a_device(tmp_path):
    hardware = detect(cuda_host(tmp_path, 2), None, {})
    nodes = [Node(name, "127.0.0.1", hardware, {"GPU": 2}) for name in "ab"]
    assert [p.device.name for p in place(nodes, Layout(2), "cuda")] == ["0", "1"]
    with pytest.raises(KvbatonError, match="needs 4 GPUs, but this cluster has 2 GPUs on 1 host"):
        place(nodes, Layout(4), "cuda")


def test_a_stage_spans_hosts_only_if_no_single_host_fits_it(tmp_path):
    small, large = (
        Node(str(n), str(n), detect(cuda_host(tmp_path / str(n), n), None, {}), {}) for n in (2, 4)
    )
    assert {p.node.id for p in place([small, large], Layout(3), "cuda")} == {"4"}
    placements = place([small, replace(large, taken=frozenset({"GPU-1abc"}))], Layout(5), "cuda")
    assert [
        (p.node.id, p.local_rank, p.local_size, p.environment["CUDA_VISIBLE_DEVICES"]) for p in placements
    ] == [
        *(("4", i, 3, "0,2,3") for i in range(3)),
        *(("2", i, 2, "0,1") for i in range(2)),
    ]


def test_cpu_ranks_give_up_threads_before_they_span_nodes():
    def placed(nodes, layout):
        return [(p.node.id, p.share.threads) for p in place(nodes, layout, "cpu")]

    assert placed([cpu_node("a", 8), cpu_node("b", 8)], Layout(2)) == [("a", 4), ("a", 4)]
    assert placed([cpu_node("a", 8), cpu_node("b", 8)], Layout(1, 2)) == [("a", 8), ("b", 8)]
    assert placed([cpu_node("a", 1), cpu_node("b", 1)], Layout(2)) == [("a", 1), ("b", 1)]
    assert placed([cpu_node("a", 8, "one"), cpu_node("b", 8, "one")], Layout(1, 2)) == [("a", 4), ("b", 4)]
    with pytest.raises(KvbatonError, match="needs 4 CPUs, but the Ray cluster has 3 free of 16 on 2 nodes"):
        placed([cpu_node("a", 2), cpu_node("b", 1)], Layout(2, 2))
