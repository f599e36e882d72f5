"""The library's pruner, at work on an `nn.Module`."""

import contextlib
import json
import warnings
import weakref
from collections.abc import Iterator, Mapping
from os import PathLike
from typing import Any, Literal, Self

import torch
from torch import nn
from torch.optim import Optimizer

from . import _checkpoints, _live, _mask_forms, _native, _nni, _qat, _ranks, _wanda
from ._arrays import export
from ._core import Core
from ._masks import Mask
from ._model_recipes import recipe_for
from ._modules import Slot, describe, find_slots, parameters_of, unwrap, views
from ._native import Error
from ._quantized import Quantized, QuantParams, convert_all, params_from
from ._recipes import Recipe, to_json
from ._reports import RoundReport, plan_of

_ATTACHED = "_secateur_pruners"


class Pruner:
    """Carries out a recipe on a model, which keeps its parameter objects and `state_dict` keys.

    The pruner lives on the model until `remove`, and is copied and pickled with it. It keeps pruned
    weights and their optimizer state at zero through every step of any optimizer, and its state
    follows the weights from device to device.
    """

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe | _nni.ConfigList,
        *,
        by: str | None = None,
        schedule: Mapping[str, Any] | None = None,
        distributed: bool = True,
    ) -> None:
        """Prunes nothing yet, but starts any quantization-aware training.

        `recipe` is a recipe's JSON as a dictionary, the path of one, or NNI's `config_list`. `by`
        and `schedule` replace its criteria and its schedule.

        Whenever torch.distributed has several ranks, they prune together, and each must make the
        same calls; `distributed=False` leaves this pruner alone.
        """
        model = unwrap(model)
        world = _ranks.world() if distributed else None
        with _ranks.together(world is not None):
            _ranks.reshard(model)
            text = to_json(recipe_for(model, recipe, by, schedule))
            tensors = describe(find_slots(model))
        native = _native.Pruner.make(tensors, text, None if world is None else _ranks.Group())
        self._attach(model, native, distributed)
        self._core.world, self._core.shards = world, self._shards()

    def _attach(
        self, model: nn.Module, native: _native.Pruner, distributed: bool, replace: bool = False
    ) -> None:
        plan, slots = plan_of(native), find_slots(model)
        weights = [(slots[one.name], one.owner) for one in plan if one.quantized]
        inputs = [slots[one.name] for one in plan if one.quantizes_inputs]
        quantized = {slot.name: slot for slot in (*(slot for slot, _ in weights), *inputs)}
        self.model = model
        self._masked = {one.name: slots[one.name] for one in plan if one.masked}
        self._worked_on = self._masked | quantized
        self._by_gradient = [one.name for one in plan if one.by_gradient and one.masked]
        self._core = Core(native, quantized, distributed)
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
        self._hooks = _qat.Hooks(self._core, weights, inputs)
        model.__dict__[_ATTACHED] = (*Pruner.of(model), self)
        self._start()

    def _overlap(self, other: "Pruner") -> tuple[list[str], list[str]]:
        """The names of the tensors that both mask, and of those that both quantize."""

        def common(own: Mapping[str, Slot], theirs: Mapping[str, Slot]) -> list[str]:
            taken = {slot.find() for slot in theirs.values()}
            return [name for name, slot in own.items() if slot.get() in taken]

        return common(self._masked, other._masked), common(self._core.slots, other._core.slots)

    def _start(self) -> None:
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        _live.add(self)

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in self.__dict__.items() if key != "_optimizers"}
        return state | {"_is_live": self in _live.pruners()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_live = state.pop("_is_live")
        self.__dict__ |= state
        self._start()
        if not is_live:
            _live.discard(self)

    @staticmethod
    def of(model: nn.Module) -> tuple["Pruner", ...]:
        """The pruners that live on a model, such as a copy or one that was unpickled."""
        return tuple(unwrap(model).__dict__.get(_ATTACHED, ()))

    def remove(self) -> None:
        """Leaves a plain model, whose weights keep their zeros until they are trained."""
        self._hooks.remove()
        _live.discard(self)
        others = tuple(one for one in Pruner.of(self.model) if one is not self)
        self.model.__dict__.pop(_ATTACHED, None)
        if others:
            self.model.__dict__[_ATTACHED] = others

    @property
    def _engine(self) -> _native.Pruner:
        return self._core.native

    @property
    def recipe(self) -> dict[str, Any]:
        return dict(json.loads(self._engine.recipe()))

    @property
    def steps(self) -> int:
        return self._engine.steps()

    @property
    def is_finished(self) -> bool:
        """Whether the schedule's last round has been."""
        return self._engine.is_finished()

    @property
    def device(self) -> torch.device:
        """Where the state is: where the weights were at the latest call."""
        return torch.device(self._engine.device())

    @property
    def has_rewind_point(self) -> bool:
        return self._engine.rewind_state() is not None

    # Pruning

    def _shards(self) -> dict[str, _ranks.Shard]:
        found = {name: _ranks.shard_of(name, slot.get()) for name, slot in self._worked_on.items()}
        return {name: shard for name, shard in found.items() if shard is not None}

    def _current(self, collective: bool = False) -> _native.Pruner:
        """The native pruner, cut as the parameters are by now."""
        _ranks.reshard(self.model)
        if (shards := self._shards()) != self._core.shards:
            self._core.distribute(describe(find_slots(self.model)), shards)
        elif collective:
            self._core.join_ranks()
        return self._engine

    def _views(self) -> _native.Model:
        return views(self._worked_on, self._optimizers, True)

    def _follow(self) -> None:
        """Any call brings the state to the weights, and this one has nothing else to do."""
        self._current().apply_to_gradients(views(self._worked_on))

    def is_same_on_all_ranks(self) -> bool:
        """Whether the ranks are at one step, with the same masks and scales. One small exchange."""
        return self._current(True).is_same_on_all_ranks()

    @staticmethod
    def _written(slots: Mapping[str, Slot]) -> None:
        torch.autograd.graph.increment_version([slot.get() for slot in slots.values()])
        torch.clear_autocast_cache()

    def step(self) -> RoundReport | None:
        """Counts a step of the schedule, prunes if a round falls on it, and applies the masks."""
        report = self._current(True).step(self._views())
        self._written(self._masked)
        return report

    def next_round(self) -> RoundReport:
        """Skips to the schedule's next round, and prunes. With no schedule that is the only one."""
        report = self._current(True).next_round(self._views())
        self._written(self._masked)
        return report

    def tighten(self, fraction: float = 1) -> RoundReport:
        """Prunes to this fraction of every target, for a schedule of your own."""
        report = self._current(True).tighten(self._views(), fraction)
        self.apply()
        return report

    def apply(self) -> None:
        """Masks weights, gradients and optimizer state. Optimizer steps do this by themselves."""
        self._current().apply(self._views())
        self._written(self._masked)

    def apply_to_gradients(self) -> None:
        """For before gradients are clipped. Optimizer steps do this by themselves."""
        self._current().apply_to_gradients(views(self._worked_on, (), True))

    def accumulate(self) -> None:
        """Adds the gradients as they stand to the next round's Taylor scores."""
        if self._by_gradient:
            self._current(True).accumulate(views(self._worked_on, (), True))

    def _is_trained_by(self, optimizer: Optimizer) -> bool:
        trained = set(parameters_of(optimizer))
        slots = self._worked_on.values()
        return any(slot.find() in trained for slot in slots)

    def _note(self, optimizer: Optimizer | None) -> None:
        if optimizer is not None:
            self._optimizers.pop(optimizer, None)
            self._optimizers[optimizer] = None

    # Lottery tickets

    def set_rewind_point(
        self, optimizer: Optimizer | None = None, *, on_host: bool = False
    ) -> None:
        """Copies the parameters, buffers, optimizer state and QAT state as they are now.

        An optimizer need not be given if it has stepped since the pruner was made.
        """
        self._note(optimizer)
        engine = self._current(True)
        if self._core.world is not None:  # as wrapping the model would, perhaps only later
            for parameter in self.model.parameters():
                if not _ranks.is_sharded(parameter):
                    _ranks.take_first(parameter)
        engine.set_rewind_point(views(find_slots(self.model), self._optimizers), on_host)

    def rewind(self, optimizer: Optimizer | None = None, *, seed: int | None = None) -> None:
        """Restores that copy under today's masks. Optimizer state that is newer is dropped.

        With a seed it is the lottery's control: the weights that have a budget are drawn at random
        from their saved values.
        """
        self._note(optimizer)
        self._current()
        slots = find_slots(self.model)
        model = views(slots, self._optimizers)
        if seed is None:
            self._engine.rewind(model)
        else:
            self._engine.reinitialize(model, seed)
        had_state = set(self._engine.rewind_state() or ())
        for name in slots.keys() - had_state:
            for one in self._optimizers:
                one.state.pop(slots[name].get(), None)
        self._written(slots)

    # Masks

    def masks(self) -> dict[str, Mask]:
        """By the names of their parameters. That of a DTensor is for this rank's slice."""
        self._follow()
        return {name: Mask(self._engine.mask_of(name)) for name in self._masked}

    def export_masks(self, form: Literal["nni", "torch"] = "nni") -> dict[str, Any]:
        """Tensors of 0 and 1 like their parameters: `{module: {"weight": ..., "bias": ...}}` for
        NNI, or `{"module.weight_mask": ...}` as in a `state_dict` under `torch.nn.utils.prune`."""
        return _mask_forms.exported(self.masks(), self._masked, form)

    def import_masks(self, masks: Mapping[str, Any]) -> None:
        """Replaces masks with those of either exported form, and applies them. Axes of length 1
        are broadcast. A mask that prunes anything needs a parameter that the recipe masks."""
        self._current()
        chosen = _mask_forms.imported(masks, find_slots(self.model), self._masked)
        for name, mask in chosen.items():
            self._engine.set_mask(name, mask._bits)
        self.apply()

    # Quantization-aware training

    def set_observing(self, on: bool) -> None:
        """Whether ranges move in training mode. They never do in evaluation mode."""
        self._engine.set_observing(on)

    def set_quantizing(self, on: bool) -> None:
        self._engine.set_quantizing(on)

    @contextlib.contextmanager
    def calibrating(self) -> Iterator[None]:
        """Within it, ranges move in evaluation mode too, and the layers that Wanda ranks add their
        inputs to the norms of the next round."""
        names = [one.name for one in plan_of(self._engine) if one.by_inputs and one.masked]
        slots = [] if self._core.calibrating else [self._masked[name] for name in names]
        if slots:
            self._current(True)
        before, self._core.calibrating = self._core.calibrating, True
        try:
            with _wanda.watching(self._core, slots):
                yield
        finally:
            self._core.calibrating = before

    def activation_params(self) -> dict[str, QuantParams]:
        """Those of each layer that has observed any input, by the name of its weight."""
        streams = [one.name for one in plan_of(self._engine) if one.quantizes_inputs]
        found = {name: _native.activation_params(self._engine, name) for name in streams}
        return {name: params_from(one) for name, one in found.items() if one is not None}

    def convert(self) -> dict[str, Quantized]:
        """The codes of the weights that evaluation sees. Training can go on unchanged."""
        engine, model = self._current(), _native.Model()
        for name, slot in self._worked_on.items():
            weight = (
                _ranks.whole(slot.get()) if name in self._core.slots else _ranks.local(slot.get())
            )
            model.add(name, export(weight))
        return convert_all(engine, model)

    def round_weights(self) -> None:
        """Writes the values of those codes into the parameters. After `remove`, the plain model
        then has the quantized weights, and can be exported."""
        for name, packed in self.convert().items():
            weight = self._core.slots[name].get()
            _ranks.assign(weight, packed.dequantize(_ranks.local(weight).new_empty(packed.shape)))

    # Saving

    def state_dict(self) -> dict[str, torch.Tensor]:
        """All of the pruner's state, as the bytes of a checkpoint with no model.

        With shards it is collective, and only rank 0's has anything in it.
        """
        whole = self._engine.gathered() if self._core.shards else self._engine
        data = bytearray(b"\0" if whole is None else _native.to_bytes(whole))
        return {"checkpoint": torch.frombuffer(data, dtype=torch.uint8)}

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        """Continues from the state of a pruner with the same recipe and a model of the same shapes.
        It does not change the weights. With shards it is collective, and takes rank 0's state."""
        data = state["checkpoint"].cpu().numpy().tobytes()
        if self._core.shards:
            data = _ranks.bytes_of_first(data)
        native = _native.Checkpoint.from_bytes(data).load_pruner()
        if json.loads(native.recipe()) != self.recipe:
            raise Error("secateur: the saved pruner has another recipe or schedule than this one")
        own, saved = (
            {entry.name: entry for entry in plan_of(one)} for one in (self._engine, native)
        )
        if odd := [name for name in own | saved if own.get(name) != saved.get(name)]:
            raise Error(f'secateur: the saved pruner\'s model differs from this one in "{odd[0]}"')
        self._core.replace(native)

    def save(self, path: str | PathLike[str], optimizer: Optimizer | None = None) -> None:
        """Writes one safetensors file, atomically: the pruner, the model, the optimizer and
        PyTorch's random state. Among ranks it is collective, and rank 0 writes it whole."""
        _checkpoints.save(path, self._current(True), find_slots(self.model), optimizer)

    @classmethod
    def load(
        cls,
        path: str | PathLike[str],
        model: nn.Module,
        optimizer: Optimizer | None = None,
        *,
        placement: _checkpoints.Placement = None,
        distributed: bool = True,
    ) -> Self:
        """Restores what `save` wrote, and returns its pruner, which replaces any that it overlaps.

        The model moves to where it was saved from, or by `placement`: "auto", a device, or a map
        from saved devices to new ones. Among ranks it stays where it is by default, and each keeps
        its own random state. If the file is refused, nothing changes.
        """
        model = unwrap(model)
        among_ranks = distributed and _ranks.world() is not None
        with _ranks.together(among_ranks):
            _ranks.reshard(model)
            saved = _checkpoints.Saved(path, find_slots(model), optimizer, placement, among_ranks)
        saved.restore(model)
        made = cls.__new__(cls)
        made._attach(model, saved.pruner, distributed, replace=True)
        made._note(optimizer)
        made._follow()
        return made
