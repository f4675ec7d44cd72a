"""The Admin service. It drains a group itself, and forwards Scale and Update to `kvbaton serve`."""

import secrets
from contextlib import AbstractAsyncContextManager, nullcontext

from kvbaton.common import rpc
from kvbaton.common.credentials import Authenticator
from kvbaton.common.errors import Code, KvbatonError, excerpt
from kvbaton.common.local_admin import offer_admin_key
from kvbaton.common.settings import RoutingSettings
from kvbaton.protos.v1.router_pb2 import DrainRequest, DrainResponse, Rollout, ScaleRequest, UpdateRequest
from kvbaton.protos.v1.worker_pb2 import Command, Empty
from kvbaton.router.workers.launcher_client import LauncherClient
from kvbaton.router.workers.registry import WorkerRegistry


class AdminService:
    def __init__(
        self, settings: RoutingSettings, registry: WorkerRegistry, launcher: LauncherClient | None
    ) -> None:
        self._settings, self._registry, self._launcher = settings, registry, launcher
        self._generated_key = None if settings.api_key or settings.admin_key else secrets.token_hex(32)
        key = settings.admin_key or self._generated_key
        self._authenticator = Authenticator([key] if key else [], "admin key (--admin-key)")

    def offer_key(self, host: str, port: int) -> AbstractAsyncContextManager[None]:
        """A router with no keys at all has made one, for the user who started it."""
        return offer_admin_key(self._generated_key, host, port) if self._generated_key else nullcontext()

    def authenticate(self, authorization: str | None) -> None:
        if not self._authenticator.tenants:
            raise KvbatonError("Admin is closed. Start the router with --admin-key.", Code.PERMISSION_DENIED)
        try:
            self._authenticator.authenticate(authorization)
        except KvbatonError:
            if not self._generated_key:
                raise
            message = (
                "Admin is only for the kvbaton commands and Python clients of the user who started this "
                "router, on its host. For any other caller, start it with --admin-key."
            )
            raise KvbatonError(message, Code.PERMISSION_DENIED) from None

    async def Drain(self, request: DrainRequest, context: rpc.Context) -> DrainResponse:
        if (group := self._registry.groups.get(request.group_id)) is None:
            message = f"No group has the id {excerpt(request.group_id)}. `kvbaton status` lists them."
            await rpc.abort(context, KvbatonError(message, Code.NOT_FOUND, "group_id"))
        group.send(Command(drain=Empty()))
        return DrainResponse()

    async def Scale(self, request: ScaleRequest, context: rpc.Context) -> Rollout:
        instead = "start or stop `kvbaton prefill` and `kvbaton decode`; on Kubernetes, use `kubectl scale`"
        return await self._forward(request, context, instead)

    async def Update(self, request: UpdateRequest, context: rpc.Context) -> Rollout:
        instead = "start groups with the new weights and drain the old; on Kubernetes, apply the new model"
        return await self._forward(request, context, instead)

    async def _forward(
        self, request: ScaleRequest | UpdateRequest, context: rpc.Context, instead: str
    ) -> Rollout:
        try:
            if self._launcher is None:
                message = (
                    f"No `kvbaton serve` started this router, so it cannot start groups. Instead, {instead}."
                )
                raise KvbatonError(message, Code.FAILED_PRECONDITION)
            return await self._launcher.forward(request)
        except KvbatonError as error:
            await rpc.abort(context, error)
