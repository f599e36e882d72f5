"""Recipes whose pruned channels can all be removed."""

import math
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from . import _layers, _native, _nni
from ._channels import LIVE, ZERO, Ledger
from ._following import follow
from ._model_recipes import recipe_for
from ._modules import find_slots, unwrap
from ._recipes import Recipe, normal_form, to_json
from ._roles import describe
from ._tracing import Example, traces


def _sets_of(ledger: Ledger) -> dict[tuple[int, ...], list[Tensor]]:
    """The tensors that make or silence the same channels, by those channels. Weights come first."""
    sets: dict[tuple[int, ...], list[Tensor]] = {}
    for tensor, entry in sorted(ledger.entries.items(), key=lambda one: not len(one[1].columns)):
        for axis in entry.outputs:
            key = tuple(ledger.leaders(entry.along(axis)).tolist())
            if len(entry.columns) or key in sets:
                sets.setdefault(key, []).append(tensor)
    return sets


def _groups_reading(ledger: Ledger) -> dict[tuple[int, ...], int]:
    """The runs of channels that must lose as many, for the grouped convolutions that read them."""
    runs: dict[tuple[int, ...], int] = {}
    for entry in ledger.entries.values():
        is_depthwise = entry.groups == len(entry.rows) == len(entry.columns)
        for axis in entry.outputs if entry.groups > 1 and not is_depthwise else ():
            key = tuple(ledger.leaders(entry.along(1 - axis)).tolist())
            runs[key] = math.lcm(runs.get(key, 1), entry.groups)
    return runs


def couple(
    model: nn.Module,
    recipe: Recipe | _nni.ConfigList,
    example: Example = None,
    *,
    by: str | None = None,
) -> dict[str, Any]:
    """The recipe, completed so that `shrink` can remove the output channels that it prunes.

    It gains the couplings that torch.fx finds. It spares the layers whose channels could not go:
    those that make the model's outputs, those coupled to a layer that a rule excludes, and with a
    warning those whose channels cannot be followed. `by` is as for `Pruner`.
    """
    root = unwrap(model)
    full, slots = recipe_for(root, recipe, by), find_slots(root)
    rules, chosen = list(full["rules"]), _native.rules_of(describe(slots), to_json(full))
    names: dict[Tensor, str] = {}
    for name, slot in slots.items():
        names.setdefault(slot.get(), name)

    def supposing(masked: set[Tensor]) -> Ledger:
        def nonzero(tensor: Tensor, axis: int, groups: int) -> NDArray[np.bool_]:
            count = tensor.numel() if axis < 0 else tensor.shape[axis] * (groups if axis else 1)
            return np.full(count, tensor not in masked)

        return follow(root, graphs, nonzero).ledger

    graphs = list(traces(root, example))
    sets = _sets_of(supposing(set()))
    # A mask has whole layers in common with another, or nothing.
    uses = np.bincount([channel for key in sets for channel in key])
    maskable = {key for key in sets if uses[list(key)].max() == 1}
    ledger = supposing({one for key in maskable for one in sets[key] if one in names})
    verdicts, runs = ledger.verdicts(), _groups_reading(ledger)

    left: dict[int, list[str]] = {}

    def spare(scored: list[str], why: str) -> None:
        if why:
            text = f'secateur: the channels of "{scored[0]}" are not pruned, because {why}'
            warnings.warn(text, stacklevel=3)
        for name in scored:
            left.setdefault(chosen[name][0], []).append(name)

    for name, (_, by_outputs) in chosen.items():
        if by_outputs and (why := _layers.unfollowed(ledger, slots[name])):
            spare([name], why)
    for key, tensors in sets.items():
        members = [names[one] for one in tensors if one in names]
        if not (scored := [name for name in members if chosen.get(name, (0, False))[1]]):
            continue
        worst = int(verdicts[list(key)].max())
        why = ledger.causes[worst] if worst not in (ZERO, LIVE) else ""
        if key not in maskable:
            why = "they are combined with parts of other layers' channels"
        elif runs.get(key) == len(key):
            why = "a depthwise convolution makes several channels of each"
        weights = [name for name in members if len(ledger.entries[slots[name].get()].columns)]
        if any(name in chosen and rules[chosen[name][0]].get("exclude") for name in weights):
            why, worst = "", LIVE
        if why or worst != ZERO:
            spare(scored, why)
            continue
        full.setdefault("couplings", []).append({"names": members})
        # The pruner keeps the groups of a coupling's convolutions equal, so one takes the reader's.
        for name in weights if key in runs else ():
            module = slots[name].module
            if _layers.is_plain_convolution(module):
                groups = math.lcm(runs[key], module.groups)
                full.setdefault("layers", []).append({"names": [name], "groups": groups})
                break
    for rule, spared in left.items():
        kept = {key: value for key, value in rules[rule].items() if key.startswith("quantize")}
        full["rules"].append({"names": spared} | (kept or {"exclude": True}))
    return normal_form(full)
