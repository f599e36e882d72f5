"""Prints what the Python package costs on whole models. The argument is GPT-2's weights."""

import os
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from resnet import resnet18
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import prune

import secateur

HALF = {"rules": [{"global": 0.5}]}


@contextmanager
def timed(seconds: list[float]) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds.append(time.perf_counter() - start)


def layers_of(weights: list[torch.Tensor]) -> nn.ModuleList:
    layers = nn.ModuleList(nn.Module() for _ in weights)
    for layer, weight in zip(layers, weights, strict=True):
        layer.weight = nn.Parameter(weight.clone())
    return layers


def prune_gpt2(path: str) -> None:
    """Half of the weights of its matrices, embeddings included, from dense model to pruned."""
    saved = load_file(path)
    weights = [one for name, one in saved.items() if name.endswith("weight") and one.ndim == 2]
    global_unstructured: Any = prune.global_unstructured
    ours: list[float] = []
    theirs: list[float] = []
    for _ in range(3):
        model, reference = layers_of(weights), layers_of(weights)
        with timed(ours):
            pruner = secateur.Pruner(model, HALF)
            report = pruner.next_round()
        with timed(theirs):
            layers = [(layer, "weight") for layer in reference]
            global_unstructured(layers, prune.L1Unstructured, amount=0.5)

    masks, expected = pruner.export_masks("torch"), reference.state_dict()
    differing = torch.cat(
        [one[masks[name] != expected[name]] for name, one in zip(masks, weights, strict=True)]
    )
    assert len(set(differing.abs().tolist())) <= 1, "the masks differ in more than ties"
    assert report.pruned == sum([int(expected[name].eq(0).sum()) for name in masks])
    a, b = statistics.median(ours), statistics.median(theirs)
    print(
        f"Global pruning of GPT-2: {a * 1e3:.0f} ms, against {b:.1f} s for global_unstructured, or "
        f"{b / a:.0f} times faster. {differing.numel()} tied weights differ."
    )


def mask_resnet(layout: torch.memory_format) -> None:
    """Steps vary by more than masking costs, so the optimizer's part of each is timed apart."""
    images = torch.randn(32, 3, 224, 224).contiguous(memory_format=layout)
    labels = torch.randint(1000, (32,))
    models: list[Any] = [resnet18(), resnet18()]
    optimizers = [
        torch.optim.SGD(one.to(memory_format=layout).parameters(), 0.01, momentum=0.9)
        for one in models
    ]
    secateur.Pruner(models[1], HALF).next_round()
    passes: list[list[float]] = [[], []]
    updates: list[list[float]] = [[], []]
    for _ in range(8):
        for i, model in enumerate(models):
            model.zero_grad()
            with timed(passes[i]):
                torch.autograd.backward(nn.functional.cross_entropy(model(images), labels))
            with timed(updates[i]):
                optimizers[i].step()
    (dense, masked), (plain, hooked) = (
        [statistics.median(one[1:]) for one in times] for times in (passes, updates)
    )
    print(
        f"Keeping ResNet-18 masked ({str(layout).removeprefix('torch.')}) adds "
        f"{(hooked - plain) * 1e3:.1f} ms to a step of {(dense + plain) * 1e3:.0f} ms, or "
        f"{(hooked - plain) / (dense + plain):.2%}. Whole steps differ by "
        f"{(masked + hooked) / (dense + plain) - 1:+.1%}."
    )


def main() -> None:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    prune_gpt2(sys.argv[1])
    for layout in (torch.contiguous_format, torch.channels_last):
        mask_resnet(layout)


if __name__ == "__main__":
    main()
