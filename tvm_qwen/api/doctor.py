"""The `doctor` command."""

import importlib.metadata
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tvm_qwen.api import cache
from tvm_qwen.runner.qemu import find_qemu, find_user_mode, qemu_version, qemu_version_text
from tvm_qwen.system import user_cache
from tvm_qwen.system.errors import TvmQwenError
from tvm_qwen.system.host_limits import usable_cores, usable_memory
from tvm_qwen.system.options import Option
from tvm_qwen.system.process import describe_exit, run_to_end
from tvm_qwen.system.progress import SILENT, Progress
from tvm_qwen.system.resources import NOT_INSTALLED, library_versions, version_of
from tvm_qwen.system.text import counted, size_text
from tvm_qwen.system.whole_file import check_writable
from tvm_qwen.target import simulator
from tvm_qwen.target.board import built_in_boards, load_board
from tvm_qwen.target.toolchain import Toolchain
from tvm_qwen.timing.llvm import find_llvm_mca

_DEFAULT_BOARD = "qemu-virt"


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    # What was found, or what is wrong and what to do.
    detail: str


@dataclass(frozen=True)
class Health:
    checks: tuple[Check, ...]
    cache_folder: Path
    cache_packages: int
    cache_bytes: int
    # What `clear_cache` freed.
    cleared_bytes: int

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks)


def doctor(
    *,
    clear_cache: Annotated[bool, Option("remove the cached packages and objects")] = False,
    qemu: Annotated[str | os.PathLike[str] | None, Option("the QEMU to check", "PATH")] = None,
    cc: Annotated[str | None, Option("the C compiler to check", "COMMAND")] = None,
    progress: Progress = SILENT,
) -> Health:
    """Checks what compiling and running need, and measures the cache."""
    packages, before = cache.usage()
    size = before
    if clear_cache:
        cache.clear()
        packages, size = cache.usage()
    probes: dict[str, Callable[[], str]] = {
        "libraries": _libraries,
        "TVM": lambda: _loads("tvm", "apache-tvm"),
        "ONNX Runtime": lambda: _loads("onnxruntime", "onnxruntime"),
        "C compiler": lambda: Toolchain(load_board(_DEFAULT_BOARD), cc).version,
        "QEMU": lambda: _qemu(qemu),
        "vectors": lambda: _vectors(cc, qemu),
        "boards": lambda: _boards(qemu),
        "Linux": _linux,
        "RTL": _rtl,
        "cycle model": _cycle_model,
        "machine": lambda: f"{counted(usable_cores(), 'core')}, {size_text(usable_memory())}",
        "cache": lambda: _cache(packages, size),
    }
    checks: list[Check] = []
    for name, probe in probes.items():
        progress.advance("Checking", len(checks), len(probes), name)
        try:
            checks.append(Check(name, True, probe()))
        except TvmQwenError as error:
            checks.append(Check(name, False, str(error)))
    progress.advance("Checking", len(probes), len(probes))
    return Health(tuple(checks), user_cache.root(), packages, size, max(before - size, 0))


def _libraries() -> str:
    """Every library must be there, and the exactly pinned ones at their pins."""
    versions, wrong = library_versions(), []
    if versions["tvm-qwen"] == NOT_INSTALLED:
        raise TvmQwenError("tvm-qwen is not installed; run `pip install .` in its folder")
    for requirement in importlib.metadata.requires("tvm-qwen") or ():
        if ";" not in requirement:
            name, pin = re.split("[<>=!~]", requirement)[0], requirement.partition("==")[2]
            found = version_of(name)
            if found == NOT_INSTALLED or (pin and found != pin):
                wrong.append(f"{name} is {found}; run `pip install '{requirement}'`")
    if wrong:
        raise TvmQwenError("; ".join(wrong))
    return f"tvm-qwen {versions['tvm-qwen']} on Python {versions['python']}"


