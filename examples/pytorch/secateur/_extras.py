"""State that is no plain tensor: extra state, sparse buffers, an optimizer's settings."""

import io
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ._modules import WRAPPED, Slot
from ._native import Error
from ._ranks import is_sharded
from ._views import is_plain

_NUMPY: list[Any] = [
    *(np.dtype, np.ndarray, np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0]),
    *(type(np.dtype(code)) for code in "?bBhHiIlLefd"),
]


def _leaves(value: object, where: str, seen: set[int]) -> Iterator[tuple[str, object]]:
    """Each object within, with a name for it."""
    if id(value) in seen or isinstance(value, type):
        return
    seen.add(id(value))
    yield where, value
    inside: Any = getattr(value, "__dict__", {})
    if isinstance(value, Mapping):
        inside = value
    elif isinstance(value, list | tuple | set):
        inside = dict(enumerate(value))
    for key, one in inside.items():
        yield from _leaves(one, f"{where}/{key}" if where else str(key), seen)


def decode(data: Tensor, like: object, source: object) -> Any:  # noqa: ANN401
    """A file can make only objects of PyTorch's safe classes, and of those that `like` has."""
    classes = {type(one) for _, one in _leaves(like, "", set()) if not callable(one)}
    own = [one for one in (*classes, *_NUMPY) if one not in torch.serialization.get_safe_globals()]
    try:
        with torch.serialization.safe_globals(own):
            return torch.load(io.BytesIO(data.cpu().numpy()), "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        cause = str(error).partition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
        raise Error(f"secateur: {source} has state that cannot be read safely: {cause}") from None


def _encoded(state: object) -> Tensor:
    file = io.BytesIO()
    torch.save(state, file)
    data = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
    decode(data, state, "it")
    return data


def encode(state: object) -> Tensor:
    """As bytes. What could not be read again is refused by name."""
    parts = list(_leaves(state, "", set()))
    if shards := [where for where, one in parts if is_sharded(one)]:
        raise Error(f'secateur: cannot save "{shards[0]}": it is sharded, and no plain tensor')
    try:
        return _encoded(state)
    except Exception:
        for where, one in reversed(parts):
            try:
                _encoded(one)
            except Exception as error:
                cause = str(error).removeprefix("secateur: ")
                raise Error(f'secateur: cannot save "{where}": {cause}') from error
        raise


def _by_names(model: nn.Module) -> dict[str, tuple[str, Any]]:
    """The keys and values of the `state_dict`, by names that wrappers do not change."""
    return {
        ".".join(part for part in key.split(".") if part not in WRAPPED): (key, value)
        for key, value in model.state_dict(keep_vars=True).items()
    }


def of_model(model: nn.Module, slots: Mapping[str, Slot]) -> dict[str, Any]:
    """All of its `state_dict` but the plain tensors in its slots."""
    return {
        name: value.detach() if isinstance(value, Tensor) else value
        for name, (_, value) in _by_names(model).items()
        if name not in slots or not is_plain(slots[name].get())
    }


def require_fitting(own: Mapping[str, Any], saved: Mapping[str, Any], source: object) -> None:
    if odd := sorted(own.keys() ^ saved.keys()):
        raise Error(f'secateur: {source if odd[0] in own else "the model"} has no "{odd[0]}"')
    for name, value in own.items():
        if isinstance(value, Tensor) and value.is_meta:
            raise Error(f'secateur: "{name}" is on the meta device, so nothing can be put in it')


def restore_model(model: nn.Module, slots: Mapping[str, Slot], saved: Mapping[str, Any]) -> None:
    """It takes over the objects in `saved`."""
    for name in saved.keys() & slots.keys():
        slot = slots[name]
        if slot.attribute in slot.module._buffers:  # an expanded one could not be written to
            slot.module._buffers[slot.attribute] = saved[name].to(slot.get().device)
        else:
            with torch.no_grad():
                slot.get().copy_(saved[name])
    if saved.keys() - slots.keys():
        state = model.state_dict()
        for name, (key, _) in _by_names(model).items():
            if name in saved and name in slots:
                del state[key]
            elif name in saved:
                state[key] = saved[name]
        model.load_state_dict(state, strict=False)
