"""Follows a page of the manual in an empty folder, as its reader would.

A block of `text` is what the block before it prints: the words and whole numbers must be the same,
and other numbers within a tenth, apart from times.

A tutorial is followed from its first numbered step. A block of `sh` is run, and any other is saved
under the last name that the text before it says to save it as. Of any other page, the examples are
run that have their output right after them; tests/pytorch/test_page.py runs those in Python.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BLOCK = re.compile(r"(.*?)^```(\w+)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
EXAMPLE = re.compile(
    r"^```([\w+]+)\n((?:(?!```).*\n)*)```\n\n```text\n((?:(?!```).*\n)*)```$", re.M
)
BUILD = "c++ -std=c++20 -DSECATEUR_COMPILED main.cpp $(pkg-config --cflags --libs secateur)"
NUMBER = re.compile(r"\d+\.\d+|\d+(?= KB)")
#: What depends on the machine, or on the last bits of a language model.
VARYING = re.compile(
    r"[\d.]+ (?:ms|us|s|threads)\b|[\d.]+ limits \([\d.]+ to [\d.]+\)"
    r"|avx512|avx2|neon|portable|(?<=a program that).*",
    re.DOTALL,
)


def agrees(printed, shown):
    texts = [VARYING.sub("", one) for one in (printed, shown)]
    words = [NUMBER.sub("0", one).split() for one in texts]
    numbers = [[float(n) for n in NUMBER.findall(one)] for one in texts]
    if words[0] != words[1]:
        return False
    return all(abs(got - wanted) <= wanted / 10 for got, wanted in zip(*numbers, strict=True))


def blocks_of(page):
    """Each block's language and code, after the text that leads to it."""
    text = page.read_text(encoding="utf-8")
    if page.parent.name == "tutorials":
        yield from BLOCK.findall(text.partition("\n## 1. ")[2])
        return
    for language, code, shown in EXAMPLE.findall(text):
        if language == "python":
            continue
        if language == "sh":
            yield "", "sh", code
        else:
            yield "Save it as `main.cpp`", language, code
            yield "", "sh", f"{BUILD}{' -llapacke -lopenblas' * ('cblas' in code)} && ./a.out\n"
        yield "", "text", shown


def follow(page, folder):
    """Returns how many outputs differ from those that the page shows."""
    printed, compared, wrong = "", 0, 0
    for prose, language, code in blocks_of(page):
        if language == "sh":
            start = time.perf_counter()
            done = subprocess.run(["bash", "-euc", code], cwd=folder, stdout=subprocess.PIPE)
            printed = done.stdout.decode()
            print(f"$ {code}{printed}({time.perf_counter() - start:.0f} s)\n", flush=True)
            done.check_returncode()
        elif language == "text":
            compared += 1
            if not agrees(printed, code):
                wrong += 1
                print(f"But {page.name} shows:\n{code}", flush=True)
        else:
            name = re.findall(r"\b(?:this|it|one) as\s+`([\w.]+)`", prose)[-1]
            (folder / name).write_text(code, encoding="utf-8")
    assert compared, f"{page} shows no output"
    return wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("--keep", type=Path, help="a folder to work in, and leave the files in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(follow(options.page, options.keep or Path(scratch)))


if __name__ == "__main__":
    main()
