"""Gives a model's RMS norms to the back end. One kernel then replaces six of torch's operations."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kvbaton.engine.kernels.interface import Backend
from kvbaton.engine.kernels.specs import RmsNorm
from kvbaton.engine.models.transformers_impl.replay import recorder


@torch.no_grad()
def replace_norms(model: nn.Module, hidden: int, backend: Backend) -> None:
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm") and (norm := _same_as(module, hidden)):
            module.forward = partial(_normalize, backend, norm, module)


def _same_as(module: nn.Module, hidden: int) -> RmsNorm | None:
    """It goes by the module's results, on rows both far smaller and far larger than its epsilon."""
    weight, eps = getattr(module, "weight", None), getattr(module, "variance_epsilon", None)
    if not (isinstance(weight, Tensor) and weight.shape == (hidden,) and isinstance(eps, float)):
        return None
    x = torch.linspace(-1, 2, hidden) * torch.logspace(-5, 5, 11)[:, None, None]
    is_same = torch.allclose(module(x), F.rms_norm(x, [hidden], weight, eps), rtol=1e-5, atol=0)
    return RmsNorm(weight.data, eps) if is_same else None


def _normalize(backend: Backend, norm: RmsNorm, module: nn.Module, x: Tensor, *more: object) -> Tensor:
    def kernel(rows: Tensor, _: object = None) -> Tensor:
        return backend.add_scaled(backend.scale(rows, 0), rows, 1, norm)

    if more or x.shape[1:] != (1, len(norm.weight)):  # it is not the residual stream
        own: Tensor = type(module).forward(module, x, *more)
        return own
    rows, recorded = x[:, 0].contiguous(), recorder.get()
    return (recorded.kernel(kernel, rows, rows.shape[1]) if recorded else kernel(rows).clone())[:, None]
