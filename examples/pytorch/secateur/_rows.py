"""A weight as the matrices that are solved one by one, and its layer's input as their rows."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.conv import _ConvNd

from ._native import Kind
from ._reports import Planned

#: The patches of a convolution are unfolded about this many elements at a time.
_MOST_UNFOLDED = 1 << 25


def is_solvable(planned: Planned, layer: nn.Module) -> bool:
    """Whether each output is the product of some of the weights with a row of inputs."""
    if planned.is_stack:
        return len(planned.shape) == 3 and planned.axes[2] == 0
    if planned.kind == Kind.convolution:
        return isinstance(layer, _ConvNd) and planned.axes[:2] == (0, 1)
    expected = (1, 0) if planned.kind == Kind.transposed_linear else (0, 1)
    is_linear = planned.kind in (Kind.linear, Kind.transposed_linear, Kind.head, Kind.other)
    return is_linear and len(planned.shape) == 2 and planned.axes[:2] == expected


def count_parts(planned: Planned) -> int:
    """Each expert of a stack, and each group of a convolution, has inputs of its own."""
    return planned.shape[0] if planned.is_stack else planned.groups


def part_of(planned: Planned, whole: Tensor, part: int) -> Tensor:
    """Of the weight, its mask or its scales."""
    return whole[part] if planned.is_stack else whole.chunk(planned.groups)[part]


def count_features(planned: Planned) -> int:
    size = torch.Size(planned.shape[planned.is_stack :]).numel()
    return size // planned.shape[planned.axes[0]]


def geometry_of(planned: Planned, layer: nn.Module) -> object:
    """Layers with the same, and the same input, have the same rows."""
    if isinstance(layer, _ConvNd):
        sizes = layer.kernel_size, layer.stride, layer.dilation, layer.groups
        return *sizes, layer.padding, layer.padding_mode
    return planned.name if planned.is_stack else None


def real_rows(x: Tensor, real: Tensor | None) -> Tensor:
    return x.reshape(-1, x.shape[-1]) if real is None else x[real.to(x.device)]


def _patches(layer: _ConvNd, x: Tensor) -> Tensor:
    """[samples, positions..., channels * kernel]"""
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    x = functional.pad(x, layer._reversed_padding_repeated_twice, mode)
    sizes = zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
    for axis, (size, stride, dilation) in enumerate(sizes, 2):
        x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    rank = len(layer.kernel_size)
    return x.movedim(1, 1 + rank).flatten(1 + rank)


def rows_of(
    planned: Planned, layer: nn.Module, x: Tensor, real: Tensor | None, expert: int | None
) -> Iterator[tuple[int, Tensor]]:
    """Pairs of a part and some of its rows, without padding."""
    if planned.is_stack:
        inputs = enumerate(x.expand(planned.shape[0], -1, -1) if x.ndim < 3 else x.unbind(-3))
        for part, own in inputs if expert is None else [(expert, x)]:
            rows = real_rows(own, None)
            yield part, rows[rows.any(1)]  # padding, and tokens of other experts, are zero by now
    elif isinstance(layer, _ConvNd):
        if real is not None:
            x = x.masked_fill(~real.to(x.device).unsqueeze(planned.features), 0)
        x = x if x.ndim == len(planned.shape) else x[None]
        step = max(
            1, _MOST_UNFOLDED // max(1, x[:1].numel() * torch.Size(layer.kernel_size).numel())
        )
        for start in range(0, len(x), step):
            patches = _patches(layer, x[start : start + step])
            own = None if real is None else real[start : start + step]
            rows = real_rows(
                patches, own if own is not None and own.shape == patches.shape[:-1] else None
            )
            yield from enumerate(rows.chunk(planned.groups, 1))
    else:
        yield 0, real_rows(x, real)
