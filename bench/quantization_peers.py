"""Other ways to quantize and to find ranges, and checks that their results are ours."""

import ctypes
from collections.abc import Iterator
from ctypes import c_int64
from functools import partial
from pathlib import Path

import formulas
import gguf
import torch
from peer_access import address, compiled, in_pytorch, kept, matrix, rewrites, tensor
from rows import COLUMNS, ROWS, Peer, Row, Work
from torch import Tensor

SHAPE = c_int64(ROWS), c_int64(COLUMNS)
GGML_TYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}
FBGEMM = {
    "convert": "_ZN6fbgemm8QuantizeIaLb0EEEvPKfPT_lRKNS_24TensorQuantizationParamsEii",
    "fake": "_ZN6fbgemm23FusedQuantizeDequantizeIaEEvPKfPflRKNS_24TensorQuantizationParamsEiif",
    "ranges": "_ZN6fbgemm10FindMinMaxEPKfPfS2_l",
}


def fake_masked(w: Tensor, keeps: Tensor, scales: Tensor) -> Tensor:
    return formulas.fake(w * keeps, scales, 127)


def fake_fp8(w: Tensor, scale: Tensor) -> Tensor:
    return (w.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def backward(w: Tensor, gradient: Tensor, scales: Tensor) -> Tensor:
    levels = (w.float() * (1 / scales)).round()
    return formulas.masked(gradient, (levels >= -128) & (levels <= 127))


def both_ends(w: Tensor, axes: tuple[int, ...]) -> Tensor:
    return torch.stack(formulas.ends(w, axes))


def by_fbgemm(row: Row, library: ctypes.CDLL, job: str, *arguments: object) -> Iterator[Work]:
    """Its kernels take only float32, and PyTorch has them only on x86."""
    if row.dtype == "float32" and "fbgemm" in torch.backends.quantized.supported_engines:
        pytorch = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
        kernel = pytorch[FBGEMM[job]]
        yield partial(library[f"{job}_by_fbgemm"], kernel, address(matrix(row)), *SHAPE, *arguments)


def rounding(row: Row, library: ctypes.CDLL) -> Iterator[Peer]:
    job = row.work.partition("_")[0]
    scales = tensor(row, "scales", torch.float32).view(-1, 1)
    w = matrix(row).view(len(scales), -1)
    out = tensor(row, "out", torch.int8 if job == "convert" else None).view(w.shape)
    agrees = rewrites(out, torch.equal)
    if job == "backward":
        yield compiled(backward, out, agrees, w, matrix(row, "g"), scales)
    elif row.work.endswith("masked"):
        yield compiled(fake_masked, out, agrees, w, kept(row).view(w.shape), scales)
    elif "fp8" in row.work:
        yield compiled(fake_fp8, out, agrees, w, scales)
    else:
        high = 127 if "int8" in row.work else 7
        formula = formulas.codes if job == "convert" else formulas.fake
        yield compiled(formula, out, agrees, w, scales, high)
        if high == 127:
            step = c_int64(len(scales) > 1)
            for run in by_fbgemm(row, library, job, address(scales), step, address(out)):
                yield Peer("FBGEMM", run, agrees)


def ranges(row: Row, library: ctypes.CDLL, axis: int | None) -> Iterator[Peer]:
    """`axis` is the one that is reduced."""
    w = matrix(row)
    out = both_ends(w, (0, 1) if axis is None else (axis,))
    agrees = rewrites(out, torch.equal)
    yield compiled(both_ends, out, agrees, w, (0, 1) if axis is None else (axis,))
    yield in_pytorch("`aminmax`", partial(torch.aminmax, w, dim=axis, out=tuple(out)), agrees)
    if axis == 1:
        for run in by_fbgemm(row, library, "ranges", *map(address, out)):
            yield Peer("FBGEMM", run, agrees)


def histogram(row: Row) -> Peer:
    """It is given the range, which we find on the clock."""
    w, counts = matrix(row), torch.empty(4096)
    largest = w.abs().max().item()

    def agrees(run: Work) -> bool:
        run()
        return counts.double().sum().item() == w.numel()

    return in_pytorch(
        "`histc`", partial(torch.histc, w, 4096, -largest, largest, out=counts), agrees
    )


def ggml_blocks(row: Row, library: ctypes.CDLL, name: str) -> Peer:
    w = matrix(row)
    source, target = (gguf.GGMLQuantizationType[one] for one in (GGML_TYPES[row.dtype], name))
    blocks = torch.zeros(gguf.quant_shape_to_byte_shape(w.shape, target), dtype=torch.uint8)

    def agrees(run: Work) -> bool:
        """Its codes come from scales that are not yet rounded, so only the errors are alike."""
        run()
        some = w[::256].float()
        error = torch.from_numpy(gguf.dequantize(blocks[::256].numpy(), target)) - some
        return bool(error.norm() < {"Q8_0": 0.006, "Q4_0": 0.09}[name] * some.norm())

    run = partial(library.quantize_by_ggml, address(w), source, *SHAPE, target, address(blocks))
    return Peer("ggml", run, agrees)


def quantization_peers(row: Row, library: ctypes.CDLL) -> Iterator[Peer]:
    match row.work:
        case (
            "fake_int8_tensor"
            | "fake_int8_channels"
            | "fake_int4_groups_128"
            | "fake_int8_channels_masked"
            | "fake_fp8_e4m3"
            | "backward_int8_channels"
            | "convert_int8_channels"
        ):
            yield from rounding(row, library)
        case "min_max_tensor":
            yield from ranges(row, library, None)
        case "min_max_channels":
            yield from ranges(row, library, 1)
        case "histogram" if row.dtype == "float32":  # it would count in 16-bit floats
            yield histogram(row)
        case "scales_and_codes_q8_0" | "scales_and_codes_q4_0":
            yield ggml_blocks(row, library, row.work[-4:].upper())
