"""Times the bitmask product beside dense and CSR ones, in turn and on the same matrices.

The argument is the library built from products.cpp. Every call starts with cold caches, as a
layer of a large model does, and every result is checked against float64.
"""

import ctypes
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable

import torch
from timing import COLUMNS, ROWS

Product = Callable[[], torch.Tensor]
SETS = {"avx512": 3, "avx2": 2, "neon": 1, "portable": 0}
DTYPES = {torch.bfloat16: 1, torch.float32: 2}

#: The least speed-up over the fastest dense product of the same dtype, at batch 1.
TARGETS = {("float32", 0.5): 1.4, ("float32", 0.7): 2, ("bfloat16", 0.5): 1.25}
CASES = [
    *(("float32", share, (1,)) for share in (0.1, 0.3)),
    ("float32", 0.5, (1, 4, 16, 64)),
    *(("float32", share, (1,)) for share in (0.7, 0.8)),
    ("float32", 0.9, (1, 4, 16, 64)),
    *(("float32", share, (1,)) for share in (0.95, 0.98)),
    ("bfloat16", 0.5, (1, 4, 16)),
    ("bfloat16", 0.7, (1,)),
    ("int8", 0.5, (1,)),
]

library = ctypes.CDLL(sys.argv[1])
library.pack_weights.restype = ctypes.c_int64
library.use_instructions.restype = ctypes.c_bool
other_data = torch.ones(64 << 20)


def address(tensor: torch.Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.data_ptr())


def count(value: int) -> ctypes.c_int64:
    return ctypes.c_int64(value)


def ours(x: torch.Tensor) -> Product:
    out = torch.empty(len(x), ROWS)

    def run() -> torch.Tensor:
        library.multiply_packed(address(x), count(len(x)), address(out))
        return out

    return run


def eigen(name: str, arrays: list[torch.Tensor], x: torch.Tensor) -> Product:
    columns, out = x.T.contiguous(), torch.empty(ROWS, len(x))

    def run() -> torch.Tensor:
        given = (ctypes.c_int64 * 5)(ROWS, COLUMNS, len(x), columns.data_ptr(), out.data_ptr())
        library[name](*map(address, arrays), given)
        return out.T

    return run


def pytorch(weights: torch.Tensor, x: torch.Tensor) -> list[Product]:
    """The ways to write one product; which is fastest depends on the batch and the dtype."""
    rows = x.to(weights.dtype)
    columns = rows.T.contiguous()
    forms: list[Product] = [lambda: (weights @ columns).T]
    if not weights.is_sparse_csr:
        forms.append(lambda: torch.nn.functional.linear(rows, weights))
    if len(x) == 1:
        forms.append(lambda: torch.mv(weights, rows[0])[None])
    return forms


def cold_ms(run: Product) -> list[float]:
    time.sleep(0.25)  # OpenMP's threads spin for 200 ms after the contender before
    times: list[float] = []
    while len(times) < 5 and sum(times) < 100:
        library.read_floats(address(other_data), count(len(other_data)))
        start = time.perf_counter()
        run()
        times.append((time.perf_counter() - start) * 1e3)
    return times


def race(contenders: list[tuple[str, Product]], expected: torch.Tensor) -> dict[str, float]:
    """The median of each contender's fastest form, over three rounds."""
    times: list[list[float]] = [[] for _ in contenders]
    for name, run in contenders * 3:
        if name in SETS:
            library.use_instructions(SETS[name])
        own = times[contenders.index((name, run))]
        if not own:
            result = run()
            error = (result.double() - expected).abs().max() / expected.abs().max()
            assert error < (1e-5 if result.dtype == torch.float32 else 1e-2), (name, error)
        own += cold_ms(run)
    best: dict[str, float] = {}
    for (name, _), own in zip(contenders, times, strict=True):
        best[name] = min(best.get(name, float("inf")), statistics.median(own))
    return best


def main() -> None:
    warnings.filterwarnings("ignore", "Sparse")
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    torch.manual_seed(1)
    sets = [name for name, number in SETS.items() if library.use_instructions(number)]
    sets = sets[:-1] or sets
    gaussian = torch.randn(ROWS, COLUMNS)
    draws = torch.rand(ROWS, COLUMNS)
    peers = ["PyTorch dense", "Eigen dense", "PyTorch CSR", "Eigen CSR"]
    header = ["values", "pruned", "batch", "size", *sets, *peers, "over dense", "over CSR"]
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for kind, share, batches in CASES:
        dtype = torch.bfloat16 if kind == "bfloat16" else torch.float32
        w = torch.where(draws < share, 0, gaussian).to(dtype)
        size = library.pack_weights(
            address(w), DTYPES[dtype], count(ROWS), count(COLUMNS), ctypes.c_bool(kind == "int8")
        )
        arrays = []
        if kind == "float32":
            csr = w.to_sparse_csr()
            arrays = [csr.crow_indices().int(), csr.col_indices().int(), csr.values()]
            csr = torch.sparse_csr_tensor(arrays[0], arrays[1], arrays[2], w.shape)
        for batch in batches:
            x = torch.randn(batch, COLUMNS).to(dtype).float()
            contenders = [(name, ours(x)) for name in sets]
            contenders += [(peers[0], form) for form in pytorch(w, x)]
            if dtype == torch.float32:
                contenders.append((peers[1], eigen("multiply_eigen_dense", [w], x)))
            if arrays:
                contenders += [(peers[2], form) for form in pytorch(csr, x)]
                contenders.append((peers[3], eigen("multiply_eigen_csr", arrays, x)))
            ms = race(contenders, x.double() @ w.double().T)
            gains = [
                min((ms[name] / ms[sets[0]] for name in names if name in ms), default=0)
                for names in (peers[:2], peers[2:])
            ]
            cells = [kind, f"{share:.0%}", str(batch), f"{size / w.nbytes:.1%}"]
            cells += [f"{ms[name]:.1f}" if name in ms else "" for name in sets + peers]
            cells += [f"{gain:.2f}" if gain else "" for gain in gains]
            if batch == 1 and (target := TARGETS.get((kind, share))):
                cells[-2] += f" (target {target:g})"
            print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
