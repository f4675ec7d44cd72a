"""Records a step of a few rows, and replays it without the model's Python: a CUDA graph's idea, on the CPU.

In such a step, Python and the waits for kernels would take longer than the arithmetic. In a recording every
tensor has a fixed place. So views cost nothing, and kernels that follow each other are one call into C.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kvbaton.engine.kernels.interface import Backend, ForwardFn
from kvbaton.engine.kernels.native.fixed_calls import FixedCall

Operation = Callable[[], object]
recorder = ContextVar["Recorder | None"]("recorder", default=None)

# These write straight to their result's place. Any other operation's result is copied there.
_WITH_OUT = {
    name: getattr(torch, name, None) or getattr(torch._C._nn, name)
    for name in ("add", "sub", "mul", "div", "neg", "pow", "mean", "rsqrt", "cat", "tanh", "silu", "gelu")
}
_BY_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class NotReplayable(Exception):
    """What the model does depends on its tensors' values, as in a mixture of experts."""


class Recorder(TorchDispatchMode):
    """Inside it, torch's operations run and are noted. Kernels are only noted."""

    def __init__(self, backend: Backend) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._backend = backend
        self.steps: list[Operation | list[FixedCall]] = []
        self._places = weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor]()
        self._free = defaultdict[tuple[int, torch.dtype], list[Tensor]](list)
        self._calls: list[FixedCall] = []  # the last kernels
        # Since those: what torch has written, and the places that have become free. A kernel that joins them
        # runs earlier than it was called, so it must not be given such a place.
        self._written, self._released = weakref.WeakSet[torch.UntypedStorage](), list[Tensor]()

    def kernel(self, kernel: ForwardFn, x: Tensor, width: int, reads_batch: bool = False) -> Tensor:
        """It joins the last kernels if its input is as it was then, as for an up projection after a gate."""
        if not self._calls or x.untyped_storage() in self._written:
            self._calls, self._written = [], weakref.WeakSet()
            self.steps.append(self._calls)
            while self._released:
                place = self._released.pop()
                self._free[len(place), place.dtype].append(place)
        out = x.new_empty(len(x), width)
        self._calls.append(FixedCall(kernel, self.place_of(x), self.place_of(out), reads_batch))
        return out

    def opaque(self, function: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
        """For a function that reads the values of `x`, but whose result has a fixed shape."""
        out = x.new_empty(len(x), width, dtype=torch.float32)
        self._written.add(out.untyped_storage())
        self.steps.append(partial(_copy_results, [self.place_of(out)], partial(function, self.place_of(x))))
        return out

    def place_of(self, tensor: Tensor) -> Tensor:
        """A tensor that no recorded operation has made, such as a weight, stays where it is."""
        if (place := self._places.get(tensor.untyped_storage())) is None:
            return tensor
        return place.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def __torch_dispatch__(self, op: Any, _: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if _BY_VALUES.intersection(op.tags):
            raise NotReplayable
        result, name = op(*args, **(kwargs := kwargs or {})), op.overloadpacket.__name__
        results = tree_leaves(result)
        read = [each.untyped_storage() for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        is_new = [each.untyped_storage() not in read for each in results]
        if not (op._schema.is_mutable or any(is_new)):  # a view
            return result
        for each, new in zip(results, is_new, strict=True):
            if new:
                self._allocate(each)
            elif each.untyped_storage() not in self._places:  # it changes what outlasts the step
                raise NotReplayable
        if "empty" in name or (op is torch.ops.aten.add.Tensor and self._joined_sum(result, *args, **kwargs)):
            return result
        self._written.update(each.untyped_storage() for each in results)
        args, kwargs, places = tree_map_only(Tensor, self.place_of, (args, kwargs, results))
        if name in _WITH_OUT and all(is_new):
            self.steps.append(partial(_WITH_OUT[name], *args, **kwargs, out=places[0]))
        else:
            self.steps.append(partial(_copy_results, places, partial(op, *args, **kwargs)))
        return result

    def _joined_sum(self, out: Tensor, a: object, b: object, alpha: float = 1) -> bool:
        """The sum of the last kernel's result and the residual joins that kernel, so that the next can."""
        if not (self._calls and alpha == 1 and isinstance(a, Tensor) and isinstance(b, Tensor)):
            return False
        last, backend = self._calls[-1].out, self._backend
        for term in (a, b, out):
            is_like_last = (term.numel(), term.dtype) == (last.numel(), last.dtype) and term.is_contiguous()
            if not is_like_last or term.untyped_storage() in self._written:
                return False
        x, y, place = (self.place_of(each).view(last.shape) for each in (a, b, out))
        if last.data_ptr() not in (x.data_ptr(), y.data_ptr()):
            return False

        def add(x: Tensor, _: object) -> Tensor:
            return backend.add_scaled(backend.scale(x, 1), y, 1, None)

        self._calls.append(FixedCall(add, x, place, reads_batch=False))
        return True

    def _allocate(self, tensor: Tensor) -> None:
        """Its place is free again once the model has let go of it. So all layers use the same few."""
        storage = tensor.untyped_storage()
        free = self._free[size := storage.nbytes() // tensor.itemsize, tensor.dtype]
        place = self._places[storage] = free.pop() if free else torch.zeros(size, dtype=tensor.dtype)
        weakref.finalize(storage, self._released.append, place)


class NoValuesToPython(TorchFunctionMode):
    """These read a tensor without an operation that a `Recorder` would see."""

    def __torch_function__(
        self, function: Any, _: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function.__name__ in ("tolist", "numpy", "__array__"):
            raise NotReplayable
        return function(*args, **kwargs or {})


def _copy_results(places: list[Tensor], operation: Callable[[], Any]) -> None:
    results = operation()
    for place, result in zip(places, [results] if isinstance(results, Tensor) else results, strict=True):
        place.copy_(result)
