"""Times prepared layers beside dense, CSR and ggml's products, in turn and on the same matrices.

The arguments are the library built from products.cpp, the picture to draw, and a pattern for the
rows to run, such as "4096.*int4.* 1$". Weights start out of the cache, as a large model's do. Small
layers run in a series of copies, so that the interpreter and the threads are as warm as in a model.
"""

import ctypes
import re
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import product_forms as forms
import torch
from product_forms import Form, library
from product_plot import Cell, draw
from rows import COLUMNS, ROWS, SETS

SHAPES = [(ROWS, COLUMNS), (576, 1536), (768, 3072), (1000, 2049)]
BATCHES = [1, 16, 64, 256]
ROUNDS = 3


@dataclass(frozen=True)
class Kind:
    name: str
    pruned: float = 0
    dtype: torch.dtype = torch.float32
    bits: int = 0
    group: int = 32
    int8_activations: bool = False


KINDS = [
    Kind("int4, int8 activations", bits=4, int8_activations=True),
    Kind("int8, int8 activations", bits=8, int8_activations=True),
    Kind("mxfp4, int8 activations", bits=-4, int8_activations=True),
    Kind("int4", bits=4),
    Kind("int8", bits=8),
    Kind("fp32 2:4"),
    *(Kind(f"fp32 {share:.0%}", share) for share in (0.5, 0.7, 0.8, 0.9, 0.98)),
    *(Kind(f"bf16 {share:.0%}", share, torch.bfloat16) for share in (0.5, 0.9)),
    Kind("int8 90%", 0.9, bits=8, group=1 << 30),
]

other_data = torch.ones(32 << 20)


@dataclass
class Contender:
    group: str
    name: str
    copies: list[Form]
    on_our_threads: bool
    times: list[float] = field(default_factory=list)

    def time(self, calls: int) -> None:
        if self.name in SETS:
            library.use_instructions(SETS[self.name], ctypes.c_bool(self.group == "ours"))
        time.sleep(0.004)
        started = time.perf_counter()
        for _ in range(calls):
            # Emptying the caches on the contender's own threads also wakes them.
            if self.on_our_threads:
                size = forms.count(other_data.nbytes)
                library.read_bytes(forms.address(other_data), size, forms.count(1))
            else:
                other_data.sum()
            start = time.perf_counter()
            for form in self.copies:
                form.run()
            self.times.append((time.perf_counter() - start) * 1e3 / len(self.copies))
            if time.perf_counter() - started > 0.05:
                break


def enter(
    group: str, name: str, make: Callable[[], Form | None], copies: int
) -> Iterator[Contender]:
    made = [form for _ in range(copies) if (form := make())]
    if made:
        yield Contender(group, name, made, name in (*SETS, "Eigen", "read"))


def warmed(contenders: list[Contender], expected: torch.Tensor, error: float) -> list[Contender]:
    """Checks each result, and drops the forms that are far behind the best of their group."""
    for one in contenders:
        found = [form.result() for form in one.copies][-1]
        assert (found.double() - expected).norm() < error * expected.norm(), (one.group, one.name)
        one.time(3)
    return [
        one
        for one in contenders
        if min(one.times)
        < 1.3 * min(min(other.times) for other in contenders if other.group == one.group)
    ]


def dense_peers(w: torch.Tensor, x: torch.Tensor, copies: int) -> list[Contender]:
    makers = [
        ("PyTorch", forms.torch_by_rows),
        ("PyTorch", forms.torch_by_columns),
        ("oneDNN", forms.onednn_packed),
    ]
    if w.dtype == torch.float32:
        makers += [("MKL", forms.mkl_packed), ("Eigen", forms.eigen_dense)]
    made = [
        one for name, make in makers for one in enter("dense", name, partial(make, w, x), copies)
    ]
    return warmed(made, (x @ w.float().T).double(), 1e-2)


