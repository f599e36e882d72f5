"""A model, its optimizer and PyTorch's random state in the library's checkpoint file."""

import functools
import json
from collections.abc import Mapping
from os import PathLike
from typing import Any, TypeAlias

import torch
from torch.optim import Optimizer

from . import _native, _ranks
from ._arrays import export
from ._modules import Slot, is_dense, parameters_of, views
from ._native import Error
from ._recipes import to_json

Device: TypeAlias = str | torch.device
#: As saved (None), "auto", one device, or a map from saved devices to new ones.
Placement: TypeAlias = Device | Mapping[Device, Device] | None

# No module's tensor has a name that starts with a dot.
_CPU_RANDOM, _CUDA_RANDOM = ".random.cpu", ".random.cuda"


def _first_gpu(slots: Mapping[str, Slot]) -> torch.device | None:
    return next((slot.get().device for slot in slots.values() if slot.get().is_cuda), None)


def _names_in(optimizer: Optimizer, slots: Mapping[str, Slot]) -> dict[torch.Tensor, str]:
    names = {slot.get(): name for name, slot in reversed(list(slots.items()))}
    if strays := [tuple(one.shape) for one in parameters_of(optimizer) if one not in names]:
        raise Error(
            f"secateur: the optimizer has a parameter of shape {strays[0]} that the model lacks"
        )
    return names


def _settings_of(optimizer: Optimizer, slots: Mapping[str, Slot]) -> str:
    """All of an optimizer that is not a tensor."""
    names = _names_in(optimizer, slots)
    scalars: dict[str, dict[str, object]] = {}
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            if value is None or isinstance(value, int | float | str):
                scalars.setdefault(names[parameter], {})[key] = value
            elif not is_dense(value):
                raise Error(
                    f"secateur: the optimizer's state {key!r} is neither a dense tensor nor a "
                    "number; save its state_dict beside the pruner's"
                )
    groups = [
        group | {"params": [names[one] for one in group["params"]]}
        for group in optimizer.param_groups
    ]
    return to_json({"type": type(optimizer).__name__, "groups": groups, "scalars": scalars})


def save(
    path: str | PathLike[str],
    pruner: _native.Pruner,
    slots: Mapping[str, Slot],
    optimizer: Optimizer | None,
) -> None:
    text = {} if optimizer is None else {"optimizer": _settings_of(optimizer, slots)}
    model = views(slots, [] if optimizer is None else [optimizer])
    model.add(_CPU_RANDOM, export(torch.get_rng_state()), pinned=True)
    if (gpu := _first_gpu(slots)) is not None:
        model.add(_CUDA_RANDOM, export(torch.cuda.get_rng_state(gpu)), pinned=True)
    _native.save(pruner, model, text, path)


def _place(saved: str, placement: Placement) -> str:
    gpus = torch.cuda.device_count() if _native.has_cuda else 0
    if isinstance(placement, Mapping):
        return _native.place(saved, "", {str(a): str(b) for a, b in placement.items()}, gpus)
    return _native.place(saved, "" if placement is None else str(placement), {}, gpus)


class Saved:
    """A checkpoint, read and checked against a model and an optimizer that it has not changed."""

    def __init__(
        self,
        path: str | PathLike[str],
        slots: Mapping[str, Slot],
        optimizer: Optimizer | None,
        placement: Placement,
        among_ranks: bool,
    ) -> None:
        self.among_ranks = among_ranks
        self.path, self.slots, self.optimizer = path, slots, optimizer
        file = _native.Checkpoint(path)
        self.pruner = file.load_pruner()
        self.tensors: dict[str, torch.Tensor] = {}
        self.states: dict[str, dict[str, Any]] = {}
        self.devices: dict[str, str] = {}
        for name, key, dtype, shape, device in file.entries():
            staged = torch.empty(
                shape, dtype=getattr(torch, dtype.replace("e4m3", "e4m3fn")), device="cpu"
            )
            if key is not None:
                self.states.setdefault(name, {})[key] = staged
            else:
                self.tensors[name] = staged
                if name in slots:
                    stays = among_ranks and placement is None
                    own = str(slots[name].get().device)
                    self.devices[name] = own if stays else _place(device, placement)
        self._check_tensors()
        self.optimizer_state = self._read_optimizer(file.text("optimizer"))
        into = _native.Model()
        for name, tensor in self.tensors.items():
            state = {key: export(one) for key, one in self.states.get(name, {}).items()}
            into.add(name, export(tensor), state=state)
        file.restore(into)

    def _check_tensors(self) -> None:
        if odd := sorted(self.slots.keys() ^ (self.tensors.keys() - {_CPU_RANDOM, _CUDA_RANDOM})):
            lacking = self.path if odd[0] in self.slots else "the model"
            raise Error(f'secateur: {lacking} has no tensor "{odd[0]}"')
        for name, slot in self.slots.items():
            own, saved = (f"{t.dtype} {list(t.shape)}" for t in (slot.get(), self.tensors[name]))
            if own != saved:
                raise Error(f'secateur: tensor "{name}" is {own} but {self.path} has {saved}')

    def _read_optimizer(self, text: str | None) -> dict[str, Any]:
        """Its `state_dict`, in which a parameter may be known by any key."""
        if self.optimizer is None:
            return {}
        saved = json.loads(text or '{"type": "none"}')
        if saved["type"] != (own := type(self.optimizer).__name__):
            raise Error(
                f"secateur: the optimizer is {own} but that of {self.path} is {saved['type']}"
            )
        names = _names_in(self.optimizer, self.slots)
        groups = [[names[one] for one in group["params"]] for group in self.optimizer.param_groups]
        if groups != [group["params"] for group in saved["groups"]]:
            raise Error(f"secateur: the optimizer's groups hold other parameters in {self.path}")
        state = {
            name: found
            for group in groups
            for name in group
            if (found := self.states.get(name, {}) | saved["scalars"].get(name, {}))
        }
        return {"state": state, "param_groups": saved["groups"]}

    def restore(self, model: torch.nn.Module) -> None:
        """Parameters stay the same objects. The optimizer puts its state where they are."""
        places = {self.devices[name] for name in self.slots}
        if len(places) == 1 and places != {str(slot.get().device) for slot in self.slots.values()}:
            model.to(places.pop())
        for name, slot in self.slots.items():
            if str(slot.get().device) != self.devices[name]:
                slot.module._apply(
                    functools.partial(torch.Tensor.to, device=self.devices[name]), recurse=False
                )  # type: ignore[no-untyped-call]
        for name, slot in self.slots.items():
            tensor = _ranks.assign(slot.get(), self.tensors[name])
            state = self.optimizer_state.get("state", {}).get(name, {})
            for key, value in state.items() if _ranks.is_sharded(tensor) else ():
                if is_dense(value) and value.shape == tensor.shape:
                    state[key] = _ranks.assign(torch.empty_like(tensor, dtype=value.dtype), value)
        if self.optimizer is not None:
            self.optimizer.load_state_dict(self.optimizer_state)
        if self.among_ranks:
            return
        if _CPU_RANDOM in self.tensors:
            torch.set_rng_state(self.tensors[_CPU_RANDOM])
        if _CUDA_RANDOM in self.tensors and (gpu := _first_gpu(self.slots)) is not None:
            torch.cuda.set_rng_state(self.tensors[_CUDA_RANDOM], gpu)
