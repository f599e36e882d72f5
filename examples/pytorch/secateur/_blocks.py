"""The parts of a model that `compress` works on one at a time."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from ._modules import unwrap

_LISTS = (nn.ModuleList, nn.ModuleDict)
#: A decoder layer with cross-attention has this many.
_MOST_MATRICES = 10


class Block(NamedTuple):
    name: str
    module: nn.Module
    #: Whether it is a member of a list of modules.
    is_listed: bool


def _children(module: nn.Module) -> dict[str, nn.Module]:
    return {key: unwrap(one) for key, one in module._modules.items() if one is not None}


def _within(module: nn.Module) -> Iterator[nn.Module]:
    """Experts run side by side, so however many there are, they make no series."""
    yield module
    for key, child in _children(module).items():
        if key != "experts":
            yield from _within(child)


def _count_matrices(module: nn.Module) -> int:
    tensors = (one for part in _within(module) for one in part._parameters.values())
    return sum(one is not None and one.ndim > 1 for one in tensors)


def _holds_series(module: nn.Module, least: int) -> bool:
    """Whether a list in it has that many members of one class, with several layers each."""
    for part in _within(module):
        if isinstance(part, (*_LISTS, nn.Sequential)):
            members = (one for one in _children(part).values() if _count_matrices(one) > 1)
            if max(Counter(map(type, members)).values(), default=0) >= least:
                return True
    return False


def _is_block(module: nn.Module, is_listed: bool) -> bool:
    if isinstance(module, _LISTS):
        return False
    if is_listed:
        return not _holds_series(module, 2)
    if isinstance(module, nn.Sequential) or _holds_series(module, 1):
        return False
    return not module._modules or _count_matrices(module) <= _MOST_MATRICES


def find_blocks(model: nn.Module) -> list[Block]:
    """The repeated members of its lists, and the other small modules that have parameters.

    Any choice gives a right result. It decides how much is run again, and how much is held.
    """
    found: dict[nn.Module, Block] = {}

    def visit(module: nn.Module, path: tuple[str, ...], is_listed: bool) -> None:
        if next(module.parameters(), None) is None:
            return
        if _is_block(module, is_listed):
            found.setdefault(module, Block(".".join(path), module, is_listed))
            return
        for key, child in _children(module).items():
            visit(child, (*path, key), isinstance(module, (*_LISTS, nn.Sequential)))

    visit(model, (), False)
    return list(found.values())
