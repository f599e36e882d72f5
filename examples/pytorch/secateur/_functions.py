"""Functions on DLPack arrays. Each runs one rule, and releases the GIL."""

from collections.abc import Sequence
from typing import Literal, TypeAlias, overload

from . import _native
from ._arrays import Array, ArrayT, empty_like, export, mark_written
from ._masks import Mask
from ._quantized import Quantized, quantized_from, recipe_of
from ._recipes import to_json
from ._reports import Planned

Scope: TypeAlias = Literal["tensor", "row", "global"]

_BUDGETS = {"tensor": "sparsity", "row": "per_row", "global": "global"}


def _model_and_recipe(
    arrays: Sequence[Array],
    gradients: Sequence[Array | None],
    rule: dict[str, object],
    siblings: Sequence[Array],
) -> tuple[_native.Model, str]:
    """Arrays are named by their positions."""
    if len(gradients) != len(arrays):
        raise _native.Error(f"secateur: {len(arrays)} arrays have {len(gradients)} gradients")
    model = _native.Model()
    names = [str(i) for i in range(len(arrays))]
    for name, array, gradient in zip(names, arrays, gradients, strict=True):
        model.add(name, export(array), gradient=export(gradient))
    pairs = {name: f"sibling of {name}" for name in names[: len(siblings)]}
    for name, sibling in zip(pairs.values(), siblings, strict=True):
        model.add(name, export(sibling))
    recipe = {"rules": [{"names": names, **rule}], "siblings": pairs}
    return model, to_json(recipe)


def _one_each(given: Array | Sequence[Array] | None, count: int, what: str) -> Sequence[Array]:
    if given is None:
        return ()
    found = given if isinstance(given, Sequence) else [given] * count
    if len(found) != count:
        raise _native.Error(f"secateur: {count} arrays have {len(found)} {what}")
    return found


def _pruner_with(
    model: _native.Model,
    recipe: str,
    plan: Sequence[Planned],
    inputs: Array | Sequence[Array] | None,
    outputs: Array | Sequence[Array] | None,
    masks: Mask | Sequence[Mask] | None,
) -> _native.Pruner:
    """Earlier masks and the statistics of a batch are state, which only a pruner holds."""
    pruner = _native.Pruner.make(model, recipe)
    for what, given, add in (
        ("inputs", inputs, pruner.accumulate_inputs),
        ("outputs", outputs, pruner.accumulate_outputs),
    ):
        for one, batch in zip(plan, _one_each(given, len(plan), what), strict=False):
            if one.masked:
                add(one.name, export(batch))
    if masks is not None:
        before = [masks] if isinstance(masks, Mask) else masks
        if len(before) != len(plan):
            raise _native.Error(f"secateur: {len(plan)} arrays have {len(before)} masks")
        for one, mask in zip(plan, before, strict=True):
            if one.masked:
                pruner.set_mask(one.name, mask._bits)
    if any(one.statistic == "gradients" and not one.reads_gradient for one in plan):
        pruner.accumulate(model)
    return pruner


def _select(
    weights: Array | Sequence[Array],
    gradients: Array | Sequence[Array] | None,
    inputs: Array | Sequence[Array] | None,
    outputs: Array | Sequence[Array] | None,
    siblings: Array | Sequence[Array] | None,
    masks: Mask | Sequence[Mask] | None,
    sparsity: float | str | None,
    scope: Scope,
    rule: dict[str, object],
) -> Mask | list[Mask]:
    if scope not in _BUDGETS:
        raise _native.Error(f"secateur: the scope is {scope!r}, not one of {', '.join(_BUDGETS)}")
    arrays = weights if isinstance(weights, Sequence) else [weights]
    if not arrays:
        return []
    if scope == "global":  # arrays need not be layers, so this ranks as the C++ `allocate` does
        rule = {"may_empty": True} | rule
    model, recipe = _model_and_recipe(
        arrays,
        gradients if isinstance(gradients, Sequence) else [gradients] * len(arrays),
        {_BUDGETS[scope]: sparsity, **rule},
        _one_each(siblings, len(arrays), "siblings"),
    )
    plan = [Planned(*fields) for fields in _native.plan_for(model, recipe)[: len(arrays)]]
    masked = [one for one in plan if one.masked]
    needs_batches = any(one.statistic != "nothing" and not one.reads_gradient for one in masked)
    if masks is None and inputs is None and outputs is None and not needs_batches:
        bits = _native.masks_for(model, recipe, (masked or plan)[0].name)
    else:
        pruner = _pruner_with(model, recipe, plan, inputs, outputs, masks)
        pruner.tighten(model, 1)
        bits = {one.owner: pruner.mask_of(one.name) for one in masked}
    found = [
        Mask(bits[one.owner]) if one.masked else Mask.from_bytes(b"", one.shape) for one in plan
    ]
    return found if isinstance(weights, Sequence) else found[0]


