"""Draws each row's time in limits: ours, and that of its fastest peer."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from report import DTYPES, SET_NAMES
from rows import Outcome, Standings


def draw_series(axes: Axes, label: str, style: str, points: dict[int, Outcome]) -> None:
    ratios = [one.ratio for one in points.values()]
    axes.errorbar(
        [one.median for one in ratios],
        list(points),
        xerr=[[one.median - one.low for one in ratios], [one.high - one.median for one in ratios]],
        fmt=style,
        label=label,
        markersize=5,
        zorder=3 if label.startswith("secateur") else 2,
        linewidth=1,
    )


def draw_panel(axes: Axes, rows: dict[int, Standings]) -> None:
    axes.axvline(1, color="black", linewidth=1, label="the limit")
    for name, style in zip(SET_NAMES, ("C2o", "C0|", "C2o", "C2o"), strict=True):
        if ours := {at: one for at, row in rows.items() for one in row.ours if one.name == name}:
            draw_series(axes, f"secateur, {SET_NAMES[name]}", style, ours)
    rivals = {
        at: min(row.peers, key=lambda one: one.ratio.median)
        for at, row in rows.items()
        if row.peers
    }
    if rivals:
        draw_series(axes, "the fastest peer", "C1s", rivals)
    for at, one in rivals.items():
        rightmost = max(other.ratio.high for other in (one, *rows[at].ours))
        axes.annotate(
            one.name.strip("`"),
            (rightmost, at),
            (5, 0),
            textcoords="offset points",
            va="center",
            size=7,
        )
    axes.set(xscale="log", xlabel="time in limits (less is better)")
    axes.margins(x=0.3)
    axes.set_xlim(left=0.8)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.tick_params(which="minor", labelbottom=False)
    axes.grid(color="#e5e5e5", which="both")


def draw(results: list[Standings], path: Path) -> None:
    # Memory does not bound FPGM, whose ratio would stretch the axis.
    shown = [row for row in results if row.peers and "fpgm" not in row.work] or results
    works = list(dict.fromkeys(row.work for row in shown))
    dtypes = [name for name in DTYPES if any(row.dtype == name for row in shown)]
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed"})
    figure = Figure(figsize=(2.5 + 3 * len(dtypes), 1.6 + 0.26 * len(works)), layout="constrained")
    panels = figure.subplots(1, len(dtypes), sharey=True, squeeze=False)[0]
    for axes, dtype in zip(panels, dtypes, strict=True):
        draw_panel(axes, {works.index(row.work): row for row in shown if row.dtype == dtype})
        axes.set_title(DTYPES[dtype])
    panels[0].set_yticks(range(len(works)), works)
    panels[0].set_ylim(len(works) - 0.5, -0.5)
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
