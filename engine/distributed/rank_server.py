"""A rank's process, under any executor. It starts with no model, and its group's commands set it up.

Nothing here imports torch at module level, because a device runtime reads its environment variables when it
is imported, and those arrive with the Prepare command.
"""

import asyncio
import gc
import os
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import grpc
import numpy as np

from kvbaton.common import rpc
from kvbaton.common.addresses import join_address
from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.adapters import Adapter, adapter_digests, open_adapters
from kvbaton.common.model.files import ModelFiles, has_weights
from kvbaton.common.model.fingerprint import config_fingerprint, fingerprint
from kvbaton.common.service import log
from kvbaton.common.settings import ServiceSettings, WorkerSettings
from kvbaton.common.watchdog import HEARTBEAT_SECONDS
from kvbaton.engine.distributed.install import describe_install, import_torch, set_variables
from kvbaton.engine.distributed.rendezvous import RendezvousStore
from kvbaton.engine.distributed.start_up import bind_to_cores
from kvbaton.engine.distributed.wire import unpack
from kvbaton.engine.kernels.native.variants import choose_kernels
from kvbaton.engine.planning.sizing import EngineSizes
from kvbaton.engine.sharding import Layout, Shard
from kvbaton.kvtransfer import source
from kvbaton.protos.v1 import rank_pb2 as pb
from kvbaton.protos.v1.rank_pb2_grpc import add_RankServicer_to_server
from kvbaton.protos.v1.transfer_pb2 import KvLease

if TYPE_CHECKING:
    from kvbaton.engine.distributed.process_groups import ProcessGroups
    from kvbaton.engine.distributed.rank import Rank
    from kvbaton.engine.kernels.interface import Runtime


async def serve_rank(settings: ServiceSettings, announce: Callable[[str], object]) -> NoReturn:
    """Serves one group, and exits the process when that group's stream ends."""
    status = 0
    try:
        async with rpc.listen(settings.host, 0, settings.credentials()) as server, AsyncExitStack() as stack:
            servicer = RankServer(settings.host, stack)
            add_RankServicer_to_server(servicer, server.grpc)  # type: ignore[arg-type]
            await server.start("kvbaton.v1.Rank")
            announce(join_address(settings.host, server.port))
            await servicer.disconnected.wait()
    except Exception:
        log.exception("The rank failed")
        status = 1
    finally:
        os._exit(status)  # no clean shutdown: the step thread may be blocked on a rank that has died


def _sizes_of(load: pb.LoadShard) -> EngineSizes:
    return EngineSizes(**{field.name: getattr(load, field.name) for field in fields(EngineSizes)})


