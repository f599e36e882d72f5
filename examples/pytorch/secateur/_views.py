"""PyTorch's tensors as the library's named views."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from . import _native
from ._ranks import ORDINARY, local, shard_of

FLOATS = frozenset({torch.float32, torch.bfloat16, torch.float16, torch.float64})
_TYPES = FLOATS | {
    *(torch.int8, torch.int16, torch.int32, torch.int64, torch.bool, torch.complex64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
}
_MOST_AXES = 8
_export = torch._C._to_dlpack


def is_plain(value: object) -> TypeGuard[Tensor]:
    """Whether it is a tensor whose elements a view can read and write, each in its own place."""
    own: Any = value
    if type(own) not in ORDINARY:
        if not isinstance(own, Tensor) or nn.parameter.is_lazy(own):
            return False
        own = local(own)
        if torch._C._dispatch_keys(own).has(torch._C.DispatchKey.Python):
            return False
    if own.dtype not in _TYPES or own.layout != torch.strided or own.is_meta or own.is_nested:
        return False
    if own.ndim > _MOST_AXES or own.is_neg() or own.is_conj():
        return False
    return own.is_contiguous() or all(
        step != 0 or extent < 2 for step, extent in zip(own.stride(), own.shape, strict=True)
    )


def not_plain(name: str, tensor: Tensor) -> _native.Error:
    what = f"a {type(tensor).__name__} of {tensor.dtype} in layout {tensor.layout}"
    if tensor.is_meta:
        what = "on the meta device, as offloaded weights are"
    return _native.Error(f'secateur: "{name}" has no plain values to work on: it is {what}')


def views(
    tensors: Mapping[str, Tensor],
    gradients: Mapping[str, Tensor | None] | None = None,
    states: Mapping[str, Mapping[str, Any]] | None = None,
    unmasked: Mapping[str, Iterable[str]] | None = None,
) -> _native.Model:
    """Of plain tensors. `unmasked` has the keys of `states` that are not element-wise."""
    model = _native.Model()
    for name, tensor in tensors.items():
        gradient = gradients.get(name) if gradients else None
        state = states.get(name, {}) if states else {}
        model.add(
            name,
            _export(local(tensor)),
            gradient=_export(local(gradient)) if is_plain(gradient) else None,
            state={key: _export(local(value)) for key, value in state.items()},
            shard=shard_of(name, tensor),
            unmasked=tuple(unmasked.get(name, ())) if unmasked else (),
        )
    return model


def gradients_of(tensors: Mapping[str, Tensor]) -> dict[str, Tensor | None]:
    return {name: tensor.grad for name, tensor in tensors.items() if tensor.is_leaf}


def sample_of(tensor: Tensor, count: int = 64) -> Tensor:
    """Some scattered elements, which tell it from another tensor."""
    size = tensor.numel()
    places = torch.arange(min(size, count), device=tensor.device) * 2654435761  # a prime
    return tensor.take(places % max(size, 1))
