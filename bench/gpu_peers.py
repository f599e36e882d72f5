"""Prints PyTorch's times on the GPU, eager and compiled, for the rows of gpu.cu.

A row that fails is named on stderr, and the others go on. Compiling is slow, so it comes last, and
none starts after the seconds that the one argument gives.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from formulas import ends, fake, masked, taylor
from rows import Work
from torch import Tensor

SIDE = 1 << 14
DTYPES = (torch.float32, torch.bfloat16)


def event_ms(call: Work) -> float:
    """The median of five calls, after one that warms up."""
    times = []
    for _ in range(6):
        start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times[1:])


def by_topk(share: float, rows: int, w: Tensor) -> Tensor:
    scores = w.abs().view(rows, -1)
    kept = scores.shape[1] - round(share * scores.shape[1])
    indices = scores.topk(kept, sorted=False).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, indices, True)


def best_half(scores: Tensor) -> Tensor:
    return by_topk(0.5, 1, scores)


def by_norm(order: int, w: Tensor) -> Tensor:
    return best_half(torch.linalg.vector_norm(w, order, dim=1, dtype=torch.float32))


def by_taylor(w: Tensor, gradient: Tensor) -> Tensor:
    return best_half(taylor(w, gradient, 1))


def by_distances(w: Tensor) -> Tensor:
    return best_half(torch.cdist(w.float(), w.float()).sum(1))


def two_of_four(w: Tensor) -> Tensor:
    """Counting each weight's wins fuses into one kernel, as top-k does not."""
    sizes = w.abs().view(-1, 4)
    later = torch.ones(4, 4, dtype=torch.bool, device=w.device).tril(-1)
    own, rival = sizes[:, :, None], sizes[:, None, :]
    return torch.where(later, own >= rival, own > rival).sum(2) >= 2


def operator(w: Tensor, scales: Tensor, high: int) -> Work:
    """PyTorch's own fake quantization, with one scale or one for each row."""
    zeros = torch.zeros(scales.numel(), dtype=torch.int32, device=w.device)
    if scales.numel() == 1:
        return partial(torch.fake_quantize_per_tensor_affine, w, scales, zeros, -high - 1, high)
    return partial(
        torch.fake_quantize_per_channel_affine, w, scales.view(-1), zeros, 0, -high - 1, high
    )


@dataclass
class Peer:
    formula: partial[Any]
    other: Work | None = None  #: One of PyTorch's own operators for the same work.


def peers(draw: Callable[..., Tensor]) -> dict[str, Callable[[], Peer]]:
    """Each makes its inputs when it is called, so that a failure is its own."""

    def square() -> Tensor:
        return draw(SIDE, SIDE)

    def level(share: float, rows: int, *shape: int) -> Peer:
        return Peer(partial(by_topk, share, rows, draw(*shape)))

    def groups_of_four() -> Peer:
        w = square()
        return Peer(partial(two_of_four, w), partial(by_topk, 0.5, w.numel() // 4, w))

    def min_max(rows: int) -> Peer:
        w = square().view(rows, -1)
        own = partial(torch.aminmax, w, dim=1) if rows > 1 else partial(torch.aminmax, w)
        return Peer(partial(ends, w, (1,)), own)

    def faked(rows: int, high: int) -> Peer:
        w = square().view(rows, -1)
        scales = w.abs().amax(1, keepdim=True).float() / (high + 0.5)
        return Peer(partial(fake, w, scales, high), operator(w, scales, high))

    groups = SIDE * SIDE // 128
    return {
        "2_of_4": groups_of_four,
        "apply": lambda: Peer(partial(masked, square(), square() > 0)),
        "fake_int8_channels": partial(faked, SIDE, 127),
        "min_max_channels": partial(min_max, SIDE),
        "l1_channels": lambda: Peer(partial(by_norm, 1, square())),
        "taylor_channels": lambda: Peer(partial(by_taylor, square(), square())),
        "fake_int4_groups_128": partial(faked, groups, 7),
        "fake_int8_tensor": partial(faked, 1, 127),
        "min_max_tensor": partial(min_max, 1),
        "min_max_groups_128": partial(min_max, groups),
        "l2_channels": lambda: Peer(partial(by_norm, 2, square())),
        "level_50": partial(level, 0.5, 1, SIDE, SIDE),
        "level_90": partial(level, 0.9, 1, SIDE, SIDE),
        "level_1024x1024": partial(level, 0.5, 1, 1024, 1024),
        "per_row_50": partial(level, 0.5, SIDE, SIDE, SIDE),
        "per_row_50_of_4096": partial(level, 0.5, 4 * SIDE, SIDE, SIDE),
        "fpgm_2048x4608": lambda: Peer(partial(by_distances, draw(2048, 4608))),
    }


def gaussian(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cuda").normal_(std=0.02)


def forms(peer: Peer, compiled: bool) -> list[Work]:
    if compiled:
        torch.compiler.reset()  # or a formula's later shapes would pass the limit on recompiling
        return [partial(torch.compile(peer.formula.func, dynamic=False), *peer.formula.args)]
    return [call for call in (peer.formula, peer.other) if call]


def main() -> None:
    deadline = time.monotonic() + float(sys.argv[1] if len(sys.argv) > 1 else 45)
    torch.manual_seed(0)
    makers = {dtype: peers(partial(gaussian, dtype)) for dtype in DTYPES}
    rows = []
    for name, work, dtype in product(("PyTorch eager", "torch.compile"), makers[DTYPES[0]], DTYPES):
        compiled = name == "torch.compile"
        if compiled and time.monotonic() > deadline:
            print(f"{work} {dtype} {name}: skipped for lack of time", file=sys.stderr)
            continue
        times = []
        try:
            for call in forms(makers[dtype][work](), compiled):
                times.append(event_ms(call))
        except Exception as failure:  # whatever it is, the other rows are still wanted
            print(f"{work} {dtype} {name}: failed: {failure}", file=sys.stderr)
        if times:
            print(f"{work} {dtype} {name}: {min(times):.1f} ms", file=sys.stderr)
            dtype_name = str(dtype).removeprefix("torch.")
            rows.append({"work": work, "dtype": dtype_name, "peer": name, "ms": min(times)})
    json.dump(rows, sys.stdout)


if __name__ == "__main__":
    main()
