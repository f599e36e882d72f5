"""Prints one Markdown table from the GPU's results in the folder given."""

import json
import sys
from pathlib import Path

from report import duration, figure, markdown
from rows import Spread


def main() -> None:
    folder = Path(sys.argv[1])
    peers = folder / "peers.json"
    in_pytorch = json.loads(peers.read_text()) if peers.exists() else []
    lines = []
    for run in json.loads((folder / "ours.json").read_text())["benchmarks"]:
        work, dtype = run["name"].split("/")[:2]
        if run.get("error_occurred"):
            print(f"{work} in {dtype} failed: {run['error_message']}")
            continue
        times = {key[5:]: ms for key, ms in run.items() if key.startswith("peer:")} | {
            one["peer"]: one["ms"]
            for one in in_pytorch
            if (one["work"], one["dtype"]) == (work, dtype)
        }
        limit = ["", ""]
        if "ratio" in run:
            ratio = Spread(run["ratio_low"], run["ratio"], run["ratio_high"])
            limit = [f"{run['label']} {duration(run['limit_ms'])}", figure(ratio)]
        rivals = (
            f"{name} {times[name] / run['ms']:.1f}" for name in sorted(times, key=times.__getitem__)
        )
        scratch = f"{run['scratch_bytes'] / 1e6:.1f}"
        lines.append([work, dtype, duration(run["ms"]), *limit, scratch, ", ".join(rivals)])
    header = ["Work", "dtype", "Time", "Limit", "Ratio", "Scratch MB", "Peers, times ours"]
    print(markdown(header, lines))


if __name__ == "__main__":
    main()
