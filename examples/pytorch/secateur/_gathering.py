"""Listens to the passes of one stage: for the dense model's values, and then for statistics."""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from . import _native
from ._arrays import export
from ._calibration import Listener, listening
from ._native import NanError
from ._passes import Stop
from ._reports import Planned
from ._rows import count_features, real_rows, rows_of
from ._stages import Group, Wave, is_routed
from ._streams import Replay
from ._survey import summands
from ._tracking import Tracked

#: For a group and a batch, the dense model's values that the group is aimed by, in their order.
Aims: TypeAlias = defaultdict[tuple[Group, int], list[Tensor]]


class _Heard(NamedTuple):
    tracked: Tracked
    x: Tensor
    real: Tensor | None
    expert: int | None


class _Tap(Listener):
    """Calls `take` with each input of the groups. One that is aimed by its outputs has that too:
    the layer's own, or the residual stream once the layer has added to it."""

    sees_all, guesses_inputs = True, False

    def __init__(self, plan: Mapping[str, Planned], groups: Collection[Group]) -> None:
        super().__init__(plan)
        self._groups = {place: one for one in groups for place in one.leader.heard}
        self._held: dict[Group, _Heard] = {}
        self._outputs: dict[Group, Tensor] = {}
        self._awaited: set[Group | None] = set()
        self.batch = 0

    def take(self, group: Group, heard: _Heard, output: Tensor | None) -> None:
        raise NotImplementedError

    def _pass_on(self, group: Group, heard: _Heard, output: Tensor | None) -> None:
        with torch._C.DisableTorchFunction():
            self.take(group, heard, output)
        if len(group.use.inputs) == 1 and not is_routed(group.leader):
            self._awaited.discard(group)
        if not self._awaited:
            raise Stop

    def hear(self, tracked: Tracked, x: Tensor, real: Tensor | None, expert: int | None) -> None:
        group, heard = self._groups[tracked], _Heard(tracked, x, real, expert)
        if group.aim == "outputs":
            self._held[group] = heard
        else:
            self._pass_on(group, heard, None)

    def _see_output(self, group: Group, module: nn.Module, args: object, y: Tensor) -> None:
        if group in self._held and group.use.joins_stream:
            self._outputs[group] = y
        elif group in self._held:
            self._pass_on(group, self._held.pop(group), y)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:  # noqa: ANN401
        result = super().__torch_function__(func, types, args, kwargs)
        for one in summands(func, args, kwargs) if self._outputs else ():
            for group, y in list(self._outputs.items()):
                if one.untyped_storage() is y.untyped_storage():
                    del self._outputs[group]
                    self._pass_on(group, self._held.pop(group), result.reshape(y.shape))
        return result

    @contextlib.contextmanager
    def _installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for place, group in self._groups.items():
                if group.aim == "outputs":
                    hook = functools.partial(self._see_output, group)
                    stack.enter_context(place.layer.register_forward_hook(hook, prepend=True))
            stack.enter_context(listening(self, self._groups))
            yield

    def run(self, replay: Replay, stops_early: bool) -> None:
        """Over all the batches. If it `stops_early`, each ends with the last value it wants."""
        with self._installed():
            for self.batch in range(len(replay.stream)):
                self._awaited = {*self._groups.values(), *([] if stops_early else [None])}
                replay.run(self.batch)
                self._outputs.clear()
                while self._held:  # the model went another way than it did in the survey
                    self.take(*self._held.popitem(), None)


class DenseTap(_Tap):
    def __init__(
        self, plan: Mapping[str, Planned], groups: Collection[Group], home: torch.device
    ) -> None:
        super().__init__(plan, groups)
        self.aims: Aims = defaultdict(list)
        self._home = home

    def take(self, group: Group, heard: _Heard, output: Tensor | None) -> None:
        if (values := heard.x if group.aim == "inputs" else output) is not None:
            self.aims[group, self.batch].append(values.to(self._home, copy=True))


class Gathering(_Tap):
    """Feeds a solver for each part of a wave. `calibration` hears the inputs of the `ranked`."""

    def __init__(
        self,
        plan: Mapping[str, Planned],
        wave: Wave,
        aims: Aims,
        calibration: Listener,
        ranked: Collection[str],
    ) -> None:
        super().__init__(plan, wave)
        self.solvers = {
            (group, part): _native.Solver(count_features(group.leader.planned))
            for group, parts in wave.items()
            for part in parts
        }
        #: Those of every part, in this wave or not.
        self.tokens = Counter[tuple[Group, int]]()
        self._aims, self._calibration, self._ranked = aims, calibration, ranked

    def take(self, group: Group, heard: _Heard, output: Tensor | None) -> None:
        try:
            self._add(group, heard, output)
        except NanError as error:
            raise NanError(
                f'secateur: the input or output of "{group.leader.name}" is NaN or infinite in '
                f"batch {self.batch}"
            ) from error
        for one in group.members:
            if one.name in self._ranked:
                self._calibration.hear(one.places[0], *heard[1:])

    def _add(self, group: Group, heard: _Heard, output: Tensor | None) -> None:
        tracked, x, real, expert = heard
        rows = functools.partial(rows_of, group.leader.planned, tracked.layer)
        own = x if group.aim == "inputs" else output
        waiting = self._aims.get((group, self.batch))
        dense = waiting.pop(0).to(x.device) if waiting else None
        dense_rows = residuals = None
        if dense is not None and own is not None and dense.shape == own.shape:
            if group.aim == "inputs":
                dense_rows = rows(dense, real, expert)
            else:
                residuals = real_rows(dense.float() - own, real)
        for part, some in rows(x, real, expert):
            others = None if dense_rows is None else next(dense_rows)[1]
            self.tokens[group, part] += len(some)
            if len(some) and (solver := self.solvers.get((group, part))) is not None:
                solver.add(export(some), export(others), export(residuals))
