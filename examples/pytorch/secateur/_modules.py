"""An `nn.Module` as the library's named tensors."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd

from . import _native
from ._arrays import export
from ._native import Kind


class Slot(NamedTuple):
    """Where a tensor is. The tensor itself is looked up each time, as it may be replaced."""

    module: nn.Module
    attribute: str

    @property
    def is_parameter(self) -> bool:
        return self.attribute in self.module._parameters

    def get(self) -> torch.Tensor:
        found = self.module._parameters.get(
            self.attribute, self.module._buffers.get(self.attribute)
        )
        if found is None:
            raise _native.Error(
                f"secateur: the {type(self.module).__name__} no longer has its {self.attribute}"
            )
        return found


def unwrap(model: nn.Module) -> nn.Module:
    """Names are the same whether or not a model is wrapped for parallelism or compiled."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    return unwrap(inner) if (inner := model._modules.get("_orig_mod")) is not None else model


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def find_slots(model: nn.Module) -> dict[str, Slot]:
    """The parameters and buffers of the `state_dict`, under every name that they have."""
    return {
        join(prefix, name): Slot(module, name)
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, tensor in (module._parameters | module._buffers).items()
        if tensor is not None and name not in module._non_persistent_buffers_set
    }


def _layer(name: str, slot: Slot) -> tuple[Kind, int, str]:
    """The kind, the groups, and the name of the bias."""
    module, attribute = slot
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
    elif type(module).__name__ == "Conv1D":  # GPT-2's linear layer, stored as [in, out]
        kind = Kind.transposed_convolution
    bias = attribute.replace("weight", "bias")
    has_bias = bias != attribute and module._parameters.get(bias) is not None
    return kind, groups, name.removesuffix(attribute) + bias if has_bias else ""


def is_dense(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def describe(slots: Mapping[str, Slot]) -> _native.Model:
    """With all that a recipe may ask about."""
    model = _native.Model()
    for name, slot in slots.items():
        model.add(name, export(slot.get()), *_layer(name, slot))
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
            export(tensor),
            gradient=export(gradient) if is_dense(gradient) else None,
            state={key: export(value) for key, value in own.items() if is_dense(value)},
        )
    return model


def parameters_of(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])
