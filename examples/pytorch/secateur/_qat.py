"""Quantization-aware training, by hooks that leave a model's parameters as they are.

For the length of a forward pass, a module's weight attribute is shadowed by its fake-quantized
form. The outermost module that is called does this for all the weights inside it, because a parent
may use a child's weight without calling the child, as `nn.MultiheadAttention` does.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from . import _native
from ._arrays import export
from ._core import Core, cores
from ._modules import Slot, descend
from ._ranks import is_sharded


def _quantize(core: Core, x: Tensor, name: str, activations: bool, layer: nn.Module) -> Tensor:
    if torch.compiler.is_exporting():
        raise _native.Error("secateur: a model under QAT cannot be exported; see round_weights")
    if x.is_nested:
        parts = [_quantize(core, part, name, activations, layer) for part in x.unbind()]
        return torch.nested.as_nested_tensor(parts, layout=x.layout)
    # Replicas share one state, which stays with the module that they were made from.
    given = x.to(core.slots[name].get().device) if "_is_replica" in layer.__dict__ else x
    needs_gate = torch.is_grad_enabled() and x.requires_grad
    result, _ = _fake_quantize(given, core.handle, name, activations, layer.training, needs_gate)
    return cast(Tensor, result).to(x.device)


@torch.library.custom_op(
    "secateur::fake_quantize", mutates_args=(), tags=torch.Tag.cudagraph_unsafe
)
def _fake_quantize(
    x: Tensor, handle: int, name: str, activations: bool, training: bool, needs_gate: bool
) -> tuple[Tensor, Tensor]:
    """The result, and where the gradient passes. Deciding that now keeps it right for a layer that
    runs again, with other scales, before its backward pass."""
    core = cores[handle]
    # Gradient checkpointing repeats a forward pass within the backward one.
    repeated = torch._C._current_graph_task_id() != -1
    observes = (training or core.calibrating) and not repeated
    if observes and activations:
        core.join_ranks()
    out = torch.empty_like(x)
    gate = torch.ones_like(x) if needs_gate else x.new_empty(0)
    _native.fake_quantize(
        core.native,
        name,
        activations,
        observes,
        export(x),
        export(out),
        export(gate) if needs_gate else None,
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
    passed = gradient * ctx.gate if gradient.is_sparse else torch.where(ctx.gate, gradient, 0)
    return passed, None, None, None, None, None


_fake_quantize.register_autograd(_backward, setup_context=_keep_gate)


class _Weights:
    """The two hooks of one module, for the weights inside it."""

    def __init__(self, core: Core, prefix: str) -> None:
        self.core = core
        self.prefix = prefix
        #: The path from the module, the attribute, and the weight's first name.
        self.weights: list[tuple[tuple[str, ...], str, str]] = []

    def shadow(self, module: nn.Module, args: object) -> None:
        self.restore(module, args, None)  # an interrupt skips that hook
        shared: dict[str, Tensor] = {}
        for path, attribute, name in self.weights:
            layer = descend(module, path)
            if layer is None or not hasattr(layer, attribute):
                raise _native.Error(f'secateur: the model no longer has the tensor "{name}"')
            if "_shadowed_" + attribute not in layer.__dict__:
                weight = getattr(layer, attribute)
                if is_sharded(weight):
                    if path:
                        continue  # FSDP gathers it when a module further in is called
                    raise _native.Error(f'secateur: QAT needs "{name}" whole, but it is a DTensor')
                if name not in shared:
                    shared[name] = _quantize(self.core, weight, name, False, layer)
                # A replica's weight is a plain attribute, which must come back.
                layer.__dict__["_shadowed_" + attribute] = (self.prefix, weight)
                layer.__dict__[attribute] = shared[name]

    def restore(self, module: nn.Module, args: object, result: object) -> None:
        for path, attribute, _ in self.weights:
            layer = descend(module, path)
            own = {} if layer is None else layer.__dict__
            if "_shadowed_" + attribute in own and own["_shadowed_" + attribute][0] == self.prefix:
                own[attribute] = own.pop("_shadowed_" + attribute)[1]
                if "_is_replica" not in own:
                    del own[attribute]


class _Inputs:
    """The hook that quantizes a layer's input, or the query, key and value of attention."""

    def __init__(self, core: Core, name: str) -> None:
        self.core = core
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
            done.append((x, _quantize(self.core, x, self.name, True, module)))
            return done[-1][1]

        return (
            (*[quantized(x) for x in args[: len(keys)]], *args[len(keys) :]),
            {key: quantized(x) if key in keys else x for key, x in kwargs.items()},
        )


class Hooks:
    """`weights` pairs slots with their first names. `inputs` are the slots of weights too."""

    def __init__(
        self, core: Core, weights: Sequence[tuple[Slot, str]], inputs: Sequence[Slot]
    ) -> None:
        self.handles: list[RemovableHandle] = []
        hooks: dict[nn.Module, _Weights] = {}
        for slot, owner in weights:
            for depth in range(len(slot.path) + 1):
                module = cast(nn.Module, descend(slot.root, slot.path[:depth]))
                if module not in hooks:
                    own = hooks[module] = _Weights(core, ".".join(slot.path[:depth]))
                    self.handles.append(module.register_forward_pre_hook(own.shadow))
                    self.handles.append(module.register_forward_hook(own.restore, always_call=True))
                hooks[module].weights.append((slot.path[depth:], slot.attribute, owner))
        self.shadows = list(hooks.items())
        # A module with several weights, or under several names, has one stream of inputs.
        for layer, name in {slot.module: slot.name for slot in reversed(inputs)}.items():
            hook = _Inputs(core, name)
            self.handles.append(layer.register_forward_pre_hook(hook, with_kwargs=True))
        self._forget_compiled_code()

    def remove(self) -> None:
        for module, hook in self.shadows:
            hook.restore(module, (), None)
        for handle in self.handles:
            handle.remove()
        self._forget_compiled_code()

    def _forget_compiled_code(self) -> None:
        """It would not notice that a module's hooks have changed."""
        if self.handles:
            torch.compiler.reset()
