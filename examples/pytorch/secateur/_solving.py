"""Gives one tensor its new values, mask and scales: by the solvers, or as its rule alone would."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import _native
from ._arrays import export
from ._masks import Mask
from ._native import Error
from ._quantized import QuantParams, params_from, recipe_of
from ._recipes import to_json
from ._reports import LayerReport, Planned
from ._rows import count_parts, part_of

_METHODS = {"best": "best", "admm": "admm", "gptq": "sweep", "sparsegpt": "sweep", None: "none"}
_MOST_NOTES = 4
#: A weight with this share of zeros has been pruned before.
_SPARSE = 0.05


@dataclass
class Outcome:
    """On the host."""

    values: Tensor
    mask: Mask | None
    params: QuantParams | None
    report: LayerReport


def options_from(given: Mapping[str, float]) -> _native.SolverOptions:
    options = _native.SolverOptions()
    known = [key for key in dir(options) if not key.startswith("_")]
    for key, value in given.items():
        if key not in known:
            raise Error(f'secateur: the solver has no option "{key}", only {", ".join(known)}')
        try:
            setattr(options, key, value)
        except TypeError:
            raise Error(f"secateur: the solver's {key} cannot be {value!r}") from None
    # A solver checks their ranges, which should not wait for the first layer's turn.
    _native.Solver(1).solve(np.ones((1, 1), np.float32), _native.Goal(), None, "none", options)
    return options


def _fits_parts(planned: Planned, block: tuple[int, ...]) -> bool:
    """Whether no unit of these extents lies in two parts."""
    parts = count_parts(planned)
    return parts == 1 or planned.shape[0] // parts % block[0] == 0


def solver_ranks(planned: Planned, rule: Mapping[str, Any]) -> bool:
    """Whether the solver chooses the mask. If not the criterion does, and the solver refits."""
    if planned.correct is None or planned.by != "level" or planned.unit is None:
        return False
    if math.prod(planned.unit) > 1:
        is_channel = str(rule.get("unit")).startswith(("channel", "tensor"))
        if is_channel or needs_counting(planned, rule):
            return False
    return "axis" not in rule or (count_parts(planned) == 1 and not planned.is_stack)


def needs_counting(planned: Planned, rule: Mapping[str, Any]) -> bool:
    """Whether it takes the criterion's own mask to tell how many weights each part loses."""
    is_local = "per_row" in rule or "pattern" in rule
    return not is_local and (planned.prune_count is None or planned.groups > 1)


def _round(planned: Planned, rule: Mapping[str, Any], values: Tensor) -> QuantParams:
    assert planned.scaled_in is not None
    recipe = recipe_of(rule["quantize"])
    return params_from(
        _native.round_array(recipe, export(values), planned.scaled_in, planned.masked)
    )


def plainly(
    planned: Planned, rule: Mapping[str, Any], weight: Tensor, mask: Mask | None, why: str
) -> Outcome:
    """Only zeroes and rounds. `why` is for a weight that was to be corrected."""
    values = weight.clone(memory_format=torch.contiguous_format)
    if mask is not None:
        mask.apply(values)
    params = _round(planned, rule, values) if planned.quantized else None
    note = f"{why}; weights only zeroed and rounded" if why else ""
    report = LayerReport(planned.name, fell_back=bool(why), note=note)
    return Outcome(values.cpu(), mask, params, report)


