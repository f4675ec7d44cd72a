from kvbaton.router.workers.placement import (
    Candidate,
    pick_decode,
    pick_prefill,
    with_prefix,
    worth_a_hand_off,
)


def candidate(name, uncached=1000, queued=0, sequences=0, has_room=True, placed=1, speed=1000):
    return Candidate(name, uncached, queued, sequences, has_room, placed, speed)


def test_prefill_follows_the_cache_until_the_queue_outweighs_it():
    cold = candidate("cold")
    assert pick_prefill([cold, candidate("warm", uncached=100, queued=800)]).group == "warm"
    assert pick_prefill([cold, candidate("warm", uncached=100, queued=1000)]).group == "cold"


def test_a_decode_cache_counts_for_more_when_the_group_must_compute_the_prompt():
    groups = [candidate("idle"), candidate("warm", uncached=10, sequences=2)]
    assert pick_decode(groups, 100, can_hand_off=True).group == "idle"
    assert pick_decode(groups, 100, can_hand_off=False).group == "warm"


def test_a_full_kv_cache_is_avoided_and_equal_groups_take_turns():
    assert (
        pick_decode([candidate("full", has_room=False), candidate("busy", sequences=9)], 100, True).group
        == "busy"
    )
    assert pick_decode([candidate("a", placed=2), candidate("b")], 100, True).group == "b"


def test_a_short_remainder_is_not_worth_a_hand_off():
    worth = [worth_a_hand_off(candidate("d", tokens), candidate("p"), 2) for tokens in (1, 16, 17, 1000)]
    assert worth == [False, False, True, True]


def test_one_slow_pull_does_not_keep_an_idle_decode_group_from_work():
    slow_puller = candidate("idle")._replace(pull_speed=1)
    assert pick_decode([candidate("busy", sequences=20), slow_puller], 100, True).group == "idle"


def test_idle_decode_groups_take_turns_although_their_measured_speeds_differ():
    groups = [
        candidate("used", placed=2)._replace(pull_speed=9000),
        candidate("due")._replace(pull_speed=8000),
    ]
    assert [pick_decode(groups, 100, can_hand_off).group for can_hand_off in (True, False)] == ["due", "due"]


def test_a_faster_prefill_group_takes_a_longer_queue():
    assert pick_prefill([candidate("slow"), candidate("fast", queued=2000, speed=4000)]).group == "fast"


def test_a_decode_group_takes_a_prompt_only_if_it_is_much_sooner_than_a_busy_prefill_group():
    def takes(queued, speed=1000, prefill_speed=1000):
        return not worth_a_hand_off(
            candidate("d", 200, speed=speed), candidate("p", 200, queued, speed=prefill_speed), 2
        )

    assert [takes(0), takes(400), takes(1000)] == [False, False, True]
    assert [takes(1000, speed=100), takes(0, prefill_speed=1)] == [False, False]


def test_a_hand_off_and_a_prefix_go_by_the_measured_speed_of_pulling():
    groups = [candidate("d", speed=20_000)._replace(pull_speed=speed) for speed in (0, 100_000, 1000)]
    assert [worth_a_hand_off(group, candidate("p"), 2) for group in groups] == [True, True, False]
    assert [with_prefix(group, "peer", 900).pulled for group in groups] == [900, 900, 0]
