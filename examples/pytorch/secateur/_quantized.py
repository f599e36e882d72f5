"""The results of quantization, on the host."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._arrays import ArrayT, export, mark_written


@dataclass(frozen=True, eq=False)
class QuantParams:
    """A scale and a zero point for each unit. `tensor_scale` is 1 except for NVFP4."""

    grid: str
    scales: NDArray[np.float32]
    zero_points: NDArray[np.float32]
    tensor_scale: float


def params_from(native: _native.Params) -> QuantParams:
    fields = native.describe()
    scales, zero_points = (
        np.frombuffer(fields[key], np.float32).reshape(fields["shape"]).copy()
        for key in ("scales", "zero_points")
    )
    return QuantParams(fields["grid"], scales, zero_points, fields["tensor_scale"])


class Quantized:
    """Packed codes, with the parameters that made them."""

    def __init__(self, native: _native.Quantized) -> None:
        self._native = native

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._native.shape)

    @property
    def codes(self) -> NDArray[np.uint8]:
        """In row-major order with no gaps, lowest bit first."""
        return np.frombuffer(bytearray(self._native.codes), np.uint8)

    @property
    def params(self) -> QuantParams:
        return params_from(self._native.params)

    def dequantize(self, out: ArrayT) -> ArrayT:
        """Writes the values that fake quantization gave, and returns `out`."""
        self._native.dequantize(export(out))
        mark_written(out)
        return out
