"""A detected device is used, or start-up says what to install. It never falls back to the CPU."""

import json
import os
from contextlib import nullcontext
from dataclasses import replace

import pytest

from kvbaton import KvbatonError
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.settings import ServeSettings, WorkerSettings
from kvbaton.engine.devices.detect import detect, this_host
from kvbaton.engine.devices.hardware import Node
from kvbaton.engine.devices.runtimes import runtime_problem
from kvbaton.engine.devices.tpu import padded_kv_shape
from kvbaton.engine.distributed.start_up import inherited_variables
from kvbaton.engine.planning.group_plan import DeviceMemory, plan_group
from kvbaton.engine.planning.sizing import PROCESS_BYTES, rank_needs
from kvbaton.launch.desired_state import DesiredState, GroupSpecBuilder
from kvbaton.launch.partition import divide_host
from kvbaton.launch.pinned_model import PinnedModel
from kvbaton.launch.reconcile import Capacity, GroupSpec, dry_run
from tests.support.devices import cuda_host, tpu_host, tree
from tests.support.mesh import run

TPU = {"torch": "2.9.0", "torch_xla": "2.9.0", "libtpu": "0.0.21", "jax": "0.7.1"}


@pytest.mark.parametrize(
    ("kind", "versions", "cause", "command"),
    [
        ("cuda", {"torch": "2.13.0+cpu"}, "is a CPU build", "--force-reinstall torch triton"),
        ("cuda", {"torch": "2.13.0"}, "triton is not installed", "--force-reinstall torch triton"),
        ("xla", TPU | {"torch": "2.13.0"}, "2.9.0 does not go with torch 2.13.0", "'torch==2.9.0'"),
        ("xla", TPU | {"jax": None}, "jax is not installed", "'torch_xla[tpu,pallas]==2.9.0'"),
        ("npu", {"torch": "2.10.0", "torch_npu": "2.9.0.post2"}, "does not go with", "'torch_npu==2.10.*'"),
        ("npu", {"torch": "2.9.0", "nvidia-cudnn-cu12": "9.10"}, "is a CUDA build", "CPU build"),
    ],
)
def test_a_missing_or_mismatched_runtime_gives_the_install_command(kind, versions, cause, command):
    problem = runtime_problem(kind, True, versions.get)
    assert (cause in problem, command in problem) == (True, True)


def test_matching_runtimes_are_no_problem():
    versions = TPU | {"torch": "2.9.1+cu128", "triton": "3.5.1", "torch_npu": "2.9.0.post2"}
    assert not any(runtime_problem(kind, True, versions.get) for kind in ("cpu", "cuda", "xla", "npu"))


@pytest.mark.slow
@pytest.mark.parametrize("command", ["serve", "decode"])
@pytest.mark.parametrize("kind", ["xla", "npu"])
def test_auto_never_falls_back_to_the_cpu(tiny, tmp_path, command, kind):
    root = tpu_host(tmp_path, "v6e", 1) if kind == "xla" else tree(tmp_path, {"dev/davinci0": ""})
    ports = ["--port", 0, "--grpc-port", 0] if command == "serve" else []
    done = run(command, tiny(), *ports, env=(variables := os.environ | {"KVBATON_ROOT": str(root)}))
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert f"torch_{kind} is not installed. Run `pip install" in done.stderr
    if command == "serve":
        (problem,) = json.loads(run("doctor", "--json", env=variables).stdout)["problems"]
        assert problem in done.stderr


ONE_CORE = str(min(os.sched_getaffinity(0)))


def divided(tiny, tmp_path, gpus, **settings):
    node = Node("local", "127.0.0.1", detect(cuda_host(tmp_path, gpus), None, {}))
    groups = divide_host(ServeSettings(model="m", **settings), ModelFiles.open(str(tiny())), node)
    return [(role, group.devices, group.memory is None) for role, group in groups]


def test_serve_gives_each_group_devices_of_its_own(tiny, tmp_path):
    groups = divided(tiny, tmp_path, 4, prefill_tp=2, decode=2)
    assert groups == [("prefill", "0,1", True), ("decode", "2", True), ("decode", "3", True)]
    devices = this_host(tmp_path, devices="2").hardware.devices("cuda")
    assert [device.id for device in devices] == ["GPU-2abc"]


def test_serve_and_scale_give_a_group_neighbouring_chips(tiny, tmp_path):
    files, node = ModelFiles.open(str(tiny())), this_host(tpu_host(tmp_path, "v6e", 4))
    groups = divide_host(ServeSettings(model="m", decode_tp=2, max_model_len=1024), files, node)
    assert [group.devices for _, group in groups] == ["0", "2,3"]
    prefill, decode = (GroupSpec(0, role, 0, group) for role, group in groups)
    capacity = Capacity(0, ["0", "1", "2", "3"], kind="xla")
    assert capacity.fit(decode, [prefill]).devices == ["2", "3"]
    assert (
        capacity.fit(decode, [prefill, GroupSpec(0, "decode", 0, WorkerSettings(model="m", devices="3"))])
        is None
    )


def test_a_tpu_converts_float16_weights_and_refuses_to_be_asked_for_them(tiny, tmp_path):
    config = replace(ModelFiles.open(str(tiny())).config, dtype="float16")
    nodes = [this_host(tpu_host(tmp_path, "v6e", 1))]
    sizes = plan_group(config, WorkerSettings(model="m"), nodes).sizes
    assert (sizes.dtype, sizes.kv_dtype) == ("bfloat16", "bfloat16")
    for flag in ("dtype", "kv_dtype"):
        with pytest.raises(KvbatonError, match="A TPU has no float16"):
            plan_group(config, WorkerSettings(model="m", **{flag: "float16"}), nodes)


