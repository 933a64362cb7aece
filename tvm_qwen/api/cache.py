"""Packages for the commands that are given a MODEL: compiled once, and kept by content."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import filelock

from tvm_qwen.api.keywords import PackageOrModel
from tvm_qwen.compiler.frontend.source import resolve, with_defaults
from tvm_qwen.compiler.options import CompileFlags, CompileOptions
from tvm_qwen.package.metadata import IMAGE, METADATA
from tvm_qwen.package.package import Package
from tvm_qwen.system import user_cache
from tvm_qwen.system.errors import InputError, TvmQwenError
from tvm_qwen.system.progress import SILENT, Progress
from tvm_qwen.system.text import flag
from tvm_qwen.target.board import load_board

if TYPE_CHECKING:
    from tvm_qwen.models.family import Family

_ATTEMPTS = 2


def package_for(
    source: PackageOrModel, progress: Progress = SILENT, **flags: Unpack[CompileFlags]
) -> Package:
    """Opens a PACKAGE, or gives the cached package of a MODEL, compiling it first if need be."""
    if not isinstance(source, Package) and not is_package(source):
        return _cached(resolve(os.fspath(source), progress, families_of(flags)), flags, progress)
    package = source if isinstance(source, Package) else Package.open(source)
    if flags:
        raise InputError(
            f"{flag(next(iter(flags)))} is for compiling, and {package.path} is compiled already; "
            "leave it out, or give the model instead"
        )
    return package


def families_of(flags: CompileFlags) -> Iterator["type[Family]"]:
    """Those of the plugins, which run only if a config has to be read."""
    if plugin := flags.get("plugin"):
        from tvm_qwen.compiler.extensions import Extensions

        yield from Extensions.of(CompileOptions(plugin=plugin).plugins).families


def is_package(source: PackageOrModel) -> bool:
    """Whether `source` is meant as a package, even a damaged one, rather than as a model."""
    if isinstance(source, Package):
        return True
    names = set()
    with contextlib.suppress(OSError):
        names = set(os.listdir(source))  # noqa: PTH208 (Path would read "" as ".")
    has_model = "config.json" in names or any(
        name.lower().endswith((".onnx", ".gguf")) for name in names
    )
    return {METADATA, IMAGE} <= names or (bool({METADATA, IMAGE} & names) and not has_model)


def usage() -> tuple[int, int]:
    """How many packages the cache holds, and the bytes on disk of everything in it."""
    root, size = user_cache.root(), 0
    for folder, _, names in os.walk(root):
        for name in names:
            with contextlib.suppress(OSError):
                size += 512 * Path(folder, name).lstat().st_blocks
    return len(list(root.glob(f"packages/*/package/{METADATA}"))), size


def clear() -> None:
    """Removes what can be made again, but for a package that is being compiled."""
    root = user_cache.root()
    try:
        for entry in root.glob("packages/*/"):
            with contextlib.suppress(filelock.Timeout), _lock(entry).acquire(blocking=False):
                shutil.rmtree(entry)
    except OSError as error:
        raise TvmQwenError(f"cannot clear {error.filename or root}: {error.strerror}") from None
    for name in ("hashes", "imports", "rtl", "runtime", "zig"):
        shutil.rmtree(root / name, ignore_errors=True)


def _cached(model: Path, flags: CompileFlags, progress: Progress) -> Package:
    from tvm_qwen.api.cache_key import CacheKey

    flags = with_defaults(model, flags, progress)
    options = CompileOptions(**flags)
    # Settled once, since what `auto` means can change too.
    flags = flags | {
        "harts": load_board(options.flags["target"]).resolve_harts(options.flags["harts"])
    }
    options = CompileOptions(**flags)
    key = CacheKey.of(model, options, progress)
    for _ in range(_ATTEMPTS):
        entry = user_cache.root() / "packages" / key.name
        # The package lies one level down, so that its stage is under the entry's lock too.
        folder = entry / "package"
        with contextlib.suppress(InputError):
            return Package.open(folder)
        with _filling(entry, progress):
            with contextlib.suppress(InputError):
                return Package.open(folder)
            progress.note("Compiling the model into the cache, once for these flags.")
            shutil.rmtree(entry, ignore_errors=True)

            from tvm_qwen.api.compile import compile as compile_model

            # No other command finds it until it is known to be made of what was hashed.
            draft = entry / "draft"
            try:
                made = compile_model(model, draft, progress=progress, **flags).package
                key, changed = key.after_compile(model, options, progress)
                if changed is None:
                    # What its plugins import may have given it another name.
                    folder = entry.with_name(key.name) / "package"
                    with contextlib.suppress(InputError):
                        return Package.open(folder)
                    shutil.rmtree(folder, ignore_errors=True)
                    folder.parent.mkdir(exist_ok=True)
                    return Package(draft.rename(folder), made.metadata)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        progress.note(f"{changed} changed during the compile, so its result is dropped.")
    raise InputError(
        f"{changed} keeps changing while the model is compiled; try again when nothing writes to it"
    )


@contextlib.contextmanager
def _filling(entry: Path, progress: Progress) -> Iterator[None]:
    lock = _lock(entry)
    try:
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            progress.note("Waiting for another command that is compiling the same model.")
            lock.acquire()
    except OSError as error:
        raise TvmQwenError(
            f"cannot write to the cache {user_cache.root()}: {error.strerror}; set "
            "XDG_CACHE_HOME to another folder, or make a package with `tvm-qwen compile`"
        ) from None
    try:
        yield
    finally:
        lock.release()


def _lock(entry: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(entry.parent.with_name("locks") / entry.name)
