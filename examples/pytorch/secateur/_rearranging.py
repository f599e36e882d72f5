"""Where operations that leave zeros as they are put the channels. Each has PyTorch's arguments."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ._channels import Count, Flow, Ledger, LostError, Number, Shape


def _listed(values: Sequence[Any]) -> list[Any]:
    """Arguments that may come one by one, or as one sequence."""
    is_one = len(values) == 1 and isinstance(values[0], Sequence)
    return list(values[0] if is_one else values)


def spatial(x: Flow, dims: int, sizes: object = None) -> Flow:
    """For an operation on the last `dims` axes, which gives them these sizes if they are known."""
    if dims >= -x.axis:
        raise LostError("it works along the channels")
    extents: list[Any] = list(sizes) if isinstance(sizes, Sequence) else [sizes] * dims
    known = dims == -x.axis - 1 and all(isinstance(one, int) for one in extents)
    return replace(x, positions=math.prod(extents) if known else None)


def interpolate(x: Flow, *_: object, **__: object) -> Flow:
    return spatial(x, x.known_rank() - 2)


def flatten(x: Flow, start_dim: int = 0, end_dim: int = -1) -> Flow:
    if x.rank is None and (start_dim, end_dim) == (1, -1) and x.is_exact:
        return replace(x, rank=2, repeats="whole")
    first, last = x.from_end(start_dim), x.from_end(end_dim)
    merged = replace(x, rank=x.known_rank() - (last - first))
    if last < x.axis or first == last:
        return merged
    if first > x.axis:
        return replace(merged, axis=x.axis + last - first)
    if first == x.axis and x.positions == 1:
        return replace(merged, axis=last)
    if first == x.axis and x.is_exact and last == -1 and x.positions is not None:
        ids, states = np.repeat(x.ids, x.positions), np.repeat(x.states, x.positions)
        return replace(merged, ids=ids, states=states, axis=-1, positions=1)
    if x.is_exact and first == x.axis:
        return replace(merged, axis=last, positions=1 if last == -1 else None, repeats="each")
    if x.is_exact and last == x.axis and first > -x.known_rank():
        return replace(merged, repeats="whole")
    raise LostError("" if x.is_exact else "the sizes of its input are unknown, so give an example")


def reshape(ledger: Ledger, x: Flow, *shape: object) -> Flow:
    """The extent that takes the channels must be -1, or come from `size` and so shrink too."""
    target = _listed(shape)
    if len(target) == 1 and isinstance(target[0], Shape) and target[0].flow is not None:
        like = target[0].flow
        target = [size(like, dim) for dim in range(like.known_rank())]
    counts = [(at, one) for at, one in enumerate(target) if isinstance(one, Count)]
    place, count = counts[0] if counts else (None, None)
    if len(counts) > 1 or len(target) < 2:
        raise LostError
    if count is not None and not (x.is_exact and count.flow.is_exact):
        raise LostError("the sizes of its input are unknown, so give an example")
    if count is not None and len(count.flow.ids) != len(x.ids):
        raise LostError("its size comes from other channels")

    by_batch, is_second = target[0] is Number.BATCH, x.rank is not None and x.rank + x.axis == 1
    alone = all(one == 1 for one in target[2:])
    if count is not None and count.is_exact and x.axis == -1 and place == len(target) - 1:
        result = replace(x, rank=len(target))
    elif (
        count is not None
        and count.is_exact
        and place == 1
        and (is_second or (x.rank is None and alone))
        and (by_batch or (alone and x.positions == 1))
    ):
        positions = 1 if alone else x.positions
        result = replace(x, rank=len(target), axis=1 - len(target), positions=positions)
    elif alone and (
        (by_batch and target[1] == -1) or (place == 1 and count is not None and not count.is_exact)
    ):
        result = replace(flatten(x, 1), rank=len(target), axis=1 - len(target))
    else:
        raise LostError(
            "its sizes are fixed in the code, or mix the channels with another axis; "
            "x.flatten(1), x.view(x.size(0), -1) and sizes from x.size() can be followed"
        )
    if count is not None:
        ledger.join(count.flow.ids, x.ids)
    return result


def permute(x: Flow, *order: object, dims: object = None) -> Flow:
    axes = _listed(order or [dims])
    x = replace(x, rank=len(axes))
    axis = [x.from_end(one) for one in axes].index(x.axis) - len(axes)
    return replace(x, axis=axis, positions=1 if axis == -1 else None)


def transpose(x: Flow, dim0: int, dim1: int) -> Flow:
    order = list(range(-x.known_rank(), 0))
    a, b = x.from_end(dim0), x.from_end(dim1)
    order[a], order[b] = b, a
    return permute(x, order)


def reduce(x: Flow, dim: object = None, keepdim: bool = False, dtype: object = None) -> Flow:
    dims = {x.from_end(one) for one in _listed([dim])} if dim is not None else set()
    if not dims or x.axis in dims:
        raise LostError("it works along the channels")
    after = sum(one > x.axis for one in dims)
    positions = 1 if after == -x.axis - 1 or x.positions == 1 else None
    if keepdim:
        return replace(x, positions=positions)
    rank = None if x.rank is None else x.rank - len(dims)
    return replace(x, axis=x.axis + after, rank=rank, positions=positions)


def squeeze(x: Flow, dim: object = None) -> Flow:
    """PyTorch leaves an axis whose extent is not 1, so that must be known."""
    dims = [x.axis + 1] if dim is None else [x.from_end(one) for one in _listed([dim])]
    if x.positions != 1 or min(dims) <= x.axis:
        raise LostError("it is not known to drop only axes after the channels; give an example")
    return replace(x, axis=-1, rank=None) if dim is None else reduce(x, dims)


def unsqueeze(x: Flow, dim: int) -> Flow:
    rank = x.known_rank() + 1
    return replace(x, rank=rank, axis=x.axis - ((dim if dim < 0 else dim - rank) >= x.axis))


def index(x: Flow, key: object) -> Flow:
    items = list(key) if isinstance(key, tuple) else [key]
    if not all(one is None or one is ... or isinstance(one, int | slice) for one in items):
        raise LostError
    at = items.index(...) if ... in items else len(items)
    used = sum(isinstance(one, int | slice) for one in items)
    items[at : at + 1] = [slice(None)] * (x.known_rank() - used)
    place = [at for at, one in enumerate(items) if one is not None][x.axis]
    if items[place] != slice(None):
        raise LostError("it picks channels by their numbers")
    after = items[place + 1 :]
    return replace(
        x,
        axis=-1 - sum(not isinstance(one, int) for one in after),
        rank=sum(not isinstance(one, int) for one in items),
        positions=1 if x.positions == 1 or not any(isinstance(s, slice) for s in after) else None,
    )


def size(x: Flow | None, dim: object = None) -> object:
    """Of a flow, or of another tensor."""
    if dim is None:
        return Shape(x)
    if isinstance(dim, slice) and x is not None:
        return tuple(size(x, one) for one in range(x.known_rank())[dim])
    if dim == 0 and (x is None or x.rank != -x.axis):
        return Number.BATCH
    if x is not None and x.rank is None and isinstance(dim, int) and dim > 0:
        return Count(x, is_exact=False)
    return Count(x) if x is not None and x.from_end(dim) == x.axis else Number.ANY


#: By the name of the function or method.
OPERATIONS: dict[str, Callable[..., Flow]] = {
    "flatten": flatten,
    "getitem": index,
    "interpolate": interpolate,
    "permute": permute,
    "squeeze": squeeze,
    "transpose": transpose,
    "unsqueeze": unsqueeze,
    **dict.fromkeys(["mean", "sum", "amax", "amin"], reduce),
}
