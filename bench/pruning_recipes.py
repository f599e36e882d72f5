"""The fastest ways to a magnitude mask in plain PyTorch, on any device."""

import torch
from torch import Tensor


def by_kthvalue(share: float, rows: int, w: Tensor) -> Tensor:
    scores = w.abs().view(rows, -1)
    return scores > scores.kthvalue(round(share * scores.shape[1]), keepdim=True).values


def by_topk(share: float, rows: int, w: Tensor) -> Tensor:
    scores = w.abs().view(rows, -1)
    kept = scores.shape[1] - round(share * scores.shape[1])
    indices = scores.topk(kept, sorted=False).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, indices, True)
