"""The pruners that are at work, and the hooks by which every optimizer step reaches them."""

import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ._modules import views

if TYPE_CHECKING:
    from ._pruner import Pruner

_pruners: "weakref.WeakSet[Pruner]" = weakref.WeakSet()
_lock = threading.RLock()


def pruners() -> "list[Pruner]":
    with _lock:
        return list(_pruners)


def add(pruner: "Pruner") -> None:
    with _lock:
        _pruners.add(pruner)


def discard(pruner: "Pruner") -> None:
    with _lock:
        _pruners.discard(pruner)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    trained = [one for one in pruners() if one._is_trained_by(optimizer)]
    for pruner in trained:
        pruner._note(optimizer)
    if not (masking := [one for one in trained if one._masked]):
        return None

    def mask_gradients() -> None:
        for pruner in masking:
            pruner.apply_to_gradients()

    def masked(closure: Callable[[], object]) -> Callable[[], object]:
        def call() -> object:
            loss = closure()
            mask_gradients()
            return loss

        return call

    # A closure makes its gradients within the step, as Lightning's and LBFGS's do.
    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": masked(kwargs["closure"])}
    if len(args) > 1 and callable(args[1]):
        return (args[0], masked(args[1]), *args[2:]), kwargs
    mask_gradients()
    return None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    for pruner in pruners():
        if pruner._masked and optimizer in pruner._optimizers:
            pruner._current().apply(views(pruner._worked_on, [optimizer]))


register_optimizer_step_pre_hook(_before_step)
register_optimizer_step_post_hook(_after_step)
