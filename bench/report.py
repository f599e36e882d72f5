"""The kernels' results as the Markdown tables of docs/performance.md."""

import statistics
from collections.abc import Iterable, Iterator

from rows import Spread, Standings

DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
SET_NAMES = {"avx512": "AVX-512", "avx2": "AVX2", "neon": "NEON", "portable": "portable"}


def decimals(value: float) -> int:
    """For three digits, but none beyond the hundredths."""
    return 2 if value < 9.995 else 1 if value < 99.95 else 0


def figure(ratio: Spread) -> str:
    """The median, and half the distance between the quartiles."""
    places = decimals(ratio.median)
    return f"{ratio.median:.{places}f} ±{(ratio.high - ratio.low) / 2:.{places}f}"


def duration(ms: float) -> str:
    value, unit = (ms, "ms") if ms >= 1 else (ms * 1e3, "µs")
    return f"{value:.{decimals(value)}f} {unit}"


def markdown(header: list[str], lines: Iterable[list[str]]) -> str:
    first, *others = ("| " + " | ".join(line) + " |" for line in (header, *lines))
    return "\n".join([first, "|---" * len(header) + "|", *others])


def our_table(results: list[Standings]) -> str:
    """Times and ratios on the best instruction set, and then ratios on the others."""
    sets = [name for name in SET_NAMES if any(o.name == name for r in results for o in r.ours)]
    dtypes = [name for name in DTYPES if any(row.dtype == name for row in results)]
    columns = [(name, dtype) for name in sets for dtype in dtypes]
    cells: dict[tuple[str, str], dict[tuple[str, str], str]] = {}
    for row in results:
        for one in row.ours:
            time = f"{duration(one.ms.median)}; " if one.name == sets[0] else ""
            line = cells.setdefault((f"`{row.work}`", row.limit.name), {})
            line[one.name, row.dtype] = time + figure(one.ratio)
    titles = [DTYPES[dtype] + f", {SET_NAMES[name]}" * (name != sets[0]) for name, dtype in columns]
    return markdown(
        ["Work", "Limit", *titles],
        ([*start, *(line.get(column, "") for column in columns)] for start, line in cells.items()),
    )


def peer_table(results: list[Standings]) -> str:
    """Each peer's time over ours, the fastest peer first."""
    works: dict[str, dict[str, dict[str, Spread]]] = {}
    for row in results:
        for one in sorted(row.peers, key=lambda one: one.over_ours.median):
            works.setdefault(row.work, {}).setdefault(one.name, {})[row.dtype] = one.over_ours
    return markdown(
        ["Work", "Peer", *DTYPES.values()],
        (
            [f"`{work}`" * (place == 0), name]
            + [figure(ratios[dtype]) if dtype in ratios else "" for dtype in DTYPES]
            for work, peers in works.items()
            for place, (name, ratios) in enumerate(peers.items())
        ),
    )


def limit_table(results: list[Standings]) -> str:
    """Most rows of single tensors have the same size, so a median is the time for that size."""
    times: dict[str, dict[str, list[float]]] = {}
    for row in results:
        if row.table in ("Pruning", "Quantization"):
            of_limit = times.setdefault(row.limit.name, {})
            of_limit.setdefault(row.dtype, []).append(row.limit.ms.median)
    return markdown(
        ["Limit", *DTYPES.values()],
        (
            [name, *(duration(statistics.median(ms[one])) if one in ms else "" for one in DTYPES)]
            for name, ms in times.items()
        ),
    )


def tables(results: list[Standings]) -> Iterator[str]:
    yield "## Method\n\n" + limit_table(results)
    for table in dict.fromkeys(row.table for row in results):
        yield f"## {table}\n\n" + our_table([row for row in results if row.table == table])
    if any(row.peers for row in results):
        yield "## Peers\n\n" + peer_table(results)
