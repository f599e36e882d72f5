"""What each layer that has tensors does with channels."""

from dataclasses import replace
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

from ._channels import LIVE, ZERO, Flow, Integers, Ledger, LostError, Other
from ._computed import computed_from
from ._modules import Slot, descend

Weighted = nn.Linear | _ConvNd | nn.Embedding


def _own(module: nn.Module, name: str) -> Tensor | None:
    if name not in module._parameters and name not in module._buffers:
        raise LostError(f"its {name} is computed from other tensors")
    return module._parameters.get(name, module._buffers.get(name))


def _cause_of(given: object) -> int:
    return given.cause if isinstance(given, Other) else LIVE


def _output_axis(module: nn.Module) -> int:
    return int(isinstance(module, nn.Embedding) or getattr(module, "transposed", False))


def _shifted(ledger: Ledger, x: Flow, module: nn.Module, name: str, attribute: str) -> Flow:
    if (shift := _own(module, attribute)) is None:
        return x
    cause = ledger.cause(
        f'"{name}.{attribute}" is not zero there, so they still have an effect; '
        "secateur.couple gives a recipe that prunes it with them"
    )
    return x.disturbed(cause, ledger.vector(shift, x.ids, silences=True))


def _arriving(ledger: Ledger, x: object, extent: int, axis: int | None) -> Flow | None:
    """The input of a layer whose channels are on this axis from the end, or else on axis 1."""
    if not isinstance(x, Flow):
        return None
    if axis is None:
        # With no example, a linear layer's output has rank 2 if the sizes allow it.
        x = replace(x, rank=x.rank or 2)
        axis = x.from_end(1)
    if x.axis != axis:
        raise LostError("the channels are on another axis than it reads")
    return ledger.fit(x, extent)


def weighted(ledger: Ledger, module: Weighted, name: str, given: object) -> Flow:
    weight = _own(module, "weight")
    assert weight is not None
    is_convolution, is_embedding = isinstance(module, _ConvNd), isinstance(module, nn.Embedding)
    groups = module.groups if isinstance(module, _ConvNd) else 1
    out_axis = _output_axis(module)
    axis = 1 - weight.ndim
    entry = ledger.entry(weight, groups)
    entry.outputs.add(out_axis)
    inputs, outputs = entry.along(1 - out_axis), entry.along(out_axis)
    states: Integers = np.where(ledger.nonzero(weight, out_axis, groups), LIVE, ZERO)

    if (x := _arriving(ledger, given, len(inputs), axis)) is None or is_embedding:
        if x is not None:
            raise LostError
        ledger.read(inputs, _cause_of(given))
    else:
        ledger.join(inputs, x.ids)
    if 1 < groups == len(inputs) == len(outputs):  # depthwise: each channel passes through
        ledger.join(inputs, outputs)
        states = states if x is None else np.minimum(states, x.states)
    elif x is not None:
        ledger.read(x.ids, x.states)

    rank = weight.ndim if is_convolution else None if x is None else x.rank
    pointwise = not is_convolution or (
        x is not None
        and x.positions == 1
        and weight.shape[2:].numel() == 1
        and not out_axis
        and (isinstance(module.padding, str) or not any(module.padding))  # type: ignore[arg-type]
    )
    y = Flow(outputs, states, axis, rank, 1 if pointwise else None)
    return y if is_embedding else _shifted(ledger, y, module, name, "bias")


def _by_channel(ledger: Ledger, given: object, tensors: list[Tensor], axis: int | None) -> object:
    """Gives each channel an entry of each tensor. Without channels to follow, they all stay."""
    x = _arriving(ledger, given, tensors[0].numel(), axis)
    ids = ledger.pinned(tensors[0].numel(), _cause_of(given)) if x is None else x.ids
    for tensor in tensors:
        ledger.join(ledger.entry(tensor).rows, ids)
    return x or Other(cause=_cause_of(given))


def normalised(ledger: Ledger, module: _NormBase, name: str, given: object, size: Tensor) -> object:
    """Batch or instance normalisation, in both modes. `size` stands for its `num_features`."""
    scale, mean = _own(module, "weight"), _own(module, "running_mean")
    tensors = [size, scale, mean, _own(module, "bias"), _own(module, "running_var")]
    kind = type(module).__name__
    is_instance = isinstance(module, nn.InstanceNorm1d | nn.InstanceNorm2d | nn.InstanceNorm3d)
    axis = -module._get_no_batch_dim() if is_instance else None  # type: ignore[operator]
    x = _by_channel(ledger, given, [one for one in tensors if one is not None], axis)
    if not isinstance(x, Flow):
        return x
    if scale is None:
        x = _shifted(ledger, x, module, name, "running_mean")
    else:
        if mean is not None:
            cause = ledger.cause(
                f'{kind} "{name}" shifts them, so they still have an effect; '
                "secateur.couple gives a recipe that prunes its weight and bias with them"
            )
            x = x.disturbed(cause, ledger.vector(mean, x.ids))
        x = replace(x, states=np.where(ledger.vector(scale, x.ids, silences=True), x.states, ZERO))
    return _shifted(ledger, x, module, name, "bias")


def sloped(ledger: Ledger, module: nn.PReLU, given: object) -> object:
    slopes = _own(module, "weight")
    assert slopes is not None
    return given if slopes.numel() == 1 else _by_channel(ledger, given, [slopes], None)


def layer_of(slot: Slot) -> nn.Module | None:
    """The module whose weight it is, or is the source of."""
    computed = computed_from(slot)
    weight = computed.weight if computed is not None and computed.source == slot else slot
    return descend(slot.root, weight.path) if weight.attribute == "weight" else None


def unfollowed(ledger: Ledger, slot: Slot) -> str:
    """Why the weight of a linear layer or a convolution could not be followed, if so."""
    if not isinstance(layer_of(slot), nn.Linear | _ConvNd) or slot.get() in ledger.entries:
        return ""
    return ledger.causes.get(ledger.frozen.get(slot.get(), LIVE), "")


def is_plain_convolution(module: nn.Module) -> TypeGuard[_ConvNd]:
    """Neither transposed nor depthwise."""
    return (
        isinstance(module, _ConvNd)
        and not module.transposed
        and module.groups < module.out_channels
    )


def size_of(module: _NormBase) -> Tensor:
    return torch.empty(module.num_features, device="meta")


def counted_by(ledger: Ledger, module: nn.Module, size: Tensor | None, attribute: str) -> Integers:
    """The channels that an attribute such as `in_features` depends on. `size` is a norm's."""
    tensor = (module._parameters | module._buffers).get("weight") if size is None else size
    entry = None if tensor is None else ledger.entries.get(tensor)
    if entry is None or (attribute == "groups" and entry.groups == 1):
        return np.empty(0, np.int64)
    return entry.along(_output_axis(module) ^ attribute.startswith("in_"))


def restate_sizes(module: nn.Module, groups: int) -> None:
    """Brings the attributes of a layer into line with its weight."""
    if isinstance(module, nn.Linear):
        module.out_features, module.in_features = module.weight.shape
    elif isinstance(module, nn.Embedding):
        module.embedding_dim = module.weight.shape[1]
    elif isinstance(module, nn.PReLU):
        module.num_parameters = module.weight.numel()
    elif isinstance(module, _ConvNd):
        sizes = module.weight.shape[0], module.weight.shape[1] * groups
        module.out_channels, module.in_channels = sizes[::-1] if module.transposed else sizes
        module.groups = groups
