"""Triton's interpreter keeps bfloat16 as raw bits: it multiplies those, and truncates where a card rounds."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_cast, _dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot


def _widened(x):
    if x.dtype.scalar != tl.bfloat16:
        return x
    return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _cast_as_a_card(builder, x, to):
    if to.scalar != tl.bfloat16:
        return _cast(builder, _widened(x), to)
    return TensorHandle(torch.tensor(_widened(x).data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)


def teach_bfloat16():
    InterpreterBuilder.cast_impl = _cast_as_a_card
    InterpreterBuilder.create_dot = lambda builder, a, b, *rest: _dot(
        builder, _widened(a), _widened(b), *rest
    )
