"""Makes bfloat16 work in Triton's interpreter, and removes work that the interpreter does in vain.

The interpreter stores bfloat16 as raw bits and multiplies those bits as integers. It also truncates in casts,
where a GPU rounds.
"""

import functools
from dataclasses import replace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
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


@functools.cache
def patch_interpreter():
    # It computes a check for overflow after every integer operation, and asserts it only in debug mode.
    interpreter.interpreter_builder.options = replace(
        interpreter.interpreter_builder.options, sanitize_overflow=False
    )
    # It patches triton.language again at every call in a kernel. Once for a module and launch is enough.
    launch, patch_language, patched = interpreter.GridExecutor.__call__, interpreter._patch_lang, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
    InterpreterBuilder.cast_impl = _cast_like_a_gpu
    InterpreterBuilder.create_dot = lambda builder, a, b, *rest: _dot(
        builder, _widened(a), _widened(b), *rest
    )
