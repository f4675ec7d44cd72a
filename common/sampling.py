"""Rules about a request's sampling parameters that routers and worker groups must agree on.

The parameters have one form everywhere: the `Sampling` message of types.proto, which documents them.
"""

from collections.abc import Collection

from kvbaton.common.errors import KvbatonError
from kvbaton.protos.v1.types_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_UNSPECIFIED,
    FinishReason,
    Sampling,
)


def with_defaults(given: Sampling) -> Sampling:
    """A copy in which each constant default that is not zero is filled in."""
    sampling = Sampling(n=1, temperature=1, top_p=1, repetition_penalty=1)
    sampling.MergeFrom(given)
    sampling.DiscardUnknownFields()
    return sampling


def finish_reason(sampling: Sampling, token: int, num_output: int) -> FinishReason.ValueType:
    """Why a choice ends with `token`, which brings it to `num_output` tokens; 0 if it continues.

    Stop strings are not checked here, since only the router has the text.
    """
    if num_output > sampling.min_tokens and token in sampling.stop_token_ids:
        return FINISH_REASON_STOP
    return FINISH_REASON_LENGTH if num_output >= sampling.max_tokens else FINISH_REASON_UNSPECIFIED


def check_token_ids(param: str, ids: Collection[int], vocabulary: int) -> None:
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < vocabulary:
            message = f"{param} has the token id {token}, but this model's ids are 0 to {vocabulary - 1}."
            raise KvbatonError(message, param=param)
