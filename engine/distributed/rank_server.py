"""A rank's process, under any executor. It starts bare, and its group's orders make it a rank.

Nothing here imports torch at the top: a device runtime reads its variables as it is imported.
"""

import asyncio
import gc
import os
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from kvbaton.common import rpc
from kvbaton.common.errors import KvbatonError
from kvbaton.common.fingerprint import description_fingerprint, fingerprint
from kvbaton.common.model_files import ModelFiles
from kvbaton.common.service import log
from kvbaton.common.settings import ServiceSettings, WorkerSettings
from kvbaton.common.watchdog import HEARTBEAT_SECONDS
from kvbaton.engine.devices import host
from kvbaton.engine.distributed.install import describe_install, set_variables
from kvbaton.engine.distributed.rendezvous import RendezvousStore
from kvbaton.engine.distributed.wire import unpack
from kvbaton.engine.kernels.native.abi import choose_kernels
from kvbaton.engine.planning.sizing import Sizes
from kvbaton.engine.sharding import Layout, Shard
from kvbaton.kvtransfer import source
from kvbaton.protos.v1 import rank_pb2 as pb
from kvbaton.protos.v1.rank_pb2_grpc import add_RankServicer_to_server

if TYPE_CHECKING:
    from kvbaton.engine.distributed.process_groups import ProcessGroups
    from kvbaton.engine.distributed.rank import Rank
    from kvbaton.engine.kernels.interface import Runtime


async def serve_rank(settings: ServiceSettings, announce: Callable[[str], object]) -> NoReturn:
    """Ends the process when the group's stream ends."""
    try:
        async with rpc.listen(settings.host, 0, settings.credentials()) as server, AsyncExitStack() as stack:
            servicer = RankServer(settings.host, stack)
            add_RankServicer_to_server(servicer, server.grpc)  # type: ignore[arg-type]
            await server.start("kvbaton.v1.Rank")
            announce(rpc.join_address(settings.host, server.port))
            await servicer.dismissed.wait()
    except Exception:
        log.exception("The rank failed")
    finally:
        os._exit(0)  # its step thread may be waiting for a rank that is gone


