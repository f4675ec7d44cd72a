"""The two kernels of a `QkNorm` in plain torch with fixed shapes. They take its `constants`."""

import torch
from torch import Tensor


def qk_mean_squares(
    qkv: Tensor, queries: int, keys: int, copied_keys: int, all_queries: int, all_keys: int
) -> Tensor:
    squares = qkv[:, : queries + keys].float().square()
    of_queries, of_keys = squares[:, :queries].sum(1), squares[:, queries + copied_keys :].sum(1)
    return torch.stack([of_queries / all_queries, of_keys / all_keys], 1)


def normalize_qk(qkv: Tensor, mean_squares: Tensor, weight: Tensor, eps: float, queries: int) -> Tensor:
    factors, end = (mean_squares + eps).rsqrt(), len(weight)
    normalized = torch.cat([qkv[:, :queries] * factors[:, :1], qkv[:, queries:end] * factors[:, 1:]], 1)
    return torch.cat([(normalized * weight).to(qkv.dtype), qkv[:, end:]], 1)
