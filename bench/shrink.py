"""Prints how much faster ResNet-18 is without half the channels of every convolution, and ViT-B/16
and BERT-base without half their MLP channels and heads."""

import argparse
import copy
import os
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import transformers
from resnet import resnet18
from torch import Tensor, nn

import secateur

HALF = {"rules": [{"kinds": "convolution", "by": "l1", "sparsity": 0.5}]}


def medians_ms(models: list[nn.Module], inputs: Tensor) -> list[float]:
    """The models take turns for about five seconds, so that noise falls on them alike."""
    times: list[list[float]] = [[] for _ in models]
    while len(times[0]) < 7 or sum(map(sum, times)) < 5:
        for model, own in zip(models, times, strict=True):
            start = time.perf_counter()
            model(inputs)
            own.append(time.perf_counter() - start)
    return [statistics.median(own[2:]) * 1e3 for own in times]


def print_sizes(name: str, models: list[Any]) -> None:
    before, after = (sum(one.numel() for one in net.parameters()) for net in models)
    print(f"{name} has {after:,} parameters of {before:,}.")


def print_times(case: str, models: list[Any], inputs: Tensor) -> None:
    slow, fast = medians_ms(models, inputs)
    print(f"{case}: {fast:.1f} ms against {slow:.1f} ms dense, or {slow / fast:.2f} times faster.")


def time_resnet() -> None:
    dense, images = resnet18().eval(), torch.randn(16, 3, 224, 224)
    small = copy.deepcopy(dense)
    secateur.Pruner(small, secateur.couple(small, HALF)).next_round()
    masked = small(images[:1])
    secateur.shrink(small)
    torch.testing.assert_close(small(images[:1]), masked)
    models: list[Any] = [dense, small]
    print_sizes("Half-width ResNet-18", models)
    for layout in (torch.contiguous_format, torch.channels_last):
        for batch in (1, 16):
            laid = [one.to(memory_format=layout) for one in models]
            case = f"Batch {batch} ({str(layout).removeprefix('torch.')})"
            print_times(case, laid, images[:batch].contiguous(memory_format=layout))


def time_transformer(family: str, inputs: Tensor) -> None:
    """The default config of both families is the base size."""
    dense = getattr(transformers, f"{family}Model")(getattr(transformers, f"{family}Config")())
    small = copy.deepcopy(dense.eval())
    with warnings.catch_warnings(action="ignore"):  # BERT's config cannot express fewer heads
        secateur.shrink_transformer(small, mlp=0.5, heads=0.5, example=inputs[:1])
    print_sizes(f"{family} without half its MLP channels and heads", [dense, small])
    for batch in (1, len(inputs)):
        print_times(f"Batch {batch}", [dense, small], inputs[:batch])


def main() -> None:
    cases: dict[str, Callable[[], None]] = {
        "resnet": time_resnet,
        "vit": lambda: time_transformer("ViT", torch.randn(4, 3, 224, 224)),
        "bert": lambda: time_transformer("Bert", torch.randint(30000, (8, 128))),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=cases, default=cases)
    chosen = parser.parse_args().only
    torch.manual_seed(0)
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    torch.set_grad_enabled(False)
    for name in chosen:
        cases[name]()


if __name__ == "__main__":
    main()
