"""Makes bfloat16 work in Triton's interpreter.

The interpreter stores bfloat16 as raw bits and multiplies those bits as integers. It also truncates in casts,
where a GPU rounds.
"""

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_cast, _dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot


def _widened(x):
    if x.dtype.scalar != tl.bfloat16:
        return x
    return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _cast_like_a_gpu(builder, x, to):
    if to.scalar != tl.bfloat16:
        return _cast(builder, _widened(x), to)
    return TensorHandle(torch.tensor(_widened(x).data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)


def patch_bfloat16():
    InterpreterBuilder.cast_impl = _cast_like_a_gpu
    InterpreterBuilder.create_dot = lambda builder, a, b, *rest: _dot(
        builder, _widened(a), _widened(b), *rest
    )
