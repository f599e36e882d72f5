"""PEFT's adapters on pruned or quantized layers.

PEFT adds an adapter's output to the layer's. Here its change is masked and added to the weight, and
the sum is quantized, so that what trains is what merging gives.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ._forwards import Forward, Loans, forwards_of
from ._native import Error
from ._qat import Quantizing

#: The methods that merge by adding `get_delta_weight`.
_ADDITIVE = ("lora", "adalora", "loha", "lokr", "vera")


def method_of(module: nn.Module) -> str | None:
    """As "lora", if the module is one of PEFT's wrappers of a layer."""
    if "base_layer" not in module._modules:
        return None
    homes = (one.__module__.split(".") for one in type(module).__mro__)
    return next((home[2] for home in homes if home[:2] == ["peft", "tuners"]), None)


def _quantizer_of(base: nn.Module, attribute: str) -> Quantizing | None:
    found = [one for one in forwards_of(base, Quantizing) if attribute in one.weights]
    return found[0] if found else None


class Adapted(Forward):
    """It has its own copy of the masks, and stays until PEFT unloads the adapter: a pruner that is
    removed before the merge leaves a model that computes the same and merges sparse."""

    def __init__(self, module: nn.Module, name: str) -> None:
        super().__init__(module)
        self.name, self.method = name, method_of(module)
        self.attribute: str = getattr(module, "parameter_name", "weight")
        #: By the attributes of the layer, whether each element is kept.
        self.keeps: dict[str, Tensor] = {}

    def install(self) -> "Adapted":
        self.module.__dict__["get_delta_weight"] = self.change_by
        return super().install()

    def _masked(self, attribute: str, change: Tensor) -> Tensor:
        if attribute not in self.keeps:
            return change
        if self.keeps[attribute].device != change.device:
            self.keeps[attribute] = self.keeps[attribute].to(change.device)
        return torch.where(self.keeps[attribute], change, 0)

    def change_by(self, adapter: str) -> Tensor:
        layer: Any = self.module
        return self._masked(self.attribute, type(layer).get_delta_weight(layer, adapter))

    def unmerged(self) -> list[str]:
        """The adapters that a call adds to the stored weight."""
        layer: Any = self.module
        if layer.disable_adapters or layer.merged:
            return []
        tables = [getattr(layer, key) for key in layer.adapter_layer_names]
        return [one for one in layer.active_adapters if any(one in table for table in tables)]

    def weight(self, changes: Mapping[str, Tensor]) -> Tensor:
        layer: Any = self.module
        weight = getattr(layer.get_base_layer(), self.attribute)
        for adapter, change in changes.items():
            total = weight + change
            if (variant := getattr(layer, "lora_variant", {}).get(adapter)) is not None:
                if type(variant).__name__ != "DoraLinearVariant":
                    raise refusal(self.name, type(variant).__name__)
                inputs = 0 if layer.fan_in_fan_out else 1
                lengths = torch.linalg.vector_norm(total.detach(), dim=inputs, keepdim=True)
                magnitudes = layer.lora_magnitude_vector[adapter].weight.unsqueeze(inputs)
                total = total * (magnitudes / torch.where(lengths > 0, lengths, 1))
            weight = total.to(weight.dtype)
        return weight  # type: ignore[no-any-return]

    def run(self, loans: Loans, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:  # noqa: ANN401
        layer: Any = self.module
        if not (adapters := self.unmerged()):
            return self.pass_on(args, kwargs)
        if kwargs.pop("adapter_names", None) is not None:
            raise refusal(self.name, "a batch that mixes adapters")
        base, changes = layer.get_base_layer(), {one: self.change_by(one) for one in adapters}
        weight = self.weight(changes)
        if (quantizer := _quantizer_of(base, self.attribute)) is not None:
            loans.lend(
                base,
                self.attribute,
                quantizer.quantized(weight, quantizer.weights[self.attribute].name),
            )
        else:
            loans.lend(base, self.attribute, weight)
        for one in [one for one in adapters if getattr(layer, "lora_bias", {}).get(one)]:
            bias = self._masked("bias", layer.lora_B[one].bias * layer.scaling[one])
            loans.lend(
                base, "bias", bias.to(weight.dtype) + (0 if base.bias is None else base.bias)
            )
        out = layer.base_layer(*args, **kwargs)

        # Dropout is for the adapter's input alone, so what it alters is added apart.
        dropouts = layer._modules.get("vera_dropout", layer._modules.get("lora_dropout", {}))
        for one in [one for one in adapters if one in dropouts and dropouts[one].training]:
            if getattr(dropouts[one], "p", 0) > 0 and args[0].is_floating_point():
                loans.lend(base, self.attribute, changes[one].to(weight.dtype))
                loans.lend(base, "bias", None)
                out = out + type(base).forward(base, dropouts[one](args[0]) - args[0])
        return out


def refusal(name: str, what: str) -> Error:
    return Error(
        f'secateur: {what} cannot go through the mask or the grid of "{name}", so merging would '
        f"lose them; use plain {', '.join(_ADDITIVE)} or DoRA, or remove the pruner first"
    )


def require_fitting(wrapper: Any, name: str, is_quantized: bool, is_computed: bool) -> bool:  # noqa: ANN401
    """Whether the wrapper needs an `Adapted`. An error if none would do."""
    method = method_of(wrapper)
    if method == "ia3" and not is_quantized:
        return False  # it multiplies, which keeps zeros
    if method not in _ADDITIVE or isinstance(wrapper.get_base_layer(), nn.MultiheadAttention):
        raise refusal(name, f"PEFT's {method}.{type(wrapper).__name__}")
    if is_computed:
        raise refusal(name, "an adapter on a computed weight")
    for variant in getattr(wrapper, "lora_variant", {}).values():
        if type(variant).__name__ != "DoraLinearVariant":
            raise refusal(name, type(variant).__name__)
    return True
