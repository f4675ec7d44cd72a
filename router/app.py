"""A whole router, put together from its parts. main.py runs it as a process, and so does the simulation."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from prometheus_client import Gauge

from kvbaton.common import rpc
from kvbaton.common.errors import KvbatonError
from kvbaton.common.metrics import new_registry
from kvbaton.common.sandbox.pool import Sandbox
from kvbaton.common.settings import RouterSettings
from kvbaton.common.store import RedisStore
from kvbaton.common.watchdog import within
from kvbaton.protos.v1.launcher_pb2 import MESH_PHASE_STOPPING, MeshPhase
from kvbaton.protos.v1.relay_pb2_grpc import add_RelayServicer_to_server
from kvbaton.protos.v1.router_pb2 import RouterStatus, StatusResponse
from kvbaton.protos.v1.router_pb2_grpc import add_AdminServicer_to_server, add_RouterServicer_to_server
from kvbaton.protos.v1.types_pb2 import Sampling
from kvbaton.router.api.admin import AdminService
from kvbaton.router.api.relay import RelayService
from kvbaton.router.api.router import RouterService
from kvbaton.router.requests.admission import Admission
from kvbaton.router.requests.dispatcher import Dispatcher
from kvbaton.router.requests.journal import Journal
from kvbaton.router.requests.key_limits import limits_by_tenant
from kvbaton.router.requests.manager import RequestManager
from kvbaton.router.requests.metrics import RequestMetrics
from kvbaton.router.requests.queue import QueueLimit
from kvbaton.router.scaling.advisor import ScalingAdvisor
from kvbaton.router.text.tokenizer import Tokenizer
from kvbaton.router.workers.connector import WorkerConnector, endpoints_at
from kvbaton.router.workers.discovery import Discovery
from kvbaton.router.workers.launcher_client import LauncherClient
from kvbaton.router.workers.registry import WorkerRegistry


class Router:
    def __init__(
        self,
        settings: RouterSettings,
        me: RouterStatus,
        tokenizer: Tokenizer,
        sandbox: Sandbox[Tokenizer],
        registry: WorkerRegistry,
        dialer: rpc.Dialer,
        store: RedisStore | None = None,
        launcher: LauncherClient | None = None,
        clock: Callable[[], float] = time.monotonic,
        sampling_defaults: Sampling | None = None,
    ) -> None:
        self._me, self.registry, self._store = me, registry, store
        self.metrics = new_registry()
        if store:
            reachable = Gauge(
                "kvbaton_redis_reachable", "Whether Redis answered last time", registry=self.metrics
            )
            reachable.set_function(lambda: bool(store.reachable))
            writable = Gauge("kvbaton_redis_writable", "Whether Redis takes writes", registry=self.metrics)
            writable.set_function(lambda: store.writable)

        self.connector = WorkerConnector(registry, dialer, settings.liveness_timeout)
        listed = (settings.prefill_addresses, settings.decode_addresses)
        self.connector.set_endpoints("settings", endpoints_at(*(a.replace(",", " ").split() for a in listed)))
        self._discovery = Discovery(self.connector, store, launcher, self._on_phase)
        self._advisor = ScalingAdvisor(settings, registry, self.metrics, clock)

        self.dispatcher, self._journal = Dispatcher(registry, settings), Journal(store, settings.journal_ttl)
        self._request_metrics = RequestMetrics(self.metrics)
        self.manager = RequestManager(
            QueueLimit(settings.max_queue, registry.decode, self._request_metrics.queue_refusals.inc),
            limits_by_tenant(settings, clock),
            Admission(settings, tokenizer, sandbox, registry.decode, sampling_defaults),
            self._journal,
            self.dispatcher,
            self._request_metrics,
            self._other_routers,
            clock,
        )

        authenticator = settings.authenticator()
        self._service = RouterService(self.manager, authenticator, self.status)
        self._admin = AdminService(settings, registry, launcher)
        self.auth_checks: dict[str, rpc.AuthCheck] = {
            "kvbaton.v1.Router": authenticator.authenticate,
            "kvbaton.v1.Relay": authenticator.authenticate,
            "kvbaton.v1.Admin": self._admin.authenticate,
        }

    @property
    def ready(self) -> bool:
        return bool(self.registry.decode.ready) and not self.manager.draining

    def add_to(self, server: rpc.Server) -> None:
        add_RouterServicer_to_server(self._service, server.grpc)  # type: ignore[arg-type]
        add_AdminServicer_to_server(self._admin, server.grpc)  # type: ignore[arg-type]
        add_RelayServicer_to_server(RelayService(self._service), server.grpc)  # type: ignore[arg-type]

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for part in (self.connector, self._discovery, self._journal, self._advisor):
                tasks.create_task(part.run())
            if self._store:
                tasks.create_task(self._store.stay_registered(self._me))
                tasks.create_task(self._keep_registration_current())
            async for _ in self.registry.changes():
                self.manager.admission.max_model_len()  # so that it has seen the pools before any outage
                self.dispatcher.on_groups_changed()

    async def status(self) -> StatusResponse:
        store, admission = self._store, self.manager.admission
        if store and store.reachable:
            with suppress(KvbatonError, TimeoutError):  # the other routers' load, if Redis answers quickly
                await within(0.2, self._discovery.refresh_routers())
        return StatusResponse(
            model=admission.model,
            adapters=admission.adapters,
            aliases=admission.aliases,
            max_model_len=admission.max_model_len(),
            ready=self.ready,
            groups=self.registry.status(),
            routers=[self._own_status(), *self._other_routers()],
            redis="none" if store is None else "connected" if store.reachable else "unreachable",
            prefill=self._advisor.prefill(),
            decode=self._advisor.decode(),
        )

    def _on_phase(self, phase: MeshPhase.ValueType) -> None:
        self.manager.draining = bool(phase)
        self.registry.notify()
        if phase == MESH_PHASE_STOPPING:
            self.manager.end_all()

    async def _keep_registration_current(self) -> None:
        while True:
            self._own_status()
            await asyncio.sleep(1)

    def _own_status(self) -> RouterStatus:
        self._me.running, self._me.queued = len(self.manager.requests), len(self.manager.queue)
        self._request_metrics.fill_percentiles(self._me)
        return self._me

    def _other_routers(self) -> list[RouterStatus]:
        """Compared by address, so that a dead router which had this address is left out too."""
        return [router for router in self._discovery.routers if router.address != self._me.address]
