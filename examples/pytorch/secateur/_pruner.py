"""The library's pruner, at work on an `nn.Module`."""

import contextlib
import json
import weakref
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, Self

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from . import _checkpoints, _native, _nni, _qat
from ._masks import Mask
from ._modules import Slot, describe, find_slots, parameters_of, unwrap, views
from ._native import Error, RoundReport
from ._quantized import Quantized, QuantParams, params_from
from ._recipes import Recipe, normal_form, to_json

_ATTACHED = "_secateur_pruners"
_live: "weakref.WeakSet[Pruner]" = weakref.WeakSet()


def recipe_for(
    model: nn.Module,
    recipe: Recipe | _nni.ConfigList,
    by: str | None = None,
    schedule: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The recipe in full. Buffers are not weights, so a last rule excludes those that look it."""
    if isinstance(recipe, Sequence) and not isinstance(recipe, str):
        recipe = _nni.recipe_from(model, recipe)
    full = normal_form(recipe)
    for rule in full["rules"]:
        if by is not None and "by" in rule:
            rule["by"] = by
    if schedule is not None:
        full["schedule"] = schedule
    slots = find_slots(model).items()
    buffers = [name for name, slot in slots if not slot.is_parameter and slot.get().ndim > 1]
    if buffers and {"names": buffers, "exclude": True} != full["rules"][-1]:
        full["rules"].append({"names": buffers, "exclude": True})
    return normal_form(full)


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
    ) -> None:
        """Prunes nothing yet, but starts any quantization-aware training.

        `recipe` is a recipe's JSON as a dictionary, the path of one, or NNI's `config_list`. `by`
        and `schedule` replace its criteria and its schedule.
        """
        model = unwrap(model)
        text = to_json(recipe_for(model, recipe, by, schedule))
        self._attach(model, _native.Pruner.make(describe(find_slots(model)), text))

    def _attach(self, model: nn.Module, native: _native.Pruner) -> None:
        plan, slots = native.plan(), find_slots(model)
        weights = [(name, owner) for name, owner, _, _, scaled, *_ in plan if scaled]
        inputs = [name for name, *_, stream, _ in plan if stream]
        self._quantized = {name for name, _ in weights}
        for other in Pruner.of(model):
            if both := sorted(self._quantized & other._quantized):
                raise Error(f'secateur: another pruner quantizes "{both[0]}"; remove that first')
        self.model = model
        self._masked = {name: slots[name] for name, _, _, masked, *_ in plan if masked}
        quantized = {name: slots[name] for name in (*self._quantized, *inputs)}
        self._worked_on = self._masked | quantized
        self._by_gradient = any(entry[-1] for entry in plan)
        self._core = _qat.Quantizer(native, quantized)
        self._hooks = _qat.install(model, self._core, weights, inputs)
        model.__dict__[_ATTACHED] = (*Pruner.of(model), self)
        self._start()

    def _start(self) -> None:
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        _live.add(self)

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in self.__dict__.items() if key != "_optimizers"}
        return state | {"_is_live": self in _live}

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
        for hook in self._hooks:
            hook.remove()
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

    def _views(self, gradients: bool = True) -> _native.Model:
        return views(self._worked_on, self._optimizers, gradients)

    def _follow(self) -> None:
        """Any call brings the state to the weights, and this one has nothing else to do."""
        self._engine.apply_to_gradients(views(self._worked_on))

    @staticmethod
    def _written(slots: Mapping[str, Slot]) -> None:
        torch.autograd.graph.increment_version([slot.get() for slot in slots.values()])
        torch.clear_autocast_cache()

    def step(self) -> RoundReport | None:
        """Counts a step of the schedule, prunes if a round falls on it, and applies the masks."""
        report = self._engine.step(self._views())
        self._written(self._masked)
        return report

    def next_round(self) -> RoundReport:
        """Skips to the schedule's next round, and prunes. With no schedule that is the only one."""
        report = self._engine.next_round(self._views())
        self._written(self._masked)
        return report

    def tighten(self, fraction: float = 1) -> RoundReport:
        """Prunes to this fraction of every target, for a schedule of your own."""
        report = self._engine.tighten(self._views(), fraction)
        self.apply()
        return report

    def apply(self) -> None:
        """Masks weights, gradients and optimizer state. Optimizer steps do this by themselves."""
        self._engine.apply(self._views())
        self._written(self._masked)

    def apply_to_gradients(self) -> None:
        """For before gradients are clipped. Optimizer steps do this by themselves."""
        self._engine.apply_to_gradients(views(self._worked_on, (), True))

    def accumulate(self) -> None:
        """Adds the gradients as they stand to the next round's Taylor scores."""
        if self._by_gradient:
            self._engine.accumulate(views(self._worked_on, (), True))

    def _is_trained_by(self, optimizer: Optimizer) -> bool:
        trained = set(parameters_of(optimizer))
        slots = self._worked_on.values()
        return any(slot.module._parameters.get(slot.attribute) in trained for slot in slots)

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
        self._engine.set_rewind_point(views(find_slots(self.model), self._optimizers), on_host)

    def rewind(self, optimizer: Optimizer | None = None, *, seed: int | None = None) -> None:
        """Restores that copy under today's masks. Optimizer state that is newer is dropped.

        With a seed it is the lottery's control: the weights that have a budget are drawn at random
        from their saved values.
        """
        self._note(optimizer)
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
        """By the names of their parameters."""
        self._follow()
        return {name: Mask(self._engine.mask_of(name)) for name in self._masked}

    def export_masks(self, form: Literal["nni", "torch"] = "nni") -> dict[str, Any]:
        """Tensors of 0 and 1 like their parameters: `{module: {"weight": ..., "bias": ...}}` for
        NNI, or `{"module.weight_mask": ...}` as in a `state_dict` under `torch.nn.utils.prune`."""
        if form not in ("nni", "torch"):
            raise Error(f"secateur: the form is {form!r}, not 'nni' or 'torch'")
        result: dict[str, Any] = {}
        for name, mask in self.masks().items():
            tensor = mask.to_array(torch.empty_like(self._masked[name].get()))
            module, _, attribute = name.rpartition(".")
            if form == "torch":
                result[f"{name}_mask"] = tensor
            else:
                result.setdefault(module, {"bias": None})[attribute] = tensor
        return result

    def import_masks(self, masks: Mapping[str, Any]) -> None:
        """Replaces masks with those of either exported form, and applies them. Axes of length 1
        are broadcast. A mask that prunes anything needs a parameter that the recipe masks."""
        slots, chosen = find_slots(self.model), {}
        for name, flags in _nni.flatten_masks(masks).items():
            if name not in slots:
                if f"{name}_mask" in slots:  # a buffer of the model's own
                    continue
                raise Error(f'secateur: there is a mask for "{name}", which the model lacks')
            shape = slots[name].get().shape
            if flags.ndim != len(shape) or any(
                extent not in (1, own) for extent, own in zip(flags.shape, shape, strict=True)
            ):
                raise Error(
                    f"secateur: the mask has shape {list(flags.shape)} "
                    f'but "{name}" has shape {list(shape)}'
                )
            if name in self._masked:
                chosen[name] = Mask(flags.expand(shape))
            elif not flags.all():
                raise Error(
                    f'secateur: the recipe gives "{name}" no mask; select it, with sparsity 0'
                )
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
        """Within it, ranges move in evaluation mode too."""
        before, self._core.calibrating = self._core.calibrating, True
        try:
            yield
        finally:
            self._core.calibrating = before

    def activation_params(self) -> dict[str, QuantParams]:
        """Those of each layer that has observed any input, by the name of its weight."""
        streams = [name for name, *_, stream, _ in self._engine.plan() if stream]
        found = {name: self._engine.params_of(name, True) for name in streams}
        return {name: params_from(one) for name, one in found.items() if one is not None}

    def convert(self) -> dict[str, Quantized]:
        """The codes of the weights that evaluation sees. Training can go on unchanged."""
        packed = self._engine.convert(self._views(gradients=False))
        return {name: Quantized(one) for name, one in packed.items()}

    # Saving

    def state_dict(self) -> dict[str, torch.Tensor]:
        """All of the pruner's state, as the bytes of a checkpoint with no model."""
        data = bytearray(_native.to_bytes(self._engine))
        return {"checkpoint": torch.frombuffer(data, dtype=torch.uint8)}

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        """Continues from the state of a pruner with the same recipe and a model of the same shapes.
        It does not change the weights."""
        native = _native.Checkpoint.from_bytes(
            state["checkpoint"].cpu().numpy().tobytes()
        ).load_pruner()
        if json.loads(native.recipe())["rules"] != self.recipe["rules"]:
            raise Error("secateur: the saved pruner has other rules than this one")
        own, saved = ({entry[0]: entry for entry in one.plan()} for one in (self._engine, native))
        if odd := [name for name in own | saved if own.get(name) != saved.get(name)]:
            raise Error(f'secateur: the saved pruner\'s model differs from this one in "{odd[0]}"')
        self._core.native = native

    def save(self, path: str | PathLike[str], optimizer: Optimizer | None = None) -> None:
        """Writes one safetensors file, atomically: the pruner, the model, the optimizer and
        PyTorch's random state."""
        _checkpoints.save(path, self._engine, find_slots(self.model), optimizer)

    @classmethod
    def load(
        cls,
        path: str | PathLike[str],
        model: nn.Module,
        optimizer: Optimizer | None = None,
        *,
        placement: _checkpoints.Placement = None,
    ) -> Self:
        """Restores what `save` wrote, and returns its pruner, which replaces those of the model.

        The model moves to where it was saved from, or by `placement`: "auto", a device, or a map
        from saved devices to new ones. If the file is refused, nothing changes.
        """
        model = unwrap(model)
        saved = _checkpoints.Saved(path, find_slots(model), optimizer, placement)
        saved.restore()
        for old in Pruner.of(model):
            old.remove()
        made = cls.__new__(cls)
        made._attach(model, saved.pruner)
        made._note(optimizer)
        made._follow()
        return made


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    for pruner in list(_live):
        if pruner._is_trained_by(optimizer):
            pruner._note(optimizer)
            if pruner._masked:
                pruner.apply_to_gradients()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    for pruner in list(_live):
        if pruner._masked and optimizer in pruner._optimizers:
            pruner._engine.apply(views(pruner._worked_on, [optimizer]))


register_optimizer_step_pre_hook(_before_step)
register_optimizer_step_post_hook(_after_step)
