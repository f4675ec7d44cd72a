"""The routers that the gateway talks to: given ones, or those that are registered in Redis."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any, Unpack

from starlette.requests import Request

from kvbaton.client.aio import AsyncClient
from kvbaton.client.messages import DEFAULT_ADDRESS, Options, Prompt
from kvbaton.common.credentials import bearer_key
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.request_log import GATEWAY_HEADER, gateway_proof
from kvbaton.common.response_store import ResponseStore
from kvbaton.common.service import log
from kvbaton.common.settings import GatewaySettings, TlsSettings
from kvbaton.common.store import RedisStore
from kvbaton.gateway.discovery import RouterPicker
from kvbaton.gateway.progress import TrackedRequest
from kvbaton.gateway.stored_responses import StoredResponses
from kvbaton.protos.v1.router_pb2 import Event

STATUS_SECONDS = 5


class RouterClient(AsyncClient):
    proof = ""  # the value of GATEWAY_HEADER

    def new_request(self, prompt: Prompt, **options: Unpack[Options]) -> TrackedRequest:
        metadata = (*self._metadata, (GATEWAY_HEADER, self.proof))
        return TrackedRequest.new(self._routers, metadata, prompt, options)

    def raw_events(self, request: TrackedRequest) -> AsyncGenerator[Event]:
        """`stream`, with the router's own messages. Converting one with many logprobs would take seconds."""
        return self._events_with_failover(request)

    def _timeout_of(self, method: str) -> float | None:
        """Tokenizing may wait in the router's sandbox, as a request does. Pings detect a frozen router."""
        return None if method in ("Tokenize", "Detokenize") else self._timeout


class Upstream:
    def __init__(
        self, settings: GatewaySettings, store: RedisStore | None, responses: ResponseStore | None
    ) -> None:
        self._tls, self._authenticator = settings.subset(TlsSettings), settings.authenticator()
        self._key_names, self._proof = dict(settings.key_names()), gateway_proof(settings.mesh_token)
        self._responses = responses
        self._store = None if settings.address else store
        self._client = None if self._store else self._connect(settings.address or DEFAULT_ADDRESS)
        self._picker, self._has_no_token = RouterPicker(settings), not settings.mesh_token
        self._why_no_router = "Redis has not answered yet. Try again shortly."
        self._model: str | None = None

    def client(self, request: Request) -> RouterClient:
        """Checks the caller's API key. The returned client forwards it, so the router knows the tenant."""
        self._authenticate(request)
        return self._any_client().with_key(bearer_key(_authorization(request)))

    def responses(self, request: Request) -> StoredResponses:
        """Checks the caller's API key, and gives the responses that were made with it."""
        return StoredResponses(self._responses, self._authenticate(request))

    async def ready(self) -> bool:
        return await self._any_client().ready()

    async def status(self, client: AsyncClient) -> dict[str, Any]:
        status = await client.status()
        self._model = status["model"]
        return status

    async def model(self, client: AsyncClient) -> str:
        return self._model or str((await self.status(client))["model"])

    async def watch_routers(self) -> None:
        while True:
            if self._store:
                try:
                    addresses = self._picker.addresses(await self._store.routers(self._has_no_token))
                    self._client = self._client or self._connect(addresses[0])
                    self._client.add_routers(addresses)
                except KvbatonError as error:
                    if error.message != self._why_no_router and self._store.reachable:
                        log.info(error.message)
                    self._why_no_router = error.message
            elif self._client:  # otherwise failovers would leave all sidecar gateways on the oldest routers
                await self._client.prefer_first_router()
            await asyncio.sleep(0.5)

    def _authenticate(self, request: Request) -> str:
        tenant = self._authenticator.authenticate(_authorization(request))
        request.scope["log_line"].key = self._key_names[tenant]
        return tenant

    def _connect(self, addresses: str) -> RouterClient:
        client = RouterClient(addresses, STATUS_SECONDS, relayed=True, **self._tls)
        client.proof = self._proof
        return client

    def _any_client(self) -> RouterClient:
        if self._client is None:
            raise KvbatonError(self._why_no_router, Code.UNAVAILABLE)
        return self._client


def _authorization(request: Request) -> str | None:
    """Anthropic's clients send their key in a header of its own."""
    key = request.headers.get("x-api-key")
    return request.headers.get("authorization") or (key and f"Bearer {key}")
