"""Finds the normalisation that follows each layer, for a criterion that reads its scales."""

import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import fx, nn

from . import _native
from ._modules import Slot, descend, join, modules_of

_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


class _Tracer(fx.Tracer):
    """It runs no layer: only the `forward` of one module, and of the sequences within it."""

    proxy_buffer_attributes = True  # or code that counts its calls in one would change it

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return type(m).forward is not nn.Sequential.forward


def _neighbours(module: nn.Module) -> Iterator[tuple[nn.Module, nn.Module | None]]:
    """For each call of a module within this one, the module that alone takes its result."""
    try:
        with torch.random.fork_rng(devices=[]):
            graph = _Tracer().trace(copy.copy(module))  # tracing may set attributes
    except Exception:  # whatever its code makes of symbols; the recipe can still name the scales
        if type(module).forward is nn.Sequential.forward:
            yield from itertools.pairwise(module.children())
        return
    called = {
        node: module.get_submodule(node.target) for node in graph.nodes if node.op == "call_module"
    }
    for node, layer in called.items():
        if len(node.users) != 1 or (user := next(iter(node.users))).op != "output":
            yield layer, called.get(user) if len(node.users) == 1 else None


def siblings_in(
    model: nn.Module, slots: Mapping[str, Slot], recipe: Mapping[str, Any]
) -> dict[str, str]:
    """Those that the recipe states, and those of layers whose result always goes straight into one
    normalisation."""
    stated: dict[str, str] = recipe.get("siblings", {})
    if not any(_native.reads_sibling(rule["by"]) for rule in recipe["rules"] if "by" in rule):
        return stated
    weights = {
        descend(model, slot.path): join(".".join(slot.path), "weight")
        for slot in reversed(list(slots.values()))
        if slot.attribute == "weight"
    }
    followers: dict[nn.Module, set[nn.Module | None]] = {}
    for _, module in modules_of(model):
        if any(isinstance(one, _NORMS) for one in module.modules() if one is not module):
            for layer, follower in _neighbours(module):
                followers.setdefault(layer, set()).add(follower)
    found = {
        weights[layer]: weights[norm]
        for layer, (norm, *others) in followers.items()
        if not others
        and isinstance(norm, _NORMS)
        and layer in weights
        and norm in weights
        and not isinstance(layer, _NORMS)
    }
    return found | stated
