"""A native pruner that lives on no model, to ask what a recipe would do."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from . import _native, _ranks
from ._arrays import export
from ._calibration import watching
from ._core import Core
from ._model_recipes import require_workable
from ._modules import Slot, find_slots
from ._native import Error
from ._passes import Passes
from ._recipes import to_json
from ._reports import Planned, plan_of
from ._roles import describe
from ._tracking import Tracked
from ._views import views


def whole_slots(model: nn.Module, caller: str) -> dict[str, Slot]:
    slots = find_slots(model)
    for name, slot in slots.items():
        if _ranks.is_sharded(slot.get()):
            raise Error(f'secateur: {caller} needs the whole model, but "{name}" is sharded')
    return slots


def plan_for(slots: Mapping[str, Slot], recipe: Mapping[str, Any]) -> dict[str, Planned]:
    found = (Planned(*fields) for fields in _native.plan_for(describe(slots), to_json(recipe)))
    return {one.name: one for one in found}


class Probe:
    """It hears the model and ranks its weights, and writes nothing."""

    def __init__(self, slots: Mapping[str, Slot], recipe: Mapping[str, Any]) -> None:
        described, text = describe(slots), to_json(recipe)
        require_workable(slots, described, recipe, text)
        self.native = _native.Pruner.make(described, text)
        self.plan = {one.name: one for one in plan_of(self.native)}
        self.places = {
            name: Tracked(name, slots[name])
            for name, one in self.plan.items()
            if one.masked or one.quantized
        }

    @staticmethod
    def of_inputs(
        slots: Mapping[str, Slot], names: Iterable[str], recipe: Mapping[str, Any]
    ) -> "Probe":
        """One that keeps Wanda's statistic for these weights, laid out as the recipe has them."""
        rule = {"names": list(names), "by": "wanda", "sparsity": 0}
        return Probe(slots, {"rules": [rule], "layers": recipe.get("layers", [])})

    def calibrate(self, passes: Passes) -> None:
        """Runs the batches, if any criterion reads inputs or outputs."""
        measured = [
            (self.plan[name], place)
            for name, place in self.places.items()
            if self.plan[name].statistic in ("inputs", "outputs")
        ]
        if measured:
            core = Core(self.native, distributed=False)
            with passes.running(), watching(core, measured, torch.relu):
                for index in range(len(passes.batches)):
                    passes.run(index)

    def views(self) -> _native.Model:
        places = self.places.items()
        gradients = {name: one.get().grad for name, one in places if one.get().is_leaf}
        return views({name: one.as_used() for name, one in places}, gradients)

    def compressed(self, name: str) -> Tensor:
        """A copy of the tensor, under its mask and on its grid."""
        values = self.places[name].as_used().clone()
        if self.plan[name].masked:
            self.native.mask_of(name).apply(export(values))
        if self.plan[name].quantized:
            kept, values = export(values), torch.empty_like(values)
            _native.fake_quantize(self.native, name, False, True, kept, export(values), None)
        return values
