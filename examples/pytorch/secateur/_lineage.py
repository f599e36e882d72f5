"""Tells what has been done to a copy of a model, from a few of each tensor's values."""

import torch
from torch import Tensor

from ._views import sample_of

_SAMPLES = 256


class Samples:
    def __init__(self) -> None:
        self._latest: dict[str, Tensor] = {}

    def change(self, name: str, weight: Tensor) -> tuple[Tensor, Tensor] | None:
        """The values before and now. Moving or converting a weight is no change, nor is the first
        sight of it."""
        now = sample_of(weight.detach(), _SAMPLES).cpu()
        before = self._latest.get(name, now).to(now.dtype)
        self._latest[name] = now
        return None if torch.equal(before, now) else (before.double(), now.double())


def is_averaging(before: Tensor, now: Tensor, original: Tensor) -> bool:
    """An average of the original decays by one factor wherever that has been pruned, and only
    there. No training does so."""
    is_pruned = sample_of(original.detach(), _SAMPLES).cpu() == 0
    factors = now / before
    decayed, others = (factors[(before != 0) & where] for where in (is_pruned, ~is_pruned))
    if len(decayed) < 4 or not 0 <= (factor := float(decayed.median())) < 1:
        return False
    room = min(1 - factor, 0.05) / 4
    return bool((decayed - factor).abs().max() <= room and ((others - factor).abs() > room).any())
