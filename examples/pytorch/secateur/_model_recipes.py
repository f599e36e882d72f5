"""A recipe, or NNI's list, as it applies to one `nn.Module`."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from . import _native, _nni
from ._computed import computed_from
from ._modules import Slot, find_slots
from ._native import Error, Names
from ._recipes import Recipe, normal_form
from ._reports import Planned
from ._roles import roles_of
from ._siblings import siblings_in
from ._views import is_plain, not_plain


def _with_sources(globs: list[str], sources: Mapping[str, str], stored: Names) -> list[str]:
    """A computed weight answers to its own name, though the `state_dict` has only its source."""
    names, computed = [], Names(list(sources))
    for glob in globs:
        weights, found = computed.matching(glob), set(stored.matching(glob))
        if not weights or found:
            names.append(glob)
        names += [sources[one] for one in weights if sources[one] not in found]
    return list(dict.fromkeys(names))


def recipe_for(
    model: nn.Module,
    recipe: Recipe | _nni.ConfigList,
    by: str | None = None,
    schedule: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The recipe in full, with the names of the `state_dict`."""
    if isinstance(recipe, Sequence) and not isinstance(recipe, str):
        recipe = _nni.recipe_from(model, recipe)
    full = normal_form(recipe)
    for rule in full["rules"]:
        if by is not None and "by" in rule:
            rule["by"] = by
    if schedule is not None:
        full["schedule"] = schedule
    slots = find_slots(model)
    found = (computed_from(slot) for slot in slots.values())
    if sources := {one.weight.name: one.source.name for one in found if one is not None}:
        stored = Names(list(slots))
        for entry in (*full["rules"], *full.get("couplings", ()), *full.get("layers", ())):
            if "names" in entry:
                entry["names"] = _with_sources(entry["names"], sources, stored)
    return normal_form(full | {"siblings": siblings_in(model, slots, full)})


def require_workable(
    slots: Mapping[str, Slot], described: _native.Model, recipe: Mapping[str, Any], text: str
) -> None:
    """Refuses what the recipe selects and cannot be done to a module."""
    roles, stored = None, Names(list(slots))
    globs = (glob for entry in recipe.get("layers", ()) for glob in entry.get("names", "*"))
    stated = {name for glob in globs for name in stored.matching(glob)}
    named = {name for rule in recipe["rules"] for name in rule.get("names", ())}
    minds_axes = _native.depends_on_axes(text)
    for one in (Planned(*fields) for fields in _native.plan_for(described, text)):
        if one.rule is None or not (one.masked or one.quantized):
            continue
        slot = slots[one.name]
        if not is_plain(slot.get()):
            raise Error(f"{not_plain(one.name, slot.get())}; exclude it")
        computed = computed_from(slot)
        if one.masked and computed and not computed.keeps_zeros and one.name not in named:
            raise Error(
                f'secateur: a parametrization computes "{computed.weight.name}", which would not '
                "keep the zeros; remove that, or exclude the weight"
            )
        if one.kind.name.startswith("stacked") and minds_axes[one.rule]:
            roles = roles or roles_of(slots)
            if roles[one.name].is_unsure and one.name not in stated:
                raise Error(
                    f'secateur: nothing tells the inputs of "{one.name}" from its outputs; in the '
                    "recipe's layers, give it the kind stacked_linear or stacked_transposed_linear"
                )


def is_same_recipe(saved: Mapping[str, Any], own: Mapping[str, Any], version: int) -> bool:
    """Version 1 spelled out the default axis of rows, and ended by excluding what is no weight."""
    if version > 1:
        return saved == own
    rules, last = saved["rules"], saved["rules"][-1]
    if len(rules) == len(own["rules"]) + 1 and last.get("exclude"):
        rules = rules[:-1]

    def essence(rule: Mapping[str, Any]) -> dict[str, Any]:
        """Which tensors and units it takes is in the saved plan, and that goes on."""
        return {key: value for key, value in rule.items() if key not in ("axis", "names", "unit")}

    alike = [*map(essence, rules)] == [*map(essence, own["rules"])]
    return alike and saved.get("schedule") == own.get("schedule")
