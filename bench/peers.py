"""Prints the peers' times as a JSON list of {work, dtype, peer, ms}.

The argument is the secateur command.
"""

import json
import os
import sys

import torch
from pruning_peers import pruning_times
from quantization_peers import quantization_times


def main() -> None:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    rows = []
    for dtype in (torch.float32, torch.bfloat16):
        rows += pruning_times(sys.argv[1], dtype) + quantization_times(dtype)
    json.dump(rows, sys.stdout)


if __name__ == "__main__":
    main()
