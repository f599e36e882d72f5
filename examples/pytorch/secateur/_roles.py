"""What each tensor of an `nn.Module` is: by its module where that tells, and else by its name."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from . import _native
from ._arrays import export
from ._computed import computed_from
from ._modules import Slot, descend, join, modules_of, type_name
from ._native import Error, Kind
from ._ranks import local, shard_of
from ._views import FLOATS, is_plain

#: What a name may suggest of a bare parameter that is no more than a guess by its rank.
_BY_RANK = (Kind.linear, Kind.convolution, Kind.transposed_convolution)


class Role(NamedTuple):
    kind: Kind = Kind.other
    groups: int = 1
    bias: str = ""
    #: Whether its inputs and outputs could as well lie the other way round.
    is_unsure: bool = False


def _kind_by_module(layer: nn.Module, attribute: str, rank: int) -> Kind | None:
    if isinstance(layer, nn.MultiheadAttention):
        return Kind.linear if attribute.endswith("proj_weight") else Kind.auxiliary
    if isinstance(layer, nn.LayerNorm | nn.RMSNorm):
        return Kind.auxiliary
    if rank == 3 and isinstance(is_transposed := getattr(layer, "is_transposed", None), bool):
        return Kind.stacked_transposed_linear if is_transposed else Kind.stacked_linear
    if attribute != "weight":
        return None
    if isinstance(layer, nn.Linear) and rank == 2:
        return Kind.linear
    if isinstance(layer, _ConvNd):
        return Kind.transposed_convolution if layer.transposed else Kind.convolution
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        return Kind.embedding
    return Kind.transposed_linear if type_name(layer) == "Conv1D" else None


def _bias_of(weight: Slot, layer: nn.Module) -> str:
    for key in (weight.attribute.replace("weight", "bias"), f"{weight.attribute}_bias"):
        if key != weight.attribute and layer._parameters.get(key) is not None:
            return join(".".join(weight.path), key)
    return ""


class _Survey:
    """What the modules above a tensor say of it."""

    def __init__(self, root: nn.Module) -> None:
        self.families: dict[tuple[str, ...], str] = {}
        self.heads: set[object] = set()
        self.tables: set[object] = set()
        self.adapters: set[tuple[str, ...]] = set()
        for path, module in modules_of(root):
            family = getattr(module.__dict__.get("config"), "model_type", None)
            self.families[path] = family or self.families.get(path[:-1], "")
            if family and hasattr(type(module), "get_output_embeddings"):
                self.heads.add(type(module).get_output_embeddings(module))  # type: ignore[attr-defined]
            if isinstance(module, nn.Embedding):
                self.tables.add(module._parameters.get("weight"))
            if path[:-1] in self.adapters:
                self.adapters.add(path)
            for key in getattr(type(module), "adapter_layer_names", ()):
                self.adapters.add((*path, key))


def roles_of(slots: Mapping[str, Slot]) -> dict[str, Role]:
    roles = dict.fromkeys(slots, Role())
    if not slots:
        return roles
    survey = _Survey(next(iter(slots.values())).root)
    shapes = {name: _shape_of(name, slot.get()) for name, slot in slots.items()}
    asked = [name for name in slots if len(shapes[name]) > 1]
    families = [(name, survey.families[slots[name].path]) for name in asked]
    guesses = dict(zip(asked, _native.guess_kinds(shapes, families), strict=True))
    for name, slot in slots.items():
        computed = computed_from(slot)
        weight = slot if computed is None else computed.weight
        layer = descend(slot.root, weight.path)
        assert layer is not None
        guess, is_unsure = guesses.get(name, (Kind.other, False))
        if computed is not None and slot != computed.source:
            roles[name] = Role(Kind.gain if computed.normed else Kind.auxiliary)
        elif name not in guesses:
            roles[name] = Role(bias=_bias_of(weight, layer))
        elif slot.attribute in slot.module._buffers or slot.path in survey.adapters:
            roles[name] = Role(Kind.auxiliary)
        elif (kind := _kind_by_module(layer, weight.attribute, len(shapes[name]))) is None:
            kind = Kind.other if guess in _BY_RANK else guess
            roles[name] = Role(kind, 1, _bias_of(weight, layer), is_unsure)
        else:
            is_head = guess == Kind.head or layer in survey.heads or slot.get() in survey.tables
            kind = Kind.head if kind == Kind.linear and is_head else kind
            groups = layer.groups if isinstance(layer, _ConvNd) else 1
            roles[name] = Role(kind, groups, _bias_of(weight, layer))
    return roles


def _shape_of(name: str, tensor: Tensor) -> tuple[int, ...]:
    """Axes beyond the eighth merge into it."""
    if nn.parameter.is_lazy(tensor):
        raise Error(f'secateur: "{name}" has no shape yet; run the model once first')
    if tensor.is_nested:
        return (tensor.numel(),)
    return (
        tuple(tensor.shape) if tensor.ndim <= 8 else (*tensor.shape[:7], tensor.shape[7:].numel())
    )


def describe(slots: Mapping[str, Slot]) -> _native.Model:
    """With all that a recipe may ask about. A tensor with no plain values is only a shape."""
    model = _native.Model()
    for name, (kind, groups, bias, _) in roles_of(slots).items():
        if is_plain(tensor := slots[name].get()):
            model.add(name, export(local(tensor)), kind, groups, bias, shard=shard_of(name, tensor))
        else:
            dtype = tensor.dtype if tensor.dtype in FLOATS else torch.uint8
            shape = torch.empty((), dtype=dtype, device="cpu").expand(_shape_of(name, tensor))
            model.add(name, export(shape), kind, groups, bias)
    return model
