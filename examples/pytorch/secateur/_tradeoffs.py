"""The table that `sensitivity` gives, and the recipes that follow from it."""

import math
import numbers
import warnings
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _native
from ._native import Error
from ._variants import Option, Variants

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DENSE = "dense"
#: A plot names no more layers than this.
_MOST_TICKS = 48


class Trial(NamedTuple):
    """One layer under one option, with all others dense."""

    #: What it adds to the model's loss.
    loss: float
    #: The layer's costs: its weights that are kept, their size in a packed file, and their
    #: products over all the batches.
    weights: int
    bytes: int
    multiply_adds: int


class Sensitivity(dict[str, dict[str, Trial]]):
    """For each layer, its trials by the labels of the options. It prints as a table of losses."""

    #: The labels, after "dense".
    options: list[str]
    _options: dict[str, Option]
    _variants: Variants
    #: The weights of each layer.
    _members: dict[str, list[str]]

    def __str__(self) -> str:
        cells = [["layer", "weights", *self.options]] + [
            [name, f"{own[DENSE].weights:,}", *(f"{own[one].loss:.2e}" for one in self.options)]
            for name, own in self.items()
        ]
        first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
        lines = ([row[0].ljust(first), *map(str.rjust, row[1:], widths)] for row in cells)
        return "\n".join(map("  ".join, lines))

    def choose(
        self,
        *,
        weights: float | None = None,
        bytes: float | None = None,
        multiply_adds: float | None = None,
    ) -> dict[str, str]:
        """The option for each layer, with the least sum of losses within one budget for the layers
        of this table. An integer is an amount, and a float a share of what they cost dense."""
        given = {"weights": weights, "bytes": bytes, "multiply_adds": multiply_adds}
        if len(budgets := [(k, one) for k, one in given.items() if one is not None]) != 1:
            raise Error("secateur: give one budget, of weights, bytes or multiply_adds")
        ((measure, budget),) = budgets
        dense = sum(getattr(own[DENSE], measure) for own in self.values())
        if not isinstance(budget, numbers.Integral):
            if not 0 <= budget <= 1:
                raise Error(
                    f"secateur: a share of {measure} must be in [0, 1], but is {budget}; give an "
                    "amount as an integer"
                )
            budget = round(budget * dense)
        usable = [[k for k, one in own.items() if math.isfinite(one.loss)] for own in self.values()]
        layers = [
            [(getattr(own[label], measure), own[label].loss) for label in labels]
            for own, labels in zip(self.values(), usable, strict=True)
        ]
        if (least := sum(min(own)[0] for own in layers)) > budget:
            raise Error(
                f"secateur: the budget is {budget:,} {measure}, but the cheapest options come to "
                f"{least:,} of {dense:,}; measure higher sparsities or fewer bits"
            )
        chosen, is_least = _native.least_loss(layers, min(int(budget), 2**62))
        if not is_least:
            text = "secateur: the choice meets the budget, but one of many near ties may be better"
            warnings.warn(text, stacklevel=2)
        return {name: labels[at] for name, labels, at in zip(self, usable, chosen, strict=True)}

    def recipe(
        self,
        *,
        weights: float | None = None,
        bytes: float | None = None,
        multiply_adds: float | None = None,
    ) -> dict[str, Any]:
        """The recipe that was measured, with the options that `choose` gives."""
        chosen = self.choose(weights=weights, bytes=bytes, multiply_adds=multiply_adds).items()
        return self._variants.recipe(
            {one: self._options.get(label) for name, label in chosen for one in self._members[name]}
        )

    def plot(self, path: str | PathLike[str] | None = None) -> "Figure":
        """Each option's loss over the layers. It needs matplotlib."""
        from matplotlib.figure import Figure

        step = math.ceil(len(self) / _MOST_TICKS)
        figure = Figure((max(6, 3 + len(self) / step / 5), 5), layout="constrained")
        axes = figure.subplots()
        losses = {label: [own[label].loss for own in self.values()] for label in self.options}
        for label, values in losses.items():
            axes.plot(values, marker=".", label=label)
        finite = [one for values in losses.values() for one in values if math.isfinite(one)]
        if min(finite, default=0) > 0:
            axes.set_yscale("log")
        elif any(finite):
            axes.set_yscale("symlog", linthresh=max(map(abs, finite)) / 1000)
        names = [name.removesuffix(".weight") for name in self]
        axes.set_xticks(range(0, len(self), step), names[::step], rotation=90, fontsize="small")
        axes.set_ylabel("added loss")
        axes.grid(alpha=0.3)
        figure.legend(loc="outside right upper")
        if path is not None:
            figure.savefig(path)
        return figure
