"""Initialises torch_xla. The rank's environment variables must already be set from its placement."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch_xla
import torch_xla.backends
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_xla._internal import pjrt, tpu

from kvbaton.engine.kernels.interface import Communicator
from kvbaton.engine.kernels.specs import StepLimits
from kvbaton.engine.kernels.xla.backend import XlaBackend, XlaCommunicator
from kvbaton.engine.kernels.xla.device import XlaDevice
from kvbaton.engine.kernels.xla.ragged import VMEM_LIMITS


class XlaRuntime:
    def __init__(self, local_rank: int, local_size: int, compile_cache: Path) -> None:
        self._on_tpu = xr.device_type() == "TPU"
        if self._on_tpu:
            # One cache folder for each chip's process. XLA's CPU device can write a cache but not read it.
            xr.initialize_cache(str(compile_cache / os.environ["TPU_VISIBLE_CHIPS"]))
            # affects only float32 products, whose inputs would otherwise be rounded
            torch_xla.backends.set_mat_mul_precision("highest")
            pjrt.initialize_multiprocess(local_rank, local_size)
        self.ordinal = xr.global_ordinal() if self._on_tpu else None
        self._device = XlaDevice()

    def init_thread(self) -> None:
        if self._on_tpu:
            xm.set_replication(self._device.device, xm.get_xla_supported_devices())

    def free_memory(self) -> int | None:
        if not self._on_tpu:
            return None
        memory = xm.get_memory_info(self._device.device)
        return int(memory["bytes_limit"] - memory["bytes_used"])

    def peak_memory(self, work: Callable[[], object]) -> int:
        """The peak is the process's, since torch_xla cannot reset it."""
        before = xm.get_memory_info(self._device.device)["bytes_used"]
        work()
        return int(xm.get_memory_info(self._device.device)["peak_bytes_used"] - before)

    def release_memory(self) -> None:
        self._device.forget_programs()

    def communicator(self, store: Any, ordinal: int, ranks: int) -> Communicator | None:
        """XLA's CPU device has no collectives across processes."""
        return XlaCommunicator(self._device) if self._on_tpu else None

    def backend(self, limits: StepLimits) -> XlaBackend:
        if not self._on_tpu:
            return XlaBackend(self._device, limits, None)
        from torch_xla.experimental.custom_kernel import ragged_paged_attention

        kernel = partial(ragged_paged_attention, vmem_limit_bytes=VMEM_LIMITS[tpu.version()])
        return XlaBackend(self._device, limits, kernel)
