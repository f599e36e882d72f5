"""A model, its optimizer and PyTorch's random state in the library's checkpoint file."""

import functools
import itertools
import json
from collections.abc import Mapping
from os import PathLike
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import _extras, _native, _ranks
from ._arrays import export
from ._modules import Slot, find_slots
from ._native import Error
from ._optimizers import parameters_of, split_state
from ._views import is_plain, views

Device: TypeAlias = str | torch.device
#: As saved (None), "auto", one device, or a map from saved devices to new ones.
Placement: TypeAlias = Device | Mapping[Device, Device] | None

# No module's tensor has a name that starts with a dot.
_CPU_RANDOM, _CUDA_RANDOM, _EXTRAS = ".random.cpu", ".random.cuda", ".extras"


def _first_gpu(slots: Mapping[str, Slot]) -> torch.device | None:
    return next((slot.get().device for slot in slots.values() if slot.get().is_cuda), None)


def _plain(slots: Mapping[str, Slot]) -> dict[str, Slot]:
    return {name: slot for name, slot in slots.items() if is_plain(slot.get())}


def _groups_of(optimizer: Optimizer, slots: Mapping[str, Slot]) -> list[list[str]]:
    names = {slot.get(): name for name, slot in reversed(list(slots.items()))}
    if strays := [tuple(one.shape) for one in parameters_of(optimizer) if one not in names]:
        raise Error(
            f"secateur: the optimizer has a parameter of shape {strays[0]} that the model lacks"
        )
    return [[names[one] for one in group["params"]] for group in optimizer.param_groups]


def _names_by_key(state: Mapping[str, Any], groups: list[list[str]]) -> dict[object, str]:
    """The names of the parameters that a `state_dict` numbers."""
    keys = (group["params"] for group in state.get("param_groups", ()))
    return dict(zip(itertools.chain(*keys), itertools.chain(*groups), strict=False))


def _optimizer_parts(
    optimizer: Optimizer, slots: Mapping[str, Slot]
) -> tuple[dict[str, dict[str, Tensor]], dict[str, Any]]:
    """Its plain tensors by the names of their parameters, and all the rest."""
    groups, states = _groups_of(optimizer, slots), {}
    if consolidate := getattr(optimizer, "consolidate_state_dict", None):  # ZeRO's is spread
        consolidate(to=0)
        if getattr(optimizer, "rank", 0) != 0:
            return {}, {}
    rest = dict(optimizer.state_dict())
    if isinstance(rest.get("state"), Mapping):
        names, rest["state"] = _names_by_key(rest, groups), dict(rest["state"])
        for key in rest["state"].keys() & names.keys():
            if is_plain(slots[names[key]].get()):
                states[names[key]], rest["state"][key] = split_state(rest["state"][key])
    return states, {"type": type(optimizer).__name__, "groups": groups, "state_dict": rest}


def _from_settings(text: str) -> dict[str, Any]:
    """Version 0.1 kept an optimizer's numbers as JSON, by the names of the parameters."""
    old, numbers = json.loads(text), itertools.count()
    groups = [group["params"] for group in old["groups"]]
    state = {i: old["scalars"].get(name, {}) for i, name in enumerate(itertools.chain(*groups))}
    settings = [one | {"params": [next(numbers) for _ in one["params"]]} for one in old["groups"]]
    rest = {"state": state, "param_groups": settings}
    return {"type": old["type"], "groups": groups, "state_dict": rest}


def save(
    path: str | PathLike[str],
    pruner: _native.Pruner,
    model: nn.Module,
    optimizer: Optimizer | None,
    own: Mapping[str, Any],
    among_ranks: bool,
) -> None:
    """`own` is what the pruner keeps outside the library."""
    with _ranks.together(among_ranks):
        slots = find_slots(model)
        states, rest = ({}, None) if optimizer is None else _optimizer_parts(optimizer, slots)
        extras = {"model": _extras.of_model(model, slots), "optimizer": rest, **own}
        _extras.require_fitting(extras["model"], extras["model"], path)
        tensors = views({name: one.get() for name, one in _plain(slots).items()}, None, states)
        tensors.add(_EXTRAS, export(_extras.encode(extras)), pinned=True)
        tensors.add(_CPU_RANDOM, export(torch.get_rng_state()), pinned=True)
        if (gpu := _first_gpu(slots)) is not None:
            tensors.add(_CUDA_RANDOM, export(torch.cuda.get_rng_state(gpu)), pinned=True)
    _native.save(pruner, tensors, {}, path)


def _place(saved: str, placement: Placement) -> str:
    gpus = torch.cuda.device_count() if _native.has_cuda else 0
    if isinstance(placement, Mapping):
        return _native.place(saved, "", {str(a): str(b) for a, b in placement.items()}, gpus)
    return _native.place(saved, "" if placement is None else str(placement), {}, gpus)


def _takes_any_shape(slot: Slot) -> bool:
    """A module that loads its own state may resize its buffers, as torch.ao's observers do."""
    home = type(slot.module)._load_from_state_dict.__module__
    return slot.attribute in slot.module._buffers and not home.startswith("torch.nn.")


