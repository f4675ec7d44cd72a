"""Chooses the CPU back end."""

import torch

from kvbaton.common import host
from kvbaton.common.errors import KvbatonError
from kvbaton.engine.kernels.interface import Backend
from kvbaton.engine.kernels.native.abi import choose_kernels
from kvbaton.engine.kernels.native.backend import NativeBackend
from kvbaton.engine.kernels.reference import TorchBackend


def cpu_backend(kernels: str, threads: int, max_rows: int, int8: bool) -> Backend:
    torch.set_num_threads(threads)
    if (kernels := choose_kernels(kernels)) == "torch":
        if int8:
            raise KvbatonError("--quantization int8 needs the native kernels. Leave it out, or build them.")
        return TorchBackend()
    cores = host.usable_cores()
    return NativeBackend(kernels, cores if len(cores) == threads else [None] * threads, max_rows, int8)