def _loads(module: str, library: str) -> str:
    """Imports in another process, since a broken native library may crash it."""
    python = run_to_end([sys.executable, "-P", "-c", f"import {module}"])
    if python.returncode:
        lines = python.stderr.decode(errors="replace").splitlines()
        cause = lines[-1] if lines else f"Python {describe_exit(python.returncode)}"
        raise TvmQwenError(f"cannot be imported ({cause}); install {library} again")
    return version_of(library)


def _qemu(qemu: str | os.PathLike[str] | None) -> str:
    program, version = find_qemu(qemu), qemu_version_text(qemu)
    if "rv64" not in _listing(program, "-cpu"):
        raise TvmQwenError(f"{program} does not emulate RV64; give qemu-system-riscv64")
    return f"{version}, {program}"


def _listing(qemu: str, option: str) -> str:
    return os.fsdecode(run_to_end([qemu, option, "help"]).stdout)


def _boards(qemu: str | os.PathLike[str] | None) -> str:
    """The built-in boards that this QEMU can run. Few users need all, so none is a failure."""
    try:
        program = find_qemu(qemu)
        machines = re.findall(r"(?m)^\S+", _listing(program, "-machine"))
        folders = _listing(program, "-L").splitlines()
    except (TvmQwenError, OSError):
        return "not checked, since QEMU does not work"
    ready, missing = [], []
    for name in built_in_boards():
        spec = load_board(name).spec
        firmware = spec.platform.firmware
        if spec.rtl or spec.boot == "linux":  # each has a check of its own
            continue
        if spec.qemu and spec.qemu.machine not in machines:
            missing.append(f"{name} needs QEMU's machine {spec.qemu.machine}")
        elif firmware and not any(os.access(Path(each, firmware), os.R_OK) for each in folders):
            missing.append(f"{name} needs {firmware} in a folder of QEMU's `-L help`")
        else:
            ready.append(name)
    return "; ".join([", ".join(ready), *missing])


def _vectors(cc: str | None, qemu: str | os.PathLike[str] | None) -> str:
    """What --vlen would meet. Scalar code is the default, so nothing here is a failure."""
    try:
        if not Toolchain(load_board(_DEFAULT_BOARD), cc, "+v").cpu.vlen:
            return "none: --vlen needs RVV 1.0 intrinsics, as in zig, GCC 14 or clang 17"
        version = qemu_version(find_qemu(qemu))
    except (TvmQwenError, OSError):
        return "not checked, since the C compiler or QEMU does not work"
    if () < version < (7, 0):
        return "--vlen compiles, but QEMU has RVV 1.0 only from 7.0"
    if () < version < (10, 0):
        return "--vlen works, but QEMU runs it slower than scalar code before 10.0"
    return "--vlen works"


def _linux() -> str:
    """What would run --target linux. Compiling needs nothing, so nothing here is a failure."""
    try:
        program = find_user_mode()
        return f"QEMU {qemu_version_text(program)}, {program}" if program else "this machine"
    except TvmQwenError as error:
        return f"none: {error}"


def _rtl() -> str:
    """What --target rocket would meet. Few users need it, so nothing here is a failure."""
    try:
        simulator.check_buildable()
    except TvmQwenError as error:
        return f"none: {error}"
    banner = run_to_end(["verilator", "--version"]).stdout.decode(errors="replace").split()
    state = "built" if simulator.cached_path().exists() else "built on first use"
    return f"rocket, with {' '.join(banner[:2]) or 'Verilator'}; its simulator is {state}"


def _cycle_model() -> str:
    """What --count-cycles and --estimate would meet with --mtune. Nothing else needs it."""
    try:
        program, version = find_llvm_mca()
    except TvmQwenError as error:
        return f"none: {error}"
    return f"llvm-mca {version}, {program}"


def _cache(packages: int, size: int) -> str:
    folder = user_cache.root()
    try:
        check_writable(folder / "packages" / "entry")
    except TvmQwenError:
        raise TvmQwenError(f"cannot write to {folder}; set XDG_CACHE_HOME") from None
    return f"{counted(packages, 'package')}, {size_text(size)}, in {folder}"
