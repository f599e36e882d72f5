"""What the native pruner says of its plan and its rounds."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from . import _native


@dataclass(frozen=True)
class BudgetReport:
    """What one budget asked of its tensors, in the units or weights that its rule counts."""

    rule: int
    tensors: list[str]
    total: int
    target: int
    reached: int


@dataclass(frozen=True)
class RoundReport:
    """`weights` and `pruned` count the tensors that have a budget, and a shared weight once."""

    step: int
    budgets: list[BudgetReport]
    weights: int
    pruned: int


class Planned(NamedTuple):
    name: str
    #: The first name of a shared weight.
    owner: str
    shape: tuple[int, ...]
    masked: bool
    quantized: bool
    quantizes_inputs: bool
    #: What its criterion keeps a statistic of.
    statistic: Literal["nothing", "gradients", "inputs", "outputs"]
    #: Whether a round can rank it by the present gradient.
    reads_gradient: bool
    rule: int | None
    kind: _native.Kind
    #: Whether its scales follow from its present values alone.
    takes_latest_range: bool
    correct: Literal["best", "gptq", "sparsegpt", "admm"] | None
    #: Its criterion, if a rule ranks it.
    by: str | None
    #: The units that it loses, unless its budget is a pattern, or takes a ranking to tell.
    prune_count: int | None
    #: The extents of one unit of its mask, and of its scales.
    unit: tuple[int, ...] | None
    scaled_in: tuple[int, ...] | None
    #: Those of its outputs, its inputs and the layers of a stack.
    axes: tuple[int, int, int | None]
    groups: int
    bias: str


def plan_of(pruner: _native.Pruner) -> list[Planned]:
    return [Planned(*fields) for fields in pruner.plan()]
