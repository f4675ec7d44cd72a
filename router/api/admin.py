"""The Admin service. It drains a group itself, and forwards Scale and Update to `kvbaton serve`."""

from kvbaton.common import rpc
from kvbaton.common.credentials import Authenticator
from kvbaton.common.errors import Code, KvbatonError, excerpt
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
        self._authenticator = Authenticator(
            [settings.admin_key] if settings.admin_key else [], "admin key (--admin-key)"
        )

    def authenticate(self, authorization: str | None) -> None:
        if self._settings.api_key and not self._settings.admin_key:
            raise KvbatonError("Admin is closed. Start the router with --admin-key.", Code.PERMISSION_DENIED)
        self._authenticator.authenticate(authorization)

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
