"""Which rows of a layer's input are padding, by the masks that the modules above it were given."""

import contextlib
import inspect
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

#: Arguments that mark the real tokens of a module's own sequence. A decoder's comes first, since
#: an encoder gets the other as its own.
_REAL = ("decoder_attention_mask", "attention_mask")
#: Those that mark the padding, as PyTorch's layers have it.
_PADDED = ("tgt_key_padding_mask", "src_key_padding_mask")
#: Another sequence that a module attends to, and its mask.
_ATTENDED = (
    ("encoder_hidden_states", "encoder_attention_mask"),
    ("key", "key_padding_mask"),
    ("value", "key_padding_mask"),
)


class _Scope(NamedTuple):
    module: nn.Module
    #: [batch, length]: whether each token is real.
    real: Tensor | None
    is_batch_first: bool
    attended: list[tuple[Tensor, Tensor]]


def arguments_of(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """By name, with None for those that are left out."""
    names = list(inspect.signature(type(module).forward).parameters)[1:]
    return dict.fromkeys(names) | dict(zip(names, args, strict=False)) | kwargs


def _real_in(key: str, mask: object) -> Tensor | None:
    if not isinstance(mask, Tensor) or not 2 <= mask.ndim <= 4:
        return None
    if mask.is_floating_point() and (mask.min() < 0 or mask.max() == 0):
        allowed = mask > -1000  # it is added to the scores
    else:
        allowed = (mask == 0) if key.endswith("padding_mask") else (mask != 0)
    # A token is padding if no query of any head may attend to it.
    return allowed if mask.ndim == 2 else allowed.flatten(1, -2).any(1)


class Padding(threading.local):
    def __init__(self) -> None:
        self._scopes: list[_Scope] = []

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if any(one.module is module for one in self._scopes):  # an interrupt skipped `_leave`
            self._leave(module, (), None)
        given = arguments_of(module, args, kwargs)
        outer = self._scopes[-1] if self._scopes else _Scope(module, None, True, [])
        real, attended = outer.real, list(outer.attended)
        crosses = any(
            given.get(key) is not None for key in ("key_value_states", "encoder_hidden_states")
        )
        if (key := next((one for one in (*_REAL, *_PADDED) if one in given), None)) is not None:
            mask = given[key]
            # Further in, transformers passes on forms of the mask that it was given, or none.
            if isinstance(mask, Tensor) and (mask.ndim == 2 or (real is None and not crosses)):
                real = _real_in(key, mask)
            elif mask is None and "input_ids" in given:
                real = None
        for source, key in _ATTENDED:
            x, found = given.get(source), _real_in(key, given.get(key))
            if isinstance(x, Tensor) and found is not None:
                attended.append((x, found))
        attention = module._modules.get("self_attn", module)
        is_batch_first = getattr(attention, "batch_first", outer.is_batch_first)
        self._scopes.append(_Scope(module, real, is_batch_first, attended))

    def _leave(self, module: nn.Module, args: object, result: object) -> None:
        while self._scopes and self._scopes.pop().module is not module:
            pass

    def is_within(self, module: nn.Module) -> bool:
        return any(one.module is module for one in self._scopes)

    def real_rows(self, x: Tensor, features: int = -1) -> Tensor | None:
        """In the shape of `x` without its features, or None if no mask fits it."""
        if not self._scopes or x.is_nested:
            return None
        scope = self._scopes[-1]
        attended = [real for source, real in scope.attended if source is x]
        if (real := attended[0] if attended else scope.real) is None:
            return None
        rows = x.movedim(features, -1).shape[:-1]
        real = (real if scope.is_batch_first else real.T).to(x.device)
        if rows[:2] == real.shape:
            return real.view(*real.shape, *[1] * (len(rows) - 2)).expand(rows)
        if rows == real.shape[::-1]:
            return real.T
        return real.flatten() if rows == (real.numel(),) else None

    @contextlib.contextmanager
    def following(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module in modules:
                stack.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            yield
