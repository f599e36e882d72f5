"""Lightning callbacks, whose state travels in Lightning's checkpoints."""

import dataclasses
import functools
import os
import tempfile
import warnings
from collections.abc import Mapping
from typing import Any, Literal

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from torch.optim import Optimizer

from . import _live
from ._model_recipes import recipe_for
from ._native import Error
from ._nni import ConfigList
from ._pruner import Pruner
from ._recipes import Recipe
from ._reports import BudgetReport, RoundReport
from ._rewinding import has_schedulers

__all__ = ["PruningCallback", "QuantizationCallback"]


class _PrunerCallback(Callback):
    def __init__(
        self,
        recipe: Recipe | ConfigList,
        name: str,
        by: str | None = None,
        schedule: Mapping[str, Any] | None = None,
    ) -> None:
        self._recipe, self._name, self._by, self._schedule = recipe, name, by, schedule
        self._pruner: Pruner | None = None
        self._absence = "the callback has no pruner until a trainer runs with it"
        self._is_attached = False
        self._loaded: dict[str, Any] | None = None
        #: Whether the optimizer has stepped since the pruner last did.
        self._trained = False
        #: Those of the rounds that this object has seen.
        self.reports: list[RoundReport] = []

    @property
    def pruner(self) -> Pruner:
        """An error until a trainer has run with the callback."""
        if self._pruner is None:
            raise Error(f"secateur: {self._absence}")
        return self._pruner

    @property
    def state_key(self) -> str:
        return f"secateur.{type(self).__name__}[{self._name}]"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._is_attached = False  # the module may still be building its layers

    def _attach(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A module that has a pruner with this recipe goes on with it, so fitting again resumes."""
        if self._is_attached:
            return
        if self._pruner not in Pruner.of(pl_module):
            recipe = recipe_for(pl_module, self._recipe, self._by, self._schedule)
            among_ranks = trainer.world_size > 1
            same = [one for one in Pruner.of(pl_module) if one.recipe == recipe]
            self._pruner = same[0] if same else Pruner(pl_module, recipe, distributed=among_ranks)
            self._trained = False
        self._is_attached = True
        if self._loaded is not None:
            self.load_state_dict(self._loaded)

    on_fit_start = on_validation_start = on_test_start = on_predict_start = _attach

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """A pruner that is live must have the saved masks before the saved weights are used."""
        if Pruner.of(pl_module):
            self._attach(trainer, pl_module)

    def state_dict(self) -> dict[str, Any]:
        if self._pruner is None:
            return {}
        return {"pruner": self._pruner.state_dict(), "trained": self._trained}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = None if self._is_attached else state_dict
        if self._is_attached:
            self.pruner.load_state_dict(state_dict["pruner"])
            self._trained = state_dict["trained"]


def _schedulers_of(trainer: Trainer) -> list[Any]:
    return [one.scheduler for one in trainer.lr_scheduler_configs]


def _callbacks_of(trainer: Trainer) -> list[_PrunerCallback]:
    return [one for one in trainer.callbacks if isinstance(one, _PrunerCallback)]  # type: ignore[attr-defined]


def _return_from_children() -> None:
    """Under ddp_fork and ddp_spawn no callback runs in the process that called `fit`, and Lightning
    brings back only the weights. So the pruners go with its other results."""
    collect = _MultiProcessingLauncher.get_extra_results
    recover = _MultiProcessingLauncher.update_main_process_results

    @functools.wraps(collect)
    def collecting(self: _MultiProcessingLauncher, trainer: Trainer) -> dict[str, Any]:
        states = [
            (one.state_dict(), [dataclasses.astuple(report) for report in one.reports])
            for one in _callbacks_of(trainer)
        ]
        if not states:
            return collect(self, trainer)
        # The parent reads the results after the child has ended, so they must fit a pipe.
        with tempfile.NamedTemporaryFile(delete=False) as file:
            torch.save(states, file)
        return collect(self, trainer) | {"secateur": file.name}

    @functools.wraps(recover)
    def recovering(self: _MultiProcessingLauncher, trainer: Trainer, extra: dict[str, Any]) -> None:
        recover(self, trainer, extra)
        if "secateur" not in extra:
            return
        states = torch.load(extra["secateur"])
        os.unlink(extra["secateur"])
        for callback, (state, reports) in zip(_callbacks_of(trainer), states, strict=True):
            callback.reports = [
                RoundReport(step, [BudgetReport(*one) for one in budgets], *counts)
                for step, budgets, *counts in reports
            ]
            callback._is_attached, callback._loaded = False, state or None
            try:
                callback._attach(trainer, trainer.lightning_module)
            except Error as error:  # the module may build its layers only in the children
                callback._pruner, callback._is_attached = None, False
                callback._absence = f"its pruner does not fit this process's module: {error}"

    _MultiProcessingLauncher.get_extra_results = collecting  # type: ignore[method-assign]
    _MultiProcessingLauncher.update_main_process_results = recovering  # type: ignore[method-assign]


_return_from_children()


class PruningCallback(_PrunerCallback):
    """Carries out a recipe, whose steps are epochs or optimizer steps.

    The round for an epoch happens when the next one starts, so what is validated and saved has
    always been trained: n rounds take n + 1 epochs. Criteria such as taylor and movement gather
    every step's gradients.
    With `rewind`, each round returns to the state after that many optimizer steps; 0 is the start.
    `name` tells two such callbacks apart in a checkpoint.
    """

    def __init__(
        self,
        recipe: Recipe | ConfigList,
        *,
        by: str | None = None,
        schedule: Mapping[str, Any] | None = None,
        interval: Literal["epoch", "step"] = "epoch",
        rewind: int | None = None,
        name: str = "",
    ) -> None:
        if interval not in ("epoch", "step"):
            raise Error(f"secateur: the interval is {interval!r}, not 'epoch' or 'step'")
        if rewind is not None and (isinstance(rewind, bool) or rewind < 0):
            raise Error(f"secateur: rewind is {rewind}, not a number of steps, such as 0")
        super().__init__(recipe, name, by, schedule)
        self._interval, self._rewind = interval, rewind

    def _mark_rewind_point(self, trainer: Trainer) -> None:
        due = self._rewind is not None and trainer.global_step >= self._rewind
        if due and not self.pruner.has_rewind_point:
            self.pruner.set_rewind_point(schedulers=_schedulers_of(trainer))

    def _step(self, trainer: Trainer) -> None:
        if not self._trained:
            return
        if (report := self.pruner.step()) is not None:
            self.reports.append(report)
            if self._rewind is not None and self.pruner.has_rewind_point and report.budgets:
                # Stochastic weight averaging puts a scheduler of its own in their place.
                own = _schedulers_of(trainer)
                self.pruner.rewind(
                    schedulers=own if has_schedulers(self.pruner._point, own) else ()
                )
            for callback in trainer.callbacks:  # type: ignore[attr-defined]
                if isinstance(callback, WeightAveraging) and callback._average_model is not None:
                    _live.keep_in_step(callback._average_model.module, trainer.lightning_module)
        self._trained = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        slots = self.pruner._masked
        if frozen := [
            one for one in self.pruner._by_gradient if not slots[one].get().requires_grad
        ]:
            raise Error(
                f'secateur: "{frozen[0]}" is frozen, so no gradient can rank it; exclude it'
            )
        for optimizer in trainer.optimizers:
            self.pruner._note(optimizer)
        self._mark_rewind_point(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step(trainer)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int
    ) -> None:
        if batch_idx == 0:  # Lightning skips that hook after a checkpoint of an epoch's last batch
            self._step(trainer)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        self._trained = True
        if not self.pruner._is_trained_by(optimizer):
            return
        self.pruner.apply_to_gradients()  # Lightning clips them next
        if not self.pruner.is_finished:
            self.pruner.accumulate()

    def on_train_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: object,
        batch: object,
        batch_idx: int,
    ) -> None:
        self._mark_rewind_point(trainer)
        if self._interval == "step":
            self._step(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.pruner.is_finished:
            warnings.warn(
                f"secateur: training ended at {self._interval} {self.pruner.steps} of a schedule "
                f"that ends at {self.pruner.recipe['schedule']['end']}, short of its target",
                stacklevel=1,
            )


class QuantizationCallback(_PrunerCallback):
    """Quantization-aware training. By default it takes the weights and inputs of linear layers and
    convolutions to 8 bits. From epoch `freeze_at` on, ranges no longer move. Nothing is converted
    when training ends; `pruner.convert()` does that at any time, and changes nothing."""

    def __init__(
        self, recipe: Recipe | None = None, *, freeze_at: int | None = None, name: str = ""
    ) -> None:
        usual = {
            "kinds": ["linear", "convolution", "transposed_convolution"],
            "quantize": {"bits": 8},
            "quantize_activations": {"bits": 8, "symmetric": False},
        }
        super().__init__({"rules": [usual]} if recipe is None else recipe, name)
        self._freeze_at = freeze_at

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._freeze_at is not None and trainer.current_epoch >= self._freeze_at:
            self.pruner.set_observing(False)
