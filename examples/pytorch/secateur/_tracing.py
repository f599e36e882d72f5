"""A model's forward pass as torch.fx graphs. Nothing here changes the model."""

import contextlib
import copy
import inspect
import operator
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _NormBase

from ._layers import Weighted
from ._modules import unwrap
from ._native import Error

#: An input of the model, or a tuple of its positional arguments.
Example: TypeAlias = Tensor | tuple[object, ...] | None

#: The attributes that shrinking restates.
_SIZES = (
    "embedding_dim",
    "groups",
    "in_channels",
    "in_features",
    "num_features",
    "num_parameters",
    "out_channels",
    "out_features",
)


class Trace(NamedTuple):
    #: Has the model's tensors, and whatever constants the graph needs.
    root: nn.Module
    graph: fx.Graph
    #: Of the tensors that an example gave.
    shapes: dict[fx.Node, tuple[int, ...]]
    #: The layers and attributes, such as `in_features`, whose values became constants of the graph.
    sizes_read: list[tuple[str, str]]


def standard_class(module: nn.Module) -> type[nn.Module] | None:
    """The class of torch.nn that computes what the module does, if there is one."""
    own = type(module)
    base = next(one for one in own.__mro__ if one.__module__.startswith("torch.nn.modules."))
    methods = ("forward", "_conv_forward")
    same = all(getattr(own, name, None) is getattr(base, name, None) for name in methods)
    return base if same and "forward" not in module.__dict__ else None


class _Proxy(fx.Proxy):
    """torch.fx records `x += y` as `x + y`, which hides that it changes the aliases of x."""

    def _in_place(self, function: Callable[..., object], other: object) -> fx.Proxy:
        result = self.tracer.create_proxy("call_function", function, (self, other), {})
        result.node.meta["inplace"] = True
        return result

    def __iadd__(self, other: object) -> fx.Proxy:
        return self._in_place(operator.add, other)

    def __isub__(self, other: object) -> fx.Proxy:
        return self._in_place(operator.sub, other)


class _Watching(dict[str, Any]):
    """A module's children, where PyTorch looks last for an attribute. It has the sizes too."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module._modules)
        self.sizes = {key: module.__dict__.pop(key) for key in _SIZES if key in module.__dict__}
        self.read: set[str] = set()

    def __contains__(self, key: object) -> bool:
        return key in self.sizes or super().__contains__(key)

    def __missing__(self, key: str) -> object:
        self.read.add(key)
        return self.sizes[key]


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        is_layer = standard_class(m) is not None and not isinstance(m, nn.Sequential)
        return is_layer or super().is_leaf_module(m, module_qualified_name)


def _scratch(value: object, depth: int = 4) -> object:
    """A copy of an attribute that `forward` may write to. Modules and parameters stay shared."""
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        return value.detach().clone()
    if not isinstance(value, dict | list | set | deque):
        return value
    made = copy.copy(value)
    if depth and isinstance(made, dict | list):
        for key in list(made) if isinstance(made, dict) else range(len(made)):
            made[key] = _scratch(made[key], depth - 1)
    return made


def _stand_in(module: nn.Module, training: bool, made: dict[nn.Module, nn.Module]) -> nn.Module:
    """Shares parameters and buffers. Tracing leaves constants and proxies on what it runs."""
    if module not in made:
        twin = made[module] = object.__new__(type(module))
        for key, value in module.__dict__.items():
            twin.__dict__[key] = copy.copy(value) if key == "_buffers" else _scratch(value)
        twin.__dict__ |= {"training": training, "_compiled_call_impl": None}
        for key, child in module._modules.items():
            twin._modules[key] = None if child is None else _stand_in(unwrap(child), training, made)
    return made[module]


def _trace(root: nn.Module, defaults: dict[str, Any]) -> Trace:
    watched: dict[str, _Watching] = {}
    for path, module in list(root.named_modules()):
        if isinstance(module, Weighted | _NormBase | nn.PReLU):
            watched[path] = module.__dict__["_modules"] = _Watching(module)
    graph = _Tracer().trace(root, defaults or None)
    read = [(path, key) for path, one in watched.items() for key in sorted(one.read)]
    return Trace(root, graph, {}, read)


class _Measuring(fx.Interpreter):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace.root, graph=trace.graph)
        self.shapes, self.extra_traceback = trace.shapes, False

    def call_function(
        self, target: fx.node.Target, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:  # noqa: ANN401
        """As in evaluation, which gives the same shapes and takes a batch of one."""
        has_statistics = target is not functional.batch_norm or args[1] is not None
        if has_statistics and kwargs.get("training") is True:
            kwargs = kwargs | {"training": False}
        return super().call_function(target, args, kwargs)

    def call_module(
        self, target: fx.node.Target, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:  # noqa: ANN401
        """On copies of what a layer may write to, even in evaluation."""
        module = self.fetch_attr(str(target))
        written = dict(module.named_buffers())
        if getattr(module, "max_norm", None) is not None:
            written |= dict(module.named_parameters())
        copies = {name: tensor.clone() for name, tensor in written.items()}
        return torch.func.functional_call(module, copies, args, kwargs)

    def run_node(self, n: fx.Node) -> Any:  # noqa: ANN401
        value = super().run_node(n)
        if not isinstance(value, Tensor):
            return value
        self.shapes[n] = tuple(value.shape)
        # The graph may write to these in place.
        return value.clone() if n.op in ("placeholder", "get_attr") else value


@contextlib.contextmanager
def same_random_state(model: nn.Module) -> Iterator[None]:
    """A draw that depends on no input is made while tracing, too."""
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng({one.device for one in model.parameters() if one.is_cuda}):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _measure(trace: Trace, inputs: Sequence[object]) -> None:
    for module in trace.root.modules():
        module.training = False  # so that no statistics move
    try:
        with torch.no_grad(), same_random_state(trace.root):
            _Measuring(trace).run(*inputs)
    except Exception as error:
        raise Error(f"secateur: the model fails on the example: {error}") from error


def traces(model: nn.Module, example: Example) -> Iterator[Trace]:
    """The branches of evaluation, and those of training. Both run on the example as in evaluation.
    Arguments that the example lacks keep their defaults."""
    example = (example,) if isinstance(example, Tensor) else example
    arguments = list(inspect.signature(model.forward).parameters.values())
    rest = arguments[1 if example is None else len(example) :]
    defaults = {one.name: one.default for one in rest if one.default is not one.empty}
    for training in (False, True):
        try:
            with same_random_state(model):
                trace = _trace(_stand_in(model, training, {}), defaults)
        except Exception as error:
            raise Error(
                f"secateur: torch.fx cannot trace {type(model).__name__} in "
                f"{'training' if training else 'evaluation'} mode: {error}"
            ) from error
        if example is not None:
            _measure(trace, [*example, *defaults.values()])
        yield trace
