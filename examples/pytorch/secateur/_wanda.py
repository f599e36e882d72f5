"""Shows a pruner the inputs of the layers that Wanda ranks."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ._arrays import export
from ._core import Core
from ._modules import Slot

_PROJECTED = {"q_proj_weight": ["query"], "k_proj_weight": ["key"], "v_proj_weight": ["value"]}


def _inputs_of(slot: Slot, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """What the weight multiplies in this call, each tensor once."""
    if not isinstance(slot.module, nn.MultiheadAttention):
        return [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)][:1]
    keys = ["query", "key", "value"]
    given = dict(zip(keys, args, strict=False)) | kwargs
    return list(
        {id(given[key]): given[key] for key in _PROJECTED.get(slot.attribute, keys)}.values()
    )


def _accumulate(
    core: Core, slot: Slot, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    for x in _inputs_of(slot, args, kwargs):
        batch = torch.cat(x.unbind()) if x.is_nested else x
        # A replica's input is on another device than the state.
        core.native.accumulate_inputs(slot.name, export(batch.to(slot.get().device)))


@contextlib.contextmanager
def watching(core: Core, slots: Sequence[Slot]) -> Iterator[None]:
    # An embedding may share a linear layer's weight, and a layer may have several names.
    layers = {
        (slot.module, slot.attribute): slot
        for slot in slots
        if not isinstance(slot.module, nn.Embedding | nn.EmbeddingBag)
    }
    with contextlib.ExitStack() as stack:
        if layers:  # code that was compiled earlier would not call the hooks
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for slot in layers.values():
            hook = functools.partial(_accumulate, core, slot)
            stack.enter_context(slot.module.register_forward_pre_hook(hook, with_kwargs=True))
        yield
