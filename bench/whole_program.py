"""Measures the command on a 1 GB checkpoint.

The arguments are the secateur command and a folder on the disk to measure.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

Command = list[str | Path]


def seconds(command: Command) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def peak_private_bytes(command: Command) -> int:
    """Polls anonymous memory, as the resident size would count the mapped input too."""
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                if line.startswith("RssAnon:"):
                    peak = max(peak, int(line.split()[1]) * 1024)
            time.sleep(0.001)
    return peak


def measure_checkpoint(secateur: str, folder: Path) -> dict[str, float]:
    source, target = folder / "in.safetensors", folder / "out.safetensors"
    torch.manual_seed(0)
    save_file({f"{i}.weight": torch.randn(4096, 11008).bfloat16() for i in range(12)}, source)
    prune: Command = [secateur, "prune", source, target, "--sparsity", "0.5"]
    commands: dict[str, Command] = {
        "cp": ["sh", "-c", 'cp --reflink=never "$0" "$1" && sync "$1"', source, target],
        "dd": ["dd", f"if={source}", f"of={target}", "bs=16M", "conv=fsync", "status=none"],
        "tensor": prune,
        "global": [*prune, "--scope", "global"],
    }
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(5):
        for name, command in commands.items():
            target.unlink(missing_ok=True)
            os.sync()
            times[name].append(seconds(command))
    medians = {name: statistics.median(values) for name, values in times.items()}
    return {
        "bytes": source.stat().st_size,
        "copy_s": min(medians["cp"], medians["dd"]),
        **{f"{scope}_s": medians[scope] for scope in ("tensor", "global")},
        **{f"{scope}_bytes": peak_private_bytes(commands[scope]) for scope in ("tensor", "global")},
    }


def main() -> None:
    with tempfile.TemporaryDirectory(dir=sys.argv[2]) as name:
        found = measure_checkpoint(sys.argv[1], Path(name))
    print(f"Copying a {found['bytes'] / 1e9:.2f} GB checkpoint durably: {found['copy_s']:.2f} s.")
    for scope in ("tensor", "global"):
        taken, peak = found[f"{scope}_s"], found[f"{scope}_bytes"]
        print(
            f"Pruning it with --scope {scope}: {taken:.2f} s, or {taken / found['copy_s']:.2f} "
            f"copies, in {peak / 1e6:.0f} MB of private memory."
        )


if __name__ == "__main__":
    main()
