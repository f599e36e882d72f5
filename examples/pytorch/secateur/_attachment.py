"""How a pruner lives on a model: joining it, being copied with it, and hearing of its steps."""

import functools
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from . import (
    _flat,
    _live,
    _native,
    _qat,
    _rewinding,
)
from ._core import Core
from ._holding import Holder
from ._modules import Slot, find_slots, lost
from ._native import Error
from ._optimizers import inner_of, parameters_of
from ._reports import plan_of
from ._tracking import Tracked


def _after_loading(model: nn.Module, keys: object) -> None:
    for pruner in _live.attached_to(model):
        pruner._holder.after_loading()


def _when_built(module: nn.Module, then: Callable[[], None], state: object) -> None:
    del module.__dict__["__setstate__"]
    module.__setstate__(state)  # type: ignore[no-untyped-call]
    then()


class Attachment:
    """The part of `Pruner` that PyTorch's events reach."""

    def _attach(
        self, model: nn.Module, core: Core, slots: Mapping[str, Slot], replace: bool = False
    ) -> None:
        """`slots` are by the names of the plan. It changes nothing if it fails."""
        self.model, self._core = model, core
        #: What a rewind point has that is no plain tensor.
        self._point: dict[str, Any] | None = None
        plan = plan_of(core.native)
        self._known = {
            one.name: Tracked(one.name, slots[one.name]) for one in plan if one.name in slots
        }
        self._read_plan()
        self._holder.require_fitting_adapters()
        for other in _live.pruners():
            masks, scales = self._overlap(other)
            if replace and (masks or scales):
                other.remove()
            elif scales:
                raise Error(f'secateur: another pruner quantizes "{scales[0]}"; remove that first')
            elif masks:
                warnings.warn(
                    f'secateur: another pruner masks "{masks[0]}" too, and both masks hold; '
                    "Pruner.of(model) has it, and its remove() ends that",
                    stacklevel=3,
                )
        model.__dict__[_live.ATTACHED] = (*_live.attached_to(model), self)
        self._loading = model.register_load_state_dict_post_hook(_after_loading)  # type: ignore[no-untyped-call]

    def _read_plan(self) -> None:
        plan, known = plan_of(self._engine), self._known
        used = [one for one in plan if one.masked or one.quantized or one.quantizes_inputs]
        if missing := [one.name for one in used if one.name not in known]:
            raise lost(missing[0])
        weights = {one.name: one.owner for one in plan if one.quantized}
        inputs = [one.name for one in plan if one.quantizes_inputs]
        self._core.slots = {name: known[name] for name in (*weights, *inputs)}
        self._masked = {one.name: known[one.name] for one in plan if one.masked}
        self._worked_on = self._core.tracked = self._masked | self._core.slots
        self._by_gradient = [one.name for one in plan if one.statistic == "gradients"]
        self._training = _qat.Training(self._core, weights, inputs)
        self._holder = Holder(self.model, self._core, self._worked_on, self._masked)

    def _overlap(self, other: "Attachment") -> tuple[list[str], list[str]]:
        """The names of the tensors that both mask, and of those that both quantize."""

        def common(own: Mapping[str, Tracked], theirs: Mapping[str, Tracked]) -> list[str]:
            taken = {one.find() for one in theirs.values()}
            return [name for name, one in own.items() if one.get() in taken]

        return common(self._masked, other._masked), common(self._core.slots, other._core.slots)

    def _start(self) -> None:
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        _live.add(self)
        self._training.install()
        self._holder.follow(is_strict=False)
        self._holder.check()

    def __getstate__(self) -> dict[str, Any]:
        own = {k: v for k, v in self.__dict__.items() if k not in ("_optimizers", "_holder")}
        if "parametrizations" in self.model._modules:  # its copy takes this, with no __setstate__
            own["_attributes"] = self.model.__dict__
        return own | {"_is_live": self in _live.pruners()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_live = state.pop("_is_live")
        if "_attributes" in state:
            state["model"].__dict__ = state.pop("_attributes")
        self.__dict__ |= state
        self._holder = Holder(self.model, self._core, self._worked_on, self._masked)
        self._holder.is_watching, self._optimizers = is_live, weakref.WeakKeyDictionary()
        if not is_live:
            return
        _live.add(self)
        if self.model.__dict__:  # its layers may not be whole yet, so they wait for the next call
            self._holder.follow_if_built()
        else:  # the pruner is a part of the model that is being copied
            then = functools.partial(_live.follow_copies, self.model)
            self.model.__dict__["__setstate__"] = functools.partial(_when_built, self.model, then)

    def remove(self) -> None:
        """Leaves a plain model, whose weights keep their zeros until they are trained."""
        self._holder.check()
        self._holder.close()
        self._training.remove()
        self._loading.remove()
        _live.discard(self)
        others = tuple(one for one in _live.attached_to(self.model) if one is not self)
        self.model.__dict__.pop(_live.ATTACHED, None)
        if others:
            self.model.__dict__[_live.ATTACHED] = others

    @property
    def _engine(self) -> _native.Pruner:
        return self._core.native

    def _places(self) -> dict[str, Slot]:
        """Where the tensors of the plan are by now."""
        return {name: one.slot() for name, one in self._known.items() if one.find() is not None}

    def _slots(self) -> dict[str, Slot]:
        """All of the model's tensors. Those of the plan have their names in that."""
        known = self._places()
        taken = {slot.name for slot in known.values()}
        newer = {name: one for name, one in find_slots(self.model).items() if name not in taken}
        return known | {f"+{name}" if name in known else name: one for name, one in newer.items()}

    # What PyTorch's events call

    def _is_trained_by(self, optimizer: Optimizer) -> bool:
        trained, own = set(parameters_of(optimizer)), self._worked_on.values()
        if any(one.find() in trained for one in own):
            return True
        pieces = _flat.pieces()
        found = (pieces.get((one.find_layer(), one.attribute)) for one in (own if pieces else ()))
        return any(one is not None and one.parameter in trained for one in found)

    def _note(self, optimizer: Optimizer | None) -> None:
        while optimizer is not None:
            if optimizer not in self._optimizers and self._point is not None:
                _rewinding.note(self._point, optimizer, self._slots())
            self._optimizers.pop(optimizer, None)
            self._optimizers[optimizer] = None
            optimizer = inner_of(optimizer)

    def _after_step(self, optimizer: Optimizer, is_outermost: bool) -> None:
        core, holder = self._core, self._holder
        if optimizer not in self._optimizers:  # it may step copies, and write them back
            holder.follow(is_strict=False)
            holder.check()
        elif self._masked and not holder.flat.apply(optimizer):
            holder.apply([optimizer], gradients=False)
        if not is_outermost or not (core.slots or optimizer in self._optimizers):
            return
        if optimizer in self._optimizers or not set(parameters_of(optimizer)).isdisjoint(
            self.model.parameters()
        ):
            core.passes.clear()
            core.go_own_way()
            if core.has_streams and not core.steps_are_uneven:
                core.meet()

    def _lead(self, average: nn.Module, position: int) -> None:
        """Gives that copy of the model this pruner's state, and first a pruner if it has none."""
        if position >= len(found := _live.attached_to(average)):
            slots = {name: one._replace(root=average) for name, one in self._places().items()}
            if any(one.find() is None for one in slots.values()):
                return  # it is a copy of the model as that was before it was built
            made = object.__new__(type(self))
            made._attach(average, Core(self._engine, self._core.distributed), slots)
            made._core.take_state_of(self._core)
            made._start()
            found = (*found, made)
        follower = found[position]
        if follower._known.keys() != self._known.keys():
            return
        if follower._core.generation is self._core.generation:
            _native.take_ranges(follower._engine, self._engine)
        else:
            follower._holder.take_masks_of(self._core)
