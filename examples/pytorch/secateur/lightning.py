"""Lightning callbacks, whose state travels in Lightning's checkpoints."""

import warnings
from collections.abc import Mapping
from typing import Any, Literal

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer

from ._native import Error, RoundReport
from ._nni import ConfigList
from ._pruner import Pruner, recipe_for
from ._recipes import Recipe

__all__ = ["PruningCallback", "QuantizationCallback"]


class _PrunerCallback(Callback):
    def __init__(
        self,
        recipe: Recipe | ConfigList,
        by: str | None = None,
        schedule: Mapping[str, Any] | None = None,
    ) -> None:
        self._recipe, self._by, self._schedule = recipe, by, schedule
        self._pruner: Pruner | None = None

    @property
    def pruner(self) -> Pruner:
        """An error until a trainer has set the callback up."""
        if self._pruner is None:
            raise Error("secateur: the callback has no pruner until a trainer runs with it")
        return self._pruner

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """A module that has a pruner with this recipe goes on with it, so fitting again resumes."""
        pl_module.configure_model()  # Lightning requires that calling it twice does no harm
        recipe = recipe_for(pl_module, self._recipe, self._by, self._schedule)
        same = [one for one in Pruner.of(pl_module) if one.recipe == recipe]
        self._pruner = same[0] if same else Pruner(pl_module, recipe)

    def state_dict(self) -> dict[str, Any]:
        return {} if self._pruner is None else {"pruner": self._pruner.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.pruner.load_state_dict(state_dict["pruner"])


class PruningCallback(_PrunerCallback):
    """Carries out a recipe, whose steps are epochs or optimizer steps.

    The round for an epoch happens when the next one starts, so what is validated and saved has
    always been trained: n rounds take n + 1 epochs. Taylor scores gather every step's gradients.
    With `rewind`, each round returns to the state after that many optimizer steps; 0 is the start.
    """

    def __init__(
        self,
        recipe: Recipe | ConfigList,
        *,
        by: str | None = None,
        schedule: Mapping[str, Any] | None = None,
        interval: Literal["epoch", "step"] = "epoch",
        rewind: int | None = None,
    ) -> None:
        if interval not in ("epoch", "step"):
            raise Error(f"secateur: the interval is {interval!r}, not 'epoch' or 'step'")
        if rewind is not None and (isinstance(rewind, bool) or rewind < 0):
            raise Error(f"secateur: rewind is {rewind}, not a number of steps, such as 0")
        super().__init__(recipe, by, schedule)
        self._interval, self._rewind = interval, rewind
        self._trained = False
        #: Those of the rounds that this object has seen.
        self.reports: list[RoundReport] = []

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"trained": self._trained}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._trained = state_dict["trained"]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        before = self._pruner
        super().setup(trainer, pl_module, stage)
        self._trained = self._trained and self._pruner is before

    def _mark_rewind_point(self, trainer: Trainer) -> None:
        due = self._rewind is not None and trainer.global_step >= self._rewind
        if due and not self.pruner.has_rewind_point:
            self.pruner.set_rewind_point()

    def _step(self) -> None:
        if not self._trained:
            return
        if (report := self.pruner.step()) is not None:
            self.reports.append(report)
            if self._rewind is not None and self.pruner.has_rewind_point:
                self.pruner.rewind()
        self._trained = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for optimizer in trainer.optimizers:
            self.pruner._note(optimizer)
        self._mark_rewind_point(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        self._trained = True
        if self.pruner.is_finished or not self.pruner._is_trained_by(optimizer):
            return
        # A gradient scaler overflows on purpose now and then, and skips that step.
        if getattr(trainer.precision_plugin, "scaler", None) is not None:
            gradients = [one.grad for one in pl_module.parameters() if one.grad is not None]
            if not torch.nn.utils.get_total_norm(gradients).isfinite():
                return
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
            self._step()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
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

    def __init__(self, recipe: Recipe | None = None, *, freeze_at: int | None = None) -> None:
        usual = {
            "kinds": ["linear", "convolution", "transposed_convolution"],
            "quantize": {"bits": 8},
            "quantize_activations": {"bits": 8, "symmetric": False},
        }
        super().__init__({"rules": [usual]} if recipe is None else recipe)
        self._freeze_at = freeze_at

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._freeze_at is not None and trainer.current_epoch >= self._freeze_at:
            self.pruner.set_observing(False)
