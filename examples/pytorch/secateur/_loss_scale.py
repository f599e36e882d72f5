"""The factor by which a `GradScaler` has multiplied the gradients."""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer

#: The scaler that scaled the latest loss, and its record of that step, which `update` replaces.
_latest: "tuple[weakref.ref[GradScaler], dict[int, Any]] | None" = None


def start() -> None:
    """Nothing leads from a gradient to its scaler, so scalers report here."""
    scale = GradScaler.scale

    @functools.wraps(scale)
    def reporting(self: GradScaler, outputs: Any) -> Any:  # noqa: ANN401
        global _latest
        if self.is_enabled():
            _latest = weakref.ref(self), self._per_optimizer_states
        return scale(self, outputs)

    GradScaler.scale = reporting  # type: ignore[method-assign]


def _dense(gradients: dict[str, Tensor | None]) -> dict[str, Tensor]:
    return {name: one for name, one in gradients.items() if one is not None and not one.is_sparse}


def has_overflowed(gradients: dict[str, Tensor | None]) -> bool:
    """As a scaler lets them do now and then, to find its limit."""
    if _latest is None or _latest[0]() is None:
        return False
    return not torch.nn.utils.get_total_norm(_dense(gradients).values(), float("inf")).isfinite()


def unscaled(
    gradients: dict[str, Tensor | None], optimizers: Iterable[Optimizer]
) -> dict[str, Tensor | None] | None:
    """None if they have overflowed."""
    if _latest is None or (scaler := _latest[0]()) is None:
        return gradients
    if has_overflowed(gradients):
        return None
    record = _latest[1]
    own = [record[id(one)] for one in optimizers if id(one) in record] or record.values()
    if record is not scaler._per_optimizer_states or any(
        one["stage"] != OptState.READY for one in own
    ):
        return gradients
    factor = scaler.get_scale()
    return {name: one / factor for name, one in _dense(gradients).items()}
