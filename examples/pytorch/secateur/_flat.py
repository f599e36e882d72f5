"""Masks on the flat parameters of the first FullyShardedDataParallel."""

import sys
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ._masks import Mask
from ._native import Error

_wrappers: "weakref.WeakSet[Any]" = weakref.WeakSet()


class Piece(NamedTuple):
    """This rank's part of one tensor. It may be empty."""

    #: What the optimizer steps, and where in that the piece starts.
    parameter: Tensor
    offset: int
    values: Tensor
    #: The row-major index of its first element in the whole tensor.
    first: int

    def of(self, like: Tensor) -> Tensor:
        """The piece of a gradient, or of optimizer state."""
        return like.view(-1).narrow(0, self.offset, len(self.values))

    def cut(self, whole: Mask) -> Mask:
        return Mask(whole.numpy().ravel()[self.first : self.first + len(self.values)])


def note(modules: Iterable[nn.Module]) -> None:
    """A module does not know what wraps it, so the wrappers are kept here."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        _wrappers.update(one for one in modules if isinstance(one, fsdp.FullyShardedDataParallel))


def pieces() -> dict[tuple[nn.Module | None, str], Piece | None]:
    """For each tensor that is flattened now. It is None for a further name of a shared one."""
    found: dict[tuple[nn.Module | None, str], Piece | None] = {}
    for wrapper in _wrappers:
        handle = getattr(wrapper, "_handle", None)
        if handle is None or wrapper.training_state.name == "SUMMON_FULL_PARAMS":
            continue
        if handle._use_orig_params and not handle.uses_sharded_strategy:
            continue  # they keep their shapes
        flat = handle.flat_param
        shard = getattr(flat, "_local_shard", flat).detach()
        found |= {(one.module, one.param_name): None for one in flat._shared_param_infos}
        for i, (one, part) in enumerate(
            zip(flat._param_infos, flat._shard_param_infos, strict=True)
        ):
            offset, count = part.offset_in_shard or 0, part.numel_in_shard or 0
            values, first = shard.narrow(0, offset, count), part.intra_param_start_idx or 0
            found[one.module, one.param_name] = (
                Piece(flat._params[i], 0, values, first)
                if flat._params
                else Piece(flat, offset, values, first)
            )
    return found


def require_whole(model: nn.Module) -> None:
    if _wrappers and not {module for module, _ in pieces()}.isdisjoint(model.modules()):
        raise Error(
            "secateur: FullyShardedDataParallel has flattened the weights. Their masks hold, but "
            "make this call within its summon_full_params, or use fully_shard instead"
        )