def race(kind: Kind, w: torch.Tensor, x: torch.Tensor, dense: list[Contender]) -> Cell:
    copies = len(dense[0].copies)
    sets = [name for name, number in SETS.items() if library.use_instructions(number, False)]
    entered: list[Contender] = []
    for group, name in zip(("ours", "older"), sets[:-1] or sets, strict=False):
        library.use_instructions(SETS[name], ctypes.c_bool(group == "ours"))
        make = partial(forms.ours, w, x, kind.bits, kind.group, kind.int8_activations)
        entered += enter(group, name, make, copies)
    layer = entered[0].copies[0].held
    size, kernel = library.layer_bytes(layer), library.layer_name(layer).decode()
    if kind.int8_activations:
        for name in ("ggml", "ggml repacked"):
            entered += enter(
                "ggml", name, partial(forms.ggml, w, x, kind.bits, name != "ggml"), copies
            )
    elif kind.bits == 0 or kind.pruned:
        csr = w.to_sparse_csr()
        entered += enter("CSR", "MKL", partial(forms.mkl_csr, csr, x), copies)
        entered += enter("CSR", "Eigen", partial(forms.eigen_csr, csr, x), copies)
    error = {0: 1e-5, 8: 0.02, 4: 0.15, -4: 0.15}[kind.bits]
    entered = warmed(entered, (x @ w.T).double(), error) + dense
    if len(x) == 1:
        for streams in (1, 2, 4, 8):
            entered += enter("read", "read", partial(forms.read, size, streams), copies)
    for one in entered:
        one.times.clear()
    for one in entered * ROUNDS:
        one.time(7)
    best: dict[str, tuple[float, str]] = {}
    for one in entered:
        own = (statistics.median(one.times), one.name)
        best[one.group] = min(best.get(one.group, own), own)
    low, _, high = statistics.quantiles(entered[0].times, n=4)
    return Cell(
        tuple(w.shape), kind.name, len(x), kernel, size, best, (high - low) / best["ours"][0]
    )


def weights_of(kind: Kind, gaussian: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
    pruned = draws < kind.pruned
    if kind.name.endswith("2:4"):
        fours = torch.nn.functional.pad(draws, (0, -draws.shape[1] % 4)).view(len(draws), -1, 4)
        beaten = sum(fours < fours.roll(shift, -1) for shift in (1, 2, 3))
        ties = sum(fours == fours.roll(shift, -1) for shift in (1, 2, 3))
        pruned = torch.as_tensor(beaten + ties >= 2).flatten(1)[:, : draws.shape[1]]
    return gaussian.to(kind.dtype).float().masked_fill(pruned, 0)


def row_of(cell: Cell) -> str:
    texts = [" x ".join(map(str, cell.shape)), cell.kind, str(cell.batch), cell.kernel]
    texts.append(f"{8 * cell.size / cell.shape[0] / cell.shape[1]:.2f}")
    texts.append(f"{cell.best['ours'][0]:.3g} ±{cell.spread / 2:.0%}")
    texts.append(f"{cell.best['older'][0]:.3g}" if "older" in cell.best else "")
    texts.append(f"{1 / cell.gain('read'):.2f}" if "read" in cell.best else "")
    for group in ("dense", "CSR", "ggml"):
        texts.append(
            f"{cell.gain(group):.2f} ({cell.best[group][1]})" if group in cell.best else ""
        )
    return "| " + " | ".join(texts) + " |"


def main() -> None:
    warnings.filterwarnings("ignore", "Sparse")
    torch.set_num_threads(forms.THREADS)
    torch.manual_seed(1)
    header = ["shape", "weights", "batch", "kernel", "bits a weight", "ms", "ms, next set down"]
    header += ["reads", "over dense", "over CSR", "over ggml"]
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    cells = []
    for rows, columns in SHAPES:
        gaussian, draws = torch.randn(rows, columns), torch.rand(rows, columns)
        copies = max(1, (16 << 20) // (rows * columns))
        weights: dict[Kind, torch.Tensor] = {}
        for batch in BATCHES:
            x = torch.randn(batch, columns)
            dense: dict[torch.dtype, list[Contender]] = {}
            for kind in KINDS:
                if not re.search(sys.argv[3], f"{rows}x{columns} {kind.name} {batch}"):
                    continue
                if kind not in weights:
                    weights[kind] = weights_of(kind, gaussian, draws)
                if kind.dtype not in dense:
                    dense[kind.dtype] = dense_peers(gaussian.to(kind.dtype), x, copies)
                cells.append(race(kind, weights[kind], x, dense[kind.dtype]))
                print(row_of(cells[-1]), flush=True)
    draw(cells, sys.argv[2])


if __name__ == "__main__":
    main()
