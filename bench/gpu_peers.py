"""Prints PyTorch's times on the GPU, as peers.py does on the CPU."""

import json
import statistics
import sys
from functools import partial

import torch
from pruning_recipes import by_topk
from quantization_peers import Work, operator
from timing import result

SIDE = 1 << 14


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


def main() -> None:
    torch.manual_seed(0)
    w = 0.02 * torch.randn(SIDE, SIDE, device="cuda")
    groups = w.view(-1, 128)
    selections = {
        "level_50": partial(by_topk, 0.5, 1, w),
        "level_90": partial(by_topk, 0.9, 1, w),
        "per_row_50": partial(by_topk, 0.5, SIDE, w),
        "2_of_4": partial(by_topk, 0.5, SIDE * SIDE // 4, w),
    }
    operators: dict[str, Work] = {
        "min_max_tensor": partial(torch.aminmax, w),
        "min_max_channels": partial(torch.aminmax, w, dim=1),
        "fake_int8_tensor": operator(w, w.abs().max() / 127.5, 127),
        "fake_int8_channels": operator(w, w.abs().amax(1) / 127.5, 127),
        "fake_int4_groups_128": operator(groups, groups.abs().amax(1) / 7.5, 7),
    }
    rows = [result(work, w.dtype, "topk", event_ms(call)) for work, call in selections.items()]
    rows += [
        result(work, w.dtype, "PyTorch eager", event_ms(call)) for work, call in operators.items()
    ]
    json.dump(rows, sys.stdout)


if __name__ == "__main__":
    main()
