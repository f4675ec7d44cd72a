"""The blocking client."""

from collections.abc import Generator, Mapping, Sequence
from typing import Any, Self, Unpack

import grpc

from kvbaton.client import messages
from kvbaton.client.messages import DEFAULT_ADDRESS, Completion, Event, Options, Prompt
from kvbaton.common import rpc
from kvbaton.protos.v1 import router_pb2 as pb
from kvbaton.protos.v1.router_pb2_grpc import RouterStub


class Client:
    """Talks to a router. Threads may share one, and every failure is a `KvbatonError`.

    A prompt is a text, a list of token ids, or a list of `{"role": ..., "content": ...}`.
    `timeout` limits every call but `generate` and `stream`.
    """

    def __init__(self, address: str = DEFAULT_ADDRESS, timeout: float = 30.0) -> None:
        self.address, self._timeout = address, timeout
        self._channel = grpc.insecure_channel(address, options=rpc.CHANNEL_OPTIONS)
        self._router = RouterStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        return Completion.of(self.stream(prompt, **options))

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Generator[Event]:
        """Yields events as they come. Closing the generator frees the request's blocks."""
        call = self._router.Generate(messages.generate_request(prompt, options))
        try:
            first = None
            for event in call:
                first = first or event
                yield Event.of(event, first)
        except grpc.RpcError as error:
            raise rpc.error_from(error, self.address) from None
        finally:
            call.cancel()

    def cancel(self, request_id: str) -> None:
        """Ends a request for good; its stream raises CANCELLED."""
        self._call(self._router.Cancel, pb.CancelRequest(request_id=request_id))

    def get_request(self, request_id: str) -> dict[str, Any]:
        """A request's state, prompt, parameters and tokens so far."""
        return messages.record_json(
            self._call(self._router.GetRequest, pb.GetRequestRequest(request_id=request_id))
        )

    def tokenize(self, prompt: str | Sequence[Mapping[str, str]]) -> list[int]:
        return list(self._call(self._router.Tokenize, messages.tokenize_request(prompt)).token_ids)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return str(self._call(self._router.Detokenize, messages.detokenize_request(token_ids)).text)

    def status(self) -> dict[str, Any]:
        """The JSON of the gateway's `/status`."""
        return messages.status_json(self._call(self._router.Status, pb.StatusRequest()))

    def _call(self, method: Any, request: object) -> Any:
        try:
            return method(request, timeout=self._timeout)
        except grpc.RpcError as error:
            raise rpc.error_from(error, self.address) from None
