"""The point that a lottery returns to. The library holds its plain tensors, and this the rest."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from . import _extras, _ranks
from ._holding import Holder
from ._modules import Slot, find_slots
from ._native import Error
from ._optimizers import elementwise_keys, parameters_of, split_state
from ._views import is_plain, views


class Scheduler(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...


def _plain_tensors(slots: Mapping[str, Slot]) -> dict[str, Tensor]:
    return {name: slot.get() for name, slot in slots.items() if is_plain(slot.get())}


def _names_of(tensors: Mapping[str, Tensor]) -> dict[Tensor, str]:
    return {tensor: name for name, tensor in reversed(list(tensors.items()))}


def _identity(optimizer: Optimizer, names: Mapping[Tensor, str]) -> dict[str, Any]:
    """What tells it from the others, also after a checkpoint."""
    groups = [[names.get(one, "") for one in group["params"]] for group in optimizer.param_groups]
    numbers = {k: v for k, v in optimizer.defaults.items() if isinstance(v, int | float | tuple)}
    return {"type": type(optimizer).__name__, "groups": groups, "defaults": repr(numbers)}


def _settings(optimizer: Optimizer, is_for_new_scheduler: bool) -> list[dict[str, Any]]:
    """A new scheduler must find the rate from which the last one started, not its first step's."""
    groups = [{k: v for k, v in one.items() if k != "params"} for one in optimizer.param_groups]
    for one in groups if is_for_new_scheduler else ():
        one |= {"lr": one["initial_lr"]} if "initial_lr" in one else {}
    return copy.deepcopy(groups)


def _entries_like(point: Mapping[str, Any], own: Mapping[str, Any]) -> list[dict[str, Any]]:
    """An optimizer may have gained groups since."""
    return [
        one
        for one in point["optimizers"]
        if one["type"] == own["type"] and one["groups"] == own["groups"][: len(one["groups"])]
    ]


def _entry_for(
    point: Mapping[str, Any], optimizer: Optimizer, names: Mapping[Tensor, str]
) -> dict[str, Any] | None:
    own = _identity(optimizer, names)
    return next((e for e in _entries_like(point, own) if e["defaults"] == own["defaults"]), None)


def recognise(point: dict[str, Any], optimizer: Optimizer, slots: Mapping[str, Slot]) -> None:
    """One that was loaded from a checkpoint may have been made with other arguments."""
    names = _names_of(_plain_tensors(slots))
    if _entry_for(point, optimizer, names) is None:
        for entry in _entries_like(point, own := _identity(optimizer, names))[-1:]:
            entry["defaults"] = own["defaults"]


def note(point: dict[str, Any], optimizer: Optimizer, slots: Mapping[str, Slot]) -> None:
    """One that comes after the point returns to the settings that it came with."""
    names = _names_of(_plain_tensors(slots))
    if _entry_for(point, optimizer, names) is None:
        own = {"settings": _settings(optimizer, True), "layouts": {}, "state": {}}
        point["optimizers"].append(_identity(optimizer, names) | own)


def has_schedulers(point: Mapping[str, Any] | None, schedulers: Sequence[Scheduler]) -> bool:
    kinds = [type(one).__name__ for one in schedulers]
    return point is not None and kinds == [kind for kind, _ in point["schedulers"]]


def take(
    holder: Holder,
    slots: Mapping[str, Slot],
    optimizers: Collection[Optimizer],
    schedulers: Sequence[Scheduler],
    on_host: bool,
) -> dict[str, Any]:
    tensors = _plain_tensors(slots)
    names = _names_of(tensors)
    states: dict[str, dict[str, Tensor]] = {}
    entries = []
    for optimizer in optimizers:
        layouts, others = {}, {}
        for parameter in parameters_of(optimizer):
            if parameter in names and (state := optimizer.state.get(parameter)):
                name = names[parameter]
                states[name], others[name] = split_state(state)
                layouts[name] = {
                    key: (one.dtype, list(one.shape), one.is_cpu and not parameter.is_cpu)
                    for key, one in states[name].items()
                }
        is_new = not schedulers and not getattr(optimizer, "_opt_called", False)
        own = {"settings": _settings(optimizer, is_new), "layouts": layouts}
        entries.append(_identity(optimizer, names) | own | {"state": copy.deepcopy(others)})
    point = {
        "is_one_ranks": any(getattr(one, "world_size", 1) > 1 for one in optimizers)
        and _ranks.on_any(bool(states)),
        "optimizers": entries[::-1],
        "schedulers": [(type(one).__name__, copy.deepcopy(one.state_dict())) for one in schedulers],
        "model": copy.deepcopy(_extras.of_model(holder.root, find_slots(holder.root))),
        "lengths": {name: one.lengths() for name, one in holder.normed().items()},
    }
    holder.core.native.set_rewind_point(views(tensors, None, states), on_host)
    return point


