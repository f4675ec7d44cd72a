"""Chooses the CPU back end."""

import torch

from kvbaton.common import host
from kvbaton.common.errors import KvbatonError, one_of
from kvbaton.common.service import log
from kvbaton.engine.kernels.interface import Backend
from kvbaton.engine.kernels.native.abi import usable_variants
from kvbaton.engine.kernels.native.backend import NativeBackend
from kvbaton.engine.kernels.reference import TorchBackend


def cpu_backend(kernels: str, threads: int, max_rows: int) -> Backend:
    torch.set_num_threads(threads)
    usable = [*usable_variants(), "torch"]
    if kernels == "auto":
        kernels = usable[0]
        if kernels == "torch":
            log.warning(
                "The native kernels were not built, so plain torch serves: it is several times slower, and "
                "a seed's tokens may vary with the load. Install a C compiler and reinstall kvbaton."
            )
    if kernels not in usable:
        raise KvbatonError(
            f"--kernels {kernels} was not built or cannot run on this CPU. Use {one_of(usable)}."
        )
    if kernels == "torch":
        return TorchBackend()
    cores = host.usable_cores()
    return NativeBackend(kernels, cores if len(cores) == threads else [None] * threads, max_rows)
