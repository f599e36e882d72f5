import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture
def secateur(tmp_path):
    """Runs the command, which tests/run has built, in the test's own folder."""
    program = Path(os.environ["SECATEUR_BUILD"]) / "bin" / "secateur"

    def run(*arguments, check=True):
        return subprocess.run(
            [program, *arguments], cwd=tmp_path, capture_output=True, text=True, check=check
        )

    return run
