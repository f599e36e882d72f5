"""The outputs of finished blocks, which stand in for them in later passes.

Each pass calls the whole model, so whatever it does between its blocks stays right. A stream is
only a cache: a block whose output it lacks is run.
"""

from collections.abc import Callable, Container, Iterable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from ._blocks import Block
from ._passes import Passes, Stop, moved
from ._survey import Survey, is_storable

#: For each batch, the leaves of each block's output by the block's name. Those that no block is
#: left to read are on the meta device.
Stream: TypeAlias = list[dict[str, list[Any]]]

_META = torch.device("meta")


class Replay:
    """The handler of passes that end when the blocks of `last` have, and store the outputs of
    those that are `settled`."""

    def __init__(
        self,
        passes: Passes,
        survey: Survey,
        stream: Stream,
        last: Iterable[Block | None],
        settled: Container[Block],
    ) -> None:
        self.passes, self.calls, self.stream = passes, survey.calls, stream
        self.last, self.settled = set(last), settled

    def run(self, index: int) -> object:
        self._outputs, self._awaited = self.stream[index], set(self.last)
        self._blanks: dict[object, Tensor] = {}
        return self.passes.run(index)

    def _stand_in(self, leaf: object) -> object:
        """NaN would show if a value that the survey took for unused were used after all."""
        if not isinstance(leaf, Tensor):
            return leaf
        if not leaf.is_meta:
            return leaf.to(self.passes.home, copy=True)  # the model may write it
        if (key := (leaf.shape, leaf.stride(), leaf.dtype)) not in self._blanks:
            blank = torch.empty_like(leaf, device=self.passes.home)
            self._blanks[key] = blank.fill_(torch.nan if leaf.is_floating_point() else 0)
        return self._blanks[key]

    def _store(self, block: Block, result: object) -> None:
        leaves, structure = tree_flatten(result)
        if structure != self.calls[block].structure or not all(map(is_storable, leaves)):
            return
        outputs = self._outputs
        outputs[block.name] = moved(leaves, self.passes.home, copy=True)
        for other, calls in self.calls.items():
            is_changed = other is block or block in calls.readers
            is_read = (one is not None and one.name in outputs for one in calls.readers)
            if is_changed and other.name in outputs and all(is_read):
                outputs[other.name] = moved(outputs[other.name], _META)

    def __call__(self, block: Block, run: Callable[[], Any]) -> Any:  # noqa: ANN401
        calls = self.calls.get(block)
        if calls is None:
            return run()
        if calls.structure is not None and block.name in self._outputs:
            result = tree_unflatten(map(self._stand_in, self._outputs[block.name]), calls.structure)
        else:
            result = run()
            if calls.structure is not None and block in self.settled:
                self._store(block, result)
        if not calls.is_repeated:
            self._awaited.discard(block)
        if not self._awaited:
            raise Stop
        return result
