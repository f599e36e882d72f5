"""The library's pruner, at work on an `nn.Module`."""

import contextlib
import json
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, Self, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import (
    _calibration,
    _checkpoints,
    _extras,
    _flat,
    _live,
    _loss_scale,
    _mask_forms,
    _native,
    _nni,
    _ranks,
    _rewinding,
)
from ._attachment import Attachment
from ._core import Core
from ._masks import Mask
from ._model_recipes import is_same_recipe, recipe_for, require_workable
from ._modules import find_slots, unwrap
from ._native import Error
from ._optimizers import elementwise_state, parameters_of
from ._quantized import Quantized, QuantParams, convert_all, params_from
from ._recipes import Recipe, to_json
from ._reports import CompressionReport, RoundReport, plan_of
from ._rewinding import Scheduler
from ._roles import describe
from ._views import gradients_of, is_plain, views

ReportT = TypeVar("ReportT", bound=RoundReport | None)


class Pruner(Attachment):
    """Carries out a recipe on a model, which keeps its parameter objects and `state_dict` keys.

    The pruner lives on the model until `remove`, and is copied and pickled with it. It keeps pruned
    weights at zero whoever writes them, and follows them from device to device and into wrappers.
    """

    #: What `compress` did to each weight, if that made this pruner. Checkpoints do not have it.
    report: CompressionReport | None = None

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
        _flat.note(model.modules())
        model = unwrap(model)
        world = _ranks.world() if distributed else None
        with _ranks.together(world is not None):
            _flat.require_whole(model)
            _ranks.reshard(model)
            full, slots = recipe_for(model, recipe, by, schedule), find_slots(model)
            tensors, text = describe(slots), to_json(full)
            require_workable(slots, tensors, full, text)
        native = _native.Pruner.make(tensors, text, None if world is None else _ranks.Group())
        self._attach(model, Core(native, distributed), slots)
        found = {name: _ranks.shard_of(name, one.get()) for name, one in self._worked_on.items()}
        self._core.world = world
        self._core.shards = {name: shard for name, shard in found.items() if shard is not None}
        self._holder.has_pruned = False
        self._start()

    @staticmethod
    def of(model: nn.Module) -> tuple["Pruner", ...]:
        """The pruners that live on a model, such as a copy or one that was unpickled, or on the
        model that PEFT has wrapped in it."""
        model = unwrap(model)
        inner = getattr(type(model), "get_base_model", None)
        found = _live.attached_to(model) + (_live.attached_to(inner(model)) if inner else ())
        return cast(tuple[Pruner, ...], found)

    @property
    def recipe(self) -> dict[str, Any]:
        """A copy of the recipe that it carries out, as JSON's values."""
        return dict(json.loads(self._engine.recipe()))

    @property
    def steps(self) -> int:
        """Its place in the schedule."""
        return self._engine.steps()

    @property
    def is_finished(self) -> bool:
        """Whether the schedule's last round has been."""
        return self._engine.is_finished()

    @property
    def device(self) -> torch.device:
        """Where the state is: where the weights were at the latest call, or one of those places."""
        return torch.device(self._engine.device())

    @property
    def has_rewind_point(self) -> bool:
        """Whether `rewind` has a copy to return to."""
        return self._engine.rewind_state() is not None

    # Pruning

    def _follow(self) -> None:
        """Any call brings the state to the weights, and this one has nothing else to do."""
        tensors = self._holder.current()
        self._engine.apply_to_gradients(views(tensors))

    def is_same_on_all_ranks(self) -> bool:
        """Whether the ranks are at one step, with the same masks and scales. One small exchange."""
        self._holder.current(True)
        return self._engine.is_same_on_all_ranks()

    def _written(self, tensors: Mapping[str, Tensor]) -> None:
        torch.autograd.graph.increment_version([tensors[name] for name in self._masked])
        torch.clear_autocast_cache()
        self._holder.settle()

    def _round(self, call: Callable[[_native.Model], ReportT], applies: bool) -> ReportT:
        """It ranks the weights that the layers use, which may be computed from the stored ones."""
        tensors = self._holder.current(True)
        self._holder.check()
        effective = self._holder.effective()
        states = elementwise_state(self._optimizers, tensors)
        report = call(views(tensors | effective, self._holder.gradients(tensors), states))
        self._holder.masks_changed()
        if applies and not effective and not self._holder.has_computed:
            self._written(tensors)
        else:
            self.apply()
        return report

    def _has_only_overflow(self) -> bool:
        """A `GradScaler` skips such a step of the optimizer, and so its regrowth is skipped."""
        tensors = self._holder.current(True)
        is_overflow = _loss_scale.has_overflowed(gradients_of(tensors))
        return is_overflow and not self._engine.keep_gradients(views(tensors))

    def step(self) -> RoundReport | None:
        """Counts a step, prunes or regrows if that is due, and applies the masks."""
        if self._engine.needs_gradients() and self._has_only_overflow():
            self._engine.skip_step()
            self.apply()
            return None
        if self._engine.is_change_due():
            return self._round(lambda model: self._engine.step(model), True)
        tensors = self._holder.current()
        states = elementwise_state(self._optimizers, tensors)
        with self._holder.rescaling(self._masked):
            self._engine.step(views(tensors, gradients_of(tensors), states))
        self._written(tensors)
        return None

    def next_round(self) -> RoundReport:
        """Skips to the schedule's next round, and prunes. With no schedule that is the only one."""
        return self._round(lambda model: self._engine.next_round(model), True)

    def tighten(self, fraction: float = 1) -> RoundReport:
        """Prunes to this fraction of every target, for a schedule of your own."""
        return self._round(lambda model: self._engine.tighten(model, fraction), False)

    def apply(self) -> None:
        """Masks weights, gradients and optimizer state. Optimizer steps do this by themselves."""
        if not self._holder.flat.apply(None):
            self._written(self._holder.apply(self._optimizers, gradients=True))

    def apply_to_gradients(self) -> None:
        """For before gradients are clipped. Optimizer steps do this by themselves."""
        self._holder.apply_to_gradients()

    def keep_gradients(self) -> None:
        """Copies the gradients if the next `step` regrows by them. Optimizer steps and
        `apply_to_gradients` do this by themselves."""
        self._holder.keep_gradients()

    def accumulate(self) -> None:
        """Adds the gradients to the criteria's statistics. If a `GradScaler` has scaled them
        they count as unscaled, and not at all if they have overflowed."""
        if not self._by_gradient:
            return
        tensors = self._holder.current(True)
        gradients = _loss_scale.unscaled(self._holder.gradients(tensors), self._optimizers)
        if gradients is not None:
            self._engine.accumulate(views(tensors | self._holder.effective(), gradients))

    # Lottery tickets

    def _note_given(self, optimizer: Optimizer | None) -> None:
        if optimizer is not None and set(parameters_of(optimizer)).isdisjoint(
            self.model.parameters()
        ):
            raise Error(
                "secateur: the optimizer has none of the model's parameters. If it steps copies of "
                "them, it would undo the rewinding; make a new one after each rewind instead"
            )
        self._note(optimizer)

    def set_rewind_point(
        self,
        optimizer: Optimizer | None = None,
        *,
        schedulers: Sequence[Scheduler] = (),
        on_host: bool = False,
    ) -> None:
        """Copies the model's state, that of the optimizers with their learning rates, that of the
        schedulers and the QAT state as they are now.

        An optimizer need not be given if it has stepped since the pruner was made.
        """
        self._note_given(optimizer)
        self._holder.current(True)
        self._holder.check()
        if self._core.world is not None:  # as wrapping the model would, perhaps only later
            for parameter in self.model.parameters():
                if is_plain(parameter) and not _ranks.is_sharded(parameter):
                    _ranks.take_first(parameter)
        own = self._holder, self._slots(), self._optimizers
        self._point = _rewinding.take(*own, schedulers, on_host)
        self._point["outputs"] = self._training.output_ranges()

    def rewind(
        self,
        optimizer: Optimizer | None = None,
        *,
        schedulers: Sequence[Scheduler] = (),
        seed: int | None = None,
    ) -> None:
        """Restores that copy under today's masks. Optimizer state that is newer is dropped.

        With a seed it is the lottery's control: the weights that have a budget are drawn at random
        from their saved values.
        """
        self._note_given(optimizer)
        tensors = self._holder.current()
        own = self._holder, self._slots(), self._optimizers
        _rewinding.restore(self._point, *own, schedulers, seed)
        self._training.set_output_ranges((self._point or {}).get("outputs", {}))
        self._written(tensors)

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
        self._holder.current()
        slots = self._slots()
        others = {one.place.name: name for name, one in self._masked.items()}
        chosen = _mask_forms.imported(masks, slots, self._masked, others)
        self._holder.undo_masking()
        for name, mask in chosen.items():
            self._engine.set_mask(name, mask._bits)
        self._holder.masks_changed()
        self.apply()

    # Quantization-aware training

    def set_observing(self, on: bool) -> None:
        """Whether ranges move in training mode. They never do in evaluation mode."""
        self._engine.set_observing(on)

    def set_quantizing(self, on: bool) -> None:
        """Whether forward passes round weights and inputs. Masks hold either way."""
        self._engine.set_quantizing(on)

    @contextlib.contextmanager
    def calibrating(self, activation: Callable[[Tensor], Tensor] = torch.relu) -> Iterator[None]:
        """Within it, ranges move in evaluation mode too, and layers that are ranked by their inputs
        or outputs add those to the statistics of the next round. As in NNI, an output is the
        layer's own result after `activation`."""
        if self._core.calibrating:
            yield
            return
        ranked = [
            (one, self._masked[one.name])
            for one in plan_of(self._engine)
            if one.statistic in ("inputs", "outputs")
        ]
        if ranked:
            self._holder.current(True)
        self._core.calibrating = True
        try:
            with _calibration.watching(self._core, ranked, activation):
                yield
        finally:
            self._core.calibrating = False

    def activation_params(self) -> dict[str, QuantParams]:
        """Those of each layer that has observed any input, by the name of its weight."""
        self._holder.check()
        self._core.catch_up()
        streams = [one.name for one in plan_of(self._engine) if one.quantizes_inputs]
        found = {name: _native.activation_params(self._engine, name) for name in streams}
        return {name: params_from(one) for name, one in found.items() if one is not None}

    def _convert(self, engine: _native.Pruner) -> dict[str, Quantized]:
        tensors = self._holder.current()
        self._holder.check()
        self._core.catch_up()
        tensors |= self._holder.effective(self._core.quantized)
        weights = {
            name: _ranks.whole(one) if name in self._core.slots else _ranks.local(one)
            for name, one in tensors.items()
        }
        if not self._core.is_rounded:
            latest = {self._training.weights[name] for name in self._core.latest_ranges}
            _native.observe_weights(engine, views({name: weights[name] for name in latest}))
        return convert_all(engine, views(weights))

    def convert(self) -> dict[str, Quantized]:
        """The codes of the weights that evaluation sees. Training can go on unchanged."""
        return self._convert(self._engine.copy())

    def round_weights(self) -> None:
        """Writes the values of those codes into the parameters. After `remove`, the plain model
        then has the quantized weights, and can be exported."""
        self._holder.require_assignable(self._core.quantized)
        for name, packed in self._convert(self._engine).items():
            weight = _ranks.local(self._core.slots[name].get())
            self._holder.assign(name, packed.dequantize(weight.new_empty(packed.shape)))
        self._core.note_rounding()
        self._holder.check()

    def pack_saved(self, path: str | PathLike[str]) -> None:
        """Makes a saved copy of the model a packed one, in place, with this pruner's own codes and
        scales, and those of the layers' inputs. It is a safetensors file, an index or a folder,
        saved after `compress` or `round_weights`. `secateur export` takes the result."""
        tensors = self._holder.current() | self._holder.effective(self._core.quantized)
        self._holder.check()
        if self._core.shards:
            raise Error("secateur: packing needs the whole model, but it is sharded")
        stored = self.activation_params().keys() & self._core.quantized
        if left := [name for name in self._training.inputs if name not in stored]:
            warnings.warn(
                f'secateur: {path} gets no scales for the inputs of {len(left)} layers, such as "'
                f'{left[0]}": they have observed none, or their weights are not quantized',
                stacklevel=2,
            )
        weights = {name: one.detach().cpu().contiguous() for name, one in tensors.items()}
        if missing := _native.pack_saved(self._engine, views(weights), path):
            warnings.warn(
                f"secateur: {path} has no tensor with the values of {len(missing)} quantized "
                f'weights, such as "{missing[0]}"; if it has them in another form, they stay dense',
                stacklevel=2,
            )

    # Saving

    def _own_extras(self) -> dict[str, Any]:
        if self._point is not None and self._point["is_one_ranks"]:
            raise Error(
                "secateur: the rewind point has state that ZeRO spreads over the ranks, which "
                "cannot be saved; set it before the first step"
            )
        return {"rewind": self._point, "outputs": self._training.output_ranges()}

    def state_dict(self) -> dict[str, torch.Tensor]:
        """All of the pruner's state, as the bytes of a checkpoint with no model.

        With shards it is collective, and only rank 0's has anything in it.
        """
        whole = self._engine.gathered() if self._core.shards else self._engine
        data = bytearray(b"\0" if whole is None else _native.to_bytes(whole))
        state = {"checkpoint": torch.frombuffer(data, dtype=torch.uint8)}
        extras = self._own_extras()
        return state | {"extras": _extras.encode(extras)} if any(extras.values()) else state

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        """Continues from the state of a pruner with the same recipe and a model of the same shapes,
        and masks the weights. With shards it is collective, and takes rank 0's state."""
        data = state["checkpoint"].cpu().numpy().tobytes()
        if self._core.shards:
            data = _ranks.bytes_of_first(data)
        native = _native.Checkpoint.from_bytes(data).load_pruner()
        if not is_same_recipe(json.loads(native.recipe()), self.recipe, native.recipe_version()):
            raise Error("secateur: the saved pruner has another recipe or schedule than this one")
        own, saved = (
            {e.name: (e.owner, e.shape) for e in plan_of(one)} for one in (self._engine, native)
        )
        places = self._places()
        for name in own | saved:
            is_known = name in saved or name not in places or is_plain(places[name].get())
            if is_known and own.get(name) != saved.get(name):
                raise Error(
                    f'secateur: the saved pruner\'s model differs from this one in "{name}"'
                )
        extras = {}
        if "extras" in state:
            known = _extras.of_model(self.model, find_slots(self.model))
            extras = _extras.decode(state["extras"], known, "the saved pruner")
        is_live = self._holder.is_watching
        self._holder.undo_masking()
        self._holder.close()
        self._training.remove()
        self._core.replace(native)
        self._point = extras.get("rewind")
        self._read_plan()
        self._holder.is_watching = is_live
        if is_live:
            self._training.install()
            self._training.set_output_ranges(extras.get("outputs", {}))
            self._holder.follow(is_strict=False)

    def save(self, path: str | PathLike[str], optimizer: Optimizer | None = None) -> None:
        """Writes one safetensors file, atomically: the pruner, the `state_dict` of the model and of
        the optimizer, and PyTorch's random state. Among ranks it is collective, and rank 0 writes
        it whole."""
        self._follow()
        self._holder.current(True)
        self._holder.check()
        moved = {name: one.name for name, one in self._places().items() if one.name != name}
        own = self._own_extras() | {"moved": moved}
        _checkpoints.save(
            path, self._engine, self.model, optimizer, own, self._core.world is not None
        )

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
        _flat.note(model.modules())
        model = unwrap(model)
        among_ranks = distributed and _ranks.world() is not None
        with _ranks.together(among_ranks):
            _flat.require_whole(model)
            _ranks.reshard(model)
            saved = _checkpoints.Saved(path, model, optimizer, placement, among_ranks)
        moved = {name: saved.all_slots[now] for name, now in saved.extras.get("moved", {}).items()}
        made = cls.__new__(cls)
        # The pruners that it replaces go first, or they would mask the weights as they arrive.
        made._attach(saved.model, Core(saved.pruner, distributed), saved.all_slots | moved, True)
        saved.restore()
        made._point = saved.extras.get("rewind")
        made._start()
        made._training.set_output_ranges(saved.extras.get("outputs", {}))
        if optimizer is not None and made._point is not None:
            _rewinding.recognise(made._point, optimizer, made._slots())
        made._note(optimizer)
        made._follow()
        return made
