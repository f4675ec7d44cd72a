import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.protos.v1.types_pb2 import GroupInfo, Load
from kvbaton.router.scaling.demand import (
    WINDOWS_TO_SHRINK,
    decode_demand,
    decode_utilization,
    prefill_demand,
    wanted_groups,
)

INFO = GroupInfo(kv_blocks_total=100, block_size=16, max_sequences=50)


def wanted_after(demand, current, windows=WINDOWS_TO_SHRINK):
    return wanted_groups([demand] * windows, current, 1)


def test_prefill_grows_only_when_its_backlog_threatens_the_target():
    assert [wanted_after(prefill_demand(1.0, backlog, 2), 1) for backlog in (0.5, 1.5, 50)] == [1, 2, 2]
    assert wanted_after(prefill_demand(1.0, 1.5, ttft_target=10), 1) == 1
    assert wanted_after(prefill_demand(9.0, 50, 2), 9) == 12


def test_rare_long_prompts_call_for_no_more_groups():
    assert wanted_after(prefill_demand(0.2, 3, 2), 1) == 1


@pytest.mark.parametrize(
    ("load", "share"),
    [
        (Load(streams=5, stream_step=0.035, quickest_step=0.02), 0.5),
        (Load(streams=5, stream_tokens=1200), 0.75),
        (Load(streams=40), 0.8),
        (Load(streams=1, stream_step=0.2, quickest_step=0.08), 0.8 / 6),  # no group could be quicker
        (Load(streams=2, stream_step=0.085, quickest_step=0.08), 0.25),
        (Load(running=30, waiting=99, kv_blocks_in_use=100), 0),  # reserved for prompts
    ],
)
def test_a_decode_group_is_as_full_as_its_scarcest_resource(load, share):
    assert decode_utilization(INFO, load, 0.05) == pytest.approx(share, rel=1e-4)


def test_one_window_moves_nothing_and_shrinking_takes_many_quiet_windows():
    low, high = decode_demand(0.1), decode_demand(3)
    assert [wanted_groups(h, 1, 1) for h in ([high], [low, high], [high, high])] == [1, 1, 4]
    assert [wanted_groups([high] + [low] * n, 4, 1) for n in (WINDOWS_TO_SHRINK - 1, WINDOWS_TO_SHRINK)] == [
        4,
        1,
    ]


def test_an_idle_or_empty_pool_keeps_its_minimum():
    idle = [decode_demand(0)] * WINDOWS_TO_SHRINK
    assert [wanted_groups(idle, 3, 0), wanted_groups(idle, 3, 1), wanted_groups([], 0, 1)] == [0, 1, 1]


@given(
    st.sampled_from([decode_demand, lambda busy_groups: prefill_demand(busy_groups, math.inf, 2)]),
    st.floats(0.01, 100),
    st.lists(st.floats(0.88, 1.12), min_size=40, max_size=80),
    st.integers(1, 200),
)
def test_a_noisy_but_steady_load_never_makes_a_pool_oscillate(demand_of, load, noise, size):
    history, directions = [], set()
    for factor in noise:
        history.append(demand_of(load * factor))
        wanted = wanted_groups(history, size, 1)
        directions |= {wanted > size} if wanted != size else set()
        size = wanted
    assert len(directions) <= 1


@given(st.integers(1, 60), st.floats(0.005, 0.1), st.floats(0.0001, 0.05), st.integers(1, 12))
def test_resizing_under_the_same_sequences_never_makes_a_pool_oscillate(
    sequences, quickest, per_sequence, size
):
    def load(count):
        return Load(streams=count, stream_step=quickest + per_sequence * (count - 1), quickest_step=quickest)

    directions = []
    for _ in range(40):
        counts = [len(range(group, sequences, size)) for group in range(size)]
        wanted = wanted_after(
            decode_demand(sum(decode_utilization(INFO, load(count), 0.05) for count in counts)), size
        )
        directions.append((wanted > size) - (wanted < size))
        size += directions[-1]
    assert not {-1, 1} <= set(directions)
