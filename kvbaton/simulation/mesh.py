"""`kvbaton serve`, simulated.

    async def main():
        async with SimulatedMesh(ServeSettings.without_env(model=folder, decode=2)).running() as mesh:
            stream = mesh.client.stream("Hello", max_tokens=9)
            await anext(stream)
            mesh.decode[0].kill()
            ...

    run_simulation(main())

Only the model's config and tokenizer are read, so it needs no weights.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import lru_cache
from random import Random
from typing import Self

from kvbaton.client.aio import AsyncClient
from kvbaton.client.routers import Routers
from kvbaton.common.model.cache import CacheSpec
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.settings import (
    ModelImpl,
    RoleName,
    RouterSettings,
    RoutingSettings,
    ServeSettings,
    WorkerSettings,
)
from kvbaton.decode_svc.service import Decode
from kvbaton.engine.worker.role import RoleService
from kvbaton.prefill_svc.service import Prefill
from kvbaton.router.text.tokenizer import Tokenizer
from kvbaton.router.workers.connector import endpoints_at
from kvbaton.simulation.channels import MemoryGrpc
from kvbaton.simulation.network import Host, Network
from kvbaton.simulation.ranks import Costs, fake_cache
from kvbaton.simulation.services import Environment, SimulatedGroup, SimulatedRouter, SimulatedService

POLL_SECONDS = 0.02


class SimulatedClient(AsyncClient):
    def __init__(self, network: Network, addresses: str, api_key: str | None) -> None:
        super().__init__(addresses, api_key=api_key)
        self._routers = Routers(MemoryGrpc(Host(network, "client")), addresses, None)


class SimulatedMesh:
    def __init__(
        self,
        settings: ServeSettings,
        costs: Costs | None = None,
        seed: int = 0,
        state_pages: Mapping[RoleName, int] | None = None,
        cache_for: Callable[[int, int], CacheSpec] | None = None,
    ) -> None:
        """The last two are for ranks without the fake model, whose pages are the same in every layout.

        They give the pages of a recurrent state in each pool, and those of KV for a group's TP and PP.
        """
        rng, costs = Random(seed), costs or Costs()
        self.network = Network(rng, costs.latency)
        tokenizer, cache = _open_model(
            settings.model,
            settings.revision,
            settings.max_model_len,
            settings.chat_template,
            settings.model_impl,
        )
        self.tokenizer, self.cache = tokenizer, cache
        for_layout = cache_for or (lambda tp, pp: cache)
        environment = Environment(
            self.network, rng, costs, tokenizer, cache, for_layout, self._announce_groups
        )

        def pool(role: type[RoleService], size: int) -> list[SimulatedGroup]:
            own = WorkerSettings.without_env(**settings.pool_settings(role.name))
            pages = (state_pages or {}).get(role.name, cache.state_pages)
            sized = replace(environment, cache=for_layout(own.tp, own.pp).with_state_pages(pages))
            return [SimulatedGroup(f"{role.name}-{i}", sized, role, own) for i in range(size)]

        self.prefill = pool(Prefill, 1 if settings.prefill is None else settings.prefill)
        self.decode = pool(Decode, settings.decode)
        routing = RouterSettings.without_env(**settings.subset(RoutingSettings))
        self.routers = [SimulatedRouter(f"router-{i}", environment, routing) for i in range(settings.routers)]
        self.groups = [*self.prefill, *self.decode]
        self.services: list[SimulatedService] = [*self.groups, *self.routers]
        addresses = ",".join(router.address for router in self.routers)
        self.client = SimulatedClient(self.network, addresses, next(iter(settings.api_key), None))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        """If a service raises, the body is cancelled and the exception is raised here, in a group."""
        async with asyncio.TaskGroup() as tasks:
            supervisors = [tasks.create_task(service.supervise()) for service in self.services]
            await wait_until(self.is_whole)
            await self.client.status()  # a client retries only once it has reached a router
            yield self
            for supervisor in supervisors:
                supervisor.cancel()

    def is_whole(self) -> bool:
        """Every service is up and not paused, and every router has every group in service."""
        now = asyncio.get_running_loop().time()
        if not all(service.is_up and service.host.paused_until <= now for service in self.services):
            return False
        ids = {group.role.worker.info.id for group in self.groups if not group.role.draining.is_set()}
        registries = (service.router.registry for service in self.routers)
        return len(ids) == len(self.groups) and all(registry.groups.keys() == ids for registry in registries)

    def leftovers(self) -> dict[str, int]:
        """All that the services still hold for requests, such as {"prefill-0 leases": 1}."""
        up = (service for service in self.services if service.is_up)
        return {f"{s.address} {what}": count for s in up for what, count in s.leftovers().items() if count}

    def _announce_groups(self) -> None:
        pools = ([group.address for group in pool if group.is_up] for pool in (self.prefill, self.decode))
        endpoints = endpoints_at(*pools)
        for service in self.routers:
            if service.is_up:
                service.router.connector.set_endpoints("launcher", endpoints)


async def wait_until(condition: Callable[[], object], seconds: float = 60) -> None:
    """Raises TimeoutError if it is still false after so many virtual seconds."""
    async with asyncio.timeout(seconds):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS)


@lru_cache(4)
def _open_model(
    model: str, revision: str | None, max_model_len: int | None, chat_template: str | None, impl: ModelImpl
) -> tuple[Tokenizer, CacheSpec]:
    files = ModelFiles.open(model, revision, impl=impl)
    tokenizer = Tokenizer.open(files, files.config.resolve_max_model_len(max_model_len), chat_template)
    return tokenizer, fake_cache(files.config.cache)
