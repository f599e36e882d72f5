"""Races our kernels against their limits and their peers, prints the tables and draws the plot.

It fails if anything is faster than its limit, or if a peer's result is not ours.
"""

import argparse
import json
import re
import sys
import time
from dataclasses import asdict
from pathlib import Path

from plot import draw
from report import DTYPES, figure, tables
from rows import SETS, Row, Standings, load_rows


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", help="the library built from rows.cpp")
    parser.add_argument("results", type=Path, help="a folder for kernels.json and speed.svg")
    parser.add_argument("pattern", type=re.compile, help="is sought in work/dtype/instruction set")
    parser.add_argument("--peers", help="the library of compiled peers; without it, none runs")
    return parser.parse_args()


def race(row: Row, sets: list[str], peers_library: str | None) -> Standings:
    start = time.perf_counter()
    row.open()
    peers = []
    if peers_library:
        from peers import checked_peers  # PyTorch takes seconds to load

        peers = checked_peers(row, peers_library)
    found = row.race(sets, peers)
    ratios = ", ".join(f"{one.name} {figure(one.ratio)}" for one in found.ours + found.peers)
    print(
        f"{row.work}/{row.dtype}: {ratios}; {found.limit.name} {found.limit.ms.median:.3g} ms "
        f"({found.form}); {found.scratch_bytes / 1e6:.1f} MB of scratch; "
        f"{time.perf_counter() - start:.1f} s",
        file=sys.stderr,
    )
    return found


def main() -> None:
    given = arguments()
    rows = load_rows(given.rows)
    library = rows[0].library
    *vector_sets, portable = (name for name in SETS if library.has_instructions(SETS[name]))
    found: dict[int, Standings] = {}
    # One dtype at a time, so that its inputs are made once.
    for row in sorted(rows, key=lambda one: list(DTYPES).index(one.dtype)):
        label = f"{row.work}/{row.dtype}/"
        sets = [name for name in vector_sets or [portable] if given.pattern.search(label + name)]
        if sets:
            found[row.index] = race(row, sets, given.peers)
            saved = [asdict(found[index]) for index in sorted(found)]
            (given.results / "kernels.json").write_text(json.dumps(saved))
    if not found:
        sys.exit(f"no row matches {given.pattern.pattern}; a row is like level_50/float32/avx2")
    results = [found[index] for index in sorted(found)]
    print(f"On {library.thread_count()} threads.", *tables(results), sep="\n\n")
    draw(results, given.results / "speed.svg")
    print(f"\nThe plot is {given.results / 'speed.svg'}", flush=True)
    if beaten := [
        f"{row.work}/{row.dtype}: {one.name} takes {figure(one.ratio)} of its limit"
        for row in results
        for one in row.too_fast()
    ]:
        sys.exit("\n".join(["These beat their limit, so it is no limit:", *beaten]))


if __name__ == "__main__":
    main()
