"""Masks on the flat parameters of the first FullyShardedDataParallel."""

import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from ._arrays import export
from ._masks import Mask
from ._native import Error
from ._optimizers import elementwise_state
from ._tracking import Tracked
from ._views import is_plain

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


class FlatMasks:
    """Its calls do nothing, and say so, unless some of the tensors are flattened."""

    def __init__(self, masked: Mapping[str, Tracked], mask_of: Callable[[str], Mask]) -> None:
        self._masked, self._mask_of = masked, mask_of
        self._cut: dict[str, Mask] = {}

    def forget(self) -> None:
        """For when the masks have changed."""
        self._cut.clear()

    def _own_pieces(self) -> dict[str, Piece]:
        flat = pieces()
        tracked = self._masked.items() if flat else ()
        places = {name: (one.find_layer(), one.attribute) for name, one in tracked}
        if flat.keys().isdisjoint(places.values()):
            return {}
        own = {}
        for name, place in places.items():
            if place not in flat:
                whole = self._masked[name].get()
                own[name] = Piece(whole, 0, whole.detach().view(-1), 0)
            elif (piece := flat[place]) is not None:
                own[name] = piece
        return own

    def _mask(self, name: str, piece: Piece, parts: Iterable[Tensor]) -> None:
        if name not in self._cut:
            self._cut[name] = piece.cut(self._mask_of(name))
        for part in parts:
            self._cut[name]._bits.apply(export(part))

    def apply(self, optimizer: Optimizer | None) -> bool:
        own = self._own_pieces()
        stepped = {name: piece.parameter for name, piece in own.items()}
        states = elementwise_state([optimizer] if optimizer and own else [], stepped)
        for name, piece in own.items():
            self._mask(name, piece, [piece.values, *map(piece.of, states.get(name, {}).values())])
        return bool(own)

    def apply_to_gradients(self) -> bool:
        own = self._own_pieces()
        for name, piece in own.items():
            if is_plain(gradient := piece.parameter.grad):
                self._mask(name, piece, [piece.of(gradient)])
        return bool(own)
