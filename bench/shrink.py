"""Prints how much faster ResNet-18 is with half the channels of every convolution removed."""

import copy
import os
import statistics
import time
from typing import Any

import torch
from resnet import resnet18
from torch import Tensor, nn

import secateur

HALF = {"rules": [{"kinds": "convolution", "by": "l1", "sparsity": 0.5}]}


def medians_ms(models: list[nn.Module], images: Tensor) -> list[float]:
    """The models take turns for about five seconds, so that noise falls on them alike."""
    times: list[list[float]] = [[] for _ in models]
    while len(times[0]) < 7 or sum(map(sum, times)) < 5:
        for model, own in zip(models, times, strict=True):
            start = time.perf_counter()
            model(images)
            own.append(time.perf_counter() - start)
    return [statistics.median(own[2:]) * 1e3 for own in times]


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    torch.set_grad_enabled(False)
    dense, images = resnet18().eval(), torch.randn(16, 3, 224, 224)
    small = copy.deepcopy(dense)
    secateur.Pruner(small, secateur.couple(small, HALF)).next_round()
    masked = small(images[:1])
    secateur.shrink(small)
    torch.testing.assert_close(small(images[:1]), masked)
    before, after = (sum(one.numel() for one in net.parameters()) for net in (dense, small))
    print(f"Half-width ResNet-18 has {after:,} parameters of {before:,}.")

    models: list[Any] = [dense, small]
    for layout in (torch.contiguous_format, torch.channels_last):
        for batch in (1, 16):
            laid = [one.to(memory_format=layout) for one in models]
            slow, fast = medians_ms(laid, images[:batch].contiguous(memory_format=layout))
            print(
                f"Batch {batch} ({str(layout).removeprefix('torch.')}): {fast:.1f} ms against "
                f"{slow:.1f} ms dense, or {slow / fast:.2f} times faster (target 2)."
            )


if __name__ == "__main__":
    main()