class Saved:
    """A checkpoint, read and checked against a model and an optimizer that it has not changed."""

    def __init__(
        self,
        path: str | PathLike[str],
        model: nn.Module,
        optimizer: Optimizer | None,
        placement: Placement,
        among_ranks: bool,
    ) -> None:
        self.among_ranks, self.path, self.optimizer = among_ranks, path, optimizer
        file = _native.Checkpoint(path)
        self.pruner = file.load_pruner()
        self.tensors: dict[str, Tensor] = {}
        self.states: dict[str, dict[str, Any]] = {}
        origins: dict[str, str] = {}
        for name, key, dtype, shape, device in file.entries():
            staged = torch.empty(
                shape, dtype=getattr(torch, dtype.replace("e4m3", "e4m3fn")), device="cpu"
            )
            if key is not None:
                self.states.setdefault(name, {})[key] = staged
            else:
                self.tensors[name], origins[name] = staged, device
        self.model = self._part_that_fits(model)
        self.all_slots = find_slots(self.model)
        self.slots = _plain(self.all_slots)
        self.devices = {
            name: str(self.slots[name].get().device)
            if among_ranks and placement is None
            else _place(device, placement)
            for name, device in origins.items()
            if name in self.slots
        }
        self._check_tensors()
        file.restore(views(self.tensors, None, self.states))
        self.extras = self._read_extras(file.text("optimizer"))
        self.optimizer_state = self._read_optimizer(self.extras.get("optimizer"))

    def _part_that_fits(self, model: nn.Module) -> nn.Module:
        """The pruner may be that of the model inside PEFT's."""
        if not hasattr(type(model), "get_base_model") or find_slots(model).keys() & self.tensors:
            return model
        return type(model).get_base_model(model)  # type: ignore[attr-defined,no-any-return]

    def _check_tensors(self) -> None:
        saved_names = self.tensors.keys() - {_CPU_RANDOM, _CUDA_RANDOM, _EXTRAS}
        if odd := sorted(self.slots.keys() ^ saved_names):
            lacking = self.path if odd[0] in self.slots else "the model"
            raise Error(f'secateur: {lacking} has no tensor "{odd[0]}"')
        for name, slot in self.slots.items():
            own, saved = (f"{t.dtype} {list(t.shape)}" for t in (slot.get(), self.tensors[name]))
            if own != saved and not _takes_any_shape(slot):
                raise Error(f'secateur: tensor "{name}" is {own} but {self.path} has {saved}')

    def _read_extras(self, settings: str | None) -> dict[str, Any]:
        if _EXTRAS not in self.tensors:
            return {"model": {}, "optimizer": settings and _from_settings(settings)}
        own = _extras.of_model(self.model, self.all_slots)
        known = [own, self.optimizer and [self.optimizer.defaults, *self.optimizer.state.values()]]
        extras: dict[str, Any] = _extras.decode(self.tensors[_EXTRAS], known, self.path)
        _extras.require_fitting(own, extras["model"], self.path)
        return extras

    def _read_optimizer(self, saved: Mapping[str, Any] | None) -> dict[str, Any]:
        """Its `state_dict`."""
        if self.optimizer is None:
            return {}
        saved = saved or {"type": "none"}
        if saved["type"] != (own := type(self.optimizer).__name__):
            raise Error(
                f"secateur: the optimizer is {own} but that of {self.path} is {saved['type']}"
            )
        if _groups_of(self.optimizer, self.all_slots) != saved["groups"]:
            raise Error(f"secateur: the optimizer's groups hold other parameters in {self.path}")
        whole: dict[str, Any] = saved["state_dict"]
        for key, name in _names_by_key(whole, saved["groups"]).items():
            state = whole.get("state", {}).pop(key, {}) | self.states.get(name, {})
            if state:
                whole["state"][key] = self.states[name] = state
        return whole

    def restore(self) -> None:
        """Parameters stay the same objects. The optimizer puts its state where they are."""
        places = {self.devices[name] for name in self.slots}
        if len(places) == 1 and places != {str(slot.get().device) for slot in self.slots.values()}:
            self.model.to(places.pop())
        for name, slot in self.slots.items():
            if str(slot.get().device) != self.devices[name]:
                slot.module._apply(
                    functools.partial(torch.Tensor.to, device=self.devices[name]), recurse=False
                )  # type: ignore[no-untyped-call]
        for name, slot in self.slots.items():
            if slot.get().shape != self.tensors[name].shape:
                slot.module._buffers[slot.attribute] = self.tensors[name].to(self.devices[name])
            tensor = _ranks.assign(slot.get(), self.tensors[name])
            state = self.states.get(name, {})
            for key, value in state.items() if _ranks.is_sharded(tensor) else ():
                if is_plain(value) and value.shape == tensor.shape:
                    state[key] = _ranks.assign(torch.empty_like(tensor, dtype=value.dtype), value)
        _extras.restore_model(self.model, self.all_slots, self.extras["model"])
        if self.optimizer is not None:
            self.optimizer.load_state_dict(self.optimizer_state)
        if self.among_ranks:
            return
        if _CPU_RANDOM in self.tensors:
            torch.set_rng_state(self.tensors[_CPU_RANDOM])
        if _CUDA_RANDOM in self.tensors and (gpu := _first_gpu(self.slots)) is not None:
            torch.cuda.set_rng_state(self.tensors[_CUDA_RANDOM], gpu)
