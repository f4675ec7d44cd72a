"""Simulated router and worker processes. Each is started again when it ends, as under `kvbaton serve`."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from random import Random

from kvbaton.common import rpc
from kvbaton.common.grammars import Grammars
from kvbaton.common.model.cache import CacheSpec
from kvbaton.common.sandbox.pool import Sandbox
from kvbaton.common.settings import RouterSettings, WorkerSettings
from kvbaton.decode_svc.service import Decode
from kvbaton.engine.core.loop import Engine, Ranks
from kvbaton.engine.kernels.capabilities import NATIVE
from kvbaton.engine.kv.disk_files import DiskFiles
from kvbaton.engine.planning.sizing import EngineSizes
from kvbaton.engine.step import StepInput
from kvbaton.engine.worker.role import RoleService, WorkerContext, describe_sizes
from kvbaton.protos.v1.router_pb2 import RouterStatus
from kvbaton.protos.v1.types_pb2 import GroupInfo
from kvbaton.router.app import Router
from kvbaton.router.text.tokenizer import Tokenizer
from kvbaton.router.workers.registry import WorkerRegistry
from kvbaton.simulation.channels import MemoryGrpc
from kvbaton.simulation.network import Host, Network
from kvbaton.simulation.ranks import Costs, SimulatedRanks
from kvbaton.simulation.sandbox import InlineWorker

DEFAULT_KV_BLOCKS = 1024


@dataclass(frozen=True)
class Environment:
    """What all the services of one simulated mesh share."""

    network: Network
    rng: Random
    costs: Costs
    tokenizer: Tokenizer
    cache: CacheSpec
    cache_for: Callable[[int, int], CacheSpec]  # by a group's TP and PP
    on_ready: Callable[[], None]  # called when any service has started


class SimulatedService(ABC):
    host: Host

    def __init__(self, address: str, environment: Environment) -> None:
        self.address, self._environment = address, environment
        self.starts = 0
        self._process: asyncio.Task[None] | None = None
        self._ready = False

    @property
    def is_up(self) -> bool:
        return self._ready and self.host.alive

    def kill(self) -> None:
        if self.is_up and self._process:
            self.host.exit(crashed=True)
            self._process.cancel()

    def pause(self, seconds: float) -> None:
        """Delays every message to or from it. Its own steps and timers go on."""
        if self.is_up:
            self.host.pause(seconds)

    async def supervise(self) -> None:
        while True:
            self.starts, self._ready = self.starts + 1, False
            self._process = asyncio.create_task(self._run(f"{self.address}-{self.starts}"))
            try:
                await asyncio.wait([self._process])
            finally:
                self._process.cancel()
                if self._ready:
                    self.host.exit(crashed=False)
                with suppress(asyncio.CancelledError):
                    await self._process  # raises what a real process would have died of
            await asyncio.sleep(self._environment.costs.restart)

    def _listen(self) -> MemoryGrpc:
        self.host, self._ready = Host(self._environment.network, self.address), True
        return MemoryGrpc(self.host)

    @abstractmethod
    async def _run(self, id: str) -> None:
        """The life of one process."""

    @abstractmethod
    def leftovers(self) -> dict[str, int]:
        """Counts of all that it holds for requests. Each is 0 in an idle mesh."""


class SimulatedRouter(SimulatedService):
    router: Router

    def __init__(self, address: str, environment: Environment, settings: RouterSettings) -> None:
        super().__init__(address, environment)
        self._settings = settings

    async def _run(self, id: str) -> None:
        environment, grpc = self._environment, self._listen()
        self.router = Router(
            self._settings,
            RouterStatus(id=id, address=self.address),
            environment.tokenizer,
            Sandbox(InlineWorker(environment.tokenizer)),
            WorkerRegistry({}, environment.cache_for, environment.rng),
            rpc.Dialer(api=grpc),
            clock=asyncio.get_running_loop().time,
        )
        self.router.add_to(grpc.server())
        environment.on_ready()
        await self.router.run()

    def leftovers(self) -> dict[str, int]:
        router, groups = self.router, self.router.registry.groups.values()
        return {
            "requests": len(router.manager.requests),
            "queue entries": len(router.manager.queue),
            "dispatched requests": len(router.dispatcher.attempts),
            "attempts": sum(len(group.attempts) for group in groups),
            "expected prompts": sum(len(g.expected_tokens) + len(g.pending_prompts) for g in groups),
        }


class SimulatedGroup(SimulatedService):
    role: RoleService
    ranks: Ranks

    def __init__(
        self, address: str, environment: Environment, role_class: type[RoleService], settings: WorkerSettings
    ) -> None:
        super().__init__(address, environment)
        self.role_class, self._settings = role_class, settings
        self.weights = "simulated"  # what it loads at its next start
        self.adapters: dict[str, str] = {}  # the same, as each name's digest
        self.crashes_on: Callable[[StepInput], bool] = lambda step: False
        self.open_ranks: Callable[[EngineSizes, rpc.Dialer], Ranks] = self._open_fake_model

    def drain(self) -> None:
        if self.is_up:
            self.role.drain()

    def _open_fake_model(self, sizes: EngineSizes, dialer: rpc.Dialer) -> SimulatedRanks:
        def crash_if_faulty(step: StepInput) -> None:
            if host.alive and self.crashes_on(step):
                self.kill()

        environment, s, host = self._environment, self._settings, self.host
        return SimulatedRanks(
            environment.cache,
            sizes,
            s.pp,
            environment.tokenizer.vocabulary,
            environment.costs,
            s.transfer_timeout,
            dialer,
            [self.weights, *(f"{self.weights} {digest}" for _, digest in sorted(self.adapters.items()))],
            crash_if_faulty,
            DiskFiles(Path(s.kv_disk), s.kv_disk_size) if s.kv_disk else None,
        )

    async def _run(self, id: str) -> None:
        environment, s, grpc = self._environment, self._settings, self._listen()
        fingerprint = {"weights": self.weights, "quantization": "none"}
        tokenizer, dialer, server = environment.tokenizer, rpc.Dialer(api=grpc), grpc.server()
        blocks = s.kv_blocks or DEFAULT_KV_BLOCKS
        step_tokens = s.max_batch_tokens or NATIVE.max_batch_tokens
        context = environment.cache.longest_sequence(
            blocks, s.block_size, step_tokens, tokenizer.max_model_len
        )
        pages = environment.cache.state_pages
        sizes = EngineSizes("float32", "float32", s.block_size, blocks, context, step_tokens, pages)
        ranks = self.open_ranks(sizes, dialer)
        self._grammars = Sandbox[Grammars](InlineWorker(tokenizer.grammars))
        engine = Engine(ranks, environment.cache, s, self._grammars, asyncio.get_running_loop().time)
        info = GroupInfo(id=id, role=self.role_class.kind, address=self.address, fingerprint=fingerprint)
        info.MergeFrom(describe_sizes(sizes, s))
        info.adapters.update(self.adapters)
        endpoints = ranks.endpoints(server, self.address)
        role = self.role_class(WorkerContext(info, engine, endpoints, tokenizer.vocabulary, s, dialer))
        self.role, self.ranks = role, ranks
        role.add_to(server)
        await engine.warm_up()
        environment.on_ready()
        async with asyncio.TaskGroup() as tasks:
            loop = tasks.create_task(role.run())
            await role.draining.wait()
            await role.wait_until_drained()
            loop.cancel()

    def leftovers(self) -> dict[str, int]:
        role, scheduler = self.role, self.role.scheduler
        return {
            "requests": len(role.requests),
            "sequences": len(scheduler.running) + len(scheduler.waiting),
            "blocks": scheduler.kv.pool.in_use,
            "grammar sessions": len(self._grammars.sessions),
            "leases": len(role.transfers.leases),
            "hand-offs": len(role.hand_offs) if isinstance(role, Decode) else 0,
        }
