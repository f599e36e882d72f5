"""Draws speed.svg from the results in the folder given."""

import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from report import Row, read_rows


def draw(rows: list[Row], path: Path) -> None:
    shown = [row for row in rows if row.dtype == "float32" and row.peers] or rows
    matplotlib.rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(8, 1.6 + 0.32 * len(shown)), layout="constrained")
    axes = figure.subplots()
    series: dict[str, list[tuple[float, int]]] = {}
    for place, row in enumerate(shown):
        times = {"limit": row.limit_ms[row.best], "secateur": row.ms[row.best], **row.peers}
        for name, ms in times.items():
            if ms:
                series.setdefault(name, []).append((ms, place))
    for (name, points), marker in zip(series.items(), "|osD^vP*Xph", strict=False):
        colour = {"limit": "black", "secateur": "#3a7d44"}.get(name)
        across, down = zip(*points, strict=True)
        axes.plot(
            across, down, marker, color=colour, label=name, markersize=12 if name == "limit" else 7
        )
    axes.set_yticks(range(len(shown)), [f"{row.work} ({row.dtype})" for row in shown])
    axes.set(xscale="log", xlabel="milliseconds (less is better)", ylim=(len(shown) - 0.5, -0.5))
    axes.grid(color="#e5e5e5")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    folder = Path(sys.argv[1])
    draw(read_rows(folder), folder / "speed.svg")
    print(f"\nThe plot is {folder / 'speed.svg'}")


if __name__ == "__main__":
    main()