def _room_for(parameter: Tensor, old: object, layout: tuple[Any, ...]) -> Tensor:
    """State is restored in place if it can be, since a captured graph may hold it."""
    dtype, shape, stays_on_host = layout
    if is_plain(old) and old.dtype == dtype and list(old.shape) == shape:
        return old
    if list(parameter.shape) == shape and not stays_on_host:
        return torch.empty_like(parameter, dtype=dtype)
    return torch.empty(shape, dtype=dtype, device="cpu" if stays_on_host else parameter.device)


def _restore_settings(optimizer: Optimizer, saved: list[dict[str, Any]]) -> None:
    for group, settings in zip(optimizer.param_groups, copy.deepcopy(saved), strict=False):
        for key, value in settings.items():
            if isinstance(value, Tensor) and isinstance(group.get(key), Tensor):
                group[key].copy_(value)
            else:
                group[key] = value


def restore(
    point: Mapping[str, Any] | None,
    holder: Holder,
    slots: Mapping[str, Slot],
    optimizers: Iterable[Optimizer],
    schedulers: Sequence[Scheduler],
    seed: int | None,
) -> None:
    """A point from a checkpoint of version 0.1 has nothing but the library's part."""
    engine, tensors, present = holder.core.native, _plain_tensors(slots), find_slots(holder.root)
    names, had_state = _names_of(tensors), set(engine.rewind_state() or ())
    if point is not None:
        _extras.require_fitting(
            _extras.of_model(holder.root, present), point["model"], "the rewind point"
        )
        if schedulers and not has_schedulers(point, schedulers):
            raise Error("secateur: the rewind point has other schedulers; give both calls the same")
    states: dict[str, dict[str, Tensor]] = {}
    unmasked: dict[str, Iterable[str]] = {}
    changes = []
    for optimizer in optimizers:
        entry = None if point is None else _entry_for(point, optimizer, names)
        new: dict[Tensor, dict[str, Any]] = {}
        for parameter in (one for one in parameters_of(optimizer) if one in names):
            name, old = names[parameter], optimizer.state.get(parameter, {})
            if entry is None:
                plain, others = split_state(old if name in had_state else {})
            else:
                layouts = entry["layouts"].get(name, {}).items()
                plain = {key: _room_for(parameter, old.get(key), one) for key, one in layouts}
                others = copy.deepcopy(entry["state"].get(name, {}))
            new[parameter] = plain | others
            if plain:
                states[name], unmasked[name] = plain, plain.keys() - elementwise_keys(optimizer)
        changes.append((optimizer, new, [] if entry is None else entry["settings"]))
    model = views(tensors, None, states, unmasked)
    with holder.rescaling(holder.masked, {} if point is None else point["lengths"]):
        engine.rewind(model) if seed is None else engine.reinitialize(model, seed)

    for optimizer, new, settings in changes:
        _restore_settings(optimizer, settings)
        for parameter, state in new.items():
            optimizer.state[parameter] = state
            if not state:
                del optimizer.state[parameter]
    torch.autograd.graph.increment_version([_ranks.local(one) for one in tensors.values()])
    if point is not None:
        for scheduler, (_, state) in zip(schedulers, point["schedulers"], strict=False):
            scheduler.load_state_dict(copy.deepcopy(state))
        holder.settle()
        _extras.restore_model(holder.root, present, copy.deepcopy(point["model"]))
