"""The one place where a request's sampling parameters are checked and their defaults filled in."""

import secrets
from collections.abc import Collection, Iterable

from kvbaton.common import limits
from kvbaton.common.errors import KvbatonError
from kvbaton.common.sampling import check_token_ids, with_defaults
from kvbaton.protos.v1.types_pb2 import Sampling

RANGES: dict[str, tuple[float, float]] = {
    "n": (1, limits.MAX_CHOICES),
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "top_k": (-1, 2**31 - 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "top_logprobs": (0, limits.MAX_TOP_LOGPROBS),
}


def check_request_id(request_id: str) -> str:
    if not limits.REQUEST_ID.fullmatch(request_id):
        raise KvbatonError("request_id must have 1 to 128 letters, digits and _.:-", param="request_id")
    return request_id


def validate(
    prompt: Collection[int], given: Sampling, *, vocabulary: int, max_model_len: int, eos: Iterable[int] = ()
) -> Sampling:
    """Returns the parameters as the journal and the worker groups get them.

    A constraint must already be in the form of a grammar. The `eos` tokens are added to the stop tokens.
    """
    if not prompt:
        raise KvbatonError("The prompt is empty. Give at least one token.", param="prompt")
    sampling = with_defaults(given)
    sampling.max_tokens = _max_tokens(given, len(prompt), max_model_len)
    check_token_ids("prompt", prompt, vocabulary)
    _check_logit_bias(given, vocabulary)
    sampling.stop_token_ids[:] = _stop_tokens(given, vocabulary, eos)
    _check_stop_strings(given)
    if len(given.cache_salt) > limits.MAX_SALT_LENGTH:
        raise KvbatonError(f"cache_salt may have {limits.MAX_SALT_LENGTH} characters.", param="cache_salt")
    if given.batch_id and not limits.REQUEST_ID.fullmatch(given.batch_id):
        raise KvbatonError("batch_id must have up to 128 letters, digits and _.:-", param="batch_id")
    for name, (low, high) in (RANGES | {"min_tokens": (0, sampling.max_tokens)}).items():
        _check_range(name, getattr(sampling, name), low, high)
    _check_combinations(sampling, len(prompt))

    sampling.top_k, sampling.ignore_eos = max(given.top_k, 0), False
    if not given.HasField("seed"):
        sampling.seed = secrets.randbits(53)  # which JSON holds exactly
    if not given.grammar:
        sampling.ClearField("constraint")
    return sampling


def _check_range(param: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # also false for NaN
        raise KvbatonError(f"{param} must be from {low} to {high}, not {value}.", param=param)


def _max_tokens(given: Sampling, prompt_tokens: int, max_model_len: int) -> int:
    room = max_model_len - prompt_tokens
    cause = (
        f"This model's maximum context length is {max_model_len} tokens, and the prompt has {prompt_tokens}"
    )
    if room < 1:
        raise KvbatonError(f"{cause}. Shorten the prompt.", param="prompt")
    if not given.HasField("max_tokens"):
        return room
    if given.max_tokens > room:
        message = f"{cause}, which leaves {room}, not {given.max_tokens}. Lower max_tokens."
        raise KvbatonError(message, param="max_tokens")
    _check_range("max_tokens", given.max_tokens, 0 if given.echo else 1, room)
    return given.max_tokens


def _check_logit_bias(given: Sampling, vocabulary: int) -> None:
    if len(given.logit_bias) > limits.MAX_BIASES:
        raise KvbatonError(f"logit_bias may have {limits.MAX_BIASES} tokens.", param="logit_bias")
    check_token_ids("logit_bias", given.logit_bias, vocabulary)
    for bias in given.logit_bias.values():
        _check_range("logit_bias", bias, -100, 100)


def _stop_tokens(given: Sampling, vocabulary: int, eos: Iterable[int]) -> list[int]:
    check_token_ids("stop_token_ids", given.stop_token_ids, vocabulary)
    tokens = {*given.stop_token_ids, *(() if given.ignore_eos else eos)}
    if len(tokens) > limits.MAX_STOP_TOKENS:
        raise KvbatonError(f"Give at most {limits.MAX_STOP_TOKENS} stop tokens.", param="stop_token_ids")
    if given.min_tokens and len(tokens) >= vocabulary:
        raise KvbatonError("min_tokens cannot be met when every token stops.", param="stop_token_ids")
    return sorted(tokens)


def _check_stop_strings(given: Sampling) -> None:
    if len(given.stop) > limits.MAX_STOP_STRINGS:
        raise KvbatonError(f"Give at most {limits.MAX_STOP_STRINGS} stop strings.", param="stop")
    if not all(0 < len(stop) <= limits.MAX_STOP_LENGTH for stop in given.stop):
        raise KvbatonError(f"A stop string must have 1 to {limits.MAX_STOP_LENGTH} characters.", param="stop")


def _check_combinations(s: Sampling, prompt_tokens: int) -> None:
    if s.top_logprobs and not s.logprobs:
        raise KvbatonError("top_logprobs needs logprobs to be set.", param="top_logprobs")
    if len(s.grammar) > limits.MAX_GRAMMAR_LENGTH:
        most = f"{limits.MAX_GRAMMAR_LENGTH:,} characters"
        raise KvbatonError(f"The constraint is over {most}. Give a smaller one.")
    if s.echo and s.n * prompt_tokens * (1 + s.top_logprobs) > limits.MAX_ECHOED_LOGPROBS:
        most = f"{limits.MAX_ECHOED_LOGPROBS:,} tokens, alternatives included"
        raise KvbatonError(f"echo sends back at most {most}. Lower n or logprobs.", param="echo")
