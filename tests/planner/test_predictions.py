"""The planner's parts, in process: costs, pruning, and trials on the simulated mesh."""

from dataclasses import astuple, replace

import pytest

from kvbaton import KvbatonError
from kvbaton.bench.traffic import Lengths, RandomTraffic, Request, TraceTraffic
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.settings import ServeSettings
from kvbaton.engine.core.cost_model import StepSize
from kvbaton.engine.sharding import Layout
from kvbaton.planner.arithmetic import Arithmetic, Limit
from kvbaton.planner.costs import GroupCosts, Platform, StepCosts, kv_share
from kvbaton.planner.datasheets import GPUS, PYTHON, estimate
from kvbaton.planner.fit import Observation, fit
from kvbaton.planner.layouts import MeshLayout, Pool
from kvbaton.planner.measure import cpu_kv_blocks
from kvbaton.planner.pruning import promising_layouts
from kvbaton.planner.routers import routers_for
from kvbaton.planner.scenario import Scenario
from kvbaton.planner.search import predict
from kvbaton.planner.trial import SimulatedTrial
from kvbaton.simulation.clock import run_simulation

# On one core, a step takes 10 ms, and 1 ms for each token.
CPU = Platform("host", "", "cpu", 2, 64 << 30, StepCosts(step=0.01, token=0.001), kv_bandwidth=1e12)
STATE_BYTES = 24 * 32 * (128 * 128 + 3 * 3 * 128) * 4  # of the 9B shape, which takes 105 blocks for it


@pytest.fixture
def scenario(shape):
    def make(model="8B", platform=None, budget=8, prompt=200, output=10, **flags):
        settings = ServeSettings.without_env(model=shape(model), **flags)
        config = ModelFiles.of(settings).config
        platform = platform or estimate(GPUS["h100"], config, settings)
        traffic = RandomTraffic(Lengths(prompt, prompt), Lengths(output, output))
        return Scenario(config, settings, platform, budget, traffic, None, 40)

    return make


def capacity(scenario, text):
    return (layout := MeshLayout.parse(text)), Arithmetic(scenario).capacity(layout)


def predicted(scenario, layout):
    return predict(scenario, *capacity(scenario, layout))


def outcome(scenario, layout, rate):
    async def main():
        return await SimulatedTrial(scenario, *capacity(scenario, layout)).run(rate, may_stop=False)

    return run_simulation(main())


@pytest.mark.parametrize(("cores", "serial"), [([2], 0), ([1, 2], 0), ([1, 2], 0.005)])
def test_a_fit_recovers_the_costs_that_made_the_times(cores, serial):
    costs = StepCosts(0.002, 0.008, token=0.001, sample=0.0003, kv_read=2e-6, attention_pair=1e-7)
    prompts = [(StepSize().plus(0, tokens), 1, True) for tokens in (40, 200, 500, 900)]
    batches = [(StepSize(n, n * context, n * context), n, False) for n in (1, 4, 32) for context in (9, 700)]
    work = GroupCosts(costs, 0).seconds
    found = fit(
        [
            Observation([size], samples, work(size, samples) / n + serial + 0.004 * whole, n, whole)
            for size, samples, whole in prompts + batches
            for n in cores
        ]
    )
    assert astuple(found.unit) == pytest.approx(astuple(costs))
    assert (found.serial.step, found.request) == pytest.approx((serial, 0.004))


def test_an_estimate_follows_from_the_datasheet(scenario):
    s = scenario()
    one, two = (s.platform.group_costs(s.config, Layout(tp)) for tp in (1, 2))
    assert one.costs.weights == pytest.approx(15.0e9 / (0.8 * 3350e9), rel=0.01)  # without the embedding
    assert one.costs.token == pytest.approx(2 * 6.98e9 / (0.6 * 989e12), rel=0.01)
    lone = StepSize(1, 1000, 1000)
    assert one.seconds(lone, 1) / 2 < two.seconds(lone, 1) < one.seconds(lone, 1)


def test_windows_save_reads_and_hand_offs(scenario):
    full = scenario(prompt=4000)
    sliding = replace(full.config.layers[0].mixer, window=1001)
    layers = tuple(replace(layer, mixer=sliding) for layer in full.config.layers)
    windowed = replace(full, config=replace(full.config, layers=layers))
    reads = [s.group_costs(Layout()).costs.kv_read for s in (full, windowed)]
    hand_offs = [capacity(s, "1+1")[1].groups["decode"].transfer.requests for s in (full, windowed)]
    assert (reads[0] / reads[1], hand_offs[1] / hand_offs[0]) == pytest.approx((4, 4), rel=0.01)


