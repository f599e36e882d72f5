"""The native pruner, as Python copies it, pickles it and spreads it over ranks."""

import copy
import itertools
import weakref
from typing import TYPE_CHECKING, Any

from torch import Tensor

from . import _native, _ranks
from ._lineage import Samples, is_averaging
from ._reports import plan_of
from ._tracking import Tracked
from ._views import is_plain

if TYPE_CHECKING:
    from ._fake_quantize import Pass

cores: "weakref.WeakValueDictionary[int, Core]" = weakref.WeakValueDictionary()
_handles = itertools.count()


class Core:
    """Owns the native pruner, and gives it a number that a compiled graph can hold."""

    def __init__(self, native: _native.Pruner, distributed: bool) -> None:
        self.distributed = distributed
        #: The weights that are quantized, or whose inputs are.
        self.slots: dict[str, Tracked] = {}
        #: Those, and the tensors that are masked.
        self.tracked: dict[str, Tracked] = {}
        #: Whether the weights are the values of their codes, so that their scales must stay.
        self.is_rounded = False
        self._start(native)

    def _start(self, native: _native.Pruner) -> None:
        self.calibrating = False
        #: Whether the ranks may make different numbers of optimizer steps, as under `Join`.
        self.steps_are_uneven = False
        self.handle = next(_handles)
        cores[self.handle] = self
        self.replace(native)

    def replace(self, native: _native.Pruner) -> None:
        """With that of one process."""
        self.native = native
        #: The process group that the native pruner is of, and its shards.
        self.world: object = None
        self.shards: dict[str, _ranks.Shard] = {}
        #: Another object whenever the masks change.
        self.generation = object()
        self.passes: dict[tuple[str, bool], list[Pass]] = {}
        #: Among ranks, the layers whose activations each measures alone until they next meet, and
        #: the first batch that this one refused.
        self.measured: list[str] = []
        self.refusal: _native.Error | None = None
        self._original: weakref.ref[Core] | None = None
        self._samples = Samples()
        self._is_behind = self._is_average = False
        #: How often each weight has been found written.
        self.writes: dict[str, int] = {}
        plan = plan_of(native)
        self.quantized = {one.name for one in plan if one.quantized}
        self.latest_ranges = {one.name for one in plan if one.quantized and one.takes_latest_range}
        self.has_streams = any(one.quantizes_inputs for one in plan)

    def __getstate__(self) -> tuple[Any, ...]:
        own = self.slots, self.tracked, self.distributed, self.is_rounded
        return _native.to_bytes(self.native), *own

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        data, self.slots, self.tracked, self.distributed, self.is_rounded = state
        self._start(_native.Checkpoint.from_bytes(data).load_pruner())

    def __deepcopy__(self, memo: dict[int, object]) -> "Core":
        made = memo[id(self)] = Core(self.native.copy(), self.distributed)
        made.world, made.shards, made.is_rounded = self.world, self.shards, self.is_rounded
        made._original, made.generation = weakref.ref(self), self.generation
        made.slots, made.tracked = (copy.deepcopy(one, memo) for one in (self.slots, self.tracked))
        return made

    # A copy that is given its weights, as an average is, never sees the data. Its ranges would stay
    # those of the day that it was made, so it takes the original's until it observes for itself.

    def note_write(self, name: str, weight: Tensor) -> "Core | None":
        """Returns the original, if this is an average that lacks its latest masks."""
        self.writes[name] = self.writes.get(name, 0) + 1
        original = self._original() if self._original else None
        if (original is None and not self.is_rounded) or _ranks.is_sharded(weight):
            return None
        if (change := self._samples.change(name, weight)) is None:
            return None
        self._is_behind, self.is_rounded = True, False
        if original is None or original.generation is self.generation or original.shards:
            return None
        source = original.tracked[name].find()
        if not self._is_average and is_plain(source) and source.shape == weight.shape:
            self._is_average = is_averaging(*change, source)
        return original if self._is_average else None

    def catch_up(self) -> None:
        if self._is_behind and self._original and (original := self._original()) is not None:
            _native.take_ranges(self.native, original.native)
        self._is_behind = False

    def go_own_way(self) -> None:
        self._original, self.is_rounded = None, False

    def note_rounding(self) -> None:
        self.is_rounded, self._samples = True, Samples()

    def take_state_of(self, other: "Core") -> None:
        self.native, self.generation = other.native.copy(), other.generation
        self.world, self.shards = other.world, other.shards

    # Ranks

    def present_world(self) -> object:
        return _ranks.world() if self.distributed else None

    def distribute(self, parts: _native.Model, shards: dict[str, _ranks.Shard]) -> None:
        world = self.present_world()
        self.native.distribute(parts, None if world is None else _ranks.Group())
        self.world, self.shards = world, shards

    def meet(self) -> None:
        """For before a collective call. Ranks observe alone, since they may make different calls,
        and here they share what they have seen."""
        if not self.shards and self.present_world() is not self.world:  # it has started, or ended
            self.distribute(_native.Model(), {})
        if self.world is not None and self.has_streams:
            _native.share_ranges(self.native)
        if self.measured:
            refusal, self.refusal = self.refusal, None
            with _ranks.together(True):
                if refusal is not None:
                    raise refusal
        for name in self.measured:
            self.native.share_measured(name)
