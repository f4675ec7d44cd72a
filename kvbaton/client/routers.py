"""The routers that a client knows of, and its channel to each."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

from kvbaton.common import rpc
from kvbaton.common.credentials import Metadata, Tls, bearer, is_key
from kvbaton.common.errors import KvbatonError


def key_metadata(api_key: str | None) -> Metadata:
    if api_key and not is_key(api_key):
        raise KvbatonError(
            "An API key has up to 1024 ASCII characters, with no space or comma.", param="api_key"
        )
    return bearer(api_key)


class Routers:
    """It stays with one router until that fails."""

    def __init__(self, api: ModuleType, addresses: str, tls: Tls | None) -> None:
        self._api, self._tls = api, tls
        self._given = addresses.replace(",", " ").split()
        if not self._given:
            raise KvbatonError("Give a router's address, such as 127.0.0.1:50051.", param="address")
        self.known, self.current = self._given, self._given[0]
        self.reached = False  # any of them, ever
        self.closed = False
        self._channels: dict[str, Any] = {}

    def channel(self, address: str) -> Any:
        if self.closed:
            raise KvbatonError("The client is closed.")
        if address not in self._channels:
            self._channels.setdefault(address, rpc.open_channel(self._api, address, self._tls, rpc.WATCHFUL))
        return self._channels[address]

    def learn(self, others: Sequence[str]) -> None:
        """Forgotten routers' channels are dropped but not closed, since streams may still run on them."""
        self.reached = True
        if others:
            self.known = list(dict.fromkeys([*self._given, *sorted({self.current, *others})]))
            self._channels = {a: channel for a, channel in list(self._channels.items()) if a in self.known}

    def move_on_from(self, address: str) -> None:
        known = self.known
        if self.current == address:
            self.current = known[(known.index(address) + 1) % len(known) if address in known else 0]

    def close(self) -> list[Any]:
        """Returns the channels, for the caller to close in its own way."""
        self.closed = True
        return list(self._channels.values())
