"""Opens a build of the C library. cffi reads its structures, constants and functions from csrc/kernels.h.

A pointer does not keep its target alive, and neither does a structure that holds one. Whoever makes a
pointer must keep the target until the kernels have run. Every call into the library releases the GIL.
"""

import os
import re
from functools import cache
from importlib.resources import files
from typing import Any, TypeAlias

import torch
from cffi import FFI
from torch import Tensor

from kvbaton.engine.kernels.native.variants import choose_kernels, library_path

Library: TypeAlias = Any  # its attributes are the header's functions and constants
Pointer: TypeAlias = Any  # to a structure, `p.field` is one of its fields and `p[0]` is the whole of it

ffi = FFI()

_HEADERS = "weights", "kernels"
_TYPE_NAMES = {
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int8: "I8",
    torch.float8_e4m3fn: "F8",
    torch.float8_e8m0fnu: "E8M0",
}


@cache
def load(variant: str) -> Library:
    _read_header()
    path = library_path(choose_kernels(variant))  # which gets this process the right to use AMX
    return ffi.dlopen(path, os.RTLD_NODELETE)  # its threads may still be running when Python exits


@cache
def _read_header() -> None:
    """cffi has no preprocessor, and cannot take the address of a `const` variable."""
    header = "".join(files(__package__).joinpath(f"csrc/{name}.h").read_text() for name in _HEADERS)
    ffi.cdef(re.sub(r"^#.*|\bEXPORT\b|\bconst\b", "", header, flags=re.MULTILINE))


def new(structure: str, /, **fields: object) -> Pointer:
    """Allocates a structure, which lives as long as the result. The fields that are left out are zero."""
    return ffi.new(f"{structure} *", fields)


def pointer(tensor: Tensor) -> Pointer:
    return ffi.cast("void *", tensor.data_ptr())


def floats(tensor: Tensor | None) -> Pointer:
    if tensor is None:
        return ffi.NULL
    if tensor.dtype != torch.float32 or not tensor.is_contiguous():
        raise ValueError("the kernels take contiguous float32 tensors")
    return ffi.cast("float *", tensor.data_ptr())


def array_of(element: str, values: Any) -> Pointer:
    """The memory of a contiguous numpy array or of bytes, as a C array."""
    return ffi.from_buffer(f"{element}[]", values)


def c_dtype(library: Library, dtype: torch.dtype) -> int:
    value: int = getattr(library, _TYPE_NAMES[dtype])
    return value
