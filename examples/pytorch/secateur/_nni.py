"""NNI 2's `config_list` as a recipe, and masks in the forms of NNI and PyTorch."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn
from torch.nn.utils import parametrize

from ._modules import join, modules_of, type_name
from ._native import Error

ConfigList: TypeAlias = Sequence[Mapping[str, Any]]

#: What `op_types: ["default"]` stands for.
_DEFAULT_TYPES = [
    *(f"{kind}{rank}d" for kind in ("Conv", "ConvTranspose") for rank in (1, 2, 3)),
    *("Linear", "Bilinear", "PReLU", "Embedding", "EmbeddingBag"),
]
_SELECTORS = ("op_types", "op_names", "op_partial_names")
_BUDGETS = ("sparsity", "sparsity_per_layer", "total_sparsity", "exclude")
_KEYS = (*_SELECTORS, *_BUDGETS, "max_sparsity_per_layer", "prune_iterations", "unit", "seed")


class _Module(NamedTuple):
    position: int
    type: str


def _has_weight(module: nn.Module) -> bool:
    """Also one that is computed, as under weight normalisation."""
    own = module._parameters.get("weight", module.__dict__.get("weight"))
    return isinstance(own, torch.Tensor) or parametrize.is_parametrized(module, "weight")


def _types_in(modules: Mapping[str, _Module]) -> list[str]:
    return sorted({one.type for one in modules.values()})


def _selected(modules: Mapping[str, _Module], entry: Mapping[str, Any], where: str) -> list[str]:
    """The names of the modules that have one of the types and one of the names."""
    for key in _SELECTORS:
        if isinstance(entry.get(key), str):
            raise Error(f"{where}: {key} must be a list, such as [{entry[key]!r}]")
    if not any(key in entry for key in _SELECTORS):
        raise Error(f"{where} selects nothing; give it one of {', '.join(_SELECTORS)}")
    names = list(entry.get("op_names", ()))
    if missing := [name for name in names if name not in modules]:
        raise Error(
            f"{where}: op_names has {missing[0]!r}, which is no module with a weight; "
            f"names are such as {[*modules][:1]}"
        )
    for part in entry.get("op_partial_names", ()):
        if not (found := [name for name in modules if part in name]):
            raise Error(f"{where}: op_partial_names has {part!r}, which is in no module's name")
        names += found
    by_name = "op_names" in entry or "op_partial_names" in entry
    chosen = sorted(set(names), key=lambda name: modules[name].position) if by_name else [*modules]
    if "op_types" in entry:
        types = [
            one
            for given in entry["op_types"]
            for one in (_DEFAULT_TYPES if given == "default" else [given])
        ]
        known = {modules[name].type for name in chosen}
        for one in types:
            if not hasattr(nn, one) and one not in known and one not in _types_in(modules):
                raise Error(
                    f"{where}: op_types has {one!r}, which is no class of torch.nn or the model"
                )
        chosen = [name for name in chosen if modules[name].type in types]
    if not chosen and not entry.get("exclude"):
        raise Error(f"{where} matches no module; the types are {_types_in(modules)}")
    return chosen


def _rules(names: list[str], entry: Mapping[str, Any], where: str) -> list[dict[str, Any]]:
    budgets = [key for key in _BUDGETS if key in entry and entry[key] is not False]
    weights = [join(name, "weight") for name in names]
    if "exclude" in budgets:
        return [{"names": weights, "exclude": True}] if weights else []
    if len(budgets) != 1:
        raise Error(f"{where} needs exactly one of {', '.join(_BUDGETS)}")
    # The caller's criterion replaces this one, which unlike level goes with any unit.
    unit = {"by": "l1", "unit": entry["unit"]} if entry.get("unit", "element") != "element" else {}
    if "seed" in entry:
        unit |= {"by": "random", "seed": entry["seed"]}
    if budgets != ["total_sparsity"]:
        if "max_sparsity_per_layer" in entry:
            raise Error(f"{where}: max_sparsity_per_layer goes with total_sparsity")
        return [{"names": weights, "sparsity": entry[budgets[0]], **unit}]
    caps = entry.get("max_sparsity_per_layer", {})
    if not isinstance(caps, Mapping):
        caps = dict.fromkeys(names, caps)
    if unknown := sorted(caps.keys() - set(names)):
        raise Error(f"{where}: max_sparsity_per_layer has {unknown[0]!r}, which it does not select")
    shared = {"global": entry["total_sparsity"], "count": "weights", "pool": where, **unit}
    by_cap: dict[float, list[str]] = {}
    for name, weight in zip(names, weights, strict=True):
        by_cap.setdefault(caps.get(name, 0.99), []).append(weight)
    return [{"names": some, "max_sparsity": cap, **shared} for cap, some in by_cap.items()]


def recipe_from(model: nn.Module, config_list: ConfigList) -> dict[str, Any]:
    modules = {
        ".".join(path): _Module(position, type_name(module).removeprefix("Parametrized"))
        for position, (path, module) in enumerate(modules_of(model))
        if _has_weight(module)
    }
    rules = []
    for position, entry in enumerate(config_list, 1):
        where = f"secateur: config_list entry {position}"
        if unknown := [key for key in entry if key not in _KEYS]:
            raise Error(
                f"{where}: the key {unknown[0]!r} is unknown; the keys are {', '.join(_KEYS)}"
            )
        rules += _rules(_selected(modules, entry, where), entry, where)
    rounds = {entry["prune_iterations"] for entry in config_list if "prune_iterations" in entry}
    if len(rounds) > 1:
        raise Error(f"secateur: prune_iterations must be the same in every entry, not {rounds}")
    schedule = {"curve": "lottery", "rounds": rounds.pop()} if rounds else None
    return {"rules": rules, "schedule": schedule}


def flatten_masks(masks: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """By the names of their tensors, from NNI's form or from a `state_dict` with `_mask` keys."""
    flat: dict[str, torch.Tensor] = {}
    for name, entry in masks.items():
        if isinstance(entry, Mapping):
            flat |= {join(name, key): mask for key, mask in entry.items() if mask is not None}
        elif name.endswith("_mask"):
            flat[name.removesuffix("_mask")] = entry
    if not flat:
        raise Error("secateur: there are no masks: no {module: {'weight': mask}}, no 'weight_mask'")
    return flat
