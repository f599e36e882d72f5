"""The pruners that are at work, and the hooks by which PyTorch's events reach them."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.optim.swa_utils import AveragedModel

from . import _adapters, _flat, _loss_scale, _watching
from ._modules import descend, modules_of, unwrap
from ._optimizers import inner_of

if TYPE_CHECKING:
    from ._attachment import Attachment

#: The attribute under which a model has its pruners.
ATTACHED = "_secateur_pruners"

_pruners: "weakref.WeakSet[Attachment]" = weakref.WeakSet()
_lock = threading.RLock()
#: The optimizers that another one steps.
_inner: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
#: The models whose pruner was removed, which get none as averages either.
_plain: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def pruners() -> "list[Attachment]":
    with _lock:
        return list(_pruners)


def add(pruner: "Attachment") -> None:
    with _lock:
        _start()
        _pruners.add(pruner)


def discard(pruner: "Attachment") -> None:
    with _lock:
        _pruners.discard(pruner)
        _plain.add(pruner.model)


def attached_to(model: nn.Module) -> "tuple[Attachment, ...]":
    return tuple(model.__dict__.get(ATTACHED, ()))


def follow_copies(model: nn.Module) -> None:
    for pruner in attached_to(model):
        pruner._holder.follow_if_built()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if (inner := inner_of(optimizer)) is not None:
        _inner.add(inner)
    trained = [one for one in pruners() if one._is_trained_by(optimizer)]
    for pruner in trained:
        pruner._note(optimizer)
    if not (masking := [one for one in trained if one._masked]):
        return None

    def mask_gradients() -> None:
        for pruner in masking:
            pruner._holder.apply_to_gradients()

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
        pruner._after_step(optimizer, optimizer not in _inner)


def _before_registration(parent: nn.Module, key: str, child: nn.Module | None) -> None:
    if key == "_fsdp_wrapped_module":
        _flat.note([parent])
    if child is None or parent._modules.get(key) in (None, child):
        return
    for pruner in pruners():
        if parent in pruner._training.forwards:
            pruner._training.is_out_of_date = True
        if _adapters.method_of(child) is not None:
            pruner._holder.meet_adapter(child)


def keep_in_step(average: nn.Module, model: nn.Module) -> None:
    """Gives the average of a model's weights the masks and ranges that the model has."""
    for path, module in modules_of(unwrap(model)) if pruners() else ():
        twin = descend(unwrap(average), path) if ATTACHED in module.__dict__ else None
        if twin is not None and twin not in _plain:
            for position, pruner in enumerate(attached_to(module)):
                pruner._lead(twin, position)


@functools.cache
def _start() -> None:
    """Nothing of PyTorch's is touched until there is a pruner."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    nn.modules.module.register_module_module_registration_hook(_before_registration)
    _watching.start()
    _loss_scale.start()
    update = AveragedModel.update_parameters

    @functools.wraps(update)
    def update_with_pruners(self: AveragedModel, model: nn.Module) -> None:
        update(self, model)
        keep_in_step(self.module, model)

    AveragedModel.update_parameters = update_with_pruners  # type: ignore[method-assign]
