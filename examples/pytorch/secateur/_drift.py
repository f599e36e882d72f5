"""A loss that needs no labels: how far a model's outputs are from those of the dense one."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from ._padding import arguments_of
from ._passes import Arguments, tensors_in


def _logits_in(output: object) -> Tensor | None:
    found = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    return found if isinstance(found, Tensor) and found.ndim > 1 and found.shape[-1] > 1 else None


class Drift:
    """For one batch. Where the output has `logits` it is the mean KL divergence of their
    predictions, and otherwise the squared error over the dense output's squares."""

    def __init__(self, dense: object, model: nn.Module, batch: Arguments) -> None:
        given = arguments_of(model, *batch)
        own = "decoder_attention_mask" if "decoder_attention_mask" in given else "attention_mask"
        self._mask = given.get(own)
        self._is_logits = _logits_in(dense) is not None
        self._dense = [one.to("cpu", copy=True) for one in self._parts(dense)]
        self.is_blind = not self._dense

    def _parts(self, output: object) -> list[Tensor]:
        """Without padding."""
        found = tensors_in(_logits_in(output) if self._is_logits else output)
        found = [one for one in found if one.is_floating_point()]
        if not isinstance(self._mask, Tensor) or self._mask.ndim != 2:
            return found
        real = self._mask != 0
        return [x[real.to(x.device)] if x.shape[:-1] == real.shape else x for x in found]

    def __call__(self, output: object) -> float:
        error = whole = 0.0
        for old, new in zip(self._dense, self._parts(output), strict=True):
            # In pieces, since float64 logits are large.
            rows = (torch.split(one[None, None].flatten(0, -2), 64) for one in (old, new))
            for a, b in ((a.to(b.device).double(), b.double()) for a, b in zip(*rows, strict=True)):
                if self._is_logits:
                    own = a.log_softmax(-1)
                    terms = functional.kl_div(
                        b.log_softmax(-1), own, reduction="none", log_target=True
                    )
                    error += terms.masked_fill(own.isneginf(), 0).sum().item()
                    whole += len(a)
                else:
                    error += (a - b).square().sum().item()
                    whole += a.square().sum().item()
        return error / (whole or 1)
