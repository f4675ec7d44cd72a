"""The routers that a client knows of, and its channel to each."""

from collections.abc import Sequence
from typing import Any

from kvbaton.client.relay import MAX_RELAYED_BYTES, Relay
from kvbaton.common import rpc
from kvbaton.common.credentials import Metadata, Tls, bearer, is_valid_key
from kvbaton.common.errors import KvbatonError
from kvbaton.common.local_admin import fetch_admin_key
from kvbaton.protos.v1.router_pb2 import GenerateRequest, ResumeRequest
from kvbaton.protos.v1.router_pb2_grpc import RouterStub


def key_metadata(api_key: str | None) -> Metadata:
    if api_key and not is_valid_key(api_key):
        raise KvbatonError(
            "An API key has up to 1024 ASCII characters, with no space or comma.", param="api_key"
        )
    return bearer(api_key)


def admin_metadata(address: str, given: Metadata) -> Metadata:
    """For a call to Admin. It may block."""
    return bearer(fetch_admin_key(address)) or given


class Routers:
    """All calls go to the `current` router until it fails."""

    def __init__(self, api: Any, addresses: str, tls: Tls | None, relayed: bool = False) -> None:
        self._relays: dict[tuple[str, Metadata], Relay] | None = {} if relayed else None
        self._api, self._tls = api, tls
        self._configured = addresses.replace(",", " ").split()
        if not self._configured:
            raise KvbatonError("Give a router's address, such as 127.0.0.1:50051.", param="address")
        self.known, self.current = self._configured, self._configured[0]
        self.ever_reached = False  # whether any router has answered
        self.closed = False
        self._channels: dict[str, Any] = {}

    def channel(self, address: str) -> Any:
        if self.closed:
            raise KvbatonError("The client is closed.")
        if address not in self._channels:
            self._channels.setdefault(
                address, rpc.open_channel(self._api, address, self._tls, rpc.CLIENT_KEEPALIVE)
            )
        return self._channels[address]

    def stream(
        self,
        address: str,
        request: GenerateRequest | ResumeRequest,
        metadata: Metadata,
        timeout: float | None,
        may_relay: bool,
    ) -> Any:
        channel = self.channel(address)
        may_relay = may_relay and timeout is None and request.ByteSize() <= MAX_RELAYED_BYTES
        if self._relays is None or not may_relay:
            router = RouterStub(channel)
            method: Any = router.Generate if isinstance(request, GenerateRequest) else router.Resume
            return method(request, metadata=metadata, timeout=timeout)
        self._relays = {key: relay for key, relay in self._relays.items() if not relay.ended}
        if (address, metadata) not in self._relays:
            self._relays[address, metadata] = Relay(channel, metadata)
        return self._relays[address, metadata].call(request)

    def set_discovered(self, others: Sequence[str]) -> None:
        """Replaces the discovered routers. Dropped channels are not closed, as streams may still use them."""
        self.ever_reached = True
        if others:
            self.known = list(dict.fromkeys([*self._configured, *sorted({self.current, *others})]))
            self._channels = {a: channel for a, channel in list(self._channels.items()) if a in self.known}

    def fail_over_from(self, address: str) -> None:
        known = self.known
        if self.current == address:
            self.current = known[(known.index(address) + 1) % len(known) if address in known else 0]

    def close(self) -> list[Any]:
        """Returns the channels, for the caller to close with or without `await`."""
        self.closed = True
        return list(self._channels.values())
