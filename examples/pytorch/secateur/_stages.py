"""The order of `compress`'s work: a stage for each block, and passes within it."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ._blocks import Block
from ._passes import Passes
from ._reports import Planned
from ._rows import count_features, count_parts, geometry_of, is_solvable
from ._survey import Survey, Use
from ._tracking import Tracked

#: The statistics of one pass have at most the elements of four of the widest, or else this many.
_ROOM = 1 << 26


class Target(NamedTuple):
    """A tensor that the recipe masks or quantizes."""

    planned: Planned
    #: Under each of its names. Those that are `heard` come first.
    places: list[Tracked]
    #: Those whose inputs a solver can use.
    heard: list[Tracked]

    @property
    def name(self) -> str:
        return self.planned.name


@dataclass(eq=False)
class Group:
    """Weights that read one input, and so share its statistics."""

    members: list[Target]
    use: Use
    #: Which of the dense model's values its layers are aimed by.
    aim: Literal["inputs", "outputs"] | None = None

    @property
    def leader(self) -> Target:
        return self.members[0]


#: The parts of each group's weights whose statistics one pass gathers.
Wave = dict[Group, list[int]]


@dataclass
class Stage:
    name: str
    time: float
    #: Those that have or use its weights. None stands for the code between the blocks.
    blocks: set[Block | None] = field(default_factory=set)
    groups: list[Group] = field(default_factory=list)
    #: Those whose inputs are of no use, or never came.
    others: list[Target] = field(default_factory=list)

    def waves(self) -> Iterator[Wave]:
        """Each comes after all that its inputs depend on."""
        sizes = {one: count_features(one.leader.planned) ** 2 for one in self.groups}
        room = max(_ROOM, 4 * max(sizes.values(), default=0))
        ordered = sorted(self.groups, key=lambda one: one.use.depth)
        for _, groups in itertools.groupby(ordered, lambda one: one.use.depth):
            wave: Wave = {}
            left = room
            for group in groups:
                for part in range(count_parts(group.leader.planned)):
                    if left < sizes[group]:
                        yield wave
                        wave, left = {}, room
                    wave.setdefault(group, []).append(part)
                    left -= sizes[group]
            yield wave


def is_routed(target: Target) -> bool:
    """An expert gets other tokens in the dense model than in the compressed one."""
    return target.planned.is_stack or "experts" in target.places[0].place.path


def _aim_of(group: Group) -> Literal["inputs", "outputs"] | None:
    planned, use = group.leader.planned, group.use
    if is_routed(group.leader) or not any(one.planned.correct for one in group.members):
        return None
    if len(group.members) > 1 or len(planned.shape) > 2 or len(use.inputs) > 1 or not use.is_called:
        return "inputs"
    is_narrowing = planned.shape[planned.axes[0]] < count_features(planned)
    return "outputs" if use.joins_stream or is_narrowing else "inputs"


def stages_of(passes: Passes, survey: Survey, targets: Sequence[Target], aims: bool) -> list[Stage]:
    stages: dict[object, Stage] = {}
    groups: dict[object, Group] = {}
    for target in targets:
        if (use := survey.uses.get(target.name)) is None:
            block = passes.block_of(target.places[0])
            time = 0 if block is None else math.inf
            time = survey.calls[block].start if block in survey.calls else time
            name = "" if block is None else block.name
            stage = stages.setdefault(block, Stage(name, time))
            stage.blocks.update([block] if block in survey.calls else [])
            stage.others.append(target)
        else:
            block, time = next(iter(use.blocks)), use.time
            name = target.name if block is None else block.name
            stage = stages.setdefault(block or name, Stage(name, time))
            stage.blocks.update(use.blocks)
            key = name, *use.inputs, geometry_of(target.planned, target.places[0].layer)
            if key not in groups:
                stage.groups.append(groups.setdefault(key, Group([], use)))
            groups[key].members.append(target)
        stage.time = min(stage.time, time)
    for group in groups.values():
        group.aim = _aim_of(group) if aims else None
    return sorted(stages.values(), key=lambda one: one.time)


def settled_before(stages: Sequence[Stage], survey: Survey) -> set[Block]:
    """The blocks whose outputs none of these stages will change."""
    first = min((one.time for one in stages), default=math.inf)
    busy = {block for one in stages for block in one.blocks}
    return {block for block, calls in survey.calls.items() if calls.end < first} - busy


def _target_of(owner: Planned, names: Mapping[Tracked, Planned]) -> Target:
    """A head that is tied to an embedding is solved along its own axes."""
    heard = [place for place, one in names.items() if is_solvable(one, place.layer)]
    own = names[heard[0]] if heard else owner
    planned = owner._replace(kind=own.kind, axes=own.axes, groups=own.groups)
    return Target(planned, heard + [place for place in names if place not in heard], heard)


def targets_in(plan: Mapping[str, Planned], tracked: Mapping[str, Tracked]) -> list[Target]:
    names: dict[str, dict[Tracked, Planned]] = {}
    for one in plan.values():
        if one.masked or one.quantized:
            names.setdefault(one.owner, {})[tracked[one.name]] = one
    return [_target_of(plan[owner], own) for owner, own in names.items()]
