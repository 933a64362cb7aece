"""Where the user's cache lies. It may not exist yet."""

import contextlib
import os
import stat
import tempfile
from pathlib import Path

_FORMAT_VERSION = 1


def root() -> Path:
    """Under $XDG_CACHE_HOME or ~/.cache, or in the temporary folder for a user with no home."""
    configured = Path(os.environ.get("XDG_CACHE_HOME", ""))
    if configured.is_absolute():
        return configured / "tvm-qwen"
    try:
        usual = Path.home() / ".cache" / "tvm-qwen"
    except RuntimeError:  # a container's user may be in no password file
        usual = Path("/nonexistent/.cache/tvm-qwen")
    return usual if _can_make(usual) else _private_temporary_folder() or usual


def part(name: str) -> Path:
    """The folder for one kind of file that has no room for a format version of its own."""
    return root() / name / f"v{_FORMAT_VERSION}"


def _can_make(folder: Path) -> bool:
    nearest = next((path for path in (folder, *folder.parents) if os.access(path, os.F_OK)), folder)
    return os.access(nearest, os.W_OK | os.X_OK) and nearest.is_dir()


def _private_temporary_folder() -> Path | None:
    """None if another user could change it, since it holds code that we link and run."""
    with contextlib.suppress(OSError):
        folder = Path(tempfile.gettempdir(), f"tvm-qwen-cache-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
        is_ours = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()
        if is_ours and not status.st_mode & 0o077:
            return folder
    return None
