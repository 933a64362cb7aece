"""Writes a file so that it is whole afterwards, old or new, whatever happens meanwhile."""

import contextlib
import fcntl
import io
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tvm_qwen.system.errors import InputError, TvmQwenError, os_errors

_MAX_LINKS = 40


def check_writable(path: Path) -> None:
    """Refuses, before any long work, a place that `whole_file` could not write."""
    with os_errors(f"cannot write {path}"):
        own = _own_descriptor(path)
        if own is not None and fcntl.fcntl(own, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise InputError(f"cannot write {path}: it is open only for reading")
        if _is_stream(path):
            return
        target = Path(os.path.realpath(path))
        if target.is_dir():
            raise InputError(f"cannot write {path}: it is a folder; give a file's name")
        check_may_change(path, target)


def check_may_change(path: Path, target: Path) -> None:
    """Refuses a file or folder that could not be made or replaced. `path` leads to `target`."""
    folder = next(parent for parent in target.parents if parent.exists())
    if not folder.is_dir():
        raise InputError(f"cannot write {path}: {folder} is not a folder")
    for place in (folder, target):
        if place.exists() and not os.access(place, os.W_OK | os.X_OK * place.is_dir()):
            raise InputError(f"cannot write {path}: no permission to change {place}")


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """Gives a file that takes the place of `path` if the block succeeds, and vanishes if not."""
    try:
        with _appending(path) if _is_stream(path) else _replacing(path) as file:
            yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise TvmQwenError(f"cannot write {path}: {error.strerror or error}") from None


def write_whole(path: Path, text: str) -> None:
    with whole_file(path) as file:
        file.write(text.encode(errors="backslashreplace"))
        if _is_stream(path) and not text.endswith("\n"):  # more may follow there
            file.write(b"\n")


def is_descriptor(path: Path) -> bool:
    """Whether `path` stands for what a process has open, as /dev/stdout does."""
    return _descriptor(path) is not None


def _is_stream(path: Path) -> bool:
    """A descriptor, a device or a pipe is written to, never replaced."""
    return is_descriptor(path) or path.is_char_device() or path.is_fifo()


def _descriptor(path: Path) -> Path | None:
    """Follows links one by one, since the last leads on to the file that the shell has opened."""
    for _ in range(_MAX_LINKS):
        path = Path(os.path.realpath(path.parent), path.name)
        if re.fullmatch(r"(/dev|/proc/[0-9]+(/task/[0-9]+)?)/fd/[0-9]{1,9}", str(path)):
            return path
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def _own_descriptor(path: Path) -> int | None:
    found, home = _descriptor(path), Path(os.path.realpath("/dev/fd")).parent
    return int(found.name) if found and found.is_relative_to(home) else None


class _Stream(io.FileIO):
    """Has no position, or a ZIP writer would go back to patch what it can only append to."""

    def seekable(self) -> bool:
        return False

    def tell(self) -> int:
        raise io.UnsupportedOperation("tell")


def _appending(path: Path) -> BinaryIO:
    """A copy of our own descriptor shares its position, so neither writer overwrites the other."""
    own = _own_descriptor(path)
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND) if own is None else os.dup(own)
    return io.BufferedWriter(_Stream(descriptor, "w"))


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".tvm-qwen-partial-{secrets.token_hex(6)}")
    nameless = _open_nameless(target.parent)
    try:
        with nameless or partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if nameless:
                # Any directory descriptor makes Python call linkat, which follows the link.
                os.link(f"/proc/self/fd/{file.fileno()}", partial, src_dir_fd=file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _open_nameless(folder: Path) -> BinaryIO | None:
    """A file that not even SIGKILL can leave behind, where the system has such."""
    if not hasattr(os, "O_TMPFILE") or not Path("/proc/self/fd").is_dir():
        return None
    try:
        return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    except OSError:
        return None