class RankServer:
    _prepare: pb.Prepare
    _settings: WorkerSettings
    _files: ModelFiles
    _runtime: "Runtime"
    _process_groups: "ProcessGroups"
    _rank: "Rank"

    def __init__(self, host: str, stack: AsyncExitStack) -> None:
        self.dismissed = asyncio.Event()
        self._host, self._stack = host, stack
        self._outcomes: asyncio.Queue[pb.Outcome] = asyncio.Queue()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        loop = asyncio.get_running_loop()
        self._rendezvous = RendezvousStore(
            lambda key, value: loop.call_soon_threadsafe(
                self._outcomes.put_nowait, pb.Outcome(notice=pb.Notice(key=key, value=value))
            )
        )
        self._driven = False

    async def Drive(self, orders: AsyncIterator[pb.Order], context: rpc.Context) -> None:
        if self._driven:
            await rpc.abort(context, KvbatonError("This rank has its group."))
        self._driven = True

        async def write() -> None:
            while True:
                await context.write(await self._outcomes.get())

        async def beat() -> None:
            while True:
                self._outcomes.put_nowait(pb.Outcome())
                await asyncio.sleep(HEARTBEAT_SECONDS)

        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(write())
                tasks.create_task(beat())
                async for order in orders:
                    if order.HasField("notice"):
                        self._rendezvous.receive(order.notice.key, order.notice.value)
                    elif not order.HasField("abandon"):
                        self._tasks[order.id] = tasks.create_task(self._answer(order))
                    elif pull := self._tasks.get(order.abandon):
                        # Once it has begun, so that it answers.
                        asyncio.get_running_loop().call_soon(pull.cancel)
                self.dismissed.set()
        finally:
            self.dismissed.set()

    async def _answer(self, order: pb.Order) -> None:
        action = str(order.WhichOneof("action"))
        act: Callable[[Any], Coroutine[Any, Any, pb.Outcome | None]] = getattr(self, f"_on_{action}")
        try:
            outcome = await act(getattr(order, action))
        except KvbatonError as error:
            outcome = pb.Outcome(failure=error.message)
        except Exception as error:
            await asyncio.sleep(1)  # if this is the echo of another rank's death, that is the better news
            log.exception("The rank failed")
            outcome = pb.Outcome(failure=f"{type(error).__name__}: {str(error).partition(chr(10))[0]}")
        del self._tasks[order.id]
        if outcome:
            outcome.id = order.id
            self._outcomes.put_nowait(outcome)

    async def _on_prepare(self, prepare: pb.Prepare) -> pb.Outcome:
        set_variables({**prepare.environment, **dict.fromkeys(prepare.unset)})
        self._prepare, self._settings = prepare, WorkerSettings.from_json(prepare.settings)
        os.sched_setaffinity(0, host.allowed_cores(self._settings.cores))
        model = self._settings.model
        self._files = await asyncio.to_thread(
            ModelFiles.open, model if os.path.isdir(model) else prepare.repository or model
        )
        digests = await asyncio.to_thread(
            fingerprint if prepare.check_weights else description_fingerprint, self._files
        )
        install = describe_install() | digests
        if self._settings.device == "cpu":
            install["kernels"] = choose_kernels(self._settings.kernels)
        return pb.Outcome(prepared=pb.Prepared(install=install))

    async def _on_join(self, join: pb.Join) -> pb.Outcome:
        def import_and_join() -> pb.Joined:
            from kvbaton.engine.distributed.process_groups import ProcessGroups
            from kvbaton.engine.kernels.runtimes import open_runtime

            s = self._settings
            runtime = self._runtime = open_runtime(s, join.local_rank, join.local_size)
            self._process_groups = ProcessGroups(Shard(self._files.config, Layout(s.tp, s.pp)))
            seats = self._process_groups.join(
                join, self._prepare.host, s.collective_interface, self._rendezvous, runtime
            )
            return pb.Joined(seats=seats, free_memory=runtime.free_memory())

        return pb.Outcome(joined=await asyncio.to_thread(import_and_join))

    async def _on_load(self, load: pb.LoadShard) -> pb.Outcome:
        from kvbaton.engine.distributed.rank import Rank

        sizes = Sizes(
            load.dtype, load.kv_dtype, load.block_size, load.blocks, load.context, load.batch_tokens
        )
        self._rank = await asyncio.to_thread(
            Rank, self._files, self._settings, sizes, self._process_groups, self._runtime
        )
        server = await self._stack.enter_async_context(
            rpc.listen(self._host, 0, self._settings.credentials())
        )
        (holder,) = self._rank.endpoints(server, rpc.join_address(load.advertised_host, server.port))
        await server.start(source.SERVICE)
        gc.freeze()
        return pb.Outcome(loaded=pb.Loaded(info=self._rank.infos[0], holder=holder))

    async def _on_step(self, step: pb.RunStep) -> pb.Outcome | None:
        sampled = await self._rank.run(unpack(step))
        answer = pb.SampledTokens(
            tokens=sampled.tokens,
            logprobs=sampled.logprobs,
            top_ids=sampled.top_ids,
            top_logprobs=sampled.top_logprobs,
        )
        return pb.Outcome(sampled=answer) if self._process_groups.shard.samples else None

    async def _on_pull(self, pull: pb.PullKv) -> pb.Outcome:
        tokens, into = range(pull.tokens.start, pull.tokens.stop), np.array(pull.into, np.int32)
        try:
            return pb.Outcome(pulled=pb.Pulled(carried=await self._rank.pull(pull.location, tokens, into)))
        except KvbatonError as error:
            return pb.Outcome(pulled=pb.Pulled(problem=error.message))
        except asyncio.CancelledError:
            return pb.Outcome(pulled=pb.Pulled(problem="The pull was abandoned."))
