"""LeNet-300-100 on Fashion-MNIST, trained sparse from the start with and without regrowth.

The argument is the folder of the unpacked data set.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import secateur

STEPS, BATCH, SEEDS = 2000, 100, 3
SPARSE = {"sparsity": 0.98, "shares": "erk"}
RULES: dict[str, dict[str, Any]] = {
    "dense": {"sparsity": 0},
    "fixed masks, even shares": SPARSE | {"shares": "even"},
    "fixed masks, ERK": SPARSE,
    "SET, ERK": SPARSE | {"regrow": {"by": "set", "end": STEPS * 3 // 4}},
    "RigL, ERK": SPARSE | {"regrow": {"by": "rigl", "end": STEPS * 3 // 4}},
}


def examples_in(folder: Path, part: str) -> tuple[Tensor, Tensor]:
    images = np.fromfile(folder / f"{part}-images-idx3-ubyte", np.uint8, offset=16)
    labels = np.fromfile(folder / f"{part}-labels-idx1-ubyte", np.uint8, offset=8)
    return torch.from_numpy(images).view(-1, 784) / 255, torch.from_numpy(labels).long()


def trained(rule: dict[str, Any], seed: int, images: Tensor, labels: Tensor) -> nn.Module:
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(784, 300), nn.ReLU(), nn.Linear(300, 100), nn.ReLU(), nn.Linear(100, 10)
    )
    pruner = secateur.Pruner(model, {"rules": [rule | {"by": "random", "seed": seed}]})
    pruner.next_round()
    optimizer = torch.optim.Adam(model.parameters(), 0.005, fused=True)
    rates = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    for batch in torch.randint(len(labels), (STEPS, BATCH)):
        optimizer.zero_grad()
        torch.autograd.backward(functional.cross_entropy(model(images[batch]), labels[batch]))
        optimizer.step()
        rates.step()
        pruner.step()
    return model


def main() -> None:
    training, (images, labels) = (examples_in(Path(sys.argv[1]), one) for one in ("train", "t10k"))
    print("| Method | Test accuracy |\n|---|---|")
    for name, rule in RULES.items():
        models = (trained(rule, seed, *training) for seed in range(SEEDS))
        found = [100 * (one(images).argmax(1) == labels).float().mean().item() for one in models]
        figures = f"{sum(found) / SEEDS:.1f} ({min(found):.1f} to {max(found):.1f})"
        print(f"| {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
