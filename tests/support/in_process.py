"""A real router and two real groups in the test's own process, which start in a fraction of a second."""

import asyncio
import os
import threading
from contextlib import suppress

import kvbaton
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.settings import RouterSettings, RoutingSettings, ServeSettings, WorkerSettings
from kvbaton.decode_svc.service import Decode
from kvbaton.engine.devices.detect import this_host
from kvbaton.engine.worker.process import Worker
from kvbaton.prefill_svc.service import Prefill
from kvbaton.protos.v1.router_pb2 import RouterStatus
from kvbaton.router.main import serve_router
from tests.support.mesh import MeshStatus, free_port, wait_until


class InProcessMesh(MeshStatus):
    """It has the real model, gRPC and transports, but one rank in each group, and no gateway or Redis."""

    def __init__(self, model, **settings):
        self.model, self._settings = model, ServeSettings.without_env(model=str(model), **settings)
        self._ports = {name: free_port() for name in ("prefill", "decode", "router")}
        self._loop, self._stopped = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=[self._serve()])

    def __enter__(self):
        def ready():
            assert self._thread.is_alive()
            with suppress(kvbaton.KvbatonError), kvbaton.Client(address) as client:
                return len(client.status()["groups"]) == 2

        address = f"127.0.0.1:{self._ports['router']}"
        self._thread.start()
        wait_until(ready, "the mesh")
        self.client = kvbaton.Client(address)
        return self

    def __exit__(self, *_):
        self.client.close()
        self._loop.call_soon_threadsafe(self._stopped.set)
        self._thread.join()
        self._loop.close()

    async def _serve(self):
        async with asyncio.TaskGroup() as tasks:
            services = [tasks.create_task(self._group(role)) for role in (Prefill, Decode)]
            await asyncio.sleep(0.05)  # saves the router a retry
            services.append(tasks.create_task(self._router()))
            await self._stopped.wait()
            for service in services:
                service.cancel()

    def _group(self, role):
        own = self._settings.pool_settings(role.name) | {"grpc_port": self._ports[role.name], "threads": 1}
        worker, cores = Worker(role.name, role, WorkerSettings.without_env(**own)), os.sched_getaffinity(0)
        plan = worker.plan([this_host()])
        rank = worker.load_local_rank(plan)
        os.sched_setaffinity(0, cores)  # loading confines the calling thread to the rank's cores
        return worker.serve(plan, rank)

    def _router(self):
        own = {f"{role}_addresses": f"127.0.0.1:{self._ports[role]}" for role in ("prefill", "decode")}
        own |= self._settings.subset(RoutingSettings) | {"grpc_port": self._ports["router"]}
        me = RouterStatus(id="router", pid=os.getpid())
        return serve_router(
            RouterSettings.without_env(**own), ModelFiles.open(str(self.model)), me, asyncio.Event()
        )
