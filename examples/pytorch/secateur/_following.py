"""Follows the channels of a model's layers through its traced graphs."""

import inspect
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _NormBase

from . import _layers, _rearranging
from ._channels import (
    LIVE,
    ZERO,
    Count,
    Flow,
    Integers,
    Ledger,
    LostError,
    Nonzero,
    Number,
    Other,
    Shape,
)
from ._tracing import Trace, standard_class

# Functions, methods and modules go by one name, in lower case and without underscores.

#: Of single elements. Each is tried on zeros, since its arguments may decide what it gives.
_ELEMENTWISE = re.compile(
    r"relu6?|leakyrelu|[scg]?elu|silu|mish|hard(swish|tanh|sigmoid|shrink)|tanh(shrink)?"
    r"|(log)?sigmoid|soft(plus|sign|shrink)|threshold|clamp(min|max)?|clip|abs|neg|square|sqrt"
    r"|exp|erf|sin|cos|pow|add|sub|mul|div|truediv"
)
_HARMLESS = re.compile(
    r"identity|dropout([123]d)?|stochasticdepth|rrelu|contiguous|clone|detach"
    r"|to|typeas|float|double|half|bfloat16|cpu|cuda"
)
_POOL = re.compile(r"(adaptive)?(?:max|avg|lp)pool([123])d")
_PAD = re.compile(r"(zero|constant|reflection|replication|circular)pad[123]d")


def _within(value: object) -> Iterator[object]:
    if isinstance(value, tuple):
        for item in value:
            yield from _within(item)
    else:
        yield value


def _may_change_batch(node: fx.Node, values: dict[fx.Node, Any]) -> bool:
    """As folding frames into the batch does. An earlier batch size then no longer flattens."""
    name = getattr(node.target, "__name__", node.target) if node.op != "call_module" else ""
    first = [*node.args[1:], *node.kwargs.values(), 0][0]
    if name in ("view", "reshape"):
        first = first[0] if isinstance(first, Sequence) and first else first
        return not (isinstance(first, fx.Node) and values[first] is Number.BATCH)
    by_axis = name in ("flatten", "cat", "concat", "concatenate", "stack", "transpose")
    return bool(by_axis and first == 0) or name in ("repeat", "repeat_interleave", "rearrange")


def _may_change_alias(root: nn.Module, node: fx.Node) -> bool:
    """Whether it works in place on a tensor that other nodes may read or view."""

    def layer(one: fx.Node) -> nn.Module | None:
        return root.get_submodule(str(one.target)) if one.op == "call_module" else None

    module = layer(node)
    options = node.meta | node.kwargs if module is None else vars(module)
    name = getattr(node.target, "__name__", node.target) if module is None else ""
    if not options.get("inplace") and not str(name).endswith("_"):
        return False
    while node.all_input_nodes and not isinstance(layer(node), _layers.Weighted | _NormBase):
        node = node.all_input_nodes[0]
        if len(node.users) > 1:
            return True
    return False


def _call(rule: Callable[..., object], *args: object, **kwargs: object) -> object:
    try:
        inspect.signature(rule).bind(*args, **kwargs)
    except TypeError:
        raise LostError("its arguments are unusual") from None
    return rule(*args, **kwargs)


