"""The checks that open the device in this process, in order."""

import asyncio

from kvbaton.common.model.files import ModelFiles
from kvbaton.common.settings import WorkerSettings
from kvbaton.engine.distributed.process_groups import ProcessGroups
from kvbaton.engine.distributed.rank import Rank
from kvbaton.engine.kernels.interface import Runtime
from kvbaton.engine.kernels.runtimes import CpuRuntime
from kvbaton.engine.planning.sizing import plan_sizes
from kvbaton.engine.sharding import Shard
from kvbaton.selftest import groups, kernels
from kvbaton.selftest.groups import Generated
from kvbaton.selftest.report import Report
from kvbaton.selftest.speed import SpeedChecks, Workload

PLANNED_MEMORY = 1 << 30  # far more than the tiny model needs


def reference_tokens(files: ModelFiles, settings: WorkerSettings) -> Generated:
    plain = settings.model_copy(update={"device": "cpu", "kernels": "torch"})
    return asyncio.run(groups.generate(_start_rank(files, plain, CpuRuntime(plain)), [0, 1, 2], []))


def check_kernels(report: Report, runtime: Runtime, kind: str) -> None:
    backend = runtime.backend(kernels.LIMITS)
    report.run("device", lambda: f"{kind}, with the {backend.name} kernels")
    for name, kernel in kernels.KERNELS.items():
        report.run(name, lambda kernel=kernel: kernels.check_kernel(kernel, backend))  # type: ignore[misc]


def check_groups(
    report: Report, runtime: Runtime, files: ModelFiles, settings: WorkerSettings, expected: Generated
) -> None:
    ranks: list[Rank] = []

    def start_and_generate() -> str:
        for block_size in (16, 32):
            ranks.append(_start_rank(files, settings.model_copy(update={"block_size": block_size}), runtime))
        return asyncio.run(groups.check_model(ranks[0], expected))

    if report.run("a whole model", start_and_generate):
        report.run("hand-off", lambda: asyncio.run(groups.check_hand_off(ranks[0], ranks[1], expected)))
        report.run("failover", lambda: asyncio.run(groups.check_failover(ranks[1], expected)))


def check_speed(report: Report, runtime: Runtime, workload: Workload, threads: int) -> None:
    speed = SpeedChecks(runtime, workload, threads)
    if report.run("model for timing", speed.load):
        report.run("prefill", speed.prefill)
        report.run("decode", speed.decode)
        report.run("KV transfer", speed.transfer)


def _start_rank(files: ModelFiles, settings: WorkerSettings, runtime: Runtime) -> Rank:
    sizes = plan_sizes(files.config, settings, PLANNED_MEMORY)
    return Rank(files, [], settings, sizes, ProcessGroups(Shard(files.config)), runtime)
