"""How a peer reaches a row's own memory, and the threads that it runs on."""

import ctypes
import time
from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from rows import COLUMNS, ROWS, Peer, Row, Work
from torch import Tensor
from torch._inductor import config

# In conda-forge's build, the compiler's trial of vector code fails to load for want of Sleef, which
# no kernel here calls. It would then write scalar loops, without a word.
config.cpp.vec_isa_ok = True


def tensor(row: Row, name: str, dtype: torch.dtype | None = None) -> Tensor:
    return torch.frombuffer(row.array(name), dtype=dtype or getattr(torch, row.dtype))


def matrix(row: Row, name: str = "w") -> Tensor:
    return tensor(row, name).view(ROWS, COLUMNS)


def kept(row: Row) -> Tensor:
    """Our mask, with a byte for each weight. torch.compile would load bools one by one."""
    bits = np.unpackbits(tensor(row, "mask", torch.uint8).numpy(), bitorder="little")
    return torch.from_numpy(bits)


def address(one: Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(one.data_ptr())


def rewrites(out: Tensor, same: Callable[[Tensor, Tensor], bool]) -> Callable[[Work], bool]:
    """A check that a peer writes to `out` what is there now, which is our result."""
    ours = out.clone()

    def agrees(run: Work) -> bool:
        out.zero_()
        run()
        return same(ours, out)

    return agrees


@cache
def enough_for_all_threads() -> Tensor:
    return torch.zeros(torch.get_num_threads() << 15, dtype=torch.uint8)


def wake_pytorch() -> None:
    time.sleep(0.0005)  # until our threads have stopped looking for work
    enough_for_all_threads().add_(1)


def in_pytorch(name: str, run: Work, agrees: Callable[[Work], bool]) -> Peer:
    return Peer(name, run, agrees, wake_pytorch)


def compiled(
    formula: Callable[..., Tensor], out: Tensor, agrees: Callable[[Work], bool], *inputs: object
) -> Peer:
    """One fused kernel, made for these shapes, that stores straight into `out`."""

    def into(out: Tensor, *inputs: object) -> None:
        out.copy_(formula(*inputs))

    torch.compiler.reset()  # or later rows would pass the limit on recompiling
    kernel = torch.compile(into, dynamic=False, fullgraph=True)
    return in_pytorch("`torch.compile`", partial(kernel, out, *inputs), agrees)