class Follower:
    """Writes to a ledger what each graph that it is given does with channels."""

    def __init__(self, model: nn.Module, ledger: Ledger) -> None:
        self.ledger = ledger
        self._owned = {*model.parameters(), *model.buffers()}
        #: What stands for the `num_features` of each normalisation, by its name.
        self.sizes: dict[str, Tensor] = {}
        #: The nodes whose channels are all zero, and those that give only sizes.
        self.zeros: set[fx.Node] = set()
        self.numbers: set[fx.Node] = set()
        self._subject = ""

    def follow(self, trace: Trace) -> None:
        values: dict[fx.Node, Any] = {}
        for node in trace.graph.nodes:
            given = [one for source in node.all_input_nodes for one in _within(values[source])]
            shape = trace.shapes.get(node)
            try:
                value = self._step(trace.root, node, values, given)
                if isinstance(value, Flow) and shape is not None:
                    positions = int(np.prod(shape[len(shape) + value.axis + 1 :]))
                    value = replace(value, rank=len(shape), positions=positions)
                    value = self.ledger.fit(value, shape[value.axis])
            except LostError as error:
                value = self._lose(trace.root, node, given, str(error))
            if isinstance(value, Other) and shape is not None:
                value = replace(value, shape=shape)
            if isinstance(value, Flow):
                self.ledger.note(value)
                if value.gap is None and (value.states == ZERO).all():
                    self.zeros.add(node)
                is_same = np.array_equal(value.states, getattr(given[0], "states", ()))
                if not node.users or (not is_same and _may_change_alias(trace.root, node)):
                    self.ledger.read(value.ids, value.states)
            if isinstance(value, Number | Count | Shape):
                self.numbers.add(node)
            if not trace.shapes and _may_change_batch(node, values):
                values |= {key: Number.ANY for key, old in values.items() if old is Number.BATCH}
            values[node] = value

    def hold_sizes(self, trace: Trace) -> None:
        """Once every graph is followed. The numbers that the code reads must not change."""
        for path, attribute in trace.sizes_read:
            module = trace.root.get_submodule(path)
            ids = _layers.counted_by(self.ledger, module, self.sizes.get(path), attribute)
            text = f'the model reads "{path}.{attribute}", which would change'
            self.ledger.read(ids, self.ledger.cause(text))

    def _hold(self, given: Sequence[object], cause: int) -> None:
        """These are used as they are."""
        for one in given:
            if isinstance(one, Flow):
                self.ledger.read(one.ids, np.maximum(one.states, cause))
            elif isinstance(one, Count | Shape) and one.flow is not None:
                self.ledger.read(one.flow.ids, cause)
            elif isinstance(one, Other) and one.tensor is not None:
                self.ledger.freeze(one.tensor, cause)

    def _lose(self, root: nn.Module, node: fx.Node, given: Sequence[object], why: str) -> Other:
        cause = self.ledger.cause(
            f"they reach {self._subject}, which shrinking cannot follow" + (why and f": {why}")
        )
        self._hold(given, cause)
        if node.op == "call_module":
            module = root.get_submodule(str(node.target))
            for tensor in (*module.parameters(), *module.buffers()):
                self.ledger.freeze(tensor, cause)
        if not any(isinstance(one, Flow) for one in given):
            earlier = {one.cause for one in given if isinstance(one, Other)} - {LIVE}
            cause = max(earlier, default=LIVE)
        return Other(cause=cause)

    def _step(
        self, root: nn.Module, node: fx.Node, values: dict[fx.Node, Any], given: list[object]
    ) -> object:
        args: Any = fx.node.map_arg(node.args, values.__getitem__)
        kwargs: Any = fx.node.map_arg(node.kwargs, values.__getitem__)
        target = node.target
        if node.op in ("placeholder", "output"):
            self._hold(given, LIVE)
            return Other()
        if node.op == "get_attr":
            found = operator.attrgetter(str(target))(root)
            if not isinstance(found, Tensor):
                return Other()
            return Other(tuple(found.shape), tensor=found if found in self._owned else None)
        if node.op == "call_module":
            module = root.get_submodule(str(target))
            self._subject = f'{type(module).__name__} "{target}"'
            inputs = [*args, *kwargs.values()]
            if len(inputs) != 1 or getattr(inputs[0], "tensor", None) is not None:
                raise LostError
            return self._module(module, str(target), inputs[0])

        name = target if isinstance(target, str) else getattr(target, "__name__", str(target))
        inside = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        self._subject = f"{name}()" + (f' in "{inside[-1]}"' if inside else "")
        home = "torch" if isinstance(target, str) else getattr(target, "__module__", None) or ""
        if not home.startswith(("torch", "_operator", "builtins")) or "out" in kwargs:
            raise LostError
        name = name.replace("_", "")
        if args and (number := self._number(name, args, kwargs, given)) is not None:
            return number
        if name in ("view", "reshape") and args and isinstance(args[0], Flow):
            return _call(_rearranging.reshape, self.ledger, *args, *kwargs.values())
        if any(isinstance(one, Count | Shape) and one.flow is not None for one in given):
            raise LostError("it uses their number")
        if name in ("cat", "concat", "concatenate"):
            return _call(self._concatenate, *args, **kwargs)
        is_pair = len(args) == 2 and not any(isinstance(one, int | float) for one in args)
        if name in ("add", "sub", "mul", "div", "truediv", "expandas") and is_pair and not kwargs:
            return self._combine(name, *args)
        if _ELEMENTWISE.fullmatch(name) and len(given) == 1 and isinstance(given[0], Flow):
            zeros = fx.node.map_arg((node.args, node.kwargs), lambda _: torch.zeros(2))
            function = getattr(Tensor, target) if isinstance(target, str) else target
            return self._mapped(given[0], function(*zeros[0], **zeros[1]))
        if not args or not isinstance(args[0], Flow):
            raise LostError
        return self._function(name, args[0], args[1:], kwargs)

    def _number(
        self, name: str, args: Sequence[Any], kwargs: dict[str, Any], given: list[object]
    ) -> object:
        """The result of an operation that gives no tensor, or else None."""
        first = args[0]
        attribute = args[1] if name == "getattr" else None
        if name == "getitem" and isinstance(first, tuple) and isinstance(args[1], int | slice):
            return first[args[1]]
        if attribute == "values" and isinstance(first, tuple):
            return first[0]
        if name == "getitem" and isinstance(first, Shape):
            return _rearranging.size(first.flow, args[1])
        if name == "dim" or attribute in ("dtype", "device", "ndim"):
            return Number.ANY
        if name == "size" or attribute == "shape":
            if isinstance(first, Other) and first.tensor is not None:
                raise LostError
            dims = [*args[1:], *kwargs.values()] if name == "size" else []
            return _rearranging.size(first if isinstance(first, Flow) else None, *dims)
        if name in ("add", "sub", "mul", "floordiv", "truediv", "mod") and all(
            isinstance(one, Number | Count) for one in given
        ):
            counts = [one for one in args if isinstance(one, Count)]
            if not counts and not any(isinstance(one, Count) for one in given):
                return Number.ANY
            if name == "mul" and len(counts) == 1:
                return Count(counts[0].flow, is_exact=False)
        return None

    def _function(self, name: str, x: Flow, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        if _HARMLESS.fullmatch(name):
            return x
        if pool := _POOL.fullmatch(name):
            sizes = (args[0] if args else kwargs.get("output_size")) if pool[1] else None
            return _rearranging.spatial(x, int(pool[2]), sizes)
        if name == "pad":
            return _call(self._padded, x, *args, **kwargs)
        if name in ("max", "min"):
            found = _call(_rearranging.reduce, x, *args, **kwargs)
            assert isinstance(found, Flow)
            cause = self.ledger.cause(f"the indices from {self._subject} are used")
            return found, found.disturbed(cause)
        if name == "squeeze" and not args and not kwargs:
            self.ledger.squeezed.append(x.ids)
        if name in _rearranging.OPERATIONS:
            return _call(_rearranging.OPERATIONS[name], x, *args, **kwargs)
        raise LostError

    def _module(self, module: Any, path: str, x: object) -> object:  # noqa: ANN401
        if (standard := standard_class(module)) is None:
            raise LostError
        if module._forward_hooks or module._forward_pre_hooks:
            raise LostError("it has hooks")
        if isinstance(module, _layers.Weighted):
            return _layers.weighted(self.ledger, module, path, x)
        if isinstance(module, _NormBase):
            size = self.sizes.setdefault(path, _layers.size_of(module))
            return _layers.normalised(self.ledger, module, path, x, size)
        if isinstance(module, nn.PReLU):
            return _layers.sloped(self.ledger, module, x)
        name = standard.__name__.lower()
        if not isinstance(x, Flow) or getattr(module, "return_indices", False):
            raise LostError
        if _ELEMENTWISE.fullmatch(name):
            return self._mapped(x, module.forward(torch.zeros(2)))
        if _PAD.fullmatch(name):
            return self._padded(x, module.padding, value=getattr(module, "value", 0))
        if isinstance(module, nn.Upsample):
            return _rearranging.interpolate(x)
        if isinstance(module, nn.Flatten):
            return _rearranging.flatten(x, module.start_dim, module.end_dim)
        return self._function(name, x, [getattr(module, "output_size", None)], {})

    def _disturbed(self, x: Flow) -> Flow:
        text = f"{self._subject} turns their zeros into other values, which still have an effect"
        return x.disturbed(self.ledger.cause(text))

    def _mapped(self, x: Flow, of_zeros: Tensor) -> Flow:
        return self._disturbed(x) if of_zeros.ne(0).any() else x

    def _padded(self, x: Flow, pad: object, mode: str = "", value: object = None) -> Flow:
        if not isinstance(pad, Sequence):
            raise LostError
        x = _rearranging.spatial(x, len(pad) // 2)
        return x if value is None or value == 0 else self._disturbed(x)

    def _combine(self, name: str, a: object, b: object) -> object:
        """Two values that are broadcast against each other."""

        def is_wide(one: object) -> bool:
            return isinstance(one, Flow) and (len(one.ids) > 1 or not one.is_exact)

        is_division = name in ("div", "truediv")
        if not is_wide(a) and is_wide(b) and not is_division:
            if name == "expandas":
                raise LostError
            a, b = b, a
        if not isinstance(a, Flow) or (is_division and isinstance(b, Flow)):
            raise LostError
        if isinstance(b, Flow) and (a.axis != b.axis):
            raise LostError("the channels of its inputs are on different axes")
        ranks = [a.rank, len(b.shape) if isinstance(b, Other) and b.shape else None]
        rank = max(filter(None, [*ranks, getattr(b, "rank", None)]), default=None)
        same = isinstance(b, Number) or a.positions == getattr(b, "positions", None)
        positions = a.positions if same else None
        a = replace(a, rank=rank, positions=1 if a.axis == -1 else positions)

        extent = None
        if isinstance(b, Other) and b.shape is not None:
            extent = b.shape[a.axis] if len(b.shape) >= -a.axis else 1
        if isinstance(b, Flow) and is_wide(a) == is_wide(b):
            if (a.repeats, a.gap, len(a.ids)) != (b.repeats, b.gap, len(b.ids)):
                if not a.is_exact and not b.is_exact:
                    raise LostError("the sizes of its inputs are unknown, so give an example")
                width = len(a.ids if a.is_exact else b.ids)
                a, b = self.ledger.fit(a, width), self.ledger.fit(b, width)
            self.ledger.join(a.ids, b.ids)
            merge = np.minimum if name == "mul" else np.maximum
            return a if name == "expandas" else replace(a, states=merge(a.states, b.states))
        if isinstance(b, Flow | Number) or extent == 1:  # the same for every channel
            self._hold([b], LIVE)
            return a if name not in ("add", "sub") else self._disturbed(a)
        if not isinstance(b, Other) or name == "expandas" or is_division:
            raise LostError
        if b.tensor is not None and b.tensor.is_floating_point() and b.tensor.numel() == extent:
            a = self.ledger.fit(a, b.tensor.numel())
            held = self.ledger.vector(b.tensor, a.ids, silences=True)
            if name == "mul":
                return replace(a, states=np.where(held, a.states, ZERO))
            return replace(a, states=np.where(held, self._disturbed(a).states, a.states))
        if name == "mul" or b.tensor is not None:
            raise LostError("its other input would not shrink with them")
        self._hold([a], b.cause)
        return Other(cause=b.cause)

    def _concatenate(self, tensors: object, dim: int = 0, axis: int | None = None) -> object:
        parts = list(tensors) if isinstance(tensors, Sequence) else []
        flows = [one for one in parts if isinstance(one, Flow)]
        if not flows or any(one.axis != flows[0].axis for one in flows):
            raise LostError
        dim = dim if axis is None else axis
        # With no example, a linear layer's output has rank 2 if the sizes allow it.
        rank = next(filter(None, [one.rank for one in flows]), 2 if dim == 1 else None)
        first = replace(flows[0], rank=rank)
        if first.from_end(dim) != first.axis:
            result: object = first
            for other in parts:
                result = self._combine("add", result, other)
            return replace(result, positions=None) if isinstance(result, Flow) else result

        ids: list[Integers] = []
        states: list[Integers] = []
        gaps: set[int] = set()
        for part in parts:
            if isinstance(part, Flow) and part.repeats is None:
                gaps |= set() if part.gap is None else {sum(map(len, ids)) + part.gap}
                ids.append(part.ids)
                states.append(part.states)
            elif isinstance(part, Other) and part.shape is not None:
                ids.append(self.ledger.pinned(part.shape[first.axis]))
                states.append(np.full(len(ids[-1]), LIVE))
            elif isinstance(part, Other):
                gaps.add(sum(map(len, ids)))
            else:
                gaps |= {-1, -2}
        if len(gaps) > 1:
            raise LostError("the sizes of its inputs are unknown, so give an example")
        self._hold([one for one in parts if isinstance(one, Other)], LIVE)
        gap = gaps.pop() if gaps else None
        return replace(first, ids=np.concatenate(ids), states=np.concatenate(states), gap=gap)


def follow(model: nn.Module, traces: Sequence[Trace], nonzero: Nonzero) -> Follower:
    follower = Follower(model, Ledger(nonzero))
    for trace in traces:
        follower.follow(trace)
    for trace in traces:
        follower.hold_sizes(trace)
    return follower
