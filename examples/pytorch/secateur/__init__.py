"""Pruning and fake quantization of DLPack arrays and PyTorch models."""

from typing import TYPE_CHECKING

from ._arrays import set_num_threads
from ._functions import allocate, convert, fake_quantize, tighten
from ._masks import Mask
from ._native import Error, NanError, has_cuda
from ._quantized import Quantized, QuantParams
from ._reports import BudgetReport, RoundReport

if TYPE_CHECKING:
    from ._pruner import Pruner

__all__ = [
    "BudgetReport",
    "Error",
    "Mask",
    "NanError",
    "Pruner",
    "QuantParams",
    "Quantized",
    "RoundReport",
    "allocate",
    "convert",
    "fake_quantize",
    "has_cuda",
    "set_num_threads",
    "tighten",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Only `Pruner` needs PyTorch, so only it imports that."""
        if name != "Pruner":
            raise AttributeError(f"module 'secateur' has no attribute {name!r}")
        from ._pruner import Pruner

        return Pruner
