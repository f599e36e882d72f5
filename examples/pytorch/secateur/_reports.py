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


def plan_of(pruner: _native.Pruner) -> list[Planned]:
    return [Planned(*fields) for fields in pruner.plan()]
