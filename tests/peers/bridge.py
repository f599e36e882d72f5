"""Calls the library on PyTorch matrices, through bridge.cpp."""

import ctypes
import os
from pathlib import Path

import torch

LIBRARY = ctypes.CDLL(str(Path(os.environ["SECATEUR_BUILD"]) / "tests" / "libbridge.so"))
LIBRARY.supports.restype = ctypes.c_bool
SETS = ["portable", "neon", "avx2", "avx512"]
SUPPORTED = [name for index, name in enumerate(SETS) if LIBRARY.supports(index)]
DTYPES = [torch.float16, torch.bfloat16, torch.float32]
FORMATS = ["fp8_e4m3", "fp8_e5m2", "mxfp8_e4m3", "mxfp8_e5m2", "mxfp4", "nvfp4"]
POLICIES = ["min_max", "moving_average", "mse"]


def address(tensor):
    assert tensor.is_contiguous()
    return ctypes.c_void_p(tensor.data_ptr())


class Quantizer:
    """A grid and a unit. In `block`, 0 stands for the whole axis."""

    def __init__(
        self, instructions, block, *, bits=8, symmetric=True, signed=True, narrow=False, fmt=None
    ):
        self.instructions, self.block = SETS.index(instructions), block
        self.grid = [FORMATS.index(fmt) if fmt else -1, bits, symmetric, signed, narrow]
        self.bits = 4 if fmt in ("mxfp4", "nvfp4") else bits
        self.low = (-(2 ** (bits - 1)) if signed else 0) + narrow
        self.high = 2 ** (bits - signed) - 1
        self.scales, self.zero_points, self.tensor_scale = None, None, torch.ones(1)

    def problem(self, x):
        numbers = [self.instructions, DTYPES.index(x.dtype), *x.shape, *self.block, *self.grid]
        pointers = [address(t).value for t in (self.scales, self.zero_points, self.tensor_scale)]
        return (ctypes.c_int64 * 14)(*numbers, *pointers)

    def observe(self, policy, batches):
        rows, columns = (
            -(-n // (b or n)) for n, b in zip(batches[0].shape, self.block, strict=True)
        )
        self.scales, self.zero_points = torch.empty(2, rows * columns)
        LIBRARY.observe(
            self.problem(batches[0]), POLICIES.index(policy), address(batches), len(batches)
        )
        return self

    def forward(self, x):
        y = torch.empty_like(x)
        LIBRARY.forward(self.problem(x), address(x), address(y))
        return y

    def backward(self, x, dy):
        found = torch.empty_like(x), torch.empty_like(self.scales), torch.empty_like(self.scales)
        LIBRARY.backward(self.problem(x), address(x), address(dy), *map(address, found))
        return found

    def convert(self, x):
        codes = torch.empty(x.numel() * self.bits // 8, dtype=torch.uint8)
        LIBRARY.convert(self.problem(x), address(x), address(codes))
        return codes
