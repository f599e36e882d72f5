"""Each way to multiply a matrix by a batch: ours and the peers', each made ready beforehand."""

import ctypes
import os
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

THREADS = len(os.sched_getaffinity(0))
GGML_TYPES = {4: 2, 8: 8, -4: 39}

library = ctypes.CDLL(sys.argv[1])
library.use_instructions.restype = ctypes.c_bool
library.prepare_layer.restype = library.prepare_ggml.restype = ctypes.c_void_p
library.layer_bytes.restype = ctypes.c_int64
library.layer_name.restype = ctypes.c_char_p
count = ctypes.c_int64


@dataclass
class Form:
    """One copy of the weights, ready to run. `run` returns the output, unless `out` is given."""

    run: Callable[[], Any]
    out: torch.Tensor | None = None
    held: object = None

    def result(self) -> torch.Tensor:
        returned = self.run()
        return returned if self.out is None else self.out


def address(tensor: torch.Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.data_ptr())


def owning(form: Form, free: Callable[..., object], handle: ctypes.c_void_p) -> Form:
    weakref.finalize(form, free, handle)
    return form


def ours(w: torch.Tensor, x: torch.Tensor, bits: int, group: int, int8: bool) -> Form:
    sizes = map(count, w.shape)
    layer = ctypes.c_void_p(
        library.prepare_layer(
            address(w), *sizes, bits, count(group), ctypes.c_bool(int8), count(len(x))
        )
    )
    out = torch.empty(len(x), len(w))
    run = partial(library.multiply_layer, layer, address(x), count(len(x)), address(out))
    return owning(Form(run, out, layer), library.free_layer, layer)


def read(size: int, streams: int) -> Form:
    data = torch.ones(size, dtype=torch.uint8)
    return Form(partial(library.read_bytes, address(data), count(size), count(streams)), held=data)


def ggml(w: torch.Tensor, x: torch.Tensor, bits: int, repacked: bool) -> Form | None:
    w, x = (torch.nn.functional.pad(one, (0, -w.shape[1] % 32)) for one in (w, x))
    out = torch.empty(len(x), len(w))
    weights = (address(w), *map(count, w.shape), GGML_TYPES[bits], ctypes.c_bool(repacked))
    product = ctypes.c_void_p(
        library.prepare_ggml(*weights, address(x), count(len(x)), address(out), THREADS)
    )
    if not product:
        return None
    return owning(Form(partial(library.multiply_ggml, product), out, x), library.free_ggml, product)


def eigen(name: str, arrays: list[torch.Tensor], shape: torch.Size, x: torch.Tensor) -> Form:
    columns, out = x.T.contiguous(), torch.empty(shape[0], len(x))
    given = (count * 5)(*shape, len(x), columns.data_ptr(), out.data_ptr())
    return Form(partial(library[name], *map(address, arrays), given), out.T, (arrays, columns))


def eigen_dense(w: torch.Tensor, x: torch.Tensor) -> Form:
    return eigen("multiply_eigen_dense", [w.clone()], w.shape, x)


def csr_arrays(csr: torch.Tensor) -> list[torch.Tensor]:
    return [csr.crow_indices().int(), csr.col_indices().int(), csr.values().clone()]


def eigen_csr(csr: torch.Tensor, x: torch.Tensor) -> Form:
    return eigen("multiply_eigen_csr", csr_arrays(csr), csr.shape, x)


def torch_by_rows(w: torch.Tensor, x: torch.Tensor) -> Form:
    out = torch.empty(len(x), len(w), dtype=w.dtype)
    return Form(partial(torch.mm, x.to(w.dtype), w.clone().T, out=out), out)


def torch_by_columns(w: torch.Tensor, x: torch.Tensor) -> Form:
    out = torch.empty(len(w), len(x), dtype=w.dtype)
    if len(x) == 1:
        return Form(partial(torch.mv, w.clone(), x[0].to(w.dtype), out=out[:, 0]), out.T)
    return Form(partial(torch.mm, w.clone(), x.to(w.dtype).T.contiguous(), out=out), out.T)


def onednn_packed(w: torch.Tensor, x: torch.Tensor) -> Form:
    packed = torch.ops.mkldnn._reorder_linear_weight(w.clone(), len(x))
    linear = torch.ops.mkldnn._linear_pointwise.default
    return Form(partial(linear, x.to(w.dtype), packed, None, "none", [], ""))


def mkl_packed(w: torch.Tensor, x: torch.Tensor) -> Form:
    packed = torch.ops.mkl._mkl_reorder_linear_weight(w, len(x))
    return Form(partial(torch.ops.mkl._mkl_linear.default, x, packed, w, None, len(x)))


class MatrixDescription(ctypes.Structure):
    _fields_ = (("type", ctypes.c_int), ("mode", ctypes.c_int), ("diagonal", ctypes.c_int))


def mkl_csr(csr: torch.Tensor, x: torch.Tensor) -> Form:
    """After MKL has analysed the matrix for this batch, which is contiguous."""
    mkl = ctypes.CDLL(f"{sys.prefix}/lib/libmkl_rt.so")
    untransposed, general, row_major, calls = 10, MatrixDescription(20, 42, 50), 101, 100_000
    offsets, columns, values = arrays = csr_arrays(csr)
    handle = ctypes.c_void_p()
    pointers = map(address, (offsets, offsets[1:], columns, values))
    assert mkl.mkl_sparse_s_create_csr(ctypes.byref(handle), 0, *csr.shape, *pointers) == 0
    batch, inputs, out = len(x), x.T.contiguous(), torch.empty(csr.shape[0], len(x))
    one, zero = ctypes.c_float(1), ctypes.c_float(0)
    start = (untransposed, one, handle, general)
    if batch == 1:
        mkl.mkl_sparse_set_mv_hint(handle, untransposed, general, calls)
        run = partial(mkl.mkl_sparse_s_mv, *start, address(inputs), zero, address(out))
    else:
        mkl.mkl_sparse_set_mm_hint(handle, untransposed, general, row_major, batch, calls)
        rest = (row_major, address(inputs), batch, batch, zero, address(out), batch)
        run = partial(mkl.mkl_sparse_s_mm, *start, *rest)
    assert mkl.mkl_sparse_optimize(handle) == 0
    return owning(Form(run, out.T, (arrays, inputs)), mkl.mkl_sparse_destroy, handle)