def test_a_state_is_not_counted_as_the_kv_of_tokens(scenario):
    s = scenario("9B", prompt=20)
    assert (kv_share(s.config, 1), s.mean.context_share, s.mean.pair_share, s.mean.hand_off_share) == (1,) * 4


@pytest.mark.parametrize("tp", [1, 2])
def test_an_estimate_has_each_stream_read_and_write_its_state(scenario, tp):
    costs = scenario("9B").group_costs(Layout(tp))
    few, many = (costs.seconds(StepSize(streams, 0, 0), streams) for streams in (1, 65))
    assert 1 < (many - few - 64 * PYTHON.sample) / (64 * 2 * STATE_BYTES / tp / (0.8 * 3350e9)) < 1.2


def test_states_limit_the_streams_that_a_pool_holds(scenario):
    s = scenario(
        "9B", replace(CPU, unit=StepCosts(step=0.01)), budget=1, prompt=155, output=10, kv_blocks=1025
    )
    rate = capacity(s, "0+1")[1].groups["decode"].decode  # 8 streams of 10 + 105 blocks, and a spare state
    assert (rate.requests, rate.limit) == (pytest.approx(8 / 9 / 0.01), Limit.KV_MEMORY)


@pytest.mark.parametrize("layout", ["1+1", "1tp8+1tp8"])
def test_a_hand_off_moves_the_state(scenario, layout):
    s = scenario("9B", budget=16, prompt=400, output=4, remote_prefill="always", kv_blocks=2000)
    s = replace(s, requests=8, platform=replace(s.platform, kv_bandwidth=2e8))
    tp = MeshLayout.parse(layout).decode.each.tp
    seconds = (400 * 32768 / min(tp, 4) + STATE_BYTES / tp) / s.platform.kv_bandwidth
    assert capacity(s, layout)[1].groups["decode"].transfer.requests == pytest.approx(1 / seconds)
    timings = outcome(s, layout, 0.2).trial.timings
    assert min(each.phases["transfer"] for each in timings) == pytest.approx(1000 * seconds, rel=0.1)


def test_in_a_trial_a_state_has_its_real_size(scenario):
    s = replace(scenario("9B", prompt=20, output=40, kv_blocks=500, ttft_target=0.05), requests=20)
    found = outcome(s, "0+1", 30)
    assert (found.limit, found.peak_kv_blocks["decode"] >= 3 * 105) == (Limit.KV_MEMORY, True)


def test_a_mesh_that_is_measured_has_room_for_states_as_far_as_the_memory_allows(scenario):
    def blocks(model, gib):
        return cpu_kv_blocks((s := scenario(model)).config, s.settings, gib << 30)

    assert (blocks("8B", 64), blocks("9B", 64)) == (1024, 1024 + 64 * 105)
    assert 1024 < blocks("9B", 20) < 2048


def test_a_fit_to_noisy_times_gives_their_upper_quartile():
    step = StepSize(4, 0, 0)
    costs = fit([Observation([step], 4, seconds, 1, False) for seconds in (0.01, 0.02, 0.03)]).unit
    assert GroupCosts(costs, 0).seconds(step, 4) == pytest.approx(0.025)


@pytest.mark.parametrize("budget", [2, 8, 64, 1024])
def test_pruning_keeps_layouts_that_fit_with_and_without_a_prefill_pool(scenario, budget):
    s = scenario("70B", budget=2 * budget)
    layouts = promising_layouts(s, Arithmetic(s), 1)
    assert [bool(each.prefill.groups) for each in layouts] == [True, False]
    assert all(budget < each.ranks <= 2 * budget for each in layouts)
    assert all(pool.each.ranks >= 2 for each in layouts for pool in each.pools.values())  # it has 141 GB


def test_a_model_that_fits_no_group_is_refused(scenario):
    with pytest.raises(KvbatonError, match="No group fits --budget 1"):
        promising_layouts(s := scenario("70B", budget=1), Arithmetic(s), 1)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["0+1", "1+1", "0+2"])
def test_a_lone_request_has_every_core_in_any_layout(scenario, layout):
    timings = outcome(scenario(platform=CPU, budget=2), layout, 0.02).trial.timings
    fastest = min(timings, key=lambda each: each.ttft)
    assert (fastest.ttft, fastest.tpot) == pytest.approx((0.105, 0.0055), rel=0.15)


def test_more_cores_do_not_shorten_the_serial_part_of_a_step(scenario):
    platform = replace(CPU, serial=StepCosts(step=0.02))
    timings = outcome(scenario(platform=platform, budget=2), "1+1", 0.02).trial.timings
    assert min(each.tpot for each in timings) == pytest.approx(0.0255, rel=0.05)


