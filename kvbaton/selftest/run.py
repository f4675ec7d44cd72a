"""Finds the device, and runs every check on it.

Nothing here imports torch at module level, because a device runtime reads its environment variables when it
is imported.
"""

import asyncio
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.settings import WorkerSettings
from kvbaton.engine.devices.detect import this_host
from kvbaton.engine.devices.placement import choose_kind, place
from kvbaton.engine.devices.runtimes import runtime_problem
from kvbaton.engine.distributed.install import import_torch, set_variables
from kvbaton.engine.sharding import Layout
from kvbaton.launch.executors import LocalExecutor
from kvbaton.launch.service_forks import RANK_MODULES, ServiceForkServer
from kvbaton.selftest.report import Report, Result, Skipped


def run_selftest(given: WorkerSettings, timing: bool, on_result: Callable[[Result], object]) -> Report:
    """Of the settings, only the device, the devices and the kernels matter."""
    node = this_host(devices=given.devices)
    kind = choose_kind(given.device, [node])
    (placement,) = place([node], Layout(1, 1), kind)
    if problem := runtime_problem(kind, placement.device is not None):
        raise KvbatonError(problem)
    # Two ranks need two devices, unless they are on the CPU.
    has_two = placement.device is None or len(node.hardware.devices(kind)) > 1
    fork_server = ServiceForkServer.start(RANK_MODULES) if has_two else None
    set_variables({})
    import_torch()
    from kvbaton.engine.kernels.runtimes import open_runtime
    from kvbaton.selftest import checks, groups, random_model, speed

    report, threads = Report(node.hardware, on_result), placement.share.threads
    with TemporaryDirectory(prefix="kvbaton-selftest-") as folder:
        random_model.write_tiny_model(Path(folder))
        files, chosen = ModelFiles.open(folder), {"devices": given.devices, "kernels": given.kernels}
        settings = WorkerSettings.without_env(model=folder, device=kind, **chosen, **groups.SETTINGS)
        expected = checks.reference_tokens(files, settings)

        def collectives() -> str:
            if fork_server is None:
                raise Skipped("it needs two devices")
            parallel = settings.model_copy(update={"tp": 2})
            executor = LocalExecutor(parallel, fork_server)
            return asyncio.run(groups.check_parallel_group(executor, files, parallel, expected))

        report.run("collectives", collectives)  # first, because only one process can open a TPU chip
        set_variables(placement.environment)
        runtime = open_runtime(own := settings.model_copy(update={"threads": threads}))
        workload = speed.choose_workload(runtime.free_memory())  # now, as a fault may leave it unusable
        checks.check_kernels(report, runtime, kind)
        checks.check_groups(report, runtime, files, own, expected)
    if timing:
        checks.check_speed(report, runtime, workload, threads)
    return report
