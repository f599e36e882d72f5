"""Pruning and fake quantization of DLPack arrays and PyTorch models."""

import importlib
from typing import TYPE_CHECKING

from ._arrays import set_num_threads
from ._functions import allocate, convert, fake_quantize, tighten
from ._masks import Mask
from ._native import Error, NanError, has_cuda
from ._quantized import Quantized, QuantParams
from ._reports import BudgetReport, CompressionReport, LayerReport, RoundReport

if TYPE_CHECKING:
    from ._compress import compress
    from ._couple import couple
    from ._pruner import Pruner
    from ._shrink import shrink

__all__ = [
    "BudgetReport",
    "CompressionReport",
    "Error",
    "LayerReport",
    "Mask",
    "NanError",
    "Pruner",
    "QuantParams",
    "Quantized",
    "RoundReport",
    "allocate",
    "compress",
    "convert",
    "couple",
    "fake_quantize",
    "has_cuda",
    "set_num_threads",
    "shrink",
    "tighten",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Only these need PyTorch, so only they import that."""
        homes = {
            "Pruner": "._pruner",
            "compress": "._compress",
            "couple": "._couple",
            "shrink": "._shrink",
        }
        if name not in homes:
            raise AttributeError(f"module 'secateur' has no attribute {name!r}")
        return getattr(importlib.import_module(homes[name], __name__), name)
