"""Other ways to choose and apply masks, and checks that their masks are ours apart from ties."""

import ctypes
from collections.abc import Callable, Iterator
from ctypes import c_int, c_int64, c_void_p
from functools import partial

import formulas
import numpy as np
import torch
from peer_access import compiled, in_pytorch, kept, matrix, rewrites, tensor
from rows import COLUMNS, ROWS, Peer, Row, Work
from torch import Tensor


@ctypes.CFUNCTYPE(None, c_void_p, c_int, c_int64, c_int64, c_int64)  # type: ignore[untyped-decorator]
def select_by_numpy(keys: int, width: int, lines: int, length: int, rank: int) -> None:
    """In place. NumPy lets other threads run meanwhile."""
    memory = (ctypes.c_uint8 * (width * lines * length)).from_address(keys)
    np.frombuffer(memory, f"i{width}").reshape(lines, length).partition(rank)


def mask_job(row: Row) -> ctypes.Array[c_int64]:
    w, mask = matrix(row), tensor(row, "mask", torch.uint8)
    return (c_int64 * 5)(w.data_ptr(), w.element_size(), ROWS, COLUMNS, mask.data_ptr())


def differ_in_ties(w: Tensor, axis: int | None, ours: Tensor, theirs: Tensor) -> bool:
    """Whether they prune all that we do, and beyond it only one magnitude in each line."""
    changed = np.flatnonzero((ours != theirs).numpy())
    flips = np.unpackbits((ours ^ theirs).numpy()[changed], bitorder="little").reshape(-1, 8)
    byte, bit = flips.nonzero()
    places = torch.from_numpy(8 * changed[byte] + bit)
    lines = {None: places * 0, 0: places // COLUMNS, 1: places % COLUMNS}[axis]
    sizes = w.view(-1)[places].abs().float()
    least = torch.zeros(COLUMNS).scatter_reduce_(0, lines, sizes, "amin", include_self=False)
    return not (theirs & ~ours).any() and torch.equal(sizes, least[lines])


def selections(row: Row, library: ctypes.CDLL, share: float, axis: int | None) -> Iterator[Peer]:
    driver, length = {
        None: (library.mask_tensor, ROWS * COLUMNS),
        0: (library.mask_rows, COLUMNS),
        1: (library.mask_columns, ROWS),
    }[axis]
    ways: dict[str, object] = {
        "x86-simd-sort": select_by_numpy,
        "VQSelect": library.select_by_highway,
    }
    if share == 0.5 and axis != 1:
        ways["`std::nth_element`"] = library.select_by_nth_element
    if axis is None:
        ways["radix selection"] = None
    agrees = rewrites(tensor(row, "mask", torch.uint8), partial(differ_in_ties, matrix(row), axis))
    rank = c_int64(round(share * length) - 1)
    for name, select in ways.items():
        yield Peer(name, partial(driver, mask_job(row), rank, select), agrees)


def channel_check(row: Row, axis: int, scores: Tensor, error: float) -> Callable[[Work], bool]:
    """A check that no channel that we keep scores clearly below one that we prune."""
    flags = kept(row).bool()
    keeps = flags.view(len(scores), -1)[:, 0] if axis == 0 else flags[: len(scores)]

    def agrees(run: Work) -> bool:
        scores.fill_(torch.nan)
        run()
        return bool(scores[keeps].min() * (1 + error) > scores[~keeps].max() > 0)

    return agrees


def norms(row: Row, order: int, axis: int) -> Iterator[Peer]:
    """These only score the channels, which is nearly all the work."""
    w = matrix(row)
    scores = torch.empty(w.shape[axis])
    norm = partial(torch.linalg.vector_norm, ord=order, dim=1 - axis, dtype=torch.float32)
    yield compiled(norm, scores, channel_check(row, axis, scores, 1e-4), w)
    own = torch.empty(w.shape[axis], dtype=w.dtype)
    run = partial(torch.linalg.vector_norm, w, order, 1 - axis, out=own)
    yield in_pytorch("`vector_norm`", run, channel_check(row, axis, own, 2**-6))


def taylor(row: Row, axis: int) -> Peer:
    scores = torch.empty(matrix(row).shape[axis])
    check = channel_check(row, axis, scores, 1e-4)
    return compiled(formulas.taylor, scores, check, matrix(row), matrix(row, "g"), 1 - axis)


def distances(row: Row) -> Peer:
    w, scores = tensor(row, "w").view(512, -1), torch.empty(512)

    def run() -> None:
        wide = w.float()
        torch.sum(torch.cdist(wide, wide, compute_mode="use_mm_for_euclid_dist"), 1, out=scores)

    return in_pytorch("`torch.cdist`", run, channel_check(row, 0, scores, 1e-4))


def masking(row: Row) -> Iterator[Peer]:
    w, keeps = matrix(row), kept(row).view(ROWS, COLUMNS)
    ours = w.clone()

    def agrees(run: Work) -> bool:
        w.add_(1 - keeps)
        run()
        return torch.equal(w, ours)

    yield compiled(torch.mul, w, agrees, w, keeps)
    yield in_pytorch("`mul_`", partial(w.mul_, keeps.to(w.dtype)), agrees)


def pruning_peers(row: Row, library: ctypes.CDLL) -> Iterator[Peer]:
    axis = int(row.work.endswith("axis_1"))
    match row.work:
        case "level_50" | "level_90":
            yield from selections(row, library, int(row.work[-2:]) / 100, None)
        case "per_row_50":
            yield from selections(row, library, 0.5, 0)
        case "per_column_50":
            yield from selections(row, library, 0.5, 1)
        case "2_of_4" | "2_of_4_axis_0":
            along = "along_rows" if row.work == "2_of_4" else "down_columns"
            run = partial(library[f"two_of_four_{along}"], mask_job(row))
            agrees = rewrites(tensor(row, "mask", torch.uint8), torch.equal)
            yield Peer("compare network", run, agrees)
        case "l1_channels" | "l1_channels_axis_1" | "l2_channels":
            yield from norms(row, int(row.work[1]), axis)
        case "taylor_channels":
            yield taylor(row, axis)
        case "fpgm_512x4608":
            yield distances(row)
        case "apply_in_place":
            yield from masking(row)
