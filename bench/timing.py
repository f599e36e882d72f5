"""How peers are timed."""

import statistics
import sys
import time
from collections.abc import Callable

import torch

ROWS, COLUMNS = 4096, 11008


def median_ms(call: Callable[[], object]) -> float:
    """The median of up to 15 calls that take about two seconds together, and of at least three."""
    times: list[float] = []
    while len(times) < 3 or (sum(times) < 2 and len(times) < 15):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def result(work: str, dtype: torch.dtype, peer: str, ms: float) -> dict[str, object]:
    print(f"{work} {dtype} {peer}: {ms:.1f} ms", file=sys.stderr)
    return {"work": work, "dtype": str(dtype).removeprefix("torch."), "peer": peer, "ms": ms}
