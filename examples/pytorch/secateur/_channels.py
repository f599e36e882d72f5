"""What is known of the channels of a traced value, and of the tensors that make and read them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from . import _native

Integers: TypeAlias = NDArray[np.int64]
#: From a tensor, an axis and groups: which rows (0), columns (1) or elements (-1) are not zero.
Nonzero: TypeAlias = Callable[[Tensor, int, int], NDArray[np.bool_]]

# A channel's state is ZERO, LIVE, or between them the number of a cause: the channel was pruned,
# but for that cause it cannot go. So a sum has the higher state, and a product the lower.
# Earlier causes are higher, so the one that is reported is the first.
ZERO, LIVE = 0, 1 << 62


class LostError(Exception):
    """An operation cannot be followed. The message, if any, says why."""


@dataclass(frozen=True, eq=False)
class Flow:
    """A tensor that has layers' channels along one axis."""

    ids: Integers
    states: Integers
    #: From the end, as the rank may be unknown. Then it is -1.
    axis: int
    rank: int | None
    #: The product of the extents after the axis, if it is known.
    positions: int | None = None
    #: After a flatten, each channel or the whole run is repeated an unknown number of times.
    repeats: Literal["each", "whole"] | None = None
    #: Where a concatenation put an unknown number of channels that no layer made.
    gap: int | None = None

    @property
    def is_exact(self) -> bool:
        """Whether there is an id for each index of the axis."""
        return self.repeats is None and self.gap is None

    def known_rank(self) -> int:
        if self.rank is None:
            raise LostError("the rank of its input is unknown, so give an example")
        return self.rank

    def from_end(self, dim: object) -> int:
        if not isinstance(dim, int):
            raise LostError
        return dim if dim < 0 else dim - self.known_rank()

    def disturbed(self, cause: int, where: NDArray[np.bool_] | bool = True) -> "Flow":
        return replace(self, states=np.where(where, np.maximum(self.states, cause), self.states))


@dataclass(frozen=True, eq=False)
class Other:
    """Any other tensor or value."""

    shape: tuple[int, ...] | None = None
    #: Of the operation that hid some layer's channels in it.
    cause: int = LIVE
    #: The parameter or buffer that it is.
    tensor: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Count:
    """A number that shrinks with the channels of a flow: their count, or a multiple of it."""

    flow: Flow
    is_exact: bool = True


@dataclass(frozen=True, eq=False)
class Shape:
    flow: Flow | None


class Number(Enum):
    """One that shrinking does not change."""

    BATCH = 0
    ANY = 1


@dataclass(eq=False)
class Entry:
    """The channels of a tensor's rows and columns. A vector has only rows, whatever its rank."""

    rows: Integers
    columns: Integers
    groups: int
    #: The axes on which it makes channels, or can silence them. Masks must reach those.
    outputs: set[int] = field(default_factory=set)

    def along(self, axis: int) -> Integers:
        return self.columns if axis else self.rows


class Ledger:
    """Joins the channels that stay or go together, and notes their states where they are read."""

    def __init__(self, nonzero: Nonzero) -> None:
        self.nonzero, self.classes = nonzero, _native.ChannelClasses()
        self.entries: dict[Tensor, Entry] = {}
        self.causes: dict[int, str] = {}
        self._readings: list[tuple[Integers, Integers]] = []
        self._pruned: list[Integers] = []
        self.frozen: dict[Tensor, int] = {}
        #: Axes that `squeeze()` would drop if they were left with one channel.
        self.squeezed: list[Integers] = []

    def cause(self, text: str) -> int:
        number = LIVE - 1 - len(self.causes)
        self.causes[number] = text
        return number

    def _new(self, count: int) -> Integers:
        return np.array(self.classes.add(count), np.int64)

    def leaders(self, ids: Integers) -> Integers:
        return np.array(self.classes.leaders(ids.tolist()), np.int64)

    def join(self, a: Integers, b: Integers) -> None:
        self.classes.join(a.tolist(), b.tolist())

    def entry(self, tensor: Tensor, groups: int | None = None) -> Entry:
        """That of a weight with these groups, or else of a vector."""
        rows, columns = (
            (tensor.shape[0], tensor.shape[1] * groups) if groups else (tensor.numel(), 0)
        )
        if tensor not in self.entries:
            self.entries[tensor] = Entry(self._new(rows), self._new(columns), groups or 1)
        found = self.entries[tensor]
        if (len(found.rows), len(found.columns)) != (rows, columns):
            raise LostError("it shares a tensor with a layer that lays it out in another way")
        return found

    def vector(self, tensor: Tensor, ids: Integers, silences: bool = False) -> NDArray[np.bool_]:
        """Gives each channel an entry of the tensor, and says which of those are not zero."""
        entry = self.entry(tensor)
        self.join(entry.rows, ids)
        if silences and tensor.shape[0] == len(ids):
            entry.outputs.add(0)
        return self.nonzero(tensor, -1, 1)

    def pinned(self, count: int, cause: int = LIVE) -> Integers:
        """New channels, which cannot go."""
        ids = self._new(count)
        self.read(ids, cause)
        return ids

    def read(self, ids: Integers, states: Integers | int) -> None:
        self._readings.append((ids, np.broadcast_to(states, ids.shape)))

    def note(self, flow: Flow) -> None:
        self._pruned.append(flow.ids[flow.states != LIVE])

    def freeze(self, tensor: Tensor, cause: int) -> None:
        """For a tensor that something else uses as it is."""
        self.frozen[tensor] = max(cause, self.frozen.get(tensor, ZERO))

    def fit(self, flow: Flow, extent: int) -> Flow:
        """With an id for each index, now that the axis is known to have this many."""
        ids, states, count = flow.ids, flow.states, len(flow.ids)
        if flow.gap is not None and extent > count:
            ids = np.insert(ids, flow.gap, self.pinned(extent - count))
            states = np.insert(states, flow.gap, np.full(extent - count, LIVE))
        elif flow.repeats is not None and extent % count == 0:
            spread = np.repeat if flow.repeats == "each" else np.tile
            ids, states = spread(ids, extent // count), spread(states, extent // count)
        elif extent != count or flow.gap is not None:
            raise LostError(f"it has {extent} channels where {count} arrive")
        return replace(flow, ids=ids, states=states, repeats=None, gap=None)

    def verdicts(self) -> Integers:
        """The state of each channel where it is worst. Those that are ZERO can go."""
        leaders = self.leaders(np.arange(self.classes.size()))
        worst, is_pruned = np.zeros_like(leaders), np.zeros(len(leaders), np.bool_)
        for ids, states in self._readings:
            np.maximum.at(worst, leaders[ids], states)
        for tensor, cause in self.frozen.items():
            if (entry := self.entries.get(tensor)) is not None:
                np.maximum.at(worst, leaders[np.concatenate([entry.rows, entry.columns])], cause)
        for ids in self._pruned:
            is_pruned[leaders[ids]] = True
        return np.where(is_pruned, worst, LIVE)[leaders]
