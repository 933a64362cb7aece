"""Keeps what the user put in a package's folder when another package takes its place."""

import contextlib
import os
import shutil
import stat
from collections.abc import Set
from pathlib import Path

from tvm_qwen.package.metadata import METADATA
from tvm_qwen.package.package import read_metadata
from tvm_qwen.system.errors import InputError


def carry_over(old: Path, new: Path) -> None:
    """Gives `new` all in `old` that is not the package's, or refuses. `old` is left as it is."""
    try:
        names = [METADATA, *read_metadata(old).files]
    except InputError:  # a damaged package is taken to have had the new one's files
        names = [str(path.relative_to(new)) for path in new.rglob("*") if path.is_file()]
    files = {old / name for name in names}
    _merge(old, new, files, {folder for path in files for folder in path.parents})


def copy_attributes(old: Path, new: Path) -> None:
    """The owner as far as we may, and the mode and access lists. The times stay `new`'s own."""
    before, times = old.stat(), new.stat()
    for owner, group in ((-1, before.st_gid), (before.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.chown(new, owner, group)
    shutil.copystat(old, new)
    os.utime(new, ns=(times.st_atime_ns, times.st_mtime_ns))


def _merge(old: Path, new: Path, own_files: Set[Path], own_folders: Set[Path]) -> None:
    for source in sorted(old.iterdir()):
        place, is_folder = new / source.name, stat.S_ISDIR(source.lstat().st_mode)
        if source in own_files and not is_folder:
            continue
        if os.path.lexists(place) and not (is_folder and place.is_dir()):
            raise _in_the_way(source, "the new package needs its name")
        if not is_folder:
            _keep_file(source, place)
            continue
        if source.is_mount():
            raise _in_the_way(source, "another file system is mounted there")
        if not os.access(source, os.R_OK | os.X_OK):
            raise _in_the_way(source, "there is no permission to read it")
        is_shared = place.exists()
        place.mkdir(exist_ok=True)
        _merge(source, place, own_files, own_folders)
        if source in own_folders and not any(place.iterdir()):
            place.rmdir()
            continue
        copy_attributes(source, place)
        if not is_shared:
            shutil.copystat(source, place)


def _keep_file(source: Path, place: Path) -> None:
    """A hard link is the very file, whatever its kind and size, and even while it is written."""
    try:
        os.link(source, place, follow_symlinks=False)
    except OSError:  # FAT has none, and Linux allows none to another user's file
        try:
            shutil.copy2(source, place, follow_symlinks=False)
        except OSError as error:
            raise _in_the_way(source, f"copying it failed: {error.strerror or error}") from None


def _in_the_way(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path} is not part of the package, and cannot be kept, since {cause}; "
        "move it, or choose another -o"
    )
