"""The measurement of a step's memory. The CPU stands in for a device, with torch's profiler as the meter."""

from itertools import accumulate

import pytest
from torch.profiler import profile

from kvbaton.common.model.families import parse_config
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.settings import WorkerSettings
from kvbaton.engine.distributed.step_memory import measure_memory
from kvbaton.engine.kernels.capabilities import STATIC
from kvbaton.engine.kernels.runtimes import CpuRuntime
from kvbaton.engine.planning.sizing import plan_sizes
from kvbaton.engine.sharding import Layout, Shard
from tests.support.backends import DEVICES, make_backend
from tests.support.tiny import KINDS


class MeteredRuntime(CpuRuntime):
    def __init__(self, kernels):
        super().__init__(WorkerSettings(model="m"))
        self.kernels = kernels

    def backend(self, limits):
        return make_backend(self.kernels, limits=limits)

    def free_memory(self):
        return 1 << 30

    def peak_memory(self, work):
        with profile(profile_memory=True) as profiler:
            work()
        changes = (each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]")
        return max(accumulate(each.nbytes() for each in sorted(changes, key=lambda each: each.start_ns())))


def measured(config, kernels, rows, **layout):
    sizes = plan_sizes(config, WorkerSettings(model="m", max_batch_tokens=rows), 1 << 30)
    return measure_memory(MeteredRuntime(kernels), Shard(config, Layout(**layout)), sizes, 4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_of_every_family_is_measured(tiny, kind):
    config = ModelFiles.open(str(tiny(kind))).config
    needs_cuda = config.features.intersection(STATIC.lacks)
    assert measured(config, *(("triton", 2) if needs_cuda else ("static", 16))).step > 0


@pytest.mark.parametrize("kernels", DEVICES)
def test_so_is_one_on_each_back_end(tiny, kernels):
    assert measured(ModelFiles.open(str(tiny("qwen3_moe"))).config, kernels, 16).step > 0


def test_it_counts_the_activations_of_all_the_rows(tiny):
    config = parse_config(ModelFiles.open(str(tiny())).json("config.json") | {"intermediate_size": 4096})
    few, many = (measured(config, "static", rows).step for rows in (64, 512))
    assert many > max(4 * few, 512 * 2 * 4096 * 4)
    assert measured(config, "static", 512, tp=4).step < many / 3


def test_it_counts_only_a_rank_s_own_experts(tiny):
    config = parse_config(
        ModelFiles.open(str(tiny("glm4_moe"))).json("config.json") | {"moe_intermediate_size": 512}
    )
    every, own = (measured(config, "static", 128, tp=tp, expert_parallel=True).step for tp in (1, 4))
    assert every / 5 < own < every / 3


def test_nothing_is_measured_in_host_memory_and_loading_keeps_torch_s_threads(tiny, monkeypatch):
    config, settings = ModelFiles.open(str(tiny())).config, WorkerSettings(model="m")
    monkeypatch.setattr("torch.set_num_threads", lambda count: pytest.fail(f"{count} threads"))
    assert (
        measure_memory(CpuRuntime(settings), Shard(config), plan_sizes(config, settings, 1 << 30), 4) is None
    )
