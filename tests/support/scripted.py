"""The real gateway, router and scheduler in the test's own process, with a model that follows a script."""

import asyncio
import threading
from concurrent.futures import Future

import numpy as np
import uvicorn

from kvbaton.client.routers import Routers
from kvbaton.common.addresses import bind
from kvbaton.common.settings import GatewaySettings, ServeSettings
from kvbaton.engine.step import StepOutput
from kvbaton.gateway.app import create_app
from kvbaton.gateway.shutdown import Shutdown
from kvbaton.gateway.upstream import Upstream
from kvbaton.simulation.channels import MemoryGrpc
from kvbaton.simulation.mesh import SimulatedMesh
from kvbaton.simulation.network import Host
from kvbaton.simulation.ranks import Costs


class ScriptedServer:
    """It serves one request at a time, at `url`. The model writes `script`, as far as a grammar allows."""

    def __init__(self, model):
        settings = ServeSettings.without_env(model=str(model), served_model_name="model", prefill=0)
        self._mesh = SimulatedMesh(settings, Costs(step=0, token=0, latency=(0, 0)))
        self.tokenizer, self.script = self._mesh.tokenizer, []
        self.prompt = ""  # the last request's

    def __enter__(self):
        started = Future()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(started)])
        self._thread.start()
        self.url = started.result(30)
        return self

    def __exit__(self, *_):
        self._server.should_exit = True
        self._thread.join()

    async def _serve(self, started):
        async with self._mesh.running() as mesh:
            mesh.decode[0].ranks._step = self._step
            address = mesh.routers[0].address
            upstream = Upstream(GatewaySettings.without_env(address=address), None, None)
            upstream._client._routers = Routers(MemoryGrpc(Host(mesh.network, "gateway")), address, None)
            app = create_app(upstream, Shutdown())
            self._server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))
            with bind("127.0.0.1", 0, "--port") as listener:
                listener.listen()
                started.set_result(f"http://127.0.0.1:{listener.getsockname()[1]}")
                await self._server.serve([listener])

    def _step(self, step):
        """Past the script's end, and where the grammar forbids its token, it ends the answer if it may."""
        batch, sampling, tokens = step.batch, step.sampling, []
        requests = self._mesh.routers[0].router.manager.requests.values()
        prompt = next((request.prompt for request in reversed(requests)), [])
        self.prompt = self.tokenizer.decode(prompt, special=True) or self.prompt
        for row, allowed in zip(sampling.rows, sampling.allowed(self.tokenizer.vocabulary), strict=True):
            chunk = np.searchsorted(batch.row_starts, row, "right") - 1
            written = batch.start_positions[chunk] + row - batch.row_starts[chunk] + 1 - len(prompt)
            wanted = [*self.script[written : written + 1], *self.tokenizer.eos_ids, int(allowed.argmax())]
            tokens.append(next(token for token in wanted if allowed[token]))
        return StepOutput(tokens, [0.0] * len(tokens))
