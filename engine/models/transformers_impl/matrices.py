"""Replaces a model's matrices with objects that send torch's products to a back end's kernels.

The model's code stays as it is. torch hands `F.linear(x, self.weight)` to the `__torch_function__` of
whatever that weight is. Any use that is not listed there raises an error, so none can give a wrong result.
"""

import copy
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from kvbaton.engine.kernels.weights import SLICE_ROWS
from kvbaton.engine.models.transformers_impl.replay import recorder
from kvbaton.engine.step import Ints

_ROUTER = re.compile(r"(gate|router)(\.|$)")  # of a mixture of experts. It is never packed or quantized.


class Products(Protocol):
    """The part of a back end's `Matrix` that is used here."""

    def project(self, x: Tensor) -> Tensor: ...

    def lookup(self, tokens: Ints) -> Tensor: ...


@dataclass(frozen=True)
class Unpacked:
    """It computes in float32, and widens a few rows of the weights at a time to save memory."""

    weights: Tensor  # [outputs, inputs]

    def project(self, x: Tensor) -> Tensor:
        return torch.cat([F.linear(x, rows.float()) for rows in self.weights.split(SLICE_ROWS)], 1)

    def lookup(self, tokens: Ints) -> Tensor:
        return self.weights[torch.from_numpy(tokens)].float()


class StandIn:
    dtype, device = torch.float32, torch.device("cpu")  # a model converts its activations to these

    def __init__(self, stored: Tensor, is_transposed: bool = False, is_vocabulary: bool = False) -> None:
        self.shape, self.is_vocabulary, self._is_transposed = stored.shape, is_vocabulary, is_transposed
        self.weights = stored.T if is_transposed else stored  # [outputs, inputs]
        self._products: Products = Unpacked(self.weights)
        self._outputs, self._max_rows = len(self.weights), sys.maxsize

    def use(self, products: Products, max_rows: int = sys.maxsize) -> None:
        """It lets go of the stored weights."""
        self._products, self._max_rows, self.weights = products, max_rows, self.weights.to("meta")

    @property
    def T(self) -> "StandIn":
        transposed = copy.copy(self)
        transposed.shape, transposed._is_transposed = self.shape[::-1], not self._is_transposed
        return transposed

    def __rmatmul__(self, x: Tensor) -> Tensor:
        return F.linear(x, cast(Tensor, self.T))

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: object, args: Sequence[Any], kwargs: Any = None
    ) -> Tensor:
        if function is F.linear and not args[1]._is_transposed:
            return cls._linear(args[1], args[0], *args[2:], **kwargs or {})
        if function is torch.addmm and not kwargs and args[2]._is_transposed:
            return cls._linear(args[2], args[1], args[0])
        if function is F.embedding and kwargs["max_norm"] is None:
            return cls._embed(args[1], args[0])
        raise TypeError(f"it uses a matrix in torch's {function.__name__}, and not in a plain product")

    def _linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        *leading, inputs = x.shape
        out = self._project(x.reshape(-1, inputs).contiguous()).view(*leading, self._outputs)
        return out if bias is None else out + bias

    def _project(self, x: Tensor) -> Tensor:
        """The result is new memory, since a kernel reuses its own."""
        if recorded := recorder.get():
            return recorded.kernel(lambda x, _: self._products.project(x), x, self._outputs)
        if not (rows := x.shape[0]):  # as for an expert that no token has chosen
            return x.new_empty(0, self._outputs)
        if rows > self._max_rows:  # as for a matrix that is applied to each head
            return torch.cat(list(map(self._project, x.split(self._max_rows))))
        return self._products.project(x).clone()

    def _embed(self, tokens: Tensor) -> Tensor:
        def look_up(ids: Tensor) -> Tensor:
            return self._products.lookup(ids.int().numpy()).clone()

        ids, recorded = tokens.flatten(), recorder.get()
        out = recorded.opaque(look_up, ids, self.shape[1]) if recorded else look_up(ids)
        return out.view(*tokens.shape, -1)


class Stack(tuple[StandIn, ...]):
    """Stands in for the matrices of all of a layer's experts."""

    dtype, device = StandIn.dtype, StandIn.device


def replace_matrices(model: PreTrainedModel) -> list[StandIn]:
    """Returns the stand-ins, always in the same order. The other weights become float32."""
    vocabulary = model.get_input_embeddings(), model.get_output_embeddings()
    replaced: dict[Tensor, StandIn | Stack] = {}  # tied weights have one
    for path, module, name, weights in list(_parameters(model)):
        is_projection = isinstance(module, nn.Linear | Conv1D) and not _ROUTER.search(path)
        if weights.ndim == 3:
            is_transposed = getattr(module, "is_transposed", False)
            stand_in: StandIn | Stack = Stack(StandIn(each, is_transposed) for each in weights.data)
        elif name == "weight" and (is_projection or module in vocabulary):
            stand_in = StandIn(weights.data, isinstance(module, Conv1D), module in vocabulary)
        else:
            continue
        delattr(module, name)
        setattr(module, name, replaced.setdefault(weights, stand_in))
    nn.Module.float(model)
    for _, _, _, weights in _parameters(model):
        weights.data = weights.data.clone()  # or it would keep the checkpoint's file mapped
    return [each for found in replaced.values() for each in (found if isinstance(found, Stack) else [found])]


def _parameters(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, nn.Parameter]]:
    """Each with its module's path, its module and its name there."""
    for path, module in model.named_modules():
        for name, weights in module.named_parameters(recurse=False):
            yield path, module, name, weights
