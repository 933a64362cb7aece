"""The last release, from this repository's history, as a rival."""

import io
import os
import subprocess
import sys
import tarfile
import time
from pathlib import Path

from seeded_models import ROOT

COMMIT = "1d32812"


def released_command(scratch: Path, *words: object) -> float:
    """Runs the release's `tvm-qwen` with today's libraries, and returns its seconds."""
    tree = scratch / "release"
    if not tree.exists():
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", COMMIT])
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(tree, filter="data")
    line = [sys.executable, "-m", "tvm_qwen", *map(str, words)]
    environment, start = os.environ | {"PYTHONPATH": str(tree)}, time.monotonic()
    subprocess.run(line, cwd=tree, env=environment, check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - start
