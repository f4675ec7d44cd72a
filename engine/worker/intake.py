"""Checks a router's `AddRequest` against the group's limits, and turns it into the engine's request."""

from kvbaton.common.errors import KvbatonError, excerpt
from kvbaton.common.sampling import check_token_ids
from kvbaton.common.tracing import start_span
from kvbaton.engine.core.request import EngineRequest
from kvbaton.protos.v1.types_pb2 import GroupInfo
from kvbaton.protos.v1.worker_pb2 import AddRequest


class Intake:
    def __init__(self, role: str, info: GroupInfo, vocabulary: int) -> None:
        self._role, self._info, self._vocabulary = role, info, vocabulary
        self._adapter_ids = {name: id for id, name in enumerate(sorted(info.adapters), 1)}

    def check(self, add: AddRequest) -> None:
        """The router has validated the request. This guards only the group's own memory and queue."""
        sampling, limit = add.sampling, self._info.max_tokens
        ids = [*add.prompt_token_ids, *add.output_token_ids, *sampling.logit_bias, *sampling.stop_token_ids]
        check_token_ids("The request", ids, self._vocabulary)
        if not (add.prompt_token_ids and len(add.prompt_token_ids) + sampling.max_tokens <= limit):
            raise KvbatonError(f"The request is empty, or longer than this group's {limit} tokens.")
        if add.adapter and add.adapter not in self._adapter_ids:
            raise KvbatonError(f"This group has no adapter {excerpt(add.adapter)}.")
        if not (0 < len(add.choices) <= sampling.n and len(add.output_token_ids) < sampling.max_tokens):
            raise KvbatonError("The attempt has nothing left to generate.")

    def request(self, attempt_id: int, add: AddRequest) -> EngineRequest:
        """Starts the request's span, which the caller must end."""
        span = start_span(self._role, add.traceparent)
        span.set_attributes(earlier_tokens=len(add.output_token_ids))
        prompt = add.prompt_token_ids[:]
        request = EngineRequest(
            attempt_id, prompt, add.sampling, add.request_key, add.epoch, span, add.tenant
        )
        request.history_length = len(prompt) - add.generation_prompt_tokens
        if add.adapter:
            request.adapter_id = self._adapter_ids[add.adapter]
            request.adapter_digest = self._info.adapters[add.adapter]
        return request
