"""Smaller dense layers from pruned channels."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, fx, nn

from . import _layers, _live, _native
from ._arrays import export
from ._attachment import Attachment
from ._channels import LIVE, ZERO, Entry, Integers, Ledger
from ._computed import computed_from
from ._following import Follower, follow
from ._modules import Slot, descend, modules_of, unwrap
from ._native import Error
from ._ranks import is_sharded
from ._tracing import Example, Trace, traces

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def _slots(model: nn.Module) -> list[Slot]:
    """Also those that a `state_dict` leaves out."""
    return [
        Slot(model, path, name)
        for path, module in modules_of(model)
        for name, tensor in (module._parameters | module._buffers).items()
        if tensor is not None
    ]


def _nonzero(tensor: Tensor, axis: int, groups: int) -> NDArray[np.bool_]:
    values = tensor.detach().flatten() if axis < 0 else tensor
    return np.array(_native.nonzero_channels(export(values), max(axis, 0), groups), np.bool_)


def _check_plain(model: nn.Module, slots: Sequence[Slot]) -> list[Attachment]:
    """Returns the pruners of the model and of its parts."""
    for slot in slots:
        if is_sharded(slot.get()):
            raise Error(f'secateur: "{slot.name}" is sharded; shrink a model that is whole')
        if slot.attribute.endswith("_orig") and hasattr(slot.module, slot.attribute[:-4] + "mask"):
            raise Error(
                f'secateur: "{slot.name}" is under torch.nn.utils.prune; call its remove() first'
            )
    tensors, modules = {slot.get() for slot in slots}, {module for _, module in modules_of(model)}
    pruners = [
        one
        for one in _live.pruners()
        if any(slot.find() in tensors for slot in one._worked_on.values())
    ]
    for one in pruners:
        if one._core.slots:
            raise Error(
                f'secateur: a pruner quantizes "{next(iter(one._core.slots))}", which shrinking '
                "would end; call its round_weights() and remove() first"
            )
        if one.model not in modules:
            raise Error("secateur: a pruner of a larger model masks this one; remove() it first")
    return pruners


def _require_signal(trace: Trace, follower: Follower) -> None:
    """An error if layers with nothing left cut every path from the inputs to the outputs."""
    reached: set[fx.Node] = set()
    cut = ""
    for node in trace.graph.nodes:
        if node.op != "placeholder" and reached.isdisjoint(node.all_input_nodes):
            if node.op == "output" and cut:
                raise Error(f"secateur: {cut} has no channel left, so the model ignores its input")
            continue
        layer = trace.root.get_submodule(str(node.target)) if node.op == "call_module" else None
        weight = layer._parameters.get("weight") if isinstance(layer, _layers.Weighted) else None
        if node in follower.zeros or (weight is not None and not weight.any()):
            cut = f'"{node.target}.weight"' if layer is not None else f'the value "{node.name}"'
        elif node not in follower.numbers:
            reached.add(node)
            if node.op == "call_method" and str(node.target).endswith("_"):
                reached.update(node.all_input_nodes[:1])


def _going(ledger: Ledger, slots: Sequence[Slot], exclude: Sequence[str]) -> list[int]:
    """The channels that go. An error for any that is pruned, is not needed, and cannot."""

    def outputs(slot: Slot) -> list[Integers]:
        entry = ledger.entries.get(slot.get())
        return [] if entry is None else [entry.along(axis) for axis in entry.outputs]

    def refusal(slot: Slot, count: int, why: str) -> Error:
        return Error(
            f'secateur: cannot remove {count} pruned channels of "{slot.name}": {why}. '
            "To keep them, exclude that name"
        )

    excluded: set[str] = set()
    by_name = {slot.name: slot for slot in slots}
    names = _native.Names(list(by_name))
    for glob in exclude:
        found = [by_name[name] for name in names.matching(glob)]
        if not found:
            raise Error(f'secateur: "{glob}" matches no tensor of the model')
        for slot in found:
            excluded.add(slot.name)
            for ids in outputs(slot):
                ledger.read(ids, LIVE)
    for ids in ledger.squeezed:
        going = ids[ledger.verdicts()[ids] == ZERO]
        ledger.read(going[max(len(ids) - 2, 0) :], LIVE)
    verdicts = ledger.verdicts()
    for slot in slots:
        for ids in outputs(slot):
            if stuck := [state for state in verdicts[ids] if state not in (ZERO, LIVE)]:
                raise refusal(slot, len(stuck), ledger.causes[max(stuck)])
    for slot in slots:
        if slot.name not in excluded and (why := _layers.unfollowed(ledger, slot)):
            module = _layers.layer_of(slot)
            layout = int(getattr(module, "transposed", False)), getattr(module, "groups", 1)
            computed = computed_from(slot)
            weight = computed.normed.weight() if computed and computed.normed else slot.get()
            if count := np.count_nonzero(~_nonzero(weight, *layout)):
                raise refusal(slot, int(count), why)
    return [int(channel) for channel in np.flatnonzero(verdicts == ZERO)]


def _smaller(tensor: Tensor, entry: Entry, plan: _native.ShrinkPlan) -> Tensor:
    source = tensor.detach() if len(entry.columns) else tensor.detach().flatten()
    shape = plan.shape(source.shape)
    if shape == list(source.shape):
        return tensor
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(source.ndim)
    if layout is None or source.stride() != torch.empty_like(source, memory_format=layout).stride():
        layout = torch.contiguous_format
    made = torch.empty(shape, dtype=source.dtype, device=source.device, memory_format=layout)
    plan.copy(export(source), export(made))
    if not len(entry.columns):
        made = made.view([1 if extent == 1 else -1 for extent in tensor.shape])
    return nn.Parameter(made, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else made


def shrink(model: ModuleT, example: Example = None, *, exclude: Sequence[str] = ()) -> ModuleT:
    """Takes the pruned channels out of a model, which computes what it did, and returns it.

    A channel goes if it is zero wherever it is read. If a pruned one meets something that cannot be
    followed, or that would give it an effect, the error names that, and the model is untouched.
    So it is if a layer with no channel left makes the model ignore its input.

    `example` shows the sizes that the layers do not. `exclude` has names or globs of weights whose
    output channels all stay. Pruners are removed, and smaller parameters are new objects, so make a
    new optimizer.
    """
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise Error("secateur: shrink the module inside DistributedDataParallel, and wrap it anew")
    root = unwrap(model)
    slots = _slots(root)
    pruners = _check_plain(root, slots)
    graphs = list(traces(root, example))
    follower = follow(root, graphs, _nonzero)
    _require_signal(graphs[0], follower)
    ledger = follower.ledger
    known = [(slot, ledger.entries[slot.get()]) for slot in slots if slot.get() in ledger.entries]
    going = _going(ledger, slots, [exclude] if isinstance(exclude, str) else exclude)
    plans = ledger.classes.plans(
        [(one.rows.tolist(), one.columns.tolist(), one.groups) for one in ledger.entries.values()],
        going,
    )
    plan_of = dict(zip(ledger.entries, plans, strict=True))
    with torch.inference_mode(False):
        made = {
            slot.get(): _smaller(slot.get(), entry, plan_of[slot.get()]) for slot, entry in known
        }

    # Nothing fails from here on.
    for pruner in pruners:
        pruner.remove()
    for slot, old in [(slot, slot.get()) for slot, _ in known]:
        if made[old] is not old:
            module = slot.module
            held: Any = (
                module._parameters if slot.attribute in module._parameters else module._buffers
            )
            held[slot.attribute] = made[old]
            if slot.attribute == "weight":
                groups = plan_of[old].groups(old.shape) if len(ledger.entries[old].columns) else 1
                _layers.restate_sizes(module, groups)
    for path, size in follower.sizes.items():
        if size in plan_of:
            norm: Any = descend(root, path.split("."))
            (norm.num_features,) = plan_of[size].shape(size.shape)
    return model