def test_the_capacity_on_cpus_allows_for_serial_parts_that_overlap(scenario):
    platform = replace(CPU, unit=StepCosts(token=0.001), serial=StepCosts(step=0.02))
    s = scenario(platform=platform, prompt=128, output=96, budget=2)
    split, unsplit = (capacity(s, layout)[1].most.requests for layout in ("1+1", "0+1"))
    assert split == pytest.approx(30 / 95 / 0.05, rel=0.02)  # one core decodes 30 streams in 50 ms
    assert unsplit < 0.9 * split


def test_a_trial_is_long_enough_to_fail_a_rate_that_cannot_be_sustained(scenario):
    s = scenario(platform=CPU, budget=2, output=1)
    most = capacity(s, "0+1")[1].most.requests
    assert [outcome(s, "0+1", share * most).trial.passed for share in (0.8, 1.15)] == [True, False]


def test_the_mean_request_does_not_depend_on_the_length_of_a_trial(scenario):
    s = replace(scenario(), traffic=RandomTraffic(Lengths(100, 900), Lengths(10, 90)))
    assert (s.mean.prompt, s.mean.output) == pytest.approx((500, 50), rel=0.01)


@pytest.mark.slow
def test_goodput_is_under_the_arithmetic_limit_and_grows_with_the_cores(scenario):
    few, many = (predicted(scenario(platform=CPU, budget=n), "1+1") for n in (2, 4))
    assert 0.6 * 2 / 0.21 < few.goodput < 2 / 0.21
    assert many.goodput == pytest.approx(2 * few.goodput, rel=0.2)
    assert few.latencies["ttft"][90] <= 2


def test_a_prefill_pool_keeps_prompts_from_pausing_streams(scenario):
    s = scenario(budget=2, prompt=2000, output=60, ttft_target=0.3)
    s = replace(s, platform=replace(s.platform, kv_bandwidth=1e11))
    split, unsplit = (outcome(s, layout, 6).trial.timings for layout in ("1+1", "0+2"))
    pauses = [sorted(each.max_gap for each in timings)[len(timings) * 3 // 4] for timings in (split, unsplit)]
    assert pauses[0] < 0.03 < 0.04 < pauses[1] < 0.05  # without one, steps are filled up to the target


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "flags", "limit"),
    [
        ("1+1", {"prompt": 4000}, Limit.TRANSFER),  # 0.35 s over TCP
        ("0+1", {"prompt": 4000, "output": 1}, Limit.PREFILL),
        ("0+1", {"output": 50, "max_sequences": 2}, Limit.SEQUENCES),
        ("0+1", {"output": 50, "kv_blocks": 40}, Limit.KV_MEMORY),
        ("0+1", {"tpot_target": 0.001}, Limit.DECODE),
    ],
)
def test_a_prediction_says_what_limits_it(scenario, layout, flags, limit):
    assert predicted(scenario(**flags), layout).limit is limit


@pytest.mark.slow
def test_a_slice_of_a_large_pool_predicts_like_a_small_pool(scenario):
    small, large = (predicted(scenario(budget=n, prompt=1000, ttft_target=0.3), f"0+{n}") for n in (4, 400))
    assert large.goodput == pytest.approx(100 * small.goodput, rel=0.11)
    assert (small.routers.meshes, large.routers.meshes > 1) == (1, True)


def test_routers_divide_the_tokens_but_not_the_reports():
    assert routers_for(10, 2_000, 300) == (1, 1)
    assert routers_for(400, 100_000, 2_000) == (1, 9)
    assert routers_for(10, 2_000, 10_000).meshes == 3


def test_a_layout_is_written_as_it_is_read():
    assert MeshLayout.parse(" 2TP2 + 1tp4pp2") == (Pool(2, Layout(2)), Pool(1, Layout(4, 2)))
    assert [str(MeshLayout.parse(text)) for text in ("0+1", "3tp1+2pp2")] == ["0+1", "3+2pp2"]
    for text in ("1", "1+0", "1tp0+1", "a+b"):
        with pytest.raises(KvbatonError, match="such as 1\\+2"):
            MeshLayout.parse(text)


def test_answers_of_one_token_need_no_decode_step_to_be_on_target(scenario):
    assert capacity(scenario(output=1, tpot_target=0.001), "0+1")[1].likely.requests > 0


def test_the_capacity_for_a_trace_is_from_all_of_it(scenario):
    trace = TraceTraffic([Request(at, 100 if at < 50 else 900, 1) for at in range(100)])
    assert replace(scenario(), traffic=trace).mean.prompt == 500
