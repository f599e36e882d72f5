"""What a weight costs to store and to use."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from ._calibration import Listener
from ._padding import arguments_of
from ._reports import Planned
from ._tracking import Tracked


def _grid_sizes(grid: Mapping[str, Any]) -> tuple[int, int, int]:
    """The bits of a code, the bytes for each scale, and those for the whole tensor."""
    name, scale = grid.get("format", ""), 4 if grid["scale_dtype"] == "float32" else 2
    if name:
        is_micro = name.startswith(("mx", "nv"))
        return 4 if "fp4" in name else 8, 1 if is_micro else scale, 4 * (name == "nvfp4")
    return grid["bits"], scale + (0 if grid["symmetric"] else math.ceil(grid["bits"] / 8)), 0


def stored_bytes(planned: Planned, width: int, kept: int, grid: Mapping[str, Any] | None) -> int:
    """In a packed file, dense or as a bitmask. `width` is the bytes of an unquantized element."""
    size, bits, scales = math.prod(planned.shape), 8 * width, 0
    if grid is not None and planned.scaled_in is not None:
        bits, each, once = _grid_sizes(grid)
        blocks = zip(planned.shape, planned.scaled_in, strict=True)
        scales = each * math.prod(-(-extent // block) for extent, block in blocks) + once
    rows = planned.shape[0] if len(planned.shape) > 1 else 1
    as_bitmask = -(-kept * bits // 8) + -(-size // 8) + 8 * (rows + 1)
    return min(-(-size * bits // 8), as_bitmask) + scales


class Products(Listener):
    """Counts the multiply-adds of dense weights, by their first names."""

    def __init__(self, plan: Mapping[str, Planned]) -> None:
        super().__init__(plan)
        self.counts: Counter[str] = Counter()

    def _add(self, tracked: Tracked, uses: int, parts: int = 1) -> None:
        """One of that many parts of the weight was used so often."""
        planned = self.plan[tracked.name]
        self.counts[planned.owner] += uses * math.prod(planned.shape) // parts

    def hear(self, tracked: Tracked, x: Tensor, real: Tensor | None, expert: int | None) -> None:
        planned = self.plan[tracked.name]
        rows = x.numel() // planned.shape[planned.axes[1]]
        self._add(tracked, rows, planned.shape[0] if planned.is_stack else 1)

    def see_call(
        self, tracked: Tracked, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if isinstance(module, nn.MultiheadAttention) and tracked.attribute == "in_proj_weight":
            given = arguments_of(module, args, kwargs)
            elements = sum(given[key].numel() for key in ("query", "key", "value"))
            self._add(tracked, elements // module.embed_dim, 3)
        else:
            super().see_call(tracked, module, args, kwargs)

    def see_convolution(
        self, tracked: Tracked, module: _ConvNd, args: tuple[Any, ...], y: Tensor
    ) -> None:
        """A kernel is used once for each position of its output, or if transposed of its input."""
        by_inputs = module.transposed and args
        places = (
            args[0].numel() // module.in_channels if by_inputs else y.numel() // module.out_channels
        )
        self._add(tracked, places)
