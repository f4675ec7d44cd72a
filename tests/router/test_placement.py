from kvbaton.router.workers.placement import (
    REMEASURE_AFTER,
    Candidate,
    pick_decode,
    pick_prefill,
    worth_a_hand_off,
)


def candidate(name, uncached=1000, queued=0, sequences=0, has_room=True, placed=1, speed=1000):
    return Candidate(name, uncached, queued, sequences, has_room, placed, speed)


def test_prefill_follows_the_cache_until_the_queue_outweighs_it():
    cold = candidate("cold")
    assert pick_prefill([cold, candidate("warm", uncached=100, queued=800)], 2).group == "warm"
    assert pick_prefill([cold, candidate("warm", uncached=100, queued=1000)], 2).group == "cold"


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


def test_a_faster_prefill_group_takes_a_longer_queue():
    assert pick_prefill([candidate("slow"), candidate("fast", queued=2000, speed=4000)], 2).group == "fast"


def test_a_slow_prefill_group_is_measured_again_only_with_a_prompt_that_it_serves_in_time():
    def is_picked(**changes):
        slow = candidate("slow")._replace(passed_over=REMEASURE_AFTER)._replace(**changes)
        return pick_prefill([candidate("fast", speed=4000), slow], 3).group == "slow"

    assert is_picked()
    assert is_picked(passed_over=0, placed=0)
    for changes in (
        {"passed_over": 1},
        {"speed": 600},
        {"queued": 1},
        {"uncached": 1016},
        {"has_room": False},
    ):
        assert not is_picked(**changes)


def test_a_decode_group_helps_when_idle_or_when_the_target_is_near_and_only_if_it_is_sooner():
    def helps(queued, sequences, speed):
        return not worth_a_hand_off(
            candidate("d", 200, 0, sequences, speed=speed), candidate("p", 200, queued), 2
        )

    assert [helps(0, 0, 2000), helps(100, 0, 1000), helps(100, 3, 1000)] == [False, True, False]
    assert [helps(900, 3, 500), helps(900, 3, 100)] == [True, False]


def test_a_busy_decode_group_takes_only_short_prompts_from_a_prefill_group_that_borrows_its_cores():
    decode = candidate("d", 200, 0, 3, speed=500)._replace(core_table_id="a")
    prefills = (candidate("p", 200, 900)._replace(core_table_id=table) for table in ("a", "b", ""))
    assert [worth_a_hand_off(decode, prefill, 2) for prefill in prefills] == [True, False, False]
    assert not worth_a_hand_off(decode._replace(uncached=40), decode._replace(queued=900, sequences=0), 2)
