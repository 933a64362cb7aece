"""The last release, from this repository's history, as a rival."""

import io
import subprocess
import tarfile

from harness import Finished, Harness, NotRunError, command
from seeded_models import ROOT

COMMIT = "1d32812"


def released(h: Harness, *words: object) -> Finished:
    """Runs the release's `tvm-qwen`, with today's libraries."""
    tree = h.scratch / "release"
    if not tree.exists():
        try:
            archive = subprocess.check_output(["git", "-C", ROOT, "archive", COMMIT])
        except (OSError, subprocess.CalledProcessError):
            raise NotRunError(f"git cannot give the release, commit {COMMIT}") from None
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(tree, filter="data")
    return command(*words, tree=tree)
