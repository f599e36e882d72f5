"""A model's forward pass as torch.fx graphs. Nothing here changes the model."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, fx, nn

from ._modules import unwrap
from ._native import Error

#: An input of the model, or a tuple of its positional arguments.
Example: TypeAlias = Tensor | tuple[object, ...] | None


class Trace(NamedTuple):
    #: Has the model's tensors, and whatever constants the graph needs.
    root: nn.Module
    graph: fx.Graph
    #: Of the tensors that an example gave.
    shapes: dict[fx.Node, tuple[int, ...]]


def standard_class(module: nn.Module) -> type[nn.Module] | None:
    """The class of torch.nn that computes what the module does, if there is one."""
    own = type(module)
    base = next(one for one in own.__mro__ if one.__module__.startswith("torch.nn.modules."))
    methods = ("forward", "_conv_forward")
    same = all(getattr(own, name, None) is getattr(base, name, None) for name in methods)
    return base if same and "forward" not in module.__dict__ else None


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        is_layer = standard_class(m) is not None and not isinstance(m, nn.Sequential)
        return is_layer or super().is_leaf_module(m, module_qualified_name)


def _stand_in(module: nn.Module, training: bool, made: dict[nn.Module, nn.Module]) -> nn.Module:
    """Shares the tensors. Tracing leaves constants and proxies on the modules that it runs."""
    if module not in made:
        twin = made[module] = object.__new__(type(module))
        for key, value in module.__dict__.items():
            twin.__dict__[key] = copy.copy(value) if isinstance(value, dict | list) else value
        twin.__dict__ |= {"training": training, "_compiled_call_impl": None}
        for key, child in module._modules.items():
            twin._modules[key] = None if child is None else _stand_in(unwrap(child), training, made)
    return made[module]


class _Measuring(fx.Interpreter):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace.root, graph=trace.graph)
        self.shapes, self.extra_traceback = trace.shapes, False

    def run_node(self, n: fx.Node) -> Any:  # noqa: ANN401
        value = super().run_node(n)
        if not isinstance(value, Tensor):
            return value
        self.shapes[n] = tuple(value.shape)
        # The graph may write to these in place.
        return value.clone() if n.op in ("placeholder", "get_attr") else value


def _measure(trace: Trace, inputs: Sequence[object]) -> None:
    for module in trace.root.modules():
        module.training = False  # so that no statistics move
    gpus = {one.device for one in trace.root.parameters() if one.is_cuda}
    try:
        with torch.no_grad(), torch.random.fork_rng(gpus):
            _Measuring(trace).run(*inputs)
    except Exception as error:
        raise Error(f"secateur: the model fails on the example: {error}") from error


def traces(model: nn.Module, example: Example) -> Iterator[Trace]:
    """In evaluation and in training. Arguments that the example lacks keep their defaults."""
    example = (example,) if isinstance(example, Tensor) else example
    arguments = list(inspect.signature(model.forward).parameters.values())
    rest = arguments[1 if example is None else len(example) :]
    defaults = {one.name: one.default for one in rest if one.default is not one.empty}
    for training in (False, True):
        try:
            root = _stand_in(model, training, {})
            trace = Trace(root, _Tracer().trace(root, defaults or None), {})
        except Exception as error:
            raise Error(
                f"secateur: torch.fx cannot trace {type(model).__name__} in "
                f"{'training' if training else 'evaluation'} mode: {error}"
            ) from error
        if example is not None:
            _measure(trace, [*example, *defaults.values()])
        yield trace
