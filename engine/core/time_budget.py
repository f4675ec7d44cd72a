"""How long a step may take, so that prompts do not push decoding sequences past the TPOT target.

A short prompt chunk costs far more per token than a long one. So prompts do not get a small part of every
step. They get long steps while every decoding sequence can afford the delay, and almost nothing otherwise.
A sequence can afford it if it is ahead of the target, or has enough tokens left to catch up.
"""

from kvbaton.engine.core.sequence import Sequence

HEADROOM = 0.85  # the share of the target to plan with; the rest covers wrong predictions and overhead
MIN_LONG_STEP, MAX_LONG_STEP = 2, 3  # a step with a long prompt chunk lasts this many TPOT targets
# While a group lends its cores, its steps start at most this far apart: the longer of these seconds and this
# many times a step's length. Longer waits gain little, and may outlast the other group's prompt.
MAX_LENDING_GAP, MAX_LENDING_STEPS = 0.2, 10
CATCH_UP_TOKENS = 32  # the most future tokens to count on, since a sequence may stop before max_tokens


def steady_limit(target: float, decode_seconds: float) -> float:
    """Seconds that every step could take. If decoding alone misses the target, prompts get half the time."""
    return HEADROOM * target if decode_seconds < HEADROOM * target else 2 * decode_seconds


def latest_start(target: float, decoding: list[Sequence], decode_seconds: float, last_start: float) -> float:
    """Until when the next step can wait, with no stream late and no gap between tokens over the target."""
    per_token = HEADROOM * target
    deadline = min(s.next_token_deadline for s in decoding)  # of the last token; 0 if it has none
    on_time = deadline + per_token - decode_seconds if deadline else 0
    return min(on_time, last_start + min(per_token, max(MAX_LENDING_GAP, MAX_LENDING_STEPS * decode_seconds)))


def next_step_limit(target: float, decoding: list[Sequence], decode_seconds: float, now: float) -> float:
    """Seconds for the step in which these sequences each get a token. It moves their deadlines on."""
    per_token = HEADROOM * target
    just_handed_off = any(sequence.just_handed_off for sequence in decoding)
    for sequence in decoding:
        sequence.just_handed_off = False
    if not decoding or decode_seconds >= per_token:
        for sequence in decoding:
            sequence.next_token_deadline = 0  # it cannot catch up, so its delay so far is forgotten
        return steady_limit(target, decode_seconds)
    slack = 0 if just_handed_off else MAX_LONG_STEP * target  # its client would see two long steps as one
    for sequence in decoding:
        sequence.next_token_deadline = (sequence.next_token_deadline or now) + per_token
        tokens_left = min(sequence.request.sampling.max_tokens - sequence.num_output - 1, CATCH_UP_TOKENS)
        can_catch_up = max(tokens_left, 1e-9) * (per_token - decode_seconds)  # 0 * infinity would be NaN
        slack = min(slack, sequence.next_token_deadline - now + can_catch_up)
    return slack if slack >= MIN_LONG_STEP * target else 0
