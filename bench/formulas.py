"""The peers' arithmetic in plain PyTorch, for any device and for torch.compile."""

import torch
from torch import Tensor


def codes(w: Tensor, scales: Tensor, high: int) -> Tensor:
    return (w.float() * (1 / scales)).round().clamp(-high - 1, high)


def fake(w: Tensor, scales: Tensor, high: int) -> Tensor:
    return (codes(w, scales, high) * scales).to(w.dtype)


def masked(w: Tensor, kept: Tensor) -> Tensor:
    return torch.where(kept, w, 0)


def ends(w: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    return w.amin(axes), w.amax(axes)


def taylor(w: Tensor, gradient: Tensor, axis: int) -> Tensor:
    return (w.float() * gradient.float()).square().sum(axis)
