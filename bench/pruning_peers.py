"""Times the pruning peers, and checks that their masks are ours apart from ties."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from pruning_recipes import by_kthvalue, by_topk
from safetensors.torch import load_file, save_file
from timing import COLUMNS, ROWS, median_ms, result
from torch import Tensor
from torch.nn.utils import prune

Peer = Callable[[Tensor], Tensor]


@dataclass
class Contest:
    """One of our benchmarks, and the peers that do the same work."""

    work: str
    options: str
    peers: dict[str, Peer]
    #: The scores as a matrix whose rows compete apart, and a mask in the same form.
    scores: Peer
    regroup: Peer
    #: How near the cut a unit must be for the peers' rounding to excuse a difference.
    tolerance: float = 0
    shape: tuple[int, int] = (ROWS, COLUMNS)


def by_torch_prune(method: prune.BasePruningMethod, w: Tensor) -> Tensor:
    mask: Tensor = method.compute_mask(w, torch.ones_like(w))  # type: ignore[no-untyped-call]
    return mask


def by_partition(share: float, rows: int, w: Tensor) -> Tensor:
    # NumPy has no bfloat16, but magnitudes order as their bit patterns do.
    if w.dtype == torch.bfloat16:
        scores = w.view(torch.int16).numpy().reshape(rows, -1) & 0x7FFF
    else:
        scores = np.abs(w.numpy()).reshape(rows, -1)
    last = round(share * scores.shape[1]) - 1
    return torch.from_numpy(scores > np.partition(scores, last)[:, last : last + 1])


def by_cdist(w: Tensor) -> Tensor:
    wide = w.float()
    sums = torch.cdist(wide, wide, compute_mode="use_mm_for_euclid_dist").sum(1)
    return sums > sums.kthvalue(len(sums) // 2).values


def fpgm_scores(w: Tensor) -> Tensor:
    return torch.cdist(w.double(), w.double()).sum(1).view(1, -1)


def first_column(mask: Tensor) -> Tensor:
    return mask.view(len(mask), -1)[:, 0].view(1, -1)


def magnitude_contest(work: str, options: str, share: float, rows: int) -> Contest:
    recipes = {"kthvalue": by_kthvalue, "topk": by_topk, "numpy.partition": by_partition}
    peers: dict[str, Peer] = {name: partial(call, share, rows) for name, call in recipes.items()}
    if rows == 1:
        method = prune.L1Unstructured(share)
        peers["torch.nn.utils.prune"] = partial(by_torch_prune, method)
    return Contest(
        work, options, peers, lambda w: w.abs().view(rows, -1), lambda m: m.view(rows, -1)
    )


def norm_contest(order: int, tolerance: float) -> Contest:
    method = prune.LnStructured(0.5, order, 0)
    return Contest(
        f"l{order}_channels",
        f"--sparsity 0.5 --by l{order}",
        {"torch.nn.utils.prune": partial(by_torch_prune, method)},
        lambda w: torch.linalg.vector_norm(w.double(), order, 1).view(1, -1),
        first_column,
        tolerance,
    )


def contests(dtype: torch.dtype) -> list[Contest]:
    rounding = 1e-5 if dtype == torch.float32 else 2**-7  # the peer's sums have the weights' dtype
    fpgm = {"torch.cdist": by_cdist}
    return [
        magnitude_contest("level_50", "--sparsity 0.5", 0.5, 1),
        magnitude_contest("level_90", "--sparsity 0.9", 0.9, 1),
        magnitude_contest("per_row_50", "--sparsity 0.5 --scope row", 0.5, ROWS),
        magnitude_contest("2_of_4", "--pattern 2:4", 0.5, ROWS * COLUMNS // 4),
        norm_contest(1, rounding),
        norm_contest(2, rounding),
        Contest(
            "fpgm_512x4608",
            "--sparsity 0.5 --by fpgm",
            {**fpgm},
            fpgm_scores,
            first_column,
            1e-4,
            (512, 4608),
        ),
    ]


def our_mask(command: str, w: Tensor, options: str) -> Tensor:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_file({"w": w}, folder / "in")
        arguments = [command, "prune", "in", "out", "--masks", "masks", *options.split()]
        subprocess.run(arguments, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        packed = load_file(folder / "masks")["mask/w"].numpy()
    return torch.from_numpy(np.unpackbits(packed, bitorder="little")).view(w.shape).bool()


def differ_beyond_ties(contest: Contest, scores: Tensor, ours: Tensor, theirs: Tensor) -> bool:
    kept = contest.regroup(ours)
    cut = scores.masked_fill(kept, -1).amax(1, keepdim=True)
    tied = (scores - cut).abs() <= contest.tolerance * cut
    return bool(((kept != contest.regroup(theirs.bool())) & ~tied).any())


def pruning_times(command: str, dtype: torch.dtype) -> list[dict[str, object]]:
    results: list[dict[str, object]] = []
    for contest in contests(dtype):
        torch.manual_seed(0)
        w = (0.02 * torch.randn(contest.shape)).to(dtype)
        ours, scores = our_mask(command, w, contest.options), contest.scores(w)
        for name, peer in contest.peers.items():
            if differ_beyond_ties(contest, scores, ours, peer(w)):
                sys.exit(f"{contest.work} in {dtype}: our mask differs from that of {name}")
            results.append(result(contest.work, dtype, name, median_ms(partial(peer, w))))
    return results