class Solving:
    """A weight whose parts are solved one by one. `mask` is its criterion's."""

    def __init__(
        self, planned: Planned, rule: Mapping[str, Any], weight: Tensor, mask: Mask | None
    ) -> None:
        self.planned, self.rule = planned, rule
        self.values = weight.clone(memory_format=torch.contiguous_format)
        self.keep = torch.ones_like(self.values, dtype=torch.bool)
        if mask is not None:
            mask.to_array(self.keep)
        self.zeros = 1 - int(weight.count_nonzero()) / weight.numel()
        self.keeps_zeros = planned.correct is not None and self.zeros >= _SPARSE
        self.fixed = None
        if planned.quantized and not self._chooses_scales():
            is_final = not solver_ranks(planned, rule)
            self.fixed = _round(planned, rule, self.values * (self.keep if is_final else 1))
        self.params: list[QuantParams] = []
        self.reports: list[_native.SolverReport] = []

    def _chooses_scales(self) -> bool:
        """Parts are solved apart, so they cannot choose a scale that they share."""
        planned, given = self.planned, self.rule["quantize"]
        assert planned.scaled_in is not None
        shares_one = given.get("format") == "nvfp4" and count_parts(planned) > 1
        is_free = planned.correct is not None and "observer" not in given
        return is_free and not shares_one and _fits_parts(planned, planned.scaled_in)

    @property
    def is_done(self) -> bool:
        return len(self.reports) == count_parts(self.planned)

    def _budget(self, keep: Tensor) -> dict[str, Any]:
        planned, rule = self.planned, self.rule
        if needs_counting(planned, rule):
            return {"prune_count": int((~keep).sum())}
        own = {key: rule[key] for key in ("pattern", "per_row", "axis") if key in rule}
        if planned.prune_count is None:
            return own
        if "per_row" in own:  # layers have shares of their own
            return own | {"per_row": planned.prune_count / math.prod(planned.shape)}
        return {"prune_count": planned.prune_count // count_parts(planned)}

    def _block_in_part(self, block: tuple[int, ...]) -> tuple[int, ...]:
        if self.planned.is_stack:
            return block[1:]
        if not _fits_parts(self.planned, block):
            return (1, *block[1:])  # `_fixed_in_part` gives each row its scales
        return block

    def _fixed_in_part(self, part: int) -> tuple[Any, Any, float] | None:
        if (fixed := self.fixed) is None:
            return None
        columns = [torch.from_numpy(one) for one in (fixed.scales, fixed.zero_points)]
        if not _fits_parts(self.planned, fixed.block):
            rows = torch.arange(self.planned.shape[0]) // fixed.block[0]
            columns = [one[rows] for one in columns]
        scales, zero_points = (export(part_of(self.planned, one, part)) for one in columns)
        return scales, zero_points, fixed.tensor_scale

    def solve(self, part: int, solver: _native.Solver, options: _native.SolverOptions) -> None:
        planned = self.planned
        keep, goal = part_of(planned, self.keep, part), _native.Goal()
        goal.output_axis = planned.axes[0] - planned.is_stack
        rule: dict[str, Any] = {}
        within = part_of(planned, self.values, part) != 0 if self.keeps_zeros else None
        if solver_ranks(planned, self.rule):
            assert planned.unit is not None
            rule, goal.unit = self._budget(keep), self._block_in_part(planned.unit)
        elif planned.masked:
            within = keep if within is None else keep & within
        if within is not None:
            goal.within = Mask(within)._bits
        if planned.scaled_in is not None:
            rule["quantize"] = {
                key: one for key, one in self.rule["quantize"].items() if key != "per"
            }
            goal.per = self._block_in_part(planned.scaled_in)
        goal.recipe = to_json({"rules": [rule]}) if rule else None
        values, method = export(part_of(planned, self.values, part)), _METHODS[planned.correct]
        try:
            kept, params, report = solver.solve(
                values, goal, self._fixed_in_part(part), method, options
            )
        except Error as error:
            cause = str(error).removeprefix("secateur: ")
            raise type(error)(f'secateur: correcting "{planned.name}": {cause}') from None
        if kept is not None:
            Mask(kept).to_array(keep)
        if params is not None:
            self.params.append(params_from(params))
        self.reports.append(report)

    def _joined_params(self) -> QuantParams | None:
        if self.fixed is not None or self.planned.scaled_in is None:
            return self.fixed
        join, first = np.stack if self.planned.is_stack else np.concatenate, self.params[0]
        scales = join([one.scales for one in self.params])
        zero_points = join([one.zero_points for one in self.params])
        return QuantParams(
            first.grid, self.planned.scaled_in, scales, zero_points, first.tensor_scale
        )

    def _note(self) -> str:
        planned, reports = self.planned, self.reports
        notes = [one.note for one in reports]
        if planned.correct is None:  # only the lack of inputs bears on a criterion
            blind = "saw no input, so ranked by magnitude" if planned.statistic == "inputs" else ""
            notes = ["" if one.tokens else blind for one in reports]
        if len(notes) == 1:
            return notes[0]
        what = "expert" if planned.is_stack else "group"
        # Fall-backs go first, so that they are never among those left out.
        order = sorted(range(len(notes)), key=lambda part: not reports[part].fell_back)
        found = [f"{what} {part}: {notes[part]}" for part in order if notes[part]]
        rest = [f"and {len(found) - _MOST_NOTES} more"] if len(found) > _MOST_NOTES else []
        return ". ".join(found[:_MOST_NOTES] + rest)

    def outcome(self) -> Outcome:
        planned, reports = self.planned, self.reports
        measured = [one for one in reports if math.isfinite(one.error)]
        errors: list[float | None] = [None, None]
        if measured:  # the root mean square of the parts', by their tokens
            squares = np.square([(one.error, one.plain_error) for one in measured])
            errors = np.sqrt(np.average(squares, 0, [one.tokens for one in measured])).tolist()
        tokens = sum(one.tokens for one in reports) // planned.groups
        is_needed = planned.correct is not None or planned.statistic == "inputs"
        fell_back = is_needed and any(one.fell_back for one in reports)
        kept = f"the {self.zeros:.0%} of zeros that it had stay" if self.keeps_zeros else ""
        note = "; ".join(filter(None, (self._note(), kept)))
        report = LayerReport(planned.name, errors[0], errors[1], tokens, fell_back, note)
        mask = Mask(self.keep.cpu()) if planned.masked else None
        return Outcome(self.values.cpu(), mask, self._joined_params(), report)
