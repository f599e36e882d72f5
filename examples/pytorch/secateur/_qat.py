"""Quantization-aware training, by hooks that leave a model's parameters as they are.

For the length of a forward pass, a module's weight attribute is shadowed by its fake-quantized
form. The outermost module that is called does this for all the weights inside it, because a parent
may use a child's weight without calling the child, as `nn.MultiheadAttention` does.
"""

import copy
import itertools
import weakref
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from . import _native
from ._arrays import export
from ._modules import Slot

_quantizers: "weakref.WeakValueDictionary[int, Quantizer]" = weakref.WeakValueDictionary()
_handles = itertools.count()


class Quantizer:
    """Owns the native pruner, and gives it a number that a compiled graph can hold."""

    def __init__(self, native: _native.Pruner, slots: dict[str, Slot]) -> None:
        self.native = native
        self.slots = slots
        self._register()

    def _register(self) -> None:
        self.calibrating = False
        self.handle = next(_handles)
        _quantizers[self.handle] = self

    def __getstate__(self) -> tuple[bytes, dict[str, Slot]]:
        return _native.to_bytes(self.native), self.slots

    def __setstate__(self, state: tuple[bytes, dict[str, Slot]]) -> None:
        self.native = _native.Checkpoint.from_bytes(state[0]).load_pruner()
        self.slots = state[1]
        self._register()

    def __deepcopy__(self, memo: dict[int, object]) -> "Quantizer":
        made = memo[id(self)] = Quantizer(self.native.copy(), {})
        made.slots = copy.deepcopy(self.slots, memo)
        return made

    def __call__(self, x: Tensor, name: str, activations: bool, layer: nn.Module) -> Tensor:
        if x.is_nested:
            parts = [self(part, name, activations, layer) for part in x.unbind()]
            return torch.nested.as_nested_tensor(parts, layout=x.layout)
        # Replicas share one state, which stays with the module that they were made from.
        given = x.to(self.slots[name].get().device) if "_is_replica" in layer.__dict__ else x
        needs_gate = torch.is_grad_enabled() and x.requires_grad
        result, _ = _fake_quantize(
            given, self.handle, name, activations, layer.training, needs_gate
        )
        return cast(Tensor, result).to(x.device)


@torch.library.custom_op(
    "secateur::fake_quantize", mutates_args=(), tags=torch.Tag.cudagraph_unsafe
)
def _fake_quantize(
    x: Tensor, handle: int, name: str, activations: bool, training: bool, needs_gate: bool
) -> tuple[Tensor, Tensor]:
    """The result, and where the gradient passes. Deciding that now keeps it right for a layer that
    runs again, with other scales, before its backward pass."""
    quantizer = _quantizers[handle]
    # Gradient checkpointing repeats a forward pass within the backward one.
    repeated = torch._C._current_graph_task_id() != -1
    observes = (training or quantizer.calibrating) and not repeated
    out = torch.empty_like(x)
    gate = torch.ones_like(x) if needs_gate else x.new_empty(0)
    quantizer.native.fake_quantize(
        name, activations, observes, export(x), export(out), export(gate) if needs_gate else None
    )
    return out, gate.bool()


@_fake_quantize.register_fake
def _(
    x: Tensor, handle: int, name: str, activations: bool, training: bool, needs_gate: bool
) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), (torch.empty_like(x) if needs_gate else x.new_empty(0)).bool()


def _keep_gate(ctx: Any, inputs: object, output: tuple[Tensor, Tensor]) -> None:  # noqa: ANN401
    # Not save_for_backward: a checkpointed block must save as many tensors when it is repeated on
    # its own as when its parent had quantized its weights.
    ctx.gate = output[1]


def _backward(ctx: Any, gradient: Tensor, _: object) -> tuple[Tensor | None, ...]:  # noqa: ANN401
    return torch.where(ctx.gate, gradient, 0), None, None, None, None, None


_fake_quantize.register_autograd(_backward, setup_context=_keep_gate)


class _Weights:
    """The two hooks of one module, for the weights inside it."""

    def __init__(self, quantizer: Quantizer, prefix: str) -> None:
        self.quantizer = quantizer
        self.prefix = prefix
        #: The path from the module, the attribute, and the weight's first name.
        self.weights: list[tuple[tuple[str, ...], str, str]] = []

    @staticmethod
    def find(module: Any, path: tuple[str, ...]) -> Any:  # noqa: ANN401
        for key in path:
            module = module._modules[key]
        return module

    def shadow(self, module: nn.Module, args: object) -> None:
        self.restore(module, args, None)  # an interrupt skips that hook
        shared: dict[str, Tensor] = {}
        for path, attribute, name in self.weights:
            layer = self.find(module, path)
            if "_shadowed_" + attribute not in layer.__dict__:
                weight = getattr(layer, attribute)
                if name not in shared:
                    shared[name] = self.quantizer(weight, name, False, layer)
                # A replica's weight is a plain attribute, which must come back.
                layer.__dict__["_shadowed_" + attribute] = (self.prefix, weight)
                layer.__dict__[attribute] = shared[name]

    def restore(self, module: nn.Module, args: object, result: object) -> None:
        for path, attribute, _ in self.weights:
            own = self.find(module, path).__dict__
            if "_shadowed_" + attribute in own and own["_shadowed_" + attribute][0] == self.prefix:
                own[attribute] = own.pop("_shadowed_" + attribute)[1]
                if "_is_replica" not in own:
                    del own[attribute]


class _Inputs:
    """The hook that quantizes a layer's input, or the query, key and value of attention."""

    def __init__(self, quantizer: Quantizer, name: str) -> None:
        self.quantizer = quantizer
        self.name = name

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        keys = (
            ("query", "key", "value") if isinstance(module, nn.MultiheadAttention) else ("input",)
        )
        done: list[tuple[Tensor, Tensor]] = []

        def quantized(x: object) -> object:
            if not isinstance(x, Tensor) or not x.is_floating_point():
                return x
            for before, after in done:
                if before is x:  # self-attention
                    return after
            done.append((x, self.quantizer(x, self.name, True, module)))
            return done[-1][1]

        return (
            (*[quantized(x) for x in args[: len(keys)]], *args[len(keys) :]),
            {key: quantized(x) if key in keys else x for key, x in kwargs.items()},
        )


def install(
    model: nn.Module,
    quantizer: Quantizer,
    weights: Sequence[tuple[str, str]],
    inputs: Sequence[str],
) -> list[RemovableHandle]:
    """`weights` are pairs of a name and its first name. `inputs` are the names of weights too."""
    handles = []
    hooks: dict[int, _Weights] = {}
    for name, owner in weights:
        *path, attribute = name.split(".")
        for depth in range(len(path) + 1):
            module = _Weights.find(model, tuple(path[:depth]))
            if id(module) not in hooks:
                own = hooks[id(module)] = _Weights(quantizer, ".".join(path[:depth]))
                handles.append(module.register_forward_pre_hook(own.shadow))
                handles.append(module.register_forward_hook(own.restore, always_call=True))
            hooks[id(module)].weights.append((tuple(path[depth:]), attribute, owner))
    # A module with several weights, or under several names, has one stream of inputs.
    layers = {model.get_submodule(name.rpartition(".")[0]): name for name in reversed(inputs)}
    for layer, name in layers.items():
        handles.append(layer.register_forward_pre_hook(_Inputs(quantizer, name), with_kwargs=True))
    return handles
