"""Times PyTorch, eager and compiled, on the quantization benchmarks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from timing import COLUMNS, ROWS, median_ms, result
from torch import Tensor

Work = Callable[[], object]


def codes(w: Tensor, scales: Tensor, high: int) -> Tensor:
    return (w.float() * (1 / scales)).round().clamp(-high - 1, high)


def fake(w: Tensor, scales: Tensor, high: int) -> Tensor:
    return (codes(w, scales, high) * scales).to(w.dtype)


def fake_masked(w: Tensor, kept: Tensor, scales: Tensor, high: int) -> Tensor:
    return fake(torch.where(kept, w, 0), scales, high)


def fake_fp8(w: Tensor, scale: Tensor) -> Tensor:
    elements = (w.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    return (elements.float() * scale).to(w.dtype)


def to_int8(w: Tensor, scales: Tensor) -> Tensor:
    return codes(w, scales, 127).to(torch.int8)


def ends(w: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    return w.amin(axes), w.amax(axes)


def operator(w: Tensor, scales: Tensor, high: int) -> Work:
    """PyTorch's own fake quantization, with one scale or one for each row."""
    zeros = torch.zeros(scales.numel(), dtype=torch.int32, device=w.device)
    if scales.numel() == 1:
        return partial(torch.fake_quantize_per_tensor_affine, w, scales, zeros, -high - 1, high)
    return partial(
        torch.fake_quantize_per_channel_affine, w, scales.view(-1), zeros, 0, -high - 1, high
    )


def quantization_times(dtype: torch.dtype) -> list[dict[str, object]]:
    torch.manual_seed(0)
    w = (0.02 * torch.randn(ROWS, COLUMNS)).to(dtype)
    groups, kept = w.view(-1, 128), torch.rand(ROWS, COLUMNS) < 0.5
    largest = w.abs().max().float()
    by_row = w.abs().amax(1, keepdim=True).float() / 127.5
    by_group = groups.abs().amax(1, keepdim=True).float() / 7.5
    formulas: dict[str, partial[Any]] = {
        "fake_int8_tensor": partial(fake, w, largest / 127.5, 127),
        "fake_int8_channels": partial(fake, w, by_row, 127),
        "fake_int4_groups_128": partial(fake, groups, by_group, 7),
        "fake_int8_channels_masked": partial(fake_masked, w, kept, by_row, 127),
        "fake_fp8_e4m3": partial(fake_fp8, w, largest / 448),
        "min_max_tensor": partial(ends, w, (0, 1)),
        "min_max_channels": partial(ends, w, (1,)),
        "convert_int8_channels_new_object": partial(to_int8, w, by_row),
    }
    operators: dict[str, Work] = {
        "fake_int8_tensor": operator(w, largest / 127.5, 127),
        "fake_int8_channels": operator(w, by_row, 127),
        "fake_int4_groups_128": operator(groups, by_group, 7),
        "min_max_tensor": partial(torch.aminmax, w),
    }
    rows = []
    for work, formula in formulas.items():
        compiled = partial(torch.compile(formula.func, dynamic=False), *formula.args)
        compiled()
        eager = min(median_ms(call) for call in (formula, operators.get(work)) if call)
        rows.append(result(work, dtype, "PyTorch eager", eager))
        rows.append(result(work, dtype, "torch.compile", median_ms(compiled)))
    counting = partial(torch.histc, w.float(), 4096, -largest.item(), largest.item())
    return [*rows, result("histogram", dtype, "PyTorch eager", median_ms(counting))]
