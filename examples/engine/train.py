"""Trains a classifier for Fashion-MNIST, dense and pruned, for the same number of steps.

The arguments are the folder of the unpacked data set and a folder for the two models.
"""

import copy
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

import secateur

WIDTHS = [784, 1024, 1024, 1024, 10]
SPARSITY = 0.8
BATCH = 200


def read(path: Path, header: int) -> Tensor:
    return torch.from_numpy(np.fromfile(path, np.uint8, offset=header))


def train_epoch(
    layers: nn.ModuleList,
    images: Tensor,
    labels: Tensor,
    final_rate: float,
    pruner: secateur.Pruner | None = None,
) -> None:
    batches = torch.split(torch.randperm(len(labels)), BATCH)
    optimizer = torch.optim.Adam(layers.parameters(), 1e-3, fused=True)
    rates = torch.optim.lr_scheduler.LinearLR(optimizer, 1, final_rate, len(batches))
    for batch in batches:
        x = images[batch] / 255
        for place, layer in enumerate(layers):
            x = layer(x.relu() if place else x)
        optimizer.zero_grad()
        torch.autograd.backward(functional.cross_entropy(x, labels[batch]))
        optimizer.step()
        rates.step()
        if pruner is not None:
            pruner.step()


def main() -> None:
    data, out = Path(sys.argv[1]), Path(sys.argv[2])
    images = read(data / "train-images-idx3-ubyte", 16).view(-1, WIDTHS[0])
    labels = read(data / "train-labels-idx1-ubyte", 8).long()
    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # Adam's moments for idle units would become slow

    dense = nn.ModuleList(map(nn.Linear, WIDTHS, WIDTHS[1:]))
    train_epoch(dense, images, labels, final_rate=1)
    pruned = copy.deepcopy(dense)
    train_epoch(dense, images, labels, final_rate=0)
    save_file(dense.state_dict(), out / "dense.safetensors")

    schedule = {"curve": "agp", "end": len(labels) // BATCH // 2, "every": 10}
    # Much further, and `secateur pack` would choose CSR, which the engine does not run.
    rule = {"global": SPARSITY, "max_sparsity": 0.9}
    pruner = secateur.Pruner(pruned, {"rules": [rule], "schedule": schedule})
    train_epoch(pruned, images, labels, final_rate=0, pruner=pruner)
    save_file(pruned.state_dict(), out / "pruned.safetensors")


if __name__ == "__main__":
    main()
