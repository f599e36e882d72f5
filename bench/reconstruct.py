"""Times the solving of one layer beside llm-compressor's GPTQ, in turn and on the same statistic.

The arguments are the library built from reconstruct.cpp, and a folder with llm-compressor. Each
result's error is measured here in float64, on the calibration tokens and on as many others.
"""

import ctypes
import importlib
import math
import os
import statistics
import sys
import time
import types
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

SIZE, TOKENS, GROUP, ROUNDS = 2048, 8192, 128, 7
#: The least speed-up over the peer, at its own work.

#: Takes copies of the weights and the statistic, and returns the new weights.
Solver = Callable[[Tensor, Tensor], Tensor]

# Otherwise its calls of BLAS would reach PyTorch's MKL.
library = ctypes.CDLL(sys.argv[1], mode=os.RTLD_DEEPBIND)


def ours(*, rounds: bool, prunes: bool, sweeps: bool) -> Solver:
    def solve(w: Tensor, _gram: Tensor) -> Tensor:
        flags = map(ctypes.c_bool, (rounds, prunes, sweeps))
        library.solve_layer(ctypes.c_void_p(w.data_ptr()), *flags)
        return w

    return solve


def peer(folder: Path, dense: Tensor) -> Solver:
    """Its solver with its defaults. Finding its scales is left off the clock."""
    sys.path.insert(0, str(folder))
    # These packages would import data sets and trainers, which the solver does not use.
    for name in ("llmcompressor", "llmcompressor.modifiers", "llmcompressor.modifiers.gptq"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(folder.joinpath(*name.split(".")))]
    gptq = importlib.import_module("llmcompressor.modifiers.gptq.gptq_quantize")
    grid = gptq.QuantizationArgs(num_bits=4, strategy="group", group_size=GROUP, actorder="static")
    scales = dense.view(1, SIZE, -1, GROUP).abs().amax(3) / 7.5
    zero_points = torch.zeros_like(scales, dtype=torch.int8)

    def solve(w: Tensor, gram: Tensor) -> Tensor:
        solved, _, gave_up = gptq.quantize_weight(
            w[None], gram[None], scales, zero_points, None, grid
        )
        assert not gave_up.any()
        return torch.squeeze(solved, 0)

    return solve


def activations(tokens: int) -> Tensor:
    """Correlated and of very different sizes, as a model's are."""
    causes = SIZE // 4
    shared = torch.randn(tokens, causes) @ torch.randn(causes, SIZE) / math.sqrt(causes)
    return (shared + 0.3 * torch.randn(tokens, SIZE)) * (0.5 * torch.randn(SIZE)).exp()


def output_error(solved: Tensor, dense: Tensor, gram: Tensor) -> float:
    change, whole = (((w @ gram.double()) * w).sum() for w in (solved.double() - dense, dense))
    return float((change / whole).sqrt())


def main() -> None:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    torch.manual_seed(1)
    dense = torch.randn(SIZE, SIZE)
    seen, unseen = (x.T @ x for x in activations(2 * TOKENS).chunk(2))
    contenders = {
        "int4 | llm-compressor's GPTQ": peer(Path(sys.argv[2]), dense),
        "int4 | sweep": ours(rounds=True, prunes=False, sweeps=True),
        "2:4 | sweep": ours(rounds=False, prunes=True, sweeps=True),
        "2:4 | ADMM": ours(rounds=False, prunes=True, sweeps=False),
        "2:4 and int4 | sweep": ours(rounds=True, prunes=True, sweeps=True),
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    results = {}
    for name, solve in list(contenders.items()) * ROUNDS:
        w, gram = dense.clone(), seen.clone()
        library.set_statistic(
            ctypes.c_void_p(gram.data_ptr()), *map(ctypes.c_int64, (SIZE, TOKENS))
        )
        time.sleep(0.25)  # the threads of the contender before still spin
        start = time.perf_counter()
        results[name] = solve(w, gram)
        times[name].append((time.perf_counter() - start) * 1e3)

    print("| goal | solver | ms | error | on other tokens | times faster |\n" + "|---" * 6 + "|")
    ms = [statistics.median(own) for own in times.values()]
    for row, (name, solved) in enumerate(results.items()):
        errors = (f"{output_error(solved, dense.double(), gram):.4f}" for gram in (seen, unseen))
        gain = f"{ms[0] / ms[1]:.2f}" if row == 1 else ""
        print("| " + " | ".join([name, f"{ms[row]:.0f}", *errors, gain]) + " |")


if __name__ == "__main__":
    main()
