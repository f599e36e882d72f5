"""A pruner's tensors, wherever in the model they have gone since it was made."""

from typing import Any

from torch import Tensor, nn

from ._computed import Computed, computed_at, computed_from
from ._modules import Slot, descend, lost, modules_of


class Tracked:
    """The tensor of one layer, under the name that the pruner knows it by.

    It follows the layer when that is wrapped or renamed, and the weight when it becomes computed or
    plain again. Only if the layer has left the model does one in its place take over.
    """

    def __init__(self, name: str, slot: Slot) -> None:
        computed = computed_from(slot)
        is_source = computed is not None and computed.source == slot and computed.keeps_zeros
        self.name = name
        #: Whether it was the layer's own parameter at the latest `find`.
        self.is_direct = True
        #: Where the layer has it.
        self.place = computed.weight if computed is not None and is_source else slot
        self._layer = slot.module if self.place is slot else descend(slot.root, self.place.path)

    @property
    def attribute(self) -> str:
        return self.place.attribute

    def is_of(self, layer: nn.Module) -> bool:
        """Also if the layer only shares the tensor."""
        own = None if self._layer is None else self._layer._parameters.get(self.attribute)
        return layer is self._layer or (
            own is not None
            and type(layer) is type(self._layer)
            and layer._parameters.get(self.attribute) is own
        )

    def find_layer(self) -> nn.Module | None:
        root, path, _ = self.place
        there: nn.Module | None = root
        for key in path:  # this runs twice a step, so it first supposes that nothing is wrapped
            there = None if there is None else there._modules.get(key)
        if there is self._layer or (there := descend(root, path)) is self._layer:
            return there
        for depth in range(len(path), -1, -1):  # as a rule it has not gone far
            if (above := descend(root, path[:depth])) is not None:
                for found, module in modules_of(above, path[:depth]):
                    if module is self._layer:
                        return self._move(found)
        if there is not None and hasattr(there, self.attribute):
            return self._move(path)
        return None

    def _move(self, path: tuple[str, ...]) -> nn.Module | None:
        root = self.place.root
        # PEFT trains a copy of each of its modules_to_save, and keeps that one when it merges.
        if "original_module" in path:
            depth = path.index("original_module")
            wrapper: Any = descend(root, path[:depth])
            copies = wrapper._modules.get("modules_to_save", {})
            for key in [one for one in getattr(wrapper, "active_adapters", ()) if one in copies][
                :1
            ]:
                path = (*path[:depth], "modules_to_save", key, *path[depth + 1 :])
        self.place = self.place._replace(path=path)
        self._layer = descend(root, path)
        return self._layer

    @property
    def layer(self) -> nn.Module:
        if (found := self.find_layer()) is None:
            raise lost(self.name)
        return found

    def computed(self) -> Computed | None:
        layer = self.find_layer()
        return None if layer is None else computed_at(self.place, layer)

    def slot(self) -> Slot:
        """Where the values are stored."""
        computed = self.computed()
        return self.place if computed is None else computed.source

    def find(self) -> Tensor | None:
        if (layer := self.find_layer()) is None:
            return None
        found = layer._parameters.get(self.place.attribute)
        self.is_direct = found is not None
        return self.slot().find() if found is None else found

    def get(self) -> Tensor:
        if (found := self.find()) is None:
            raise lost(self.name)
        return found

    def as_used(self) -> Tensor:
        """The values that its layer uses, which may be computed from it."""
        computed = self.computed()
        if computed is not None and computed.normed is not None:
            return computed.normed.weight().detach()
        values: Tensor = getattr(self.layer, self.attribute)
        return values.detach()
