"""Runs a kernel as a compiled XLA program, traced once for each set of shapes.

torch_xla's lazy tensors would trace every operation again at every step. A program is launched by its
hash instead, as torch_xla's own bridge to torch.compile does.
"""

import ctypes
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
import torch_xla
import torch_xla.runtime as xr
from torch import Tensor
from torch_xla.core.xla_builder import create_placeholder_tensor

from kvbaton.engine.kernels.static.device import Kernel, TorchDevice

_xla, _libc = torch_xla._XLAC, ctypes.CDLL(None)
M_ARENA_MAX = -8


@dataclass(frozen=True)
class _Program:
    hash: bytes
    inputs: list[int | Tensor]  # an argument's index, or a tensor that the kernel captured
    returns_one: bool


class XlaDevice(TorchDevice):
    def __init__(self) -> None:
        if xr.device_type() == "CPU":  # or each of XLA's threads keeps the buffers that it has freed
            _libc.mallopt(M_ARENA_MAX, 1)
        super().__init__(torch_xla.device())
        self._programs: dict[Hashable, _Program] = {}
        self._thread = threading.local()
        _xla._xla_set_enable_alias_with_buffer_donor_config(True)

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """A program makes them, so that a whole KV pool need not be made on the host and uploaded."""
        return self.jit(_repeated)(self.upload(torch.zeros(1, dtype=dtype)), shape)

    def jit(self, kernel: Kernel, num_donated: int = 0) -> Kernel:
        """When called during the tracing of another program, the kernel is inlined into that one."""
        if getattr(self._thread, "tracing", False):
            return kernel
        return cast(Kernel, partial(self._run, kernel, num_donated))

    def forget_programs(self) -> None:
        """They keep the tensors that they captured, such as weights."""
        self._programs.clear()
        self._constants.clear()

    def wait(self) -> None:
        _xla._xla_wait_device_ops(devices=[])

    def _run(self, kernel: Callable[..., Any], num_donated: int, *arguments: Any) -> Any:
        key = kernel, *((a.shape, a.dtype) if isinstance(a, Tensor) else a for a in arguments)
        if (program := self._programs.get(key)) is None:
            program = self._programs[key] = self._compile(kernel, num_donated, arguments)
        results = _xla._run_cached_graph(
            program.hash, [arguments[i] if isinstance(i, int) else i for i in program.inputs]
        )
        return results[0] if program.returns_one else results

    def _compile(self, kernel: Callable[..., Any], num_donated: int, arguments: tuple[Any, ...]) -> _Program:
        placeholders = [
            create_placeholder_tensor(tuple(a.shape), a.dtype) if isinstance(a, Tensor) else a
            for a in arguments
        ]
        index = {_xla._xla_get_tensor_id(a): i for i, a in enumerate(placeholders) if isinstance(a, Tensor)}
        for placeholder in placeholders[:num_donated]:
            _xla._set_buffer_donation(placeholder, True)
        self._thread.tracing = True
        try:
            result = kernel(*placeholders)
        finally:
            self._thread.tracing = False
            # Otherwise the next program would depend on this one's all-reduce, and so include its graph.
            _xla._set_all_reduce_token(str(self.device), None)
        results = [result] if isinstance(result, Tensor) else list(result)
        ids, tensors = _xla._get_tensors_xla_device_data_node(results, [])
        inputs = [index.get(id, tensor) for id, tensor in zip(ids, tensors, strict=True)]
        program = _Program(_xla._get_graph_hash(results), inputs, isinstance(result, Tensor))
        _xla._xla_warm_up_cache(results, [])
        _libc.malloc_trim(0)  # returns the compiler's memory to the system
        return program


def _repeated(value: Tensor, shape: tuple[int, ...]) -> Tensor:
    return value.repeat(shape)
