"""The Python code of the documentation."""

import re
import runpy
from pathlib import Path

import secateur

DOCS = Path(__file__).parents[2] / "docs"
FOLLOWING = runpy.run_path(DOCS.parent / "tests/tutorials/follow.py")
EXAMPLE, agrees = FOLLOWING["EXAMPLE"], FOLLOWING["agrees"]


def code_of(*pages):
    """What it defines, by name, without the whole programs whose output they show."""
    text = EXAMPLE.sub("", "".join((DOCS / f"{one}.md").read_text() for one in pages))
    names = {"secateur": secateur}
    exec("".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    return names
