import itertools
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbaton import KvbatonError
from kvbaton.common.settings import ServeSettings, WorkerSettings
from kvbaton.launch.autoscaler import next_steps, pool_bounds
from kvbaton.launch.reconcile import Capacity, GroupSpec, dry_run, reuse_running_groups

NUMBERS = itertools.count(100)
SETTINGS = WorkerSettings(model="m")


def specs(prefill, decode, weights_version=0, on_devices=True, **sizes):
    roles = ["prefill"] * prefill + ["decode"] * decode
    devices = ({"devices": str(i) if on_devices else None} for i in range(len(roles)))
    return [
        GroupSpec(next(NUMBERS), role, weights_version, SETTINGS.model_copy(update=update), **sizes)
        for role, update in zip(roles, devices, strict=True)
    ]


def devices_capacity(count):
    return Capacity(0, list(map(str, range(count))))


def actions_between(running, planned, capacity):
    """For example, "+d1 -p0" starts a decode group of weights version 1 and drains a prefill group of 0."""
    actions = dry_run(running, reuse_running_groups(planned, running, capacity), capacity)
    return " ".join(f"{'+' if a.is_start else '-'}{a.spec.role[0]}{a.spec.weights_version}" for a in actions)


def test_scaling_leaves_the_other_groups_alone():
    assert actions_between(specs(1, 1), specs(2, 2), devices_capacity(4)) == "+d0 +p0"
    assert actions_between(specs(2, 2), specs(1, 1), devices_capacity(4)) == "-p0 -d0"
    assert actions_between(specs(1, 3), specs(2, 2), devices_capacity(4)) == "-d0 +p0"


def test_an_update_starts_new_groups_before_draining_old_ones_and_keeps_the_pools_in_step():
    assert (
        actions_between(specs(2, 2), specs(2, 2, 1), devices_capacity(8)) == "+d1 +p1 -p0 +p1 -d0 +d1 -p0 -d0"
    )


def test_on_a_full_host_a_prefill_group_is_drained_first():
    assert actions_between(specs(1, 1), specs(1, 1, 1), devices_capacity(2)) == "-p0 +d1 -d0 +p1"


def test_the_last_decode_group_is_not_drained_to_free_capacity():
    with pytest.raises(KvbatonError, match="no room for a new decode group"):
        actions_between(specs(0, 1), specs(0, 1, 1), devices_capacity(1))


def test_a_crashed_group_is_drained_first_and_does_not_count_as_working():
    broken, working = specs(0, 2)
    running = [replace(broken, down=True), working]
    (action,) = dry_run(
        running, reuse_running_groups(specs(0, 1), running, devices_capacity(2)), devices_capacity(2)
    )
    assert (action.spec.number, action.is_start) == (broken.number, False)
    with pytest.raises(KvbatonError, match="No other decode group stays up"):
        dry_run(running, running[:1], devices_capacity(2))
    assert actions_between(running[:1], specs(0, 1, 1), devices_capacity(1)) == "-d0 +d1"


def test_groups_above_their_new_memory_share_are_replaced_only_if_memory_is_short():
    running = specs(1, 1, on_devices=False, empty_bytes=1, full_bytes=4)
    planned = specs(2, 2, on_devices=False, empty_bytes=1, full_bytes=2)
    assert actions_between(running, planned, Capacity(12, [])) == "+d0 +p0"
    assert sorted(actions_between(running, planned, Capacity(11, [])).split()) == [
        "+d0",
        "+d0",
        "+p0",
        "+p0",
        "-d0",
        "-p0",
    ]


def test_weights_that_groups_share_count_once():
    def groups(*sizes):
        return specs(*sizes, on_devices=False, weights={"shard": 10}, empty_bytes=1, full_bytes=1)

    assert actions_between(groups(1, 1), groups(2, 2), Capacity(14, [])) == "+d0 +p0"
    assert actions_between(groups(1, 1), groups(1, 1, 1), Capacity(24, [])) == "+d1 +p1 -p0 -d0"
    with pytest.raises(KvbatonError, match="no room"):
        actions_between(groups(1, 1), groups(1, 1, 1), Capacity(21, []))


def test_a_group_that_lends_gets_its_new_cores_in_place_unless_they_are_on_another_numa_node():
    def group(node, *cores):
        (spec,) = specs(0, 1, on_devices=False, weights={node: 0}, core_shares=(cores,), lends=True)
        return replace(spec, settings=SETTINGS.model_copy(update={"threads": len(cores)}))

    running, planned = group(0, 0, 1, 2, 3), [group(1, 4, 5), group(0, 0, 1)]
    new, kept = reuse_running_groups(planned, [running], Capacity(0, []))
    assert new == planned[0]
    assert (kept.number, kept.core_shares, kept.settings.threads) == (running.number, ((0, 1),), 2)


SIZES = st.tuples(st.integers(0, 4), st.integers(1, 4))


@given(SIZES, SIZES, st.integers(0, 1), st.integers(0, 3))
def test_any_rollout_keeps_a_decode_group_shares_no_device_and_completes(
    before, after, weights_version, spare
):
    running, planned = specs(*before), specs(*after, weights_version)
    capacity = devices_capacity(max(len(running), len(planned), 2) + spare)
    for action in dry_run(running, reuse_running_groups(planned, running, capacity), capacity):
        running = [*running, action.spec] if action.is_start else [s for s in running if s != action.spec]
        assert any(spec.role == "decode" for spec in running)
        assert len({name for spec in running for name in spec.devices}) == len(running)
    assert sorted(spec.fixed_config for spec in running) == sorted(spec.fixed_config for spec in planned)


def test_the_autoscaler_steps_within_its_bounds_and_shrinks_first():
    def steps(prefill, decode):
        status = {"prefill": prefill, "decode": decode}
        status = {role: {"ready": ready, "wanted": wanted} for role, (ready, wanted) in status.items()}
        return next_steps(
            {"prefill": 2, "decode": 2}, status, {"prefill": range(2, 5), "decode": range(1, 3)}
        )

    assert steps((2, 9), (2, 1)) == [("decode", 1), ("prefill", 3)]
    assert steps((2, 0), (2, 5)) == []
    assert steps((1, 2), (2, 2)) == []  # one is restarting
    assert steps((5, 5), (3, 2)) == [("decode", 1)]  # groups started elsewhere have joined


def test_bounds_default_from_the_starting_sizes_and_must_include_them():
    def bounds(**flags):
        return pool_bounds(ServeSettings(model="m", **flags), {"prefill": 0, "decode": 2})

    assert bounds(autoscale=True) == {"prefill": range(1), "decode": range(2, 9)}
    with pytest.raises(KvbatonError, match="--decode is 2, which is outside"):
        bounds(autoscale=True, max_decode=1)
    with pytest.raises(KvbatonError, match="are bounds for --autoscale"):
        bounds(max_decode=3)
