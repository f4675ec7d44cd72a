"""Initialises a rank's device. A device's packages are imported only here, and only if it is used."""

import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from kvbaton.common.errors import KvbatonError
from kvbaton.common.settings import WorkerSettings
from kvbaton.engine.devices import host
from kvbaton.engine.devices.core_table import UNPINNED, RankCores, open_rows
from kvbaton.engine.devices.hardware import DeviceKind
from kvbaton.engine.devices.runtimes import INSTALL_CUDA, device_error_message
from kvbaton.engine.kernels.communicators import DeviceCommunicator
from kvbaton.engine.kernels.interface import Backend, Communicator, Runtime
from kvbaton.engine.kernels.native.backend import NativeBackend
from kvbaton.engine.kernels.native.graph_runner import CpuGraphRunner
from kvbaton.engine.kernels.native.variants import choose_kernels
from kvbaton.engine.kernels.reference import TorchBackend
from kvbaton.engine.kernels.specs import StepLimits
from kvbaton.engine.kernels.static.backend import StaticBackend
from kvbaton.engine.kernels.static.device import TorchDevice


def open_runtime(settings: WorkerSettings, local_rank: int = 0, local_size: int = 1) -> Runtime:
    """`settings` must be a single rank's, in which the device is never `auto`."""
    torch.set_num_threads(settings.threads or 1)
    if settings.device == "xla":
        # Otherwise the import queries the cloud metadata server and sends telemetry.
        os.environ.update(TPU_SKIP_MDS_QUERY="1", ENABLE_RUNTIME_UPTIME_TELEMETRY="0")
        _import_runtime("xla", "torch_xla", "Reinstall it for this version of torch")
        from kvbaton.engine.kernels.xla.runtime import XlaRuntime

        return XlaRuntime(local_rank, local_size, Path(settings.compile_cache).expanduser())
    if settings.device == "npu":
        fix = "Install CANN and source its set_env.sh"
        _import_runtime("npu", "torch_npu", fix)  # registers the device and its collectives with torch
        return EagerRuntime("npu", local_rank, "hccl", fix)
    return CudaRuntime(local_rank, settings) if settings.device == "cuda" else CpuRuntime(settings)


def _import_runtime(kind: DeviceKind, package: str, fix: str) -> None:
    try:
        importlib.import_module(package)
    except (ImportError, OSError, RuntimeError) as error:
        cause = f"{package} does not load ({str(error).strip().partition(chr(10))[0]})"
        raise KvbatonError(device_error_message(kind, cause, fix)) from None


class CpuRuntime:
    ordinal = None

    def __init__(self, settings: WorkerSettings) -> None:
        self._kernels, self._threads = choose_kernels(settings.kernels), settings.threads or 1
        self._quantization, self._format_flags = settings.quantization, settings.quantization_flags
        self._shared_cores = open_rows(settings.from_launcher.core_table)

    def init_thread(self) -> None:
        # With the native kernels, torch's idle threads would spin on the cores of their thread pool.
        torch.set_num_threads(self._threads if self._kernels == "torch" else 1)

    def free_memory(self) -> None:
        return None

    def peak_memory(self, work: Callable[[], object]) -> int:
        return 0

    def release_memory(self) -> None:
        pass

    def communicator(self, store: Any, ordinal: int, ranks: int) -> None:
        return None

    def backend(self, limits: StepLimits) -> Backend:
        if self._kernels == "torch":
            if flags := self._format_flags:
                raise KvbatonError(f"{flags[0]} needs the native kernels. Leave it out, or build them.")
            return TorchBackend()
        cpus = host.usable_cores()
        (cores,) = self._shared_cores or [
            RankCores.unshared(cpus if len(cpus) == self._threads else [UNPINNED] * self._threads)
        ]
        graph_runner = CpuGraphRunner(self._kernels, cores, max(limits.rows, limits.samples))
        return NativeBackend(graph_runner, self._quantization)


class EagerRuntime:
    """A device on which torch runs eagerly, one operation at a time."""

    ordinal = None

    def __init__(self, kind: DeviceKind, index: int, collectives: str, fix: str) -> None:
        self._module, self._collectives = torch.get_device_module(kind), collectives
        if (count := self._module.device_count()) <= index or not self._module.is_available():
            raise KvbatonError(
                device_error_message(kind, f"torch {torch.__version__} can open {count} of them", fix)
            )
        self._device = torch.device(kind, index)
        self.init_thread()

    def init_thread(self) -> None:
        self._module.set_device(self._device)

    def free_memory(self) -> int:
        return int(self._module.mem_get_info(self._device)[0])

    def peak_memory(self, work: Callable[[], object]) -> int:
        """It counts what torch's allocator reserves, and so the gaps between tensors too."""
        self.release_memory()
        self._module.reset_peak_memory_stats(self._device)
        before = self._module.memory_reserved(self._device)
        work()
        return int(self._module.max_memory_reserved(self._device) - before)

    def release_memory(self) -> None:
        self._module.empty_cache()

    def communicator(self, store: Any, ordinal: int, ranks: int) -> Communicator:
        return DeviceCommunicator(self._collectives, self._device, store, ordinal, ranks)

    def backend(self, limits: StepLimits) -> Backend:
        self.init_thread()
        return StaticBackend(TorchDevice(self._device), limits)


class CudaRuntime(EagerRuntime):
    def __init__(self, index: int, settings: WorkerSettings) -> None:
        self._quantization = settings.quantization
        super().__init__(
            "cuda", index, "nccl", f"Check the driver with `nvidia-smi`, and run `{INSTALL_CUDA}`"
        )
        # NCCL's watchdog threads would poll the store, and query events during CUDA graph capture.
        for name in ("ASYNC_ERROR_HANDLING", "DUMP_ON_TIMEOUT", "ENABLE_MONITORING", "PROPAGATE_ERROR"):
            os.environ[f"TORCH_NCCL_{name}"] = "0"

    def backend(self, limits: StepLimits) -> Backend:
        from kvbaton.engine.kernels.cuda.backend import CudaBackend
        from kvbaton.engine.kernels.cuda.device import CudaDevice

        self.init_thread()
        return CudaBackend(CudaDevice(self._device.index), limits, self._quantization)
