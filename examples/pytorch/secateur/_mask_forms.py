"""Masks as NNI and torch.nn.utils.prune hold them."""

from collections.abc import Container, Mapping
from typing import Any

import torch

from . import _nni, _ranks
from ._masks import Mask
from ._modules import Slot
from ._native import Error
from ._tracking import Tracked


def exported(masks: Mapping[str, Mask], slots: Mapping[str, Tracked], form: str) -> dict[str, Any]:
    if form not in ("nni", "torch"):
        raise Error(f"secateur: the form is {form!r}, not 'nni' or 'torch'")
    result: dict[str, Any] = {}
    for name, mask in masks.items():
        tensor = torch.empty_like(slots[name].get())
        mask.to_array(_ranks.local(tensor))
        module, _, attribute = name.rpartition(".")
        if form == "torch":
            result[f"{name}_mask"] = tensor
        else:
            result.setdefault(module, {"bias": None})[attribute] = tensor
    return result


def imported(
    masks: Mapping[str, Any],
    slots: Mapping[str, Slot],
    masked: Container[str],
    aliases: Mapping[str, str],
) -> dict[str, Mask]:
    """Those of the tensors that are `masked`. The others may prune nothing. `aliases` lead from
    the names of computed or moved weights to those of their slots."""
    chosen = {}
    for given, flags in _nni.flatten_masks(masks).items():
        name = given if given in slots else aliases.get(given, given)
        if name not in slots:
            if f"{name}_mask" in slots:  # a buffer of the model's own
                continue
            raise Error(f'secateur: there is a mask for "{name}", which the model lacks')
        shape = slots[name].get().shape
        if flags.ndim != len(shape) or any(
            extent not in (1, own) for extent, own in zip(flags.shape, shape, strict=True)
        ):
            raise Error(
                f"secateur: the mask has shape {list(flags.shape)} "
                f'but "{name}" has shape {list(shape)}'
            )
        if name in masked:
            chosen[name] = Mask(_ranks.slice_like(flags.expand(shape), slots[name].get()))
        elif not flags.all():
            raise Error(f'secateur: the recipe gives "{name}" no mask; select it, with sparsity 0')
    return chosen
