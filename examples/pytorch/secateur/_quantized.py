"""The results of quantization, on the host."""

import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._arrays import ArrayT, export, mark_written
from ._recipes import to_json
from ._reports import plan_of


@dataclass(frozen=True, eq=False)
class QuantParams:
    """A scale and a zero point for each block. `tensor_scale` is 1 except for NVFP4."""

    grid: str
    block: tuple[int, ...]
    scales: NDArray[np.float32]
    zero_points: NDArray[np.float32]
    tensor_scale: float


def params_from(fields: tuple[Any, ...]) -> QuantParams:
    grid, block, shape, *columns, tensor_scale = fields
    scales, zero_points = (np.frombuffer(one, np.float32).reshape(shape) for one in columns)
    return QuantParams(grid, tuple(block), scales, zero_points, tensor_scale)


@dataclass(frozen=True, eq=False)
class Quantized:
    """Codes in row-major order with no gaps, lowest bit first, and their parameters."""

    shape: tuple[int, ...]
    codes: NDArray[np.uint8]
    params: QuantParams
    _recipe: str = field(repr=False)

    def dequantize(self, out: ArrayT) -> ArrayT:
        """Writes the values that fake quantization gave, and returns `out`."""
        if (given := tuple(getattr(out, "shape", self.shape))) != self.shape:
            raise _native.Error(f"secateur: the codes have shape {self.shape}, not {given}")
        own = self.params
        columns = self.codes, own.scales, own.zero_points
        _native.dequantize(self._recipe, own.block, *columns, own.tensor_scale, export(out))
        mark_written(out)
        return out


def recipe_of(grid: object) -> str:
    return to_json({"rules": [{"quantize": grid}]})


def quantized_from(fields: tuple[Any, ...], recipe: str) -> Quantized:
    shape, codes, params = fields
    return Quantized(tuple(shape), np.frombuffer(codes, np.uint8), params_from(params), recipe)


def convert_all(pruner: _native.Pruner, model: _native.Model) -> dict[str, Quantized]:
    rules = json.loads(pruner.recipe())["rules"]
    plan = {one.name: one for one in plan_of(pruner)}
    return {
        name: quantized_from(fields, recipe_of(rules[plan[name].rule]["quantize"]))
        for name, fields in _native.convert(pruner, model).items()
    }