class RankServer:
    _prepare: pb.Prepare
    _settings: WorkerSettings
    _files: ModelFiles
    _adapters: list[Adapter]
    _runtime: "Runtime"
    _process_groups: "ProcessGroups"
    _rank: "Rank"

    def __init__(self, host: str, stack: AsyncExitStack) -> None:
        self.disconnected = asyncio.Event()
        self._host, self._stack = host, stack
        self._results: asyncio.Queue[pb.RankResult] = asyncio.Queue()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        loop = asyncio.get_running_loop()
        self._rendezvous = RendezvousStore(
            lambda key, value: loop.call_soon_threadsafe(
                self._results.put_nowait, pb.RankResult(store_entry=pb.StoreEntry(key=key, value=value))
            )
        )
        self._connected = False

    async def Control(self, commands: AsyncIterator[pb.RankCommand], context: rpc.Context) -> None:
        if self._connected:
            await rpc.abort(context, KvbatonError("This rank already belongs to a group."))
        self._connected = True

        async def write() -> None:
            with suppress(grpc.aio.InternalError):  # the group has gone, so the commands end too
                while True:
                    await context.write(await self._results.get())

        async def send_heartbeats() -> None:
            while True:
                self._results.put_nowait(pb.RankResult())
                await asyncio.sleep(HEARTBEAT_SECONDS)

        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(write())
                tasks.create_task(send_heartbeats())
                async for command in commands:
                    if command.HasField("store_entry"):
                        self._rendezvous.receive(command.store_entry.key, command.store_entry.value)
                    elif not command.HasField("cancel"):
                        self._tasks[command.id] = tasks.create_task(self._execute(command))
                    elif task := self._tasks.get(command.cancel):
                        # Deferred until the task has started, or it would never send its result.
                        asyncio.get_running_loop().call_soon(task.cancel)
                self.disconnected.set()
        finally:
            self.disconnected.set()

    async def _execute(self, command: pb.RankCommand) -> None:
        action = str(command.WhichOneof("action"))
        handler: Callable[[Any], Coroutine[Any, Any, pb.RankResult | None]] = getattr(self, f"_on_{action}")
        try:
            result = await handler(getattr(command, action))
        except KvbatonError as error:
            result = pb.RankResult(failure=error.message)
        except Exception as error:
            # If another rank's death caused this error, let the group see that death first.
            await asyncio.sleep(1)
            log.exception("The rank failed")
            result = pb.RankResult(failure=f"{type(error).__name__}: {str(error).partition(chr(10))[0]}")
        del self._tasks[command.id]
        if result:
            result.id = command.id
            self._results.put_nowait(result)

    async def _on_prepare(self, prepare: pb.Prepare) -> pb.RankResult:
        set_variables({**prepare.environment, **dict.fromkeys(prepare.unset)})
        self._prepare, self._settings = prepare, WorkerSettings.from_json(prepare.settings)
        bind_to_cores(self._settings)
        s = self._settings
        # On another host, the group's folder may be missing, or be a download that was cut short.
        model = s.model if has_weights(Path(s.model)) else prepare.repository or s.model
        self._files = await asyncio.to_thread(ModelFiles.of, s.model_copy(update={"model": model}))
        digests = await asyncio.to_thread(
            fingerprint if prepare.check_weights else config_fingerprint, self._files
        )
        self._adapters = await asyncio.to_thread(open_adapters, s, self._files.config)
        digests |= await asyncio.to_thread(adapter_digests, self._adapters)
        install = describe_install() | digests
        if self._settings.device == "cpu":
            install["kernels"] = choose_kernels(self._settings.kernels)
        return pb.RankResult(prepared=pb.Prepared(install=install))

    async def _on_join(self, join: pb.Join) -> pb.RankResult:
        def import_and_join() -> pb.Joined:
            import_torch()
            from kvbaton.engine.distributed.process_groups import ProcessGroups
            from kvbaton.engine.kernels.runtimes import open_runtime

            s = self._settings
            runtime = self._runtime = open_runtime(s, join.local_rank, join.local_size)
            self._process_groups = ProcessGroups(Shard(self._files.config, Layout.of(s)))
            rank_indices = self._process_groups.join(
                join, self._prepare.host, s.collective_interface, self._rendezvous, runtime
            )
            return pb.Joined(rank_indices=rank_indices, free_memory=runtime.free_memory())

        return pb.RankResult(joined=await asyncio.to_thread(import_and_join))

    async def _on_measure(self, planned: pb.LoadShard) -> pb.RankResult:
        from kvbaton.engine.distributed.step_memory import measure_memory

        shard, sequences = self._process_groups.shard, self._settings.max_sequences
        memory = await asyncio.to_thread(measure_memory, self._runtime, shard, _sizes_of(planned), sequences)
        assert memory
        return pb.RankResult(measured=pb.Measured(free=memory.free, step=memory.step))

    async def _on_load(self, load: pb.LoadShard) -> pb.RankResult:
        from kvbaton.engine.distributed.rank import Rank

        sizes = _sizes_of(load)
        self._rank = await asyncio.to_thread(
            Rank, self._files, self._adapters, self._settings, sizes, self._process_groups, self._runtime
        )
        server = await self._stack.enter_async_context(
            rpc.listen(self._host, 0, self._settings.credentials())
        )
        (kv_endpoint,) = self._rank.endpoints(server, join_address(load.advertised_host, server.port))
        await server.start(source.SERVICE)
        gc.freeze()
        return pb.RankResult(loaded=pb.Loaded(info=self._rank.infos[0], kv_endpoint=kv_endpoint))

    async def _on_step(self, step: pb.RunStep) -> pb.RankResult | None:
        sampled = await self._rank.run(unpack(step))
        tokens = pb.SampledTokens(
            tokens=sampled.tokens,
            logprobs=sampled.logprobs,
            top_ids=sampled.top_ids,
            top_logprobs=sampled.top_logprobs,
            seconds=sampled.seconds,
        )
        return pb.RankResult(sampled=tokens) if self._process_groups.shard.is_sampler else None

    async def _on_open_lease(self, lease: KvLease) -> pb.RankResult:
        await self._rank.open_lease(lease)
        return pb.RankResult()

    async def _on_close_lease(self, lease_id: bytes) -> None:
        self._rank.close_lease(lease_id)

    async def _on_pull(self, pull: pb.PullKv) -> pb.RankResult:
        tokens = range(pull.tokens.start, pull.tokens.stop)
        into = np.array(pull.into_slots, np.int32).reshape(len(tokens), -1)
        try:
            received = await self._rank.pull(pull.location, pull.part, tokens, into)
            return pb.RankResult(pulled=pb.Pulled(bytes_by_transport=received))
        except KvbatonError as error:
            return pb.RankResult(pulled=pb.Pulled(error=error.message))
        except asyncio.CancelledError:
            return pb.RankResult(pulled=pb.Pulled(error="The pull was cancelled."))

    async def _on_disk(self, task: pb.DiskTask) -> pb.RankResult:
        with suppress(asyncio.CancelledError):
            return pb.RankResult(disk=(await self._rank.use_disk(task))[0])
        return pb.RankResult(disk=pb.DiskResult())
