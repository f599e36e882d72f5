"""Times g++ -O2 on two small programs, against a file with only the system headers that we use."""

import re
import subprocess
import tempfile
import time
from pathlib import Path

INCLUDE = Path(__file__).resolve().parent.parent / "include"
ONE_MASK = """#include <secateur/secateur.hpp>
namespace sec = secateur;
sec::mask<> prune(sec::cpu& ex, sec::tensor_view<float> w) {
  return sec::allocate(ex, sec::level{w}, sec::sparsity{0.5});
}
"""
PRUNER = """#include <secateur/model.hpp>
namespace sec = secateur;
int main() {
  std::vector<float> weights(64 * 64, 1);
  sec::cpu ex;
  sec::model net;
  net.add("fc.weight", sec::tensor_view{weights.data(), {64, 64}});
  sec::pruner pruner{ex, net, {.rules = {{.budget = sec::sparsity{0.5}}}}};
  pruner.step(ex, net);
}
"""
COMPILER = ["g++", "-std=c++20", "-O2", f"-I{INCLUDE}", "-xc++", "-"]


def system_headers() -> str:
    """The lines by which the headers under model.hpp include any other."""
    expanded = subprocess.run(
        [*COMPILER, "-E", "-dI"], input=PRUNER, text=True, capture_output=True, check=True
    )
    found, is_ours = set(), False
    for line in expanded.stdout.splitlines():
        if marker := re.match(r'# \d+ "(.*)"', line):
            is_ours = marker[1].startswith(str(INCLUDE))
        elif is_ours and line.startswith("#include <"):
            found.add(line)
    return "\n".join(sorted(found))


def main() -> None:
    programs: dict[str, tuple[str, list[str]]] = {"system headers": (system_headers(), [])}
    for mode, flags in (("header-only", []), ("secateur::compiled", ["-DSECATEUR_COMPILED"])):
        programs[f"one mask, {mode}"] = (ONE_MASK, flags)
        programs[f"a pruner, {mode}"] = (PRUNER, flags)
    best = dict.fromkeys(programs, float("inf"))
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(5):
            for name, (source, flags) in programs.items():
                start = time.perf_counter()
                command = [*COMPILER, *flags, "-c", "-o", f"{folder}/program.o"]
                subprocess.run(command, input=source, text=True, check=True)
                best[name] = min(best[name], time.perf_counter() - start)
    print("| File | Seconds | Times the system headers |\n|---|---|---|")
    for name, seconds in best.items():
        print(f"| {name} | {seconds:.1f} | {seconds / best['system headers']:.1f} |")


if __name__ == "__main__":
    main()