def test_naming_missing_devices_does_not_fall_back_to_the_cpu(tmp_path):
    with pytest.raises(KvbatonError, match="--devices 2,3 names no accelerator"):
        this_host(tmp_path, devices="2,3")
    hardware = this_host(cuda_host(tmp_path, 2), devices="2,3").hardware
    assert (hardware.kind, hardware.devices("cuda")) == ("cuda", ())


def test_one_device_serves_as_one_group_unless_more_were_asked_for(tiny, tmp_path):
    assert divided(tiny, tmp_path, 1) == [("decode", "0", True)]
    assert divided(tiny, tmp_path, 1, decode_device="cpu") == [
        ("prefill", "0", True),
        ("decode", None, False),
    ]
    with pytest.raises(KvbatonError, match="need 2 GPUs, but this host has 1"):
        divided(tiny, tmp_path, 1, prefill=1)


@pytest.mark.parametrize(("settings", "copies"), [({}, 1), ({"decode_pp": 2}, 2), ({"kernels": "torch"}, 2)])
def test_groups_with_the_same_shard_are_sized_for_one_copy_of_the_weights(tiny, settings, copies):
    files, settings = (
        ModelFiles.open(str(tiny())),
        ServeSettings(model="m", memory=4 << 30, cores=ONE_CORE, **settings),
    )
    planned = sum(group.memory for _, group in divide_host(settings, files, this_host(cores=ONE_CORE)))
    (weights,) = rank_needs(files.config, settings)[0].weights
    assert planned - settings.memory == pytest.approx((2 - copies) * weights, abs=2)


@pytest.mark.parametrize("copies", [2.2, 2.5, 9])
def test_if_two_copies_of_the_weights_fit_then_so_does_an_update(tiny, copies, tmp_path):
    files = ModelFiles.open(str(tiny()))
    (weights,) = rank_needs(files.config, WorkerSettings(model="m"))[0].weights
    memory = 2 * PROCESS_BYTES + int(copies * weights)
    settings = ServeSettings(model="m", memory=memory, kv_memory_fraction=0.9)
    builder, model = GroupSpecBuilder(settings, files, tmp_path), PinnedModel(files, settings, tmp_path)
    old, new = (builder.specs(DesiredState(1, 1, model, version)) for version in (0, 1))
    assert len(dry_run(old, new, builder.capacity)) == 4


def test_the_kv_pool_is_sized_by_the_free_device_memory(tiny, tmp_path):
    config, settings = ModelFiles.open(str(tiny())).config, WorkerSettings(model="m")
    group_plan = plan_group(config, settings, [this_host(cuda_host(tmp_path, 1))])
    small, large, with_large_steps = (
        group_plan.sizes_for_free_memory(DeviceMemory(free << 20, step << 20), config, settings)
        for free, step in ((400, 0), (500, 0), (900, 850))
    )
    assert with_large_steps == small
    assert (large.num_blocks - small.num_blocks) * 16 * 5 * 2 * 16 * 4 == pytest.approx(
        0.85 * (100 << 20), rel=1e-3
    )
    assert large.max_batch_tokens == 2048


def test_a_tpu_pads_kv_heads_and_limits_the_page_table(tiny, tmp_path):
    assert [padded_kv_shape(heads, 64, 2)[0] for heads in (1, 3, 5, 8, 10)] == [1, 4, 8, 8, 16]
    assert [padded_kv_shape(heads, 160, 4) for heads in (3, 5)] == [(4, 256), (8, 256)]
    config, nodes = ModelFiles.open(str(tiny())).config, [this_host(tpu_host(tmp_path, "v6e", 1))]
    with pytest.raises(KvbatonError, match="Pass --max-model-len 4096"):
        plan_group(config, WorkerSettings(model="m", max_sequences=512), nodes)
    with pytest.raises(KvbatonError, match="int8 is for CPUs"):
        plan_group(config, WorkerSettings(model="m", quantization="int8"), nodes)
    with pytest.raises(KvbatonError, match="--kv-dtype fp8 is for CPUs"):
        plan_group(config, WorkerSettings(model="m", kv_dtype="fp8"), nodes)
    with pytest.raises(KvbatonError, match="--draft-quantization int4 is for CPUs"):
        plan_group(config, WorkerSettings(model="m", draft_model="d", draft_quantization="int4"), nodes)


@pytest.mark.parametrize(("quantization", "refused"), [("int8", False), ("int4", False), ("w8a8", True)])
def test_cuda_takes_the_formats_that_it_has_kernels_for(tiny, tmp_path, quantization, refused):
    config, nodes = ModelFiles.open(str(tiny())).config, [this_host(cuda_host(tmp_path, 1))]
    settings = WorkerSettings(model="m", quantization=quantization, kv_dtype="fp8")
    with pytest.raises(KvbatonError, match="is for CPUs, not cuda") if refused else nullcontext():
        assert plan_group(config, settings, nodes).sizes.kv_dtype == "fp8"


def test_ranks_get_the_collectives_variables_and_interface():
    ours = {"NCCL_DEBUG": "INFO", "NCCL_SOCKET_IFNAME": "ib", "HF_TOKEN": "t", "PATH": "/bin"}
    assert inherited_variables(ours, None) == {name: ours[name] for name in ours if name != "PATH"}
    chosen = inherited_variables(ours, "eth1")
    assert chosen["NCCL_SOCKET_IFNAME"] == chosen["HCCL_SOCKET_IFNAME"] == "=eth1"
