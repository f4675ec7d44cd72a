import itertools
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbaton import KvbatonError
from kvbaton.common.settings import ServeSettings, WorkerSettings
from kvbaton.launch.autoscaler import bounds_of, next_steps
from kvbaton.launch.reconcile import Room, Slot, keeping_what_fits, rehearse

NUMBERS = itertools.count(100)
SETTINGS = WorkerSettings(model="m")


def slots(prefill, decode, release=0, on_devices=True, **sizes):
    roles = ["prefill"] * prefill + ["decode"] * decode
    devices = ({"devices": str(i) if on_devices else None} for i in range(len(roles)))
    return [
        Slot(next(NUMBERS), role, release, SETTINGS.model_copy(update=own), **sizes)
        for role, own in zip(roles, devices, strict=True)
    ]


def cards(count):
    return Room(0, list(map(str, range(count))))


def walk(running, planned, room):
    moves = rehearse(running, keeping_what_fits(planned, running, room), room)
    return " ".join(f"{'+' if m.starts else '-'}{m.slot.role[0]}{m.slot.release}" for m in moves)


def test_scaling_leaves_the_other_groups_alone():
    assert walk(slots(1, 1), slots(2, 2), cards(4)) == "+d0 +p0"
    assert walk(slots(2, 2), slots(1, 1), cards(4)) == "-p0 -d0"
    assert walk(slots(1, 3), slots(2, 2), cards(4)) == "-d0 +p0"


def test_an_update_starts_before_it_stops_and_keeps_the_pools_in_step():
    assert walk(slots(2, 2), slots(2, 2, 1), cards(8)) == "+d1 +p1 -p0 +p1 -d0 +d1 -p0 -d0"


def test_on_a_full_host_a_prefill_group_makes_room():
    assert walk(slots(1, 1), slots(1, 1, 1), cards(2)) == "-p0 +d1 -d0 +p1"


def test_the_last_decode_group_is_not_stopped_for_room():
    with pytest.raises(KvbatonError, match="no room for a new decode group"):
        walk(slots(0, 1), slots(0, 1, 1), cards(1))


def test_a_group_that_is_down_goes_first_and_does_not_stand_in_for_a_working_one():
    broken, working = slots(0, 2)
    running = [replace(broken, down=True), working]
    (move,) = rehearse(running, keeping_what_fits(slots(0, 1), running, cards(2)), cards(2))
    assert (move.slot.number, move.starts) == (broken.number, False)
    with pytest.raises(KvbatonError, match="No other decode group stays up"):
        rehearse(running, running[:1], cards(2))
    assert walk(running[:1], slots(0, 1, 1), cards(1)) == "-d0 +d1"


def test_groups_that_outgrow_their_new_share_of_memory_are_replaced_only_if_it_is_short():
    running = slots(1, 1, on_devices=False, empty_bytes=1, full_bytes=4)
    planned = slots(2, 2, on_devices=False, empty_bytes=1, full_bytes=2)
    assert walk(running, planned, Room(12, [])) == "+d0 +p0"
    assert sorted(walk(running, planned, Room(11, [])).split()) == ["+d0", "+d0", "+p0", "+p0", "-d0", "-p0"]


SIZES = st.tuples(st.integers(0, 4), st.integers(1, 4))


@given(SIZES, SIZES, st.integers(0, 1), st.integers(0, 3))
def test_any_walk_keeps_a_decode_group_shares_no_device_and_arrives(before, after, release, spare):
    running, planned = slots(*before), slots(*after, release)
    room = cards(max(len(running), len(planned), 2) + spare)
    for move in rehearse(running, keeping_what_fits(planned, running, room), room):
        running = [*running, move.slot] if move.starts else [s for s in running if s != move.slot]
        assert any(slot.role == "decode" for slot in running)
        assert len({name for slot in running for name in slot.devices}) == len(running)
    assert sorted(slot.shape for slot in running) == sorted(slot.shape for slot in planned)


def test_the_autoscaler_steps_within_its_bounds_and_shrinks_first():
    def steps(prefill, decode):
        advice = {"prefill": prefill, "decode": decode}
        advice = {role: {"ready": ready, "wanted": wanted} for role, (ready, wanted) in advice.items()}
        return next_steps(
            {"prefill": 2, "decode": 2}, advice, {"prefill": range(2, 5), "decode": range(1, 3)}
        )

    assert steps((2, 9), (2, 1)) == [("decode", 1), ("prefill", 3)]
    assert steps((2, 0), (2, 5)) == []
    assert steps((1, 2), (2, 2)) == []  # one is restarting
    assert steps((5, 5), (3, 2)) == [("decode", 1)]  # others have joined


def test_bounds_follow_the_starting_sizes_and_must_hold_them():
    def bounds(**flags):
        return bounds_of(ServeSettings(model="m", **flags), {"prefill": 0, "decode": 2})

    assert bounds(autoscale=True) == {"prefill": range(1), "decode": range(2, 9)}
    with pytest.raises(KvbatonError, match="--decode is 2, which is outside"):
        bounds(autoscale=True, max_decode=1)
    with pytest.raises(KvbatonError, match="are bounds for --autoscale"):
        bounds(max_decode=3)
