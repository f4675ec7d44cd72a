"""A whole router, put together from its parts. main.py runs it as a process, and the simulation in memory."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

from prometheus_client import Gauge

from kvbaton.common import rpc
from kvbaton.common.errors import KvbatonError
from kvbaton.common.metrics import new_registry
from kvbaton.common.sandbox.pool import Sandbox
from kvbaton.common.settings import ROLES, RouterSettings
from kvbaton.common.store import RedisStore
from kvbaton.common.watchdog import within
from kvbaton.protos.v1.launcher_pb2 import MESH_PHASE_STOPPING, MeshState
from kvbaton.protos.v1.relay_pb2_grpc import add_RelayServicer_to_server
from kvbaton.protos.v1.router_pb2 import PoolStatus, RouterStatus, StatusResponse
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
from kvbaton.router.workers.events import EventLog
from kvbaton.router.workers.launcher_client import LauncherClient
from kvbaton.router.workers.membership import Membership
from kvbaton.router.workers.peers import PeerRouters
from kvbaton.router.workers.problems import group_problems, router_problems, unused_group_problems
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

        listed = {
            role: set(getattr(settings, f"{role}_addresses").replace(",", " ").split()) for role in ROLES
        }
        self._events = EventLog()
        self._membership = Membership(self._events, {role: len(listed[role]) for role in ROLES}, clock)
        self._peers = PeerRouters(me, dialer, self._events)
        self.connector = WorkerConnector(registry, self._membership, dialer, settings.liveness_timeout)
        self.connector.set_endpoints("settings", endpoints_at(listed["prefill"], listed["decode"]))
        self._discovery = Discovery(
            self.connector, self._peers, registry.boundary, store, launcher, self._on_launcher_state
        )
        self._advisor = ScalingAdvisor(settings, registry, self.metrics, clock)

        self.dispatcher, self._journal = Dispatcher(registry, settings), Journal(store, settings.journal_ttl)
        self._request_metrics = RequestMetrics(self.metrics)
        self.manager = RequestManager(
            me.id,
            QueueLimit(settings.max_queue, registry.decode, self._request_metrics.queue_refusals.inc),
            limits_by_tenant(settings, clock),
            Admission(settings, tokenizer, sandbox, registry.decode, sampling_defaults),
            self._journal,
            self.dispatcher,
            self._request_metrics,
            self._peers.live,
            clock,
        )

        authenticator = settings.authenticator()
        self._service = RouterService(self.manager, authenticator, self.status, settings.mesh_token)
        self.admin = AdminService(settings, registry, launcher)
        self.auth_checks: dict[str, rpc.AuthCheck] = {
            "kvbaton.v1.Router": authenticator.authenticate,
            "kvbaton.v1.Relay": authenticator.authenticate,
            "kvbaton.v1.Admin": self.admin.authenticate,
        }

    @property
    def ready(self) -> bool:
        return bool(self.registry.decode.ready) and not self.manager.draining

    def add_to(self, server: rpc.Server) -> None:
        add_RouterServicer_to_server(self._service, server.grpc)  # type: ignore[arg-type]
        add_AdminServicer_to_server(self.admin, server.grpc)  # type: ignore[arg-type]
        add_RelayServicer_to_server(RelayService(self._service), server.grpc)  # type: ignore[arg-type]

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for part in (self.connector, self._discovery, self._journal, self._advisor):
                tasks.create_task(part.run())
            if self._store:
                tasks.create_task(self._store.stay_registered(self._me))
                tasks.create_task(self._keep_registration_current())
                tasks.create_task(self._peers.run())
                tasks.create_task(self._events.keep_in(self._store))
                tasks.create_task(self._events.watch_redis(self._store))
            async for _ in self.registry.changes():
                self.manager.admission.max_model_len()  # so that it has seen the pools before any outage
                boundary, groups = self.registry.boundary, self.registry.groups.values()
                boundary.adopt(group.info for group in groups if group.info.address in boundary.listed)
                self.dispatcher.on_groups_changed()

    async def stop_streams(self) -> None:
        """Call before a clean exit. The callers resume on other routers."""
        await self._service.streams.stop()
        await self.manager.isolation.wait_for_turns()

    async def status(self) -> StatusResponse:
        store, admission = self._store, self.manager.admission
        if store and store.reachable:
            with suppress(KvbatonError, TimeoutError):  # the other routers' load, if Redis answers quickly
                await within(0.2, self._discovery.refresh_routers())
        pools = {"prefill": self._advisor.prefill(), "decode": self._advisor.decode()}
        for role in ROLES:
            pools[role].size = self._membership.size(role, pools[role].ready)
        return StatusResponse(
            model=admission.model,
            adapters=admission.adapters,
            aliases=admission.aliases,
            max_model_len=admission.max_model_len(),
            ready=self.ready,
            groups=self.registry.status(),
            routers=[self._own_status(), *self._peers.live()],
            redis="none" if store is None else "connected" if store.reachable else "unreachable",
            prefill=pools["prefill"],
            decode=pools["decode"],
            events=self._events.recent(),
            problems=self._problems(pools),
            time=time.time(),
        )

    def _problems(self, pools: Mapping[str, PoolStatus]) -> Iterator[str]:
        if self.manager.draining:
            yield "The mesh is stopping."
        for role, pool in pools.items():
            if pool.ready < pool.size:
                some = f"Only {pool.ready} of {pool.size} {role} groups {'is' if pool.ready == 1 else 'are'}"
                yield f"{some if pool.ready else f'No {role} group is'} ready."
        yield from group_problems(list(self.registry.groups.values()))
        yield from unused_group_problems(
            self.registry.boundary.disputed, self._store.ignored_groups if self._store else []
        )
        yield from router_problems([self._me, *self._peers.live()])
        if self._store and not self._store.writable:
            yield "Redis refuses writes." if self._store.reachable else "Redis is unreachable."

    def _on_launcher_state(self, state: MeshState) -> None:
        for role in ROLES:
            self._membership.on_launcher_size(role, state.sizes[role])
        self.manager.draining = bool(state.phase)
        self.registry.kept_for_old_requests = set(state.standby)
        self.registry.notify()
        if state.phase == MESH_PHASE_STOPPING:
            self.manager.end_all()

    async def _keep_registration_current(self) -> None:
        while True:
            self._own_status()
            await asyncio.sleep(1)

    def _own_status(self) -> RouterStatus:
        self._me.running, self._me.queued = len(self.manager.requests), len(self.manager.queue)
        self._me.on_old_weights = self.dispatcher.count_on_old_weights()
        self._request_metrics.fill_percentiles(self._me)
        return self._me
