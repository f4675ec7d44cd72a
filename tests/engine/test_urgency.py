from kvbaton.engine.core.step_builder import Chunk
from kvbaton.engine.core.urgency import Urgency
from tests.support.engine import new_sequence

TARGET, NOW = 0.05, 100.0


def decoding(deadline, is_decode=True):
    sequence = new_sequence([1], [2])
    sequence.next_token_deadline = deadline
    return Chunk(sequence, 1, 2, (0,), is_decode=is_decode)


def test_a_step_is_urgent_if_it_is_too_slow_or_a_stream_is_over_a_token_behind():
    urgency = Urgency(TARGET)
    assert not urgency.is_urgent([decoding(NOW), decoding(0)], 0.03, NOW)
    assert urgency.is_urgent([decoding(NOW), decoding(NOW - 0.02)], 0.03, NOW)
    assert urgency.is_urgent([decoding(0)], 0.045, NOW)


def test_a_step_with_a_prompt_is_never_urgent():
    assert not Urgency(TARGET).is_urgent([decoding(NOW - 1), decoding(0, is_decode=False)], 1, NOW)


def share_of_time_in_urgent_steps(seconds_on_all_cores):
    urgency, now, urgent = Urgency(TARGET), 0.0, 0.0
    while now < 1000 * seconds_on_all_cores:
        if urgency.is_urgent([decoding(0)], 1, now):
            urgent += seconds_on_all_cores
            urgency.observe(seconds_on_all_cores, now := now + seconds_on_all_cores)
        else:
            now += 2 * seconds_on_all_cores
    return urgent / now


def test_prefill_keeps_its_cores_if_taking_them_cannot_meet_the_target():
    assert share_of_time_in_urgent_steps(0.03) == 1
    assert share_of_time_in_urgent_steps(0.045) < 0.1
    assert share_of_time_in_urgent_steps(0.3) < 0.1
