"""Keeps a pruner's masks on its tensors, wherever they go and whoever writes them."""

import contextlib
import functools
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import _disable_current_modes

from . import _adapters, _flat, _loss_scale, _native, _ranks, _watching
from ._adapters import Adapted
from ._arrays import export
from ._computed import Computed, Normed
from ._core import Core
from ._forwards import forwards_of, is_lent
from ._masks import Mask
from ._modules import descend, find_slots
from ._native import Error
from ._optimizers import elementwise_state
from ._tracking import Tracked
from ._views import FLOATS, gradients_of, is_plain, not_plain, views
from ._watching import Watch


def _check_shards(module: nn.Module, args: object) -> None:
    """FSDP gathers a weight without asking its module for it."""
    _watching.check_all()


class Holder:
    """`tracked` has the tensors that are masked or quantized; `masked` names the first kind."""

    def __init__(
        self, root: nn.Module, core: Core, tracked: Mapping[str, Tracked], masked: Iterable[str]
    ) -> None:
        self.root, self.core, self.tracked = root, core, tracked
        self.masked = {name: tracked[name] for name in masked}
        self.is_watching = True
        #: False while the masks are known to keep everything.
        self.has_pruned = True
        self._watches: dict[str, list[Watch]] = {}
        self._places: dict[str, object] = {}
        self._computed: dict[str, Computed] = {}
        self.flat = _flat.FlatMasks(self.masked, lambda name: Mask(core.native.mask_of(name)))
        self._before_gathering: Any = None

    # Finding the tensors

    def _watch(self, name: str) -> None:
        tracked = self.tracked[name]
        slot, computed = tracked.slot(), tracked.computed()
        if computed is not None and not computed.keeps_zeros and name in self.masked:
            raise Error(
                f'secateur: a parametrization now computes "{name}", and would not keep its zeros; '
                "remove that or the pruner"
            )
        self._computed.pop(name, None)
        slots = [slot]
        if computed is not None:
            self._computed[name] = computed
            slots += [computed.normed.gain] if computed.normed else []
        for watch in self._watches.pop(name, ()):
            watch.close()
        if self.is_watching:
            written = functools.partial(self._written, name)
            self._watches[name] = [Watch(one.module, one.attribute, written) for one in slots]
            self._probe([name])

    def follow(self, is_strict: bool = True) -> dict[str, Tensor]:
        """Finds the tensors, and watches those that are new. Unless it is strict, it passes over
        what is wrong, so that this model never stops the training of another."""
        tensors = {}
        for name, tracked in self.tracked.items():
            try:
                tensor = tracked.get()
                place = id(tensor), tracked.place, tracked.is_direct
                if self._places.get(name) != place:
                    if not is_plain(tensor):
                        if name in self.masked or name in self.core.quantized:
                            raise not_plain(name, tensor)
                        continue
                    self._watch(name)
                    self.adapt([name] if self.is_watching else [])
                    self._places[name] = place
                tensors[name] = tensor
            except Error:
                if is_strict:
                    raise
        return tensors

    def follow_if_built(self) -> None:
        """For a copy. If that began at one of its layers, which is then still empty, the watches
        wait for the next call."""
        with contextlib.suppress(AttributeError):
            self.follow(is_strict=False)
            self.check()

    def current(self, collective: bool = False) -> dict[str, Tensor]:
        """The tensors, after the native pruner is cut as they are by now."""
        _flat.require_whole(self.root)
        _ranks.reshard(self.root)
        tensors = self.follow()
        found = {name: _ranks.shard_of(name, one) for name, one in tensors.items()}
        if (shards := {name: one for name, one in found.items() if one}) != self.core.shards:
            self.core.distribute(self._parts(), shards)
            self._probe(self.masked)
        if shards and self._before_gathering is None:
            self._check_before_gathering()
        if collective:
            self.core.meet()
        return tensors

    def _check_before_gathering(self) -> None:
        """It goes ahead of FSDP's own hook, which may be newer than the last of these."""
        if self._before_gathering is not None:
            self._before_gathering.remove()
        if self.is_watching:
            hook = self.root.register_forward_pre_hook(_check_shards, prepend=True)
            self._before_gathering = hook

    def _parts(self) -> _native.Model:
        slots = find_slots(self.root) | {name: one.slot() for name, one in self.tracked.items()}
        return views({name: one.get() for name, one in slots.items() if is_plain(one.get())})

    def close(self) -> None:
        self.is_watching = False
        for watch in self._all_watches():
            watch.close()
        self._watches.clear()
        if self._before_gathering is not None:
            self._before_gathering.remove()

    # Writes by others

    def _all_watches(self) -> Iterator[Watch]:
        return (watch for some in self._watches.values() for watch in some)

    def _probe(self, names: Iterable[str]) -> None:
        for name in names:
            if self.has_pruned and name in self.masked and name in self._watches:
                self._watches[name][0].probe(self.core.native.first_pruned(name))

    def check(self) -> None:
        """Masks whatever has been written."""
        for watch in self._all_watches():
            watch.check(watch.table.get(watch.key))

    def settle(self) -> None:
        """For when all the tensors have just been masked."""
        for watch in self._all_watches():
            watch.settle()
            watch.displaced = None

    def _written(self, name: str) -> None:
        watches = self._watches[name]
        tensor = watches[0].table.get(watches[0].key)
        if not is_plain(tensor) or tensor.dtype not in FLOATS:
            return
        if (original := self.core.note_write(name, tensor)) is not None:
            self.take_masks_of(original)
        elif (
            self.has_pruned
            and name in self.masked
            and _ranks.local(tensor).untyped_storage().nbytes() > 0
        ):
            with _disable_current_modes():  # an exporter may be tracing
                self._mask_one(name, tensor)
            for watch in watches:
                watch.settle()

    def _mask_one(self, name: str, tensor: Tensor) -> None:
        mask = self._mask(name)
        if _ranks.is_sharded(tensor) and name not in self.core.shards:  # it was sharded since
            self._check_before_gathering()
            if mask.shape == tensor.shape:
                mask = Mask(_ranks.slice_like(torch.from_numpy(mask.numpy()), tensor))
        if mask.shape == _ranks.local(tensor).shape:  # any other is an error at the next step
            with self.rescaling([name]):
                mask._bits.apply(export(_ranks.local(tensor)))
            torch.clear_autocast_cache()

    def take_masks_of(self, original: Core) -> None:
        self.core.take_state_of(original)
        self.masks_changed()
        self.core.generation = original.generation
        self.apply((), gradients=False)

    def after_loading(self) -> None:
        """The masks that go with these weights may come next, so what the present ones take is
        kept on the host until the weight is first used."""
        self.follow(is_strict=False)
        for watches in self._watches.values():
            is_there = all(is_plain(one.table.get(one.key)) for one in watches)
            if not is_there or not any(one.is_written() for one in watches):
                continue
            before = [one.values().clone() for one in watches]
            for one in watches:
                one.check(one.table.get(one.key))
            is_same = all(map(torch.equal, before, (one.values() for one in watches)))
            for one, values in zip(watches, before, strict=True):
                one.displaced = None if is_same else values.cpu()
        self.flat.apply(None)
        self.core.catch_up()

    def undo_masking(self) -> None:
        """For before other masks take over."""
        for watches in self._watches.values():
            for watch in watches if all(one.displaced is not None for one in watches) else ():
                own, old = watch.values(), cast(Tensor, watch.displaced)
                own.copy_(old if len(watches) > 1 else torch.where(own == 0, old.to(own), own))
                watch.displaced = None

    # Computed weights

    def normed(self) -> dict[str, Normed]:
        found = self._computed.items()
        return {name: one.normed for name, one in found if one.normed and name in self.masked}

    @contextlib.contextmanager
    def rescaling(self, names: Iterable[str], old: Mapping[str, Tensor] = {}) -> Iterator[None]:
        """For a block that masks these tensors. `old` has the lengths that it will restore."""
        computed = {
            name: self._computed[name]
            for name in (names if self._computed else ())
            if name in self._computed and name in self.masked
        }
        normed = {name: one.normed for name, one in computed.items() if one.normed}
        lengths = {
            name: old[name] if name in old else one.lengths() for name, one in normed.items()
        }
        yield
        for name, one in normed.items():
            one.rescale(lengths[name])
        for name, ((_, path, attribute), *_) in computed.items():
            # The older forms keep the latest result in the layer.
            layer = descend(self.root, path)
            if layer is not None and attribute in layer.__dict__ and not is_lent(layer, attribute):
                stale = layer.__dict__[attribute].detach().clone()
                fresh = normed[name].weight() if name in normed else self._mask(name).apply(stale)
                layer.__dict__[attribute] = fresh

    def _mask(self, name: str) -> Mask:
        return Mask(self.core.native.mask_of(name))

    @property
    def has_computed(self) -> bool:
        return bool(self._computed)

    def effective(self, quantized: Container[str] = ()) -> dict[str, Tensor]:
        """The weights that the layers use, where those are not the stored ones. Only a quantizer
        needs those that are the stored ones but for a factor."""
        with torch.no_grad():
            found = {name: one.weight() for name, one in self.normed().items()}
            for name, one in self._computed.items():
                if name in quantized and name not in found:
                    found[name] = one.normed.weight() if one.normed else self._as_used(name)
            for name, adapted in self.adapted().items():
                if adapters := adapted.unmerged():
                    found[name] = adapted.weight({one: adapted.change_by(one) for one in adapters})
        return found

    def _as_used(self, name: str) -> Tensor:
        return cast(Tensor, getattr(self.tracked[name].layer, self.tracked[name].attribute))

    def require_assignable(self, names: Iterable[str]) -> None:
        self.current()
        adapted = self.adapted()
        for name in names:
            if name in adapted and adapted[name].unmerged():
                raise Error(f'secateur: "{name}" has an adapter; merge that first')
            if name in self._computed and self._computed[name].normed is None:
                raise Error(
                    f'secateur: "{name}" is only the source of a weight; make that plain first'
                )

    def assign(self, name: str, values: Tensor) -> None:
        """Makes these the weight that the layer uses."""
        computed = self._computed.get(name)
        if computed is not None and computed.normed is not None:
            computed.normed.assign(_ranks.slice_like(values, self.tracked[name].get()))
        else:
            _ranks.assign(self.tracked[name].get(), values)
        torch.autograd.graph.increment_version(self.tracked[name].get())

    def gradients(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor | None]:
        """Those of the effective weights."""
        normed = self.normed().items()
        return gradients_of(tensors) | {name: one.gradient() for name, one in normed}

    # Adapters

    def _wrappers_of(self, tracked: Tracked) -> Iterator[nn.Module]:
        path = tracked.place.path
        while path[-1:] == ("base_layer",):
            path = path[:-1]
            wrapper = descend(self.root, path)
            if wrapper is not None and _adapters.method_of(wrapper) is not None:
                yield wrapper

    def adapted(self) -> dict[str, Adapted]:
        return {
            name: one
            for name, tracked in self.tracked.items()
            for wrapper in self._wrappers_of(tracked)
            for one in forwards_of(wrapper, Adapted)
            if one.attribute == tracked.attribute
        }

    def _needs_adapting(self, name: str, wrapper: nn.Module) -> bool:
        tracked, is_quantized = self.tracked[name], name in self.core.quantized
        if tracked.attribute not in (getattr(wrapper, "parameter_name", tracked.attribute), "bias"):
            return False
        is_computed = tracked.computed() is not None
        return (is_quantized or name in self.masked) and _adapters.require_fitting(
            wrapper, name, is_quantized, is_computed
        )

    def require_fitting_adapters(self) -> None:
        for name, tracked in self.tracked.items():
            for wrapper in self._wrappers_of(tracked):
                self._needs_adapting(name, wrapper)

    def adapt(self, names: Iterable[str], new_wrapper: nn.Module | None = None) -> None:
        """Gives the adapters of these tensors their masks."""
        for name in names:
            tracked = self.tracked[name]
            for wrapper in self._wrappers_of(tracked) if new_wrapper is None else [new_wrapper]:
                if self._needs_adapting(name, wrapper):
                    (own,) = forwards_of(wrapper, Adapted) or [Adapted(wrapper, name).install()]
                    if name in self.masked:
                        own.keeps[tracked.attribute] = self._whole_flags(name)

    def meet_adapter(self, wrapper: Any) -> None:  # noqa: ANN401
        """It is about to take the place of the layer that it wraps."""
        base = wrapper.get_base_layer()
        self.adapt([name for name, one in self.tracked.items() if one.is_of(base)], wrapper)

    def _whole_flags(self, name: str) -> Tensor:
        tensor = self.tracked[name].get()
        if name in self.core.shards:
            flags = torch.empty_like(tensor, dtype=torch.bool)
            self._mask(name).to_array(_ranks.local(flags))
            return _ranks.whole(flags)
        with torch.inference_mode(False):
            return torch.from_numpy(self._mask(name).numpy())

    # Applying the masks

    def masks_changed(self) -> None:
        self.core.generation, self.has_pruned = object(), True
        self.flat.forget()
        self._probe(self.masked)
        self.adapt(self.masked)

    def apply(self, optimizers: Iterable[Optimizer], gradients: bool) -> dict[str, Tensor]:
        tensors = self.current()
        states = elementwise_state(optimizers, tensors)
        with self.rescaling(self.masked):
            self.core.native.apply(
                views(tensors, gradients_of(tensors) if gradients else None, states)
            )
        self.settle()
        return tensors

    def keep_gradients(self) -> None:
        if self.core.native.needs_gradients():
            tensors = self.current()
            if not _loss_scale.has_overflowed(gradients_of(tensors)):
                self.core.native.keep_gradients(views(tensors, self.gradients(tensors)))

    def apply_to_gradients(self) -> None:
        if not self.flat.apply_to_gradients():
            self.keep_gradients()
            tensors = self.current()
            self.core.native.apply_to_gradients(views(tensors, gradients_of(tensors)))
