"""A recipe, or NNI's list, as it applies to one `nn.Module`."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from . import _nni
from ._modules import find_slots, is_ingredient
from ._recipes import Recipe, normal_form


def recipe_for(
    model: nn.Module,
    recipe: Recipe | _nni.ConfigList,
    by: str | None = None,
    schedule: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The recipe in full. A last rule excludes what looks like a weight and is none."""
    if isinstance(recipe, Sequence) and not isinstance(recipe, str):
        recipe = _nni.recipe_from(model, recipe)
    full = normal_form(recipe)
    for rule in full["rules"]:
        if by is not None and "by" in rule:
            rule["by"] = by
    if schedule is not None:
        full["schedule"] = schedule
    slots = find_slots(model).items()
    named = {name for rule in full["rules"] for name in rule.get("names", ())}
    parts = [name for name, slot in slots if is_ingredient(slot) and name not in named]
    if parts:
        warnings.warn(
            f"secateur: a weight is computed from {parts[0]}, so rules pass over it and its like "
            "unless they give its full name",
            stacklevel=3,
        )
    buffers = [
        name
        for name, slot in slots
        if slot.attribute in slot.module._buffers and slot.get().ndim > 1
    ]
    if others := [name for name in buffers + parts if name not in named]:
        full["rules"].append({"names": others, "exclude": True})
    return normal_form(full)
