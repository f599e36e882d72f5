"""Recipes as Python values. The native code checks them."""

import json
from collections.abc import Mapping
from os import PathLike
from typing import Any, TypeAlias

from . import _native

#: The JSON of a recipe, or the path of a file that holds it.
Recipe: TypeAlias = Mapping[str, Any] | str | PathLike[str]


def to_json(value: object) -> str:
    """NumPy's and PyTorch's numbers are written as Python's."""

    def plain(item: Any) -> object:  # noqa: ANN401
        if isinstance(item, Mapping):
            return dict(item)
        if not hasattr(item, "tolist"):
            raise TypeError(f"secateur: cannot write {item!r} as JSON")
        return item.tolist()

    return json.dumps(value, default=plain)


def normal_form(recipe: Recipe) -> dict[str, Any]:
    text = (
        _native.normal_recipe(to_json(recipe))
        if isinstance(recipe, Mapping)
        else _native.read_recipe(recipe)
    )
    return dict(json.loads(text))
