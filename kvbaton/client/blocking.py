"""The blocking client."""

import time
from collections.abc import Callable, Generator, Sequence
from typing import Any, Self, Unpack

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from kvbaton.client import messages, requests
from kvbaton.client.messages import DEFAULT_ADDRESS, ChatOptions, Completion, Event, Json, Options, Prompt
from kvbaton.client.resumable import ResumableRequest
from kvbaton.client.routers import Routers, admin_metadata, key_metadata
from kvbaton.common import rpc
from kvbaton.common.credentials import File, Tls
from kvbaton.protos.v1 import router_pb2 as pb
from kvbaton.protos.v1.router_pb2_grpc import AdminStub, RouterStub


class Client:
    """Talks to a mesh's routers. Threads may share one, and every failure is a `KvbatonError`.

    `address` may list several routers, with commas. The client discovers the others, and if a router dies
    or freezes, its streams continue through another. `timeout` limits every call that does not stream.
    A prompt is a text, a list of token ids, or a list of `{"role": ..., "content": ...}`.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        timeout: float = 30.0,
        *,
        api_key: str | None = None,
        tls_ca: File = None,
        tls_cert: File = None,
        tls_key: File = None,
        tls_server_name: str | None = None,
    ) -> None:
        self._routers = Routers(grpc, address, Tls.read(tls_ca, tls_cert, tls_key, tls_server_name))
        self._timeout, self._metadata = timeout, key_metadata(api_key)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for channel in self._routers.close():
            channel.close()

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        return Completion.of(self.stream(prompt, **options))

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Generator[Event]:
        """Yields events as they come. Closing the generator frees the request's blocks."""
        return self._events(ResumableRequest.new(self._routers, self._metadata, prompt, options))

    def resume(self, request_id: str) -> Generator[Event]:
        """Takes over a request that the journal holds, and yields its events from the beginning."""
        return self._events(ResumableRequest.by_id(self._routers, self._metadata, request_id))

    def cancel(self, request_id: str) -> None:
        """Ends a request permanently; its stream raises CANCELLED."""
        self._call(RouterStub, "Cancel", pb.CancelRequest(request_id=request_id))

    def get_request(self, request_id: str) -> dict[str, Any]:
        """A request's state, prompt, parameters and tokens so far."""
        request = pb.GetRequestRequest(request_id=request_id)
        return messages.record_json(self._call(RouterStub, "GetRequest", request))

    def tokenize(
        self, prompt: str | Sequence[Json], add_special_tokens: bool = True, **options: Unpack[ChatOptions]
    ) -> list[int]:
        request = requests.tokenize_request(prompt, not add_special_tokens, options)
        return list(self._call(RouterStub, "Tokenize", request).token_ids)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return str((self._call(RouterStub, "Detokenize", requests.detokenize_request(token_ids))).text)

    def status(self) -> dict[str, Any]:
        """The JSON of the gateway's `/status`."""
        status = self._call(RouterStub, "Status", pb.StatusRequest())
        self._routers.set_discovered([router.address for router in status.routers[1:]])
        return messages.status_json(status)

    def ready(self) -> bool:
        """Whether a request can be served now. It needs no key."""
        health: HealthCheckResponse = self._call(HealthStub, "Check", HealthCheckRequest())
        return health.status == HealthCheckResponse.SERVING

    def drain(self, group_id: str) -> None:
        """Makes a group move its running requests to other groups and exit."""
        self._call(AdminStub, "Drain", pb.DrainRequest(group_id=group_id))

    def scale(self, prefill: int | None = None, decode: int | None = None) -> dict[str, Any]:
        """Sets the pools' sizes, and returns the `Rollout` at once. With no size, it changes nothing."""
        return messages.rollout_json(self._call(AdminStub, "Scale", requests.scale_request(prefill, decode)))

    def update(self, model: str, revision: str | None = None) -> dict[str, Any]:
        """Begins a rolling update to other weights. `scale()` tells when it is done."""
        return messages.rollout_json(
            self._call(AdminStub, "Update", requests.update_request(model, revision))
        )

    def _events(self, request: ResumableRequest) -> Generator[Event]:
        while not request.finished:
            call = request.call()
            try:
                for message in call:
                    if request.on_event(message):
                        yield request.convert(message)
            except grpc.RpcError as error:
                if not request.finished:
                    time.sleep(request.retry_delay(error))
            finally:
                call.cancel()

    def _call(self, stub: Callable[[Any], object], method: str, request: object) -> Any:
        """Tries each router once."""
        for routers_left in reversed(range(len(self._routers.known))):
            address = self._routers.current
            call = getattr(stub(self._routers.channel(address)), method)
            metadata = admin_metadata(address, self._metadata) if stub is AdminStub else self._metadata
            try:
                return call(request, timeout=self._timeout, metadata=metadata)
            except grpc.RpcError as error:
                if not (routers_left and rpc.is_connection_lost(error)):
                    raise rpc.error_from(error, address) from None
                self._routers.fail_over_from(address)
        raise AssertionError("a client knows at least one router")
