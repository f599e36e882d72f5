"""One bit for each weight."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._arrays import Array, ArrayT, export, mark_written


class Mask:
    """Which elements of an array are kept. It never changes, and serves arrays on any device."""

    def __init__(self, keep: Array | _native.Mask) -> None:
        """Keeps the elements at which `keep` is not zero."""
        self._bits = (
            keep if isinstance(keep, _native.Mask) else _native.Mask.from_flags(export(keep))
        )

    @staticmethod
    def from_bytes(data: bytes, shape: Sequence[int]) -> "Mask":
        """The inverse of `to_bytes`."""
        return Mask(_native.Mask.from_bytes(data, shape))

    def to_bytes(self) -> bytes:
        """Those of `numpy.packbits(keep.ravel(), bitorder="little")`."""
        return self._bits.to_bytes()

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the array that it was made for."""
        return tuple(self._bits.shape)

    @property
    def device(self) -> str:
        """As "cpu" or "cuda:1"."""
        return self._bits.device

    def count_kept(self) -> int:
        """The number of elements whose bit is 1."""
        return self._bits.count_kept()

    def count_pruned(self) -> int:
        """The number of elements whose bit is 0."""
        return math.prod(self.shape) - self.count_kept()

    def apply(self, array: ArrayT) -> ArrayT:
        """Sets the pruned elements to +0 in place, and returns the array."""
        self._bits.apply(export(array))
        mark_written(array)
        return array

    def to_array(self, out: ArrayT) -> ArrayT:
        """Writes 1 for each kept element and 0 for each pruned one, and returns `out`."""
        self._bits.write_flags(export(out))
        mark_written(out)
        return out

    def numpy(self) -> NDArray[np.bool_]:
        """A new array that is True where an element is kept."""
        return self.to_array(np.empty(self.shape, np.bool_))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Mask)
            and self.shape == other.shape
            and self.to_bytes() == other.to_bytes()
        )

    def __hash__(self) -> int:
        return hash((self.shape, self.to_bytes()))

    def __reduce__(self) -> tuple[Callable[..., "Mask"], tuple[bytes, tuple[int, ...]]]:
        return Mask.from_bytes, (self.to_bytes(), self.shape)

    def __repr__(self) -> str:
        return f"<Mask of shape {self.shape} on {self.device}, {self.count_kept()} kept>"
