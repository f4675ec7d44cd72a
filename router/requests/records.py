"""A request as a `RequestRecord`, which the journal stores and GetRequest returns."""

from kvbaton.protos.v1.router_pb2 import RequestRecord
from kvbaton.router.requests.request import RouterRequest


def input_record(request: RouterRequest) -> RequestRecord:
    """The fields that never change."""
    return RequestRecord(
        request_id=request.id,
        prompt_token_ids=request.prompt,
        sampling=request.sampling,
        chat=request.format is not None,
        format=request.format,
        adapter=request.adapter,
        echo=request.echo,
    )


def progress_record(request: RouterRequest) -> RequestRecord:
    record = RequestRecord(
        state=request.state,
        cached_tokens=request.cached_tokens,
        epoch=request.epoch,
        weights=request.weights_digest,
        isolated_crashes=request.crashes.isolated_crashes,
    )
    for choice in request.choices:
        added = record.choices.add(token_ids=choice.tokens, finish_reason=choice.finish_reason)
        added.MergeFrom(choice.scored)
    return record


def whole_record(request: RouterRequest) -> RequestRecord:
    record = input_record(request)
    record.MergeFrom(progress_record(request))
    return record
