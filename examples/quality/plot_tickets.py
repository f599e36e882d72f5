"""Turns the CSV of `tickets` into a table and a plot. The arguments are the two paths."""

import sys

import matplotlib
import numpy as np
from matplotlib.figure import Figure


def main() -> None:
    rows = np.loadtxt(sys.argv[1], delimiter=",", skiprows=1)
    by_seed = 100 * rows.reshape(len(set(rows[:, 0])), -1, 4)
    kept = by_seed[0, :, 1]
    series = {"rewound": by_seed[:, :, 2], "re-initialised": by_seed[:, :, 3]}

    print("\n| Weights left | Rewound | Re-initialised |\n|---|---|---|")
    for place, share in enumerate(kept):
        columns = [accuracy[:, place] for accuracy in series.values()]
        cells = [f"{one.mean():.2f} ({one.min():.2f} to {one.max():.2f})" for one in columns]
        print(f"| {share:.1f}% | {' | '.join(cells)} |")

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tickets"})
    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.axhline(series["rewound"][:, 0].mean(), color="grey", linestyle=":", label="dense")
    for (name, accuracy), colour in zip(series.items(), ("#3a7d44", "#c8553d"), strict=True):
        axes.fill_between(kept, accuracy.min(0), accuracy.max(0), color=colour, alpha=0.2, lw=0)
        axes.plot(kept, accuracy.mean(0), ".-", color=colour, label=name)
    axes.set(xscale="log", xlabel="weights left (%)", ylabel="test accuracy (%)")
    ticks = [100, 50, 20, 10, 5, 3]
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.minorticks_off()
    axes.invert_xaxis()
    axes.legend(frameon=False)
    figure.savefig(sys.argv[2], metadata={"Date": None, "Creator": None})
    print(f"\nThe plot is {sys.argv[2]}")


if __name__ == "__main__":
    main()
