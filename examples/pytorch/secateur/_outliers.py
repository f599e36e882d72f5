"""The measurement that shares by OWL need."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from . import _native
from ._model_recipes import recipe_for
from ._modules import unwrap
from ._native import Error
from ._passes import Arguments, Batch, Passes, arguments_from, device_from, evaluating
from ._probe import Probe, plan_for, whole_slots
from ._recipes import Recipe, normal_form

#: The paper's.
_MULTIPLE = 5


def lacks_outliers(model: nn.Module, recipe: Recipe) -> bool:
    full = recipe_for(model, recipe)
    return "outliers" not in full and any(one.get("shares") == "owl" for one in full["rules"])


def measured_outliers(
    model: nn.Module,
    recipe: Recipe,
    arguments: list[Arguments],
    device: torch.device | None,
    multiple: float = _MULTIPLE,
    by_block: bool = True,
) -> dict[str, Any]:
    slots, full = whole_slots(model, "with_outliers"), recipe_for(model, recipe)
    by_owl = [n for n, rule in enumerate(full["rules"]) if rule.get("shares") == "owl"]
    if not by_owl:
        raise Error('secateur: no rule of the recipe has "shares": "owl", so it needs no outliers')
    # Which weights a rule selects does not depend on their outliers.
    plan = plan_for(slots, full | {"outliers": dict.fromkeys(slots, 0)})
    names = [name for name, one in plan.items() if one.by is not None and one.rule in by_owl]
    if not names:
        raise Error('secateur: later rules take every weight from those with "shares": "owl"')
    probe = Probe.of_inputs(slots, names, full)
    home = torch.device(probe.native.device())
    with evaluating(model):
        probe.calibrate(Passes(model, arguments, probe.places.values(), home, device))
        found = _native.outliers_of(probe.native, probe.views(), multiple, by_block)
    return normal_form(full | {"outliers": found})


def with_outliers(
    model: nn.Module,
    recipe: Recipe,
    batches: Iterable[Batch],
    *,
    multiple: float = _MULTIPLE,
    by_block: bool = True,
    device: str | torch.device | None = None,
) -> dict[str, Any]:
    """The recipe, with the `outliers` that its rules with `"shares": "owl"` need. The model is only
    run, once for each batch. With a `device`, each block visits that to run.

    An outlier's Wanda score is more than `multiple` times the mean. With `by_block`, weights whose
    names agree up to their first number, as in "layers.3.", are measured as one.
    """
    arguments, place = arguments_from(batches), device_from(device)
    return measured_outliers(unwrap(model), recipe, arguments, place, multiple, by_block)
