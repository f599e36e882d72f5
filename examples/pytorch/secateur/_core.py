"""The native pruner, as Python copies it, pickles it and spreads it over ranks."""

import copy
import itertools
import weakref

from . import _native, _ranks
from ._modules import Slot

cores: "weakref.WeakValueDictionary[int, Core]" = weakref.WeakValueDictionary()
_handles = itertools.count()


class Core:
    """Owns the native pruner, and gives it a number that a compiled graph can hold.

    `slots` are those of the weights that are quantized, or whose inputs are.
    """

    def __init__(self, native: _native.Pruner, slots: dict[str, Slot], distributed: bool) -> None:
        self.native, self.slots, self.distributed = native, slots, distributed
        self._register()

    def _register(self) -> None:
        self.calibrating = False
        #: The process group that the native pruner is of, and its shards.
        self.world: object = None
        self.shards: dict[str, _ranks.Shard] = {}
        self.handle = next(_handles)
        cores[self.handle] = self

    def __getstate__(self) -> tuple[bytes, dict[str, Slot], bool]:
        return _native.to_bytes(self.native), self.slots, self.distributed

    def __setstate__(self, state: tuple[bytes, dict[str, Slot], bool]) -> None:
        self.native = _native.Checkpoint.from_bytes(state[0]).load_pruner()
        _, self.slots, self.distributed = state
        self._register()

    def __deepcopy__(self, memo: dict[int, object]) -> "Core":
        made = memo[id(self)] = Core(self.native.copy(), {}, self.distributed)
        made.world, made.shards = self.world, self.shards
        made.slots = copy.deepcopy(self.slots, memo)
        return made

    def replace(self, native: _native.Pruner) -> None:
        """With that of one process."""
        self.native, self.world, self.shards = native, None, {}

    def present_world(self) -> object:
        return _ranks.world() if self.distributed else None

    def distribute(self, parts: _native.Model, shards: dict[str, _ranks.Shard]) -> None:
        world = self.present_world()
        self.native.distribute(parts, None if world is None else _ranks.Group())
        self.world, self.shards = world, shards

    def join_ranks(self) -> None:
        """For before a collective call: a process group may have started, or ended."""
        if not self.shards and self.present_world() is not self.world:
            self.distribute(_native.Model(), {})
