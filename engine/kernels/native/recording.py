"""Refuses torch operations while kernel calls are recorded, since a replay would leave them out."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.overrides import TorchFunctionMode

_DESCRIBE = {"__get__", "__len__", "data_ptr", "dim", "is_contiguous", "numel", "size"}  # __get__: `shape`
_ALIAS = {"frombuffer", "view"}  # with slicing, these are all that the arena needs for a new buffer


class OnlyViews(TorchFunctionMode):
    """Inside it, this thread may use torch only in ways that neither read nor write a tensor's values."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, result = func.__name__, func(*args, **kwargs or {})
        if name in _DESCRIBE or name in _ALIAS or (name == "__getitem__" and result._is_view()):
            return result
        raise RuntimeError(
            f"A recorded layer used torch's `{name}`, which would run now but not at a replay. "
            "Use one of the back end's kernels, or add a kernel for it."
        )
