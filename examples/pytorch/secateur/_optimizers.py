"""What is known of an optimizer's state, and what is not."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ._views import is_plain

#: The state in which PyTorch's own optimizers keep one number for each weight.
_ELEMENTWISE = frozenset(
    {
        *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer"),
        *("square_avg", "grad_avg", "acc_delta", "sum", "ax", "prev"),
    }
)


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def inner_of(optimizer: Optimizer) -> Optimizer | None:
    """The one that has the state, inside ZeRO or a wrapper of Lightning's or accelerate's."""
    for key in ("optim", "optimizer", "_optimizer"):
        if isinstance(inner := optimizer.__dict__.get(key), Optimizer):
            return inner
    return None


def elementwise_keys(optimizer: Optimizer) -> frozenset[str]:
    """Others use the same keys for other things: SOAP's `exp_avg_sq` is in a rotated basis. Their
    weights are masked after each step, so their state need not be."""
    home = inspect.unwrap(type(optimizer).step).__module__
    return _ELEMENTWISE if home.startswith("torch.optim.") else frozenset()


def elementwise_state(
    optimizers: Iterable[Optimizer], tensors: Mapping[str, Tensor]
) -> dict[str, dict[str, Tensor]]:
    """By the names of the tensors. Later optimizers win."""
    states = {}
    for optimizer in optimizers:
        if keys := elementwise_keys(optimizer):
            for name, tensor in tensors.items():
                if state := optimizer.state.get(tensor):
                    states[name] = {k: v for k, v in state.items() if k in keys and is_plain(v)}
    return states


def split_state(state: Mapping[Any, Any]) -> tuple[dict[str, Tensor], dict[Any, Any]]:
    """What the library can hold as tensors, and the rest."""
    plain = {
        key: value
        for key, value in state.items()
        if isinstance(key, str) and key and "/" not in key and is_plain(value)
    }
    return plain, {key: value for key, value in state.items() if key not in plain}
