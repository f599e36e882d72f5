"""Smaller dense layers from pruned channels."""

import operator
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from torch import Tensor, nn

from . import _native
from ._arrays import export
from ._channels import INEXACT, LIVE, ZERO, Entry
from ._configs import restate_config
from ._cutting import REPORT, Optimizers, carry_out, pruners_of
from ._examples import Example
from ._graph import Graph
from ._modules import all_slots, first_names, unwrap
from ._native import Error
from ._numbers import Count, Flags, Formula, Integers, leaves
from ._views import is_plain

ModuleT = TypeVar("ModuleT", bound=nn.Module)
_COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)


@dataclass(frozen=True)
class ShrinkReport:
    """What the latest cut did to a model. Each pair has the figure before and after."""

    parameters: tuple[int, int]
    #: In layers and attention, for inputs of these shapes.
    multiply_adds: tuple[int, int]
    inputs: list[tuple[int, ...]]
    #: By the name of a weight, why removing its channels has changed the function.
    inexact: dict[str, str]
    #: By the name of a weight, why pruned channels of it are still there.
    left: dict[str, str]

    @staticmethod
    def of(model: nn.Module) -> "ShrinkReport":
        """The one that `shrink` left on the model. An error if it has not been shrunk."""
        if (report := vars(unwrap(model)).get(REPORT)) is None:
            raise Error("secateur: the model has not been shrunk")
        pairs = [(report[key][0], report[key][1]) for key in ("parameters", "multiply_adds")]
        inputs = [tuple(shape) for shape in report["inputs"]]
        return ShrinkReport(
            pairs[0], pairs[1], inputs, dict(report["inexact"]), dict(report["left"])
        )

    def __str__(self) -> str:
        counts = {"parameters": self.parameters, "multiply-adds": self.multiply_adds}
        lines = [
            f"{key}: {a:,} -> {b:,} ({b / a if a else 1:.1%})" for key, (a, b) in counts.items()
        ]
        lines[-1] += f" for inputs of shape {', '.join(str(list(one)) for one in self.inputs)}"
        lines += [f"inexact: {name}: {why}" for name, why in self.inexact.items()]
        return "\n".join(lines + [f"left: {name}: {why}" for name, why in self.left.items()])


def _nonzero(tensor: Tensor, axis: int, groups: int) -> Flags:
    if not tensor.is_floating_point() or not is_plain(tensor):
        return np.ones(tensor.shape[axis] * groups, np.bool_)
    return np.array(_native.nonzero_channels(export(tensor), axis, groups), np.bool_)


def _outputs(entry: Entry) -> list[Integers]:
    """The channels that a tensor makes or silences."""
    return [entry.ids[axis] for axis, role in entry.roles.items() if role != "reads"]


def _exclude(graph: Graph, globs: Sequence[str]) -> set[Tensor]:
    tensors, excluded = {slot.name: slot.get() for slot in all_slots(graph.model)}, set()
    names = _native.Names(list(tensors))
    for glob in globs:
        if not (found := names.matching(glob)):
            raise Error(f'secateur: "{glob}" matches no tensor of the model')
        excluded |= {tensors[name] for name in found}
    for entry in (graph.ledger.entries[one] for one in excluded & graph.ledger.entries.keys()):
        for ids in _outputs(entry) or entry.ids[: entry.tensor.ndim == 1]:
            graph.keep(ids)
    return excluded


