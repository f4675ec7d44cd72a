"""Chooses the CPU back end."""

import torch

from kvbaton.common import host
from kvbaton.engine.kernels.interface import Backend
from kvbaton.engine.kernels.native.abi import choose_kernels
from kvbaton.engine.kernels.native.backend import NativeBackend
from kvbaton.engine.kernels.reference import TorchBackend


def cpu_backend(kernels: str, threads: int, max_rows: int) -> Backend:
    torch.set_num_threads(threads)
    if (kernels := choose_kernels(kernels)) == "torch":
        return TorchBackend()
    cores = host.usable_cores()
    return NativeBackend(kernels, cores if len(cores) == threads else [None] * threads, max_rows)
