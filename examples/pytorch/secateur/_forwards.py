"""Stands in for one module's `forward`, and lends weights to layers for the length of a call.

Hooks come in pairs of which an interrupt skips the second, and `module.forward(x)` skips both.
"""

import copy
import functools
import inspect
import threading
import uuid
from collections.abc import Callable
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

_ALL = "_secateur_forwards"
_REPLICATE = "_replicate_for_data_parallel"
_LENT = "_secateur_lent_"

ForwardT = TypeVar("ForwardT", bound="Forward")


def _same(value: Tensor | None) -> Tensor | None:
    return value


def is_lent(layer: nn.Module, attribute: str) -> bool:
    return _LENT + attribute in layer.__dict__


def note_on(layer: nn.Module, attribute: str) -> object:
    """What the lender said of the loan."""
    return layer.__dict__.get(_LENT + attribute)


class Loans:
    """Attributes that hide a layer's own until `end`."""

    def __init__(self) -> None:
        self._undo: list[tuple[nn.Module, str, bool, object]] = []

    def hide(self, module: nn.Module, key: str, value: object) -> None:
        self._undo.append((module, key, key in module.__dict__, module.__dict__.get(key)))
        module.__dict__[key] = value

    def lend(
        self, layer: nn.Module, attribute: str, value: Tensor | None, note: object = None
    ) -> None:
        self.hide(layer, _LENT + attribute, note)
        lists: Any = layer._modules.get("parametrizations")
        if lists is not None and attribute in lists:  # its property would come first
            self.hide(lists[attribute], "forward", functools.partial(_same, value))
        else:
            self.hide(layer, attribute, value)

    def end(self) -> None:
        """It can be called again, if it is interrupted."""
        while self._undo:
            module, key, had, old = self._undo[-1]
            if had:
                module.__dict__[key] = old
            elif key in module.__dict__:
                del module.__dict__[key]
            self._undo.pop()


def forwards_of(module: nn.Module, kind: type[ForwardT]) -> list[ForwardT]:
    return [one for one in module.__dict__.get(_ALL, ()) if isinstance(one, kind)]


def _replicate(module: nn.Module) -> nn.Module:
    """DataParallel's copy would otherwise run the original."""
    replica = type(module)._replicate_for_data_parallel(module)  # type: ignore[no-untyped-call]
    del replica.__dict__[_ALL]
    for one in module.__dict__[_ALL]:
        if replica.__dict__.get(one.key) is module.__dict__.get(one.key):
            replica.__dict__.pop(one.key, None)
        twin = copy.copy(one)
        twin.module = replica
        twin.install()
    return replica  # type: ignore[no-any-return]


class Forward:
    """Subclasses define `run`. Calls of one module from several threads take turns."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.key = "forward"
        #: What the instance had in place of its class's method.
        self.inner: Callable[..., Any] | None = None
        self.is_removed = False
        #: The same in its copies.
        self.token = uuid.uuid4().int
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in self.__dict__.items() if key != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ |= state | {"_lock": threading.RLock()}

    def install(self) -> Self:
        own = self.module.__dict__
        # accelerate brings the weights in before it calls that one.
        self.key = "_old_forward" if "_hf_hook" in own and "_old_forward" in own else "forward"
        self.inner, own[self.key] = own.get(self.key), self
        own[_ALL] = (*own.get(_ALL, ()), self)
        own[_REPLICATE] = functools.partial(_replicate, self.module)
        return self

    def remove(self) -> None:
        """If another wrapper holds on to it, it only passes calls on."""
        own = self.module.__dict__
        self.is_removed = True
        own[_ALL] = tuple(one for one in own.get(_ALL, ()) if one is not self)
        for other in own[_ALL]:
            other.inner = self.inner if other.inner is self else other.inner
        if own.get("_old_forward") is self:
            own["_old_forward"] = self.__wrapped__
        elif own.get("forward") is self:
            own["forward"] = self.inner
            if self.inner is None:
                del own["forward"]
        if not own[_ALL]:
            del own[_ALL]
            own.pop(_REPLICATE, None)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """For `inspect.signature`, by which transformers chooses a model's inputs."""
        return self.inner or type(self.module).forward.__get__(self.module)

    @property
    def __func__(self) -> Callable[..., Any]:
        """accelerate binds this to the module anew, so that a deep copy calls its own."""

        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:  # noqa: ANN401
            own = [one for one in forwards_of(module, Forward) if one.token == self.token]
            if own or module is self.module:
                return (own or [self])[0](*args, **kwargs)
            return type(module).forward(module, *args, **kwargs)

        forward.__signature__ = inspect.signature(type(self.module).forward)  # type: ignore[attr-defined]
        return forward

    def __getattr__(self, name: str) -> Any:  # noqa: ANN401
        if name not in ("__name__", "__qualname__", "__code__"):
            raise AttributeError(name)
        return getattr(type(self.module).forward, name)

    def pass_on(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:  # noqa: ANN401
        if self.inner is None:
            return type(self.module).forward(self.module, *args, **kwargs)
        return self.inner(*args, **kwargs)

    def run(self, loans: Loans, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:  # noqa: ANN401
        raise NotImplementedError

    def __call__(self, *args: Any, **kwargs: Any) -> Any:  # noqa: ANN401
        if self.is_removed:
            return self.pass_on(args, kwargs)
        loans = Loans()
        if torch.compiler.is_dynamo_compiling():
            try:
                return self.run(loans, args, kwargs)
            finally:
                loans.end()
        with self._lock:
            try:
                try:
                    return self.run(loans, args, kwargs)
                finally:
                    loans.end()
            finally:
                loans.end()  # Ctrl-C may have come during the first
