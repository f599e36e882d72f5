"""How values flow between a model's blocks and layers, as one run of it shows."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_structure

from ._blocks import Block
from ._calibration import Listener, listening
from ._passes import Passes, moved, tensors_in
from ._reports import Planned
from ._tracking import Tracked
from ._watching import version_of

_SUMS = (torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__)
#: What takes values out of PyTorch, where they can no longer be followed.
_READS = (
    *(Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__),
    *(Tensor.__bool__, Tensor.__int__, Tensor.__index__, Tensor.__float__),
)


def summands(func: object, args: Sequence[object], kwargs: object) -> Sequence[Any]:
    """Those of a plain sum of two tensors of one shape, or else nothing."""
    if func not in _SUMS or kwargs or len(args) != 2:
        return ()
    a, b = args
    return args if isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape else ()


def is_storable(leaf: object) -> bool:
    if isinstance(leaf, Tensor):
        return type(leaf) is Tensor and leaf.layout == torch.strided and not leaf.is_nested
    return leaf is None or type(leaf) in (bool, int, float, str)


@dataclass
class Use:
    """How a weight was used, in the first batch that used it."""

    time: int
    #: How many of the surveyed layers come before it, on the longest path.
    depth: int
    batch: int
    #: None stands for the code between the blocks.
    blocks: dict[Block | None, None] = field(default_factory=dict)
    #: For each time, something that is equal only for the same input.
    inputs: list[object] = field(default_factory=list)
    #: Whether its layer was called, and so has an output.
    is_called: bool = False
    #: Whether that is added to a value from before it, as to a residual stream.
    joins_stream: bool = False


@dataclass
class Calls:
    """How a block was called."""

    start: int
    end: int = 0
    #: The blocks that use its output. None stands for a use that lasts to the end.
    readers: set[Block | None] = field(default_factory=set)
    is_repeated: bool = False
    #: That of its output, if the output is all that the model takes from it, and can be stored.
    structure: TreeSpec | None = None


class _Origin(NamedTuple):
    #: The blocks whose outputs it was computed from, outside any block.
    sources: frozenset[Block] = frozenset()
    #: The block within which it was written.
    maker: Block | None = None
    depth: int = 0
    #: The weight whose layer returned it.
    layer: str | None = None


class Survey(Listener):
    """Follows storages, so that views and writes in place need no rules of their own.

    It runs the first batch of each structure, and more for as long as any weight is unused.
    """

    sees_all, guesses_inputs = True, False

    def __init__(self, passes: Passes, plan: Mapping[str, Planned], weights: list[Tracked]) -> None:
        super().__init__(plan)
        self.uses: dict[str, Use] = {}
        self.calls: dict[Block, Calls] = {}
        self._clock, self._home = itertools.count(1), passes.home
        self._leaking: set[Block] = set()
        owners, structures = {plan[one.name].owner for one in weights}, []
        with contextlib.ExitStack() as stack:
            stack.enter_context(passes.running(self._enter))
            for one in weights:
                if one.attribute == "weight" and self.hears_calls_of(one):
                    hook = functools.partial(self._see_output, plan[one.name].owner)
                    stack.enter_context(one.layer.register_forward_hook(hook, prepend=True))
            stack.enter_context(listening(self, weights))
            for index, batch in enumerate(passes.batches):
                if tree_structure(batch) not in structures or self.uses.keys() != owners:
                    structures.append(tree_structure(batch))
                    self._begin(index)
                    for leaf in tensors_in(passes.run(index)):
                        self._read(self._origin(leaf))
        for block, calls in self.calls.items():
            if block in self._leaking or calls.is_repeated:
                calls.structure = None

    def _begin(self, batch: int) -> None:
        self._batch = batch
        self._block: Block | None = None
        self._entered: set[Block] = set()
        self._origins: weakref.WeakKeyDictionary[object, _Origin] = weakref.WeakKeyDictionary()
        self._numbers: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()

    def _origin(self, x: Tensor) -> _Origin:
        return self._origins.get(x.untyped_storage(), _Origin()) if _has_storage(x) else _Origin()

    def _mark(self, x: Tensor, origin: _Origin) -> None:
        if _has_storage(x):
            self._origins[x.untyped_storage()] = origin

    def _read(self, origin: _Origin) -> None:
        for source in origin.sources:
            self.calls[source].readers.add(self._block)

    def _enter(self, block: Block, run: Callable[[], Any]) -> Any:  # noqa: ANN401
        calls = self.calls.setdefault(block, Calls(next(self._clock)))
        calls.is_repeated |= block in self._entered
        self._entered.add(block)
        if self._block is not None:  # it is shared with the block that calls it
            self._leaking.add(block)
            return run()
        self._block = block
        result = run()
        leaves, structure = tree_flatten(result)
        if not all(map(is_storable, leaves)) or (calls.end and calls.structure != structure):
            self._leaking.add(block)
        else:  # as a stored output is, it shares memory with nothing
            result = moved(result, self._home, copy=True)
        for leaf in tensors_in(result):
            self._mark(leaf, _Origin(frozenset({block}), None, self._origin(leaf).depth))
        self._block, calls.structure = None, structure
        calls.end = calls.end or next(self._clock)
        return result

    def hear(self, tracked: Tracked, x: Tensor, real: Tensor | None, expert: int | None) -> None:
        origin = self._origin(x)
        self._read(origin)
        first = Use(next(self._clock), origin.depth, self._batch)
        use = self.uses.setdefault(self.plan[tracked.name].owner, first)
        use.blocks[self._block] = None
        if use.batch == self._batch:
            number = next(self._clock)
            if _has_storage(x):
                number = self._numbers.setdefault(x.untyped_storage(), number)
            use.inputs.append((number, x.storage_offset(), x.shape, x.stride(), version_of(x)))
        # Whatever is computed from the weight is then deeper than its input.
        self._mark(getattr(tracked.layer, tracked.attribute), _Origin(depth=use.depth + 1))

    def _see_output(self, name: str, module: nn.Module, args: object, y: object) -> None:
        if isinstance(y, Tensor) and (use := self.uses.get(name)) is not None:
            use.is_called, origin = True, self._origin(y)
            self._mark(y, origin._replace(depth=max(origin.depth, use.depth + 1), layer=name))

    def _see_sum(self, y: Tensor, other: Tensor) -> None:
        """Two layers that run side by side must not both make up for one error."""
        own = self._origin(y)
        is_here = own.maker is self._block and self._block is not None
        if own.layer is not None and is_here and self._origin(other).depth < own.depth:
            self.uses[own.layer].joins_stream = True

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:  # noqa: ANN401
        for y, other in itertools.permutations(summands(func, args, kwargs), 2):
            self._see_sum(y, other)
        given = [(one, version_of(one)) for one in tensors_in((args, kwargs))]
        result = super().__torch_function__(func, types, args, kwargs)
        storages = {one.untyped_storage() for one, _ in given if _has_storage(one)}
        written = [one for one, version in given if version_of(one) != version]
        written += [
            one
            for one in tensors_in(result)
            if _has_storage(one) and one.untyped_storage() not in storages
        ]
        if not written and func not in _READS:
            return result
        origins = [self._origin(one) for one, _ in given]
        self._leaking.update(one.maker for one in origins if one.maker not in (None, self._block))
        sources = frozenset[Block]().union(*(one.sources for one in origins))
        origin = _Origin(sources, self._block, max((one.depth for one in origins), default=0))
        if self._block is not None or func in _READS:
            self._read(origin)
            origin = origin._replace(sources=frozenset())
        for one in written:
            self._mark(one, origin)
        return result


def _has_storage(x: Tensor) -> bool:
    return x.layout == torch.strided and not x.is_nested
