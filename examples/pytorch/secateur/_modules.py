"""An `nn.Module` as the library's named tensors."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeGuard, cast

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd

from . import _native
from ._arrays import export
from ._native import Kind
from ._ranks import local, shard_of


def unwrap(model: nn.Module) -> nn.Module:
    """Names are the same whether or not a module is compiled, or wrapped for parallelism."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    inner = model._modules.get("_orig_mod", model._modules.get("_checkpoint_wrapped_module"))
    return model if inner is None else unwrap(inner)


def descend(module: nn.Module, path: Iterable[str]) -> nn.Module | None:
    for key in path:
        child = module._modules.get(key)
        if child is None:
            return None
        module = unwrap(child)
    return module


def type_name(module: nn.Module) -> str:
    """FSDP gives a module a class of its own."""
    return type(module).__name__.removeprefix("FSDP")


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


class Slot(NamedTuple):
    """Where a tensor is. It is looked up each time, as it or its module may be replaced."""

    root: nn.Module
    path: tuple[str, ...]
    attribute: str

    @property
    def name(self) -> str:
        return ".".join((*self.path, self.attribute))

    @property
    def module(self) -> nn.Module:
        self.get()
        return cast(nn.Module, descend(self.root, self.path))

    def find(self) -> torch.Tensor | None:
        if (module := descend(self.root, self.path)) is None:
            return None
        return module._parameters.get(self.attribute, module._buffers.get(self.attribute))

    def get(self) -> torch.Tensor:
        if (found := self.find()) is None:
            raise _native.Error(f'secateur: the model no longer has the tensor "{self.name}"')
        return found


def modules_of(
    module: nn.Module, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], nn.Module]]:
    """Under every name that they have."""
    yield path, module
    for key, child in module._modules.items():
        if child is not None:
            yield from modules_of(unwrap(child), (*path, key))


def _is_plain(buffer: torch.Tensor) -> bool:
    expanded = is_dense(buffer) and any(
        step == 0 and extent > 1 for step, extent in zip(buffer.stride(), buffer.shape, strict=True)
    )
    return is_dense(buffer) and not expanded and buffer.ndim <= 8 and buffer.element_size() <= 8


def find_slots(model: nn.Module) -> dict[str, Slot]:
    """The parameters, and those buffers of the `state_dict` that a view can write to."""
    slots = [
        Slot(model, path, name)
        for path, module in modules_of(model)
        for name, tensor in (module._parameters | module._buffers).items()
        if tensor is not None
        and name not in module._non_persistent_buffers_set
        and (name in module._parameters or _is_plain(tensor))
    ]
    return {slot.name: slot for slot in slots}


def is_ingredient(slot: Slot) -> bool:
    """Whether a weight is computed from it, as under weight_norm or torch.nn.utils.prune."""
    stem, _, ending = slot.attribute.rpartition("_")
    return "parametrizations" in slot.path or (
        ending in ("g", "v", "orig") and isinstance(slot.module.__dict__.get(stem), torch.Tensor)
    )


def _layer(name: str, slot: Slot) -> tuple[Kind, int, str]:
    """The kind, the groups, and the name of the bias."""
    module, attribute = slot.module, slot.attribute
    kind, groups = Kind.other, 1
    if isinstance(module, nn.MultiheadAttention) and attribute.endswith("proj_weight"):
        kind = Kind.linear
    elif attribute != "weight":
        pass
    elif isinstance(module, nn.Linear):
        kind = Kind.linear
    elif isinstance(module, _ConvNd):
        kind = Kind.transposed_convolution if module.transposed else Kind.convolution
        groups = module.groups
    elif isinstance(module, nn.Embedding | nn.EmbeddingBag):
        kind = Kind.embedding
    elif type_name(module) == "Conv1D":  # GPT-2's linear layer, stored as [in, out]
        kind = Kind.transposed_linear
    bias = attribute.replace("weight", "bias")
    has_bias = bias != attribute and module._parameters.get(bias) is not None
    return kind, groups, name.removesuffix(attribute) + bias if has_bias else ""


def is_dense(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def describe(slots: Mapping[str, Slot]) -> _native.Model:
    """With all that a recipe may ask about."""
    model = _native.Model()
    for name, slot in slots.items():
        tensor = slot.get()
        model.add(name, export(local(tensor)), *_layer(name, slot), shard=shard_of(name, tensor))
    return model


def views(
    slots: Mapping[str, Slot],
    optimizers: Iterable[torch.optim.Optimizer] = (),
    gradients: bool = False,
) -> _native.Model:
    """With the state of the optimizers, of which the later win, and the dense gradients."""
    states = [optimizer.state for optimizer in optimizers]
    model = _native.Model()
    for name, slot in slots.items():
        tensor = slot.get()
        own: dict[str, Any] = {}
        for state in states:
            own = state.get(tensor) or own
        gradient = tensor.grad if gradients and tensor.is_leaf else None
        model.add(
            name,
            export(local(tensor)),
            gradient=export(local(gradient)) if is_dense(gradient) else None,
            state={key: export(local(value)) for key, value in own.items() if is_dense(value)},
            shard=shard_of(name, tensor),
        )
    return model


def parameters_of(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])
