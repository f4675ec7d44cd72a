"""Opens a rank's device. Each kind's packages are imported only here, and only when it is asked for."""

import importlib
import os
from pathlib import Path
from typing import Any

import torch

from kvbaton.common.errors import KvbatonError
from kvbaton.common.settings import WorkerSettings
from kvbaton.engine.devices import host
from kvbaton.engine.devices.hardware import Kind
from kvbaton.engine.devices.runtimes import INSTALL_CUDA, cannot_serve
from kvbaton.engine.kernels.communicators import DeviceCommunicator
from kvbaton.engine.kernels.interface import Backend, Communicator, Limits, Runtime
from kvbaton.engine.kernels.native.abi import choose_kernels
from kvbaton.engine.kernels.native.backend import NativeBackend
from kvbaton.engine.kernels.reference import TorchBackend
from kvbaton.engine.kernels.static.backend import StaticBackend
from kvbaton.engine.kernels.static.device import Device


def open_runtime(settings: WorkerSettings, local_rank: int = 0, local_size: int = 1) -> Runtime:
    """`settings` are the rank's own, so their device is no longer `auto`."""
    torch.set_num_threads(settings.threads or 1)
    if settings.device == "xla":
        # Or the import asks a metadata server, and reports to one.
        os.environ.update(TPU_SKIP_MDS_QUERY="1", ENABLE_RUNTIME_UPTIME_TELEMETRY="0")
        _load("xla", "torch_xla", "Reinstall it for this version of torch")
        from kvbaton.engine.kernels.xla.runtime import XlaRuntime

        return XlaRuntime(local_rank, local_size, settings.tp, Path(settings.compile_cache).expanduser())
    if settings.device == "npu":
        fix = "Install CANN and source its set_env.sh"
        _load("npu", "torch_npu", fix)  # which gives torch the device and its collectives
        return Accelerator("npu", local_rank, "hccl", fix)
    return Gpu(local_rank) if settings.device == "cuda" else Cpu(settings)


def _load(kind: Kind, package: str, fix: str) -> None:
    try:
        importlib.import_module(package)
    except (ImportError, OSError) as error:
        cause = f"{package} does not load ({str(error).splitlines()[0]})"
        raise KvbatonError(cannot_serve(kind, cause, fix)) from None


class Cpu:
    ordinal = None

    def __init__(self, settings: WorkerSettings) -> None:
        self._kernels, self._threads = choose_kernels(settings.kernels), settings.threads or 1
        self._int8 = settings.quantization == "int8"

    def enter_thread(self) -> None:
        torch.set_num_threads(self._threads if self._kernels == "torch" else 1)  # or it spins beside ours

    def free_memory(self) -> None:
        return None

    def communicator(self, store: Any, ordinal: int, ranks: int) -> None:
        return None

    def backend(self, limits: Limits) -> Backend:
        if self._kernels == "torch":
            if self._int8:
                raise KvbatonError(
                    "--quantization int8 needs the native kernels. Leave it out, or build them."
                )
            return TorchBackend()
        cores = host.usable_cores()
        threads = cores if len(cores) == self._threads else [None] * self._threads
        return NativeBackend(self._kernels, threads, max(limits.rows, limits.draws), self._int8)


class Accelerator:
    """A device that torch drives an operation at a time."""

    ordinal = None

    def __init__(self, kind: Kind, index: int, collectives: str, fix: str) -> None:
        self._module, self._collectives = torch.get_device_module(kind), collectives
        if (count := self._module.device_count()) <= index or not self._module.is_available():
            raise KvbatonError(cannot_serve(kind, f"torch {torch.__version__} can open {count} of them", fix))
        self._device = torch.device(kind, index)
        self.enter_thread()

    def enter_thread(self) -> None:
        self._module.set_device(self._device)

    def free_memory(self) -> int:
        return int(self._module.mem_get_info(self._device)[0])

    def communicator(self, store: Any, ordinal: int, ranks: int) -> Communicator:
        return DeviceCommunicator(self._collectives, self._device, store, ordinal, ranks)

    def backend(self, limits: Limits) -> Backend:
        self.enter_thread()
        return StaticBackend(Device(self._device), limits)


class Gpu(Accelerator):
    def __init__(self, index: int) -> None:
        super().__init__(
            "cuda", index, "nccl", f"Check the driver with `nvidia-smi`, and run `{INSTALL_CUDA}`"
        )
        # NCCL's watchers would poll the store, and query events while a graph is being recorded.
        for name in ("ASYNC_ERROR_HANDLING", "DUMP_ON_TIMEOUT", "ENABLE_MONITORING", "PROPAGATE_ERROR"):
            os.environ[f"TORCH_NCCL_{name}"] = "0"

    def backend(self, limits: Limits) -> Backend:
        from kvbaton.engine.kernels.cuda.backend import CudaBackend
        from kvbaton.engine.kernels.cuda.device import CudaDevice

        self.enter_thread()
        return CudaBackend(CudaDevice(self._device.index), limits)
