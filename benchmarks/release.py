"""Earlier releases, from this repository's history, as rivals."""

import io
import subprocess
import tarfile

from harness import Finished, Harness, NotRunError, command
from seeded_models import ROOT

FIRST, SECOND = "1d32812", "1c555a3"


def released(h: Harness, *words: object, commit: str = FIRST) -> Finished:
    """Runs a release's `tvm-qwen`, with today's libraries."""
    tree = h.scratch / commit
    if not tree.exists():
        try:
            archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit])
        except (OSError, subprocess.CalledProcessError):
            raise NotRunError(f"git cannot give the release, commit {commit}") from None
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(tree, filter="data")
    return command(*words, tree=tree)
