"""Weights that a layer computes from other tensors, as under weight normalisation."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import _SpectralNorm, _WeightNorm
from torch.nn.utils.weight_norm import WeightNorm

from ._modules import Slot, descend
from ._native import Error
from ._ranks import is_sharded, local
from ._watching import untracked


class Normed(NamedTuple):
    """The weight gain * direction / |direction|. Its mask is that of the direction."""

    gain: Slot
    direction: Slot
    dim: int

    def _parts(self) -> tuple[Tensor, Tensor]:
        direction = self.direction.get()
        if is_sharded(direction) and self.dim != 0:
            raise Error(f'secateur: "{self.direction.name}" is normalised across its shards')
        return untracked(local(self.gain.get())), untracked(local(direction))

    def lengths(self) -> Tensor:
        return torch.norm_except_dim(self._parts()[1], 2, self.dim)

    def weight(self) -> Tensor:
        with torch.no_grad():
            return torch._weight_norm(self.direction.get(), self.gain.get(), self.dim)

    def gradient(self) -> Tensor | None:
        """The weight's. The gain has its part along the direction, and the direction the rest."""
        gain, direction = self.gain.get(), self.direction.get()
        if direction.grad is None:
            return None
        with torch.no_grad():
            lengths = torch.norm_except_dim(direction, 2, self.dim)
            across = direction.grad * torch.where(gain != 0, lengths / gain, 0)
            return across if gain.grad is None else across + gain.grad * direction / lengths

    def rescale(self, old_lengths: Tensor) -> None:
        """After the direction was masked, lets the weights that are left keep their values. A
        filter with none left has no direction, so it gets any, and a gain of 0."""
        gain, direction = self._parts()
        lengths = self.lengths()
        gain.copy_(torch.where(lengths > 0, gain * (lengths / old_lengths.to(gain)), 0))
        direction.masked_fill_(lengths == 0, 1)

    def assign(self, weight: Tensor) -> None:
        gain, direction = self._parts()
        direction.copy_(weight)
        gain.copy_(self.lengths())
        self.rescale(self.lengths())


class Computed(NamedTuple):
    #: Where the layer has the weight.
    weight: Slot
    #: The stored tensor that stands for it.
    source: Slot
    normed: Normed | None
    #: Whether a zero in the source is one in the weight.
    keeps_zeros: bool


def computed_at(weight: Slot, layer: nn.Module) -> Computed | None:
    """How the layer computes that attribute, if it does."""
    root, path, attribute = weight
    lists: Any = layer._modules.get("parametrizations")
    if isinstance(lists, nn.ModuleDict) and attribute in lists:
        steps, inner = cast(Any, lists[attribute]), (*path, "parametrizations", attribute)
        if len(steps) == 1 and isinstance(steps[0], _WeightNorm):
            gain, direction = (Slot(root, inner, f"original{i}") for i in (0, 1))
            return Computed(weight, direction, Normed(gain, direction, steps[0].dim), True)
        source = Slot(root, inner, "original" if steps.is_tensor else "original0")
        return Computed(weight, source, None, all(isinstance(one, _SpectralNorm) for one in steps))
    for hook in layer._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm) and hook.name == attribute:
            gain, direction = (Slot(root, path, f"{attribute}_{part}") for part in "gv")
            return Computed(weight, direction, Normed(gain, direction, hook.dim), True)
    # The older spectral_norm, and torch.nn.utils.prune.
    if f"{attribute}_orig" in layer._parameters and attribute in layer.__dict__:
        return Computed(weight, Slot(root, path, f"{attribute}_orig"), None, True)
    return None


def computed_from(slot: Slot) -> Computed | None:
    """The weight that is computed from this tensor, among others perhaps."""
    root, path, attribute = slot
    if path[-2:-1] == ("parametrizations",):
        weight = Slot(root, path[:-2], path[-1])
    elif attribute.endswith(("_g", "_v", "_orig")):
        weight = Slot(root, path, attribute.rpartition("_")[0])
    else:
        return None
    return computed_at(weight, cast(nn.Module, descend(root, weight.path)))