def _notes(
    graph: Graph, stays: Flags, excluded: set[Tensor], exact: bool
) -> dict[str, dict[str, str]]:
    notes: dict[str, dict[str, str]] = {"inexact": {}, "left": {}}
    seen = set(excluded)
    for slot in all_slots(graph.model):
        entry = graph.ledger.entries.get(tensor := slot.get())
        if entry is None or tensor in seen or tensor.ndim < 2:
            continue
        seen.add(tensor)
        made = [entry.ids[axis] for axis, role in entry.roles.items() if role == "makes"]
        if not entry.roles and isinstance(tensor, nn.Parameter) and tensor.any():
            made = [entry.ids[0][~_nonzero(tensor, 0, 1)]]  # an unknown operator has it
        for ids in made:
            verdicts = graph.verdicts[ids]
            is_pruned = graph.pruned[ids] if entry.roles else True
            stuck = verdicts[
                stays[ids]
                & is_pruned
                & (verdicts > (ZERO if exact else INEXACT))
                & (verdicts < LIVE)
            ]
            if len(stuck) and (worst := int(stuck.max())):
                hint = "; exact=False removes them" if worst <= INEXACT else ""
                notes["left"][slot.name] = graph.reason(worst) + hint
            if worst := int(verdicts[~stays[ids]].max(initial=ZERO)):
                notes["inexact"][slot.name] = graph.reason(worst)
    return notes


def _mind_unreached(graph: Graph, stays: Flags, is_guessed: bool) -> None:
    """A layer that the example does not reach keeps its inputs, and may yet read what is cut."""
    entries = graph.ledger.entries
    widths = {len(ids) for one in entries.values() for ids in _outputs(one) if not stays[ids].all()}
    missed = [
        path
        for module, path in first_names(graph.model).items()
        if getattr(module, "in_features", getattr(module, "in_channels", None)) in widths
        and (tensors := list(module.parameters()))
        and not any(one in entries for one in tensors)
    ]
    compares_sizes = any(
        isinstance(left := one.left, Formula)
        and left.operation in _COMPARISONS
        and any(isinstance(leaf, Count) and leaf.ids is None for leaf in leaves(left))
        for one in graph.ledger.equations
    )
    if missed and is_guessed and compares_sizes:
        raise Error(
            "secateur: the model branches on sizes, and a guessed input does not reach "
            f'"{missed[0]}", so give an example'
        )
    if missed:
        text = f'secateur: the example does not reach "{missed[0]}", which keeps all its inputs'
        warnings.warn(text, stacklevel=3)


def shrink(
    model: ModuleT,
    example: Example = None,
    *,
    exclude: Sequence[str] = (),
    exact: bool = True,
    optimizer: Optimizers = None,
) -> ModuleT:
    """Takes the pruned channels out of a model, which computes what it did, and returns it.

    A channel goes if it is zero wherever it is read. Pruned ones that cannot go stay, with a
    warning that names their layer and the cause. `exact=False` also removes those whose going
    changes the function, as under a LayerNorm. `ShrinkReport.of(model)` lists both kinds.

    `example` is an input, a tuple of arguments or a mapping of keywords; by default one is guessed.
    `exclude` has names or globs of weights whose output channels all stay. Pruners are removed.
    Smaller parameters are new objects, which take the old ones' places and state in each
    `optimizer` that is given. After an error the model is as it was.
    """
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise Error("secateur: shrink the module inside DistributedDataParallel, and wrap it anew")
    pruners_of(unwrap(model))
    graph = Graph(model, example, _nonzero)
    if graph.emptied:
        raise Error(
            f'secateur: "{graph.emptied}" has no channel left, so the model ignores its input'
        )
    excluded = _exclude(graph, [exclude] if isinstance(exclude, str) else exclude)
    cut = graph.settle(graph.can_go(exact))
    _mind_unreached(graph, cut.stays, example is None)
    notes = _notes(graph, cut.stays, excluded, exact)
    firsts: dict[str, list[str]] = {}
    for name, why in notes["left"].items():
        firsts.setdefault(why, []).append(name)
    for why, (name, *others) in firsts.items():
        more = f" and {len(others)} more" if others else ""
        warnings.warn(
            f'secateur: pruned channels of "{name}"{more} stay, because {why}', stacklevel=2
        )
    carry_out(graph, cut, optimizer, not notes["inexact"], notes)
    restate_config(graph.model)
    return model