@overload
def allocate(
    weights: Array,
    sparsity: float | str | None = None,
    *,
    scope: Scope = "tensor",
    gradients: Array | None = None,
    inputs: Array | None = None,
    outputs: Array | None = None,
    siblings: Array | None = None,
    **rule: object,
) -> Mask: ...
@overload
def allocate(
    weights: Sequence[Array],
    sparsity: float | str | None = None,
    *,
    scope: Scope = "tensor",
    gradients: Sequence[Array] | None = None,
    inputs: Sequence[Array] | None = None,
    outputs: Sequence[Array] | None = None,
    siblings: Sequence[Array] | None = None,
    **rule: object,
) -> list[Mask]: ...
def allocate(
    weights: Array | Sequence[Array],
    sparsity: float | str | None = None,
    *,
    scope: Scope = "tensor",
    gradients: Array | Sequence[Array] | None = None,
    inputs: Array | Sequence[Array] | None = None,
    outputs: Array | Sequence[Array] | None = None,
    siblings: Array | Sequence[Array] | None = None,
    **rule: object,
) -> Mask | list[Mask]:
    """The mask of an array, or those of a list. `rule` takes the keys of a recipe's rule, such as
    `by="l1"` or `pattern="2:4"`. A criterion may need `gradients`, the layers' `inputs`, their
    `outputs` after the activation function, or `siblings` such as the scales of a normalisation.
    The weights are only read. A global share may empty an array, unless `may_empty=False`."""
    return _select(weights, gradients, inputs, outputs, siblings, None, sparsity, scope, rule)


@overload
def tighten(
    weights: Array,
    masks: Mask,
    sparsity: float | str | None = None,
    *,
    scope: Scope = "tensor",
    gradients: Array | None = None,
    inputs: Array | None = None,
    outputs: Array | None = None,
    siblings: Array | None = None,
    **rule: object,
) -> Mask: ...
@overload
def tighten(
    weights: Sequence[Array],
    masks: Sequence[Mask],
    sparsity: float | str | None = None,
    *,
    scope: Scope = "tensor",
    gradients: Sequence[Array] | None = None,
    inputs: Sequence[Array] | None = None,
    outputs: Sequence[Array] | None = None,
    siblings: Sequence[Array] | None = None,
    **rule: object,
) -> list[Mask]: ...
def tighten(
    weights: Array | Sequence[Array],
    masks: Mask | Sequence[Mask],
    sparsity: float | str | None = None,
    *,
    scope: Scope = "tensor",
    gradients: Array | Sequence[Array] | None = None,
    inputs: Array | Sequence[Array] | None = None,
    outputs: Array | Sequence[Array] | None = None,
    siblings: Array | Sequence[Array] | None = None,
    **rule: object,
) -> Mask | list[Mask]:
    """As `allocate`, but what `masks` prune stays pruned. It returns new masks."""
    return _select(weights, gradients, inputs, outputs, siblings, masks, sparsity, scope, rule)


def fake_quantize(array: ArrayT, *, out: ArrayT | None = None, **grid: object) -> ArrayT:
    """The array rounded to a grid, with scales from its own values. `grid` takes the keys of a
    recipe's `quantize`, such as `bits=4, per="group:128"`. `out` may be the array itself. The
    result carries no gradient."""
    values = export(array)
    result = empty_like(array) if out is None else out
    _native.fake_quantize_array(recipe_of(grid), values, export(result))
    mark_written(result)
    return result


def convert(array: Array, **grid: object) -> Quantized:
    """The codes of the values that `fake_quantize` gives."""
    recipe = recipe_of(grid)
    return quantized_from(_native.convert_array(recipe, export(array)), recipe)
