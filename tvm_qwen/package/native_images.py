"""Remembers the programs that this user compiled.

A package for the host board or for Linux holds a program, which not even QEMU's user mode confines.
It is run only if it was built here, so that a stranger cannot choose what this machine executes.
"""

import hashlib
import os
from pathlib import Path

from tvm_qwen.system import user_cache
from tvm_qwen.system.errors import TvmQwenError


def remember(image: Path) -> None:
    """Notes that this user has just built `image`."""
    mark = _mark(image)
    try:
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
    except OSError as error:
        raise TvmQwenError(
            f"this --target needs to write to {mark.parent}: {error.strerror}; "
            "set XDG_CACHE_HOME to a folder that you can write"
        ) from None


def was_built_here(image: Path) -> bool:
    """Whether `remember` has seen these very bytes."""
    return os.access(_mark(image), os.F_OK)


def _mark(image: Path) -> Path:
    # Unlike the package's own checksums, this one has to withstand forgery.
    return user_cache.part("host-images") / hashlib.sha256(image.read_bytes()).hexdigest()
