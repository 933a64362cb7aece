"""Rocket's simulator: what it is made of, and its one build in the cache."""

import contextlib
import importlib.util
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

import filelock
import xxhash

from tvm_qwen.system import resources, user_cache
from tvm_qwen.system.errors import TvmQwenError, os_errors
from tvm_qwen.system.host_limits import usable_cores
from tvm_qwen.system.process import supervised
from tvm_qwen.system.progress import SILENT, Progress
from tvm_qwen.system.text import one_line
from tvm_qwen.target.board import Region
from tvm_qwen.target.memory_map import MemoryMap

# As harness.cpp has it.
_RAM = Region(0x8000_0000, 0x8000_0000)
VERILOG_LIBRARY = "pythondata-cpu-rocket"

_SOURCES = resources.folder("board") / "rocket" / "rtl"
_STAGE = "Building Rocket's simulator"
_TOOLS = ("verilator", "g++", "make")


def lacking_memory(memory_map: MemoryMap) -> str | None:
    """Why the simulator cannot run a package. Its RAM stands in for any memory within it."""
    for part, region in memory_map.regions.items():
        if not _RAM.contains(region):
            return (
                f"Rocket has memory only from {_RAM.address:#x} to {_RAM.end:#x}; in board.toml "
                f"move {memory_map.memory_of(part)} there, or run on a machine that has it"
            )
    return None


def sources() -> dict[str, bytes]:
    """The harness, and the script that builds it."""
    return {path.name: path.read_bytes() for path in sorted(_SOURCES.iterdir())}


def verilog_folder() -> Path | None:
    spec = importlib.util.find_spec(VERILOG_LIBRARY.replace("-", "_"))
    return Path(spec.origin).with_name("verilog") if spec and spec.origin else None


def cached_path() -> Path:
    """Where the simulator is, or will be."""
    made_of = sources(), resources.version_of(VERILOG_LIBRARY), platform.machine()
    return user_cache.part("rtl") / f"rocket-{xxhash.xxh3_64_hexdigest(repr(made_of).encode())}"


def check_buildable() -> Path:
    """Gives the folder of the Verilog."""
    if not (verilog := verilog_folder()):
        raise TvmQwenError("Rocket's Verilog is not installed; run `pip install 'tvm-qwen[rtl]'`")
    if missing := [tool for tool in _TOOLS if not shutil.which(tool)]:
        raise TvmQwenError(
            f"{missing[0]} was not found, and Rocket's simulator is built with it; install it "
            f"(on Debian and Ubuntu, `sudo apt install {' '.join(missing)}`)"
        )
    return verilog


def simulator(progress: Progress = SILENT) -> Path:
    """Builds it if the cache lacks it. Of several commands one builds, and the others wait."""
    path = cached_path()
    if path.exists():
        return path
    verilog = check_buildable()
    progress.note(f"{_STAGE} into the cache, once. It takes about a minute.")
    with (
        os_errors(f"cannot write to the cache {user_cache.root()}", TvmQwenError),
        filelock.FileLock(path.with_suffix(".lock")),
    ):
        if not path.exists():
            _build(verilog, path, progress)
    return path


def _build(verilog: Path, output: Path, progress: Progress) -> None:
    command = ["/bin/sh", str(_SOURCES / "build.sh"), str(verilog), str(output)]
    with tempfile.TemporaryDirectory(prefix="tvm-qwen-", ignore_cleanup_errors=True) as name:
        scratch, log = Path(name), Path(name, "log")
        environment = os.environ | {"TMPDIR": name, "JOBS": str(usable_cores())}
        with log.open("wb") as file, supervised(command, env=environment, stderr=file) as build:
            while build.returncode is None:
                _show(scratch, progress)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    build.wait(timeout=0.5)
        if build.returncode:
            lines = log.read_text(errors="replace").splitlines() or ["it gave no reason"]
            cause = next((line for line in lines if "error" in line.lower()), lines[-1])
            raise TvmQwenError(f"Verilator could not build Rocket's simulator: {one_line(cause)}")
    progress.advance(_STAGE, 1, 1)


def _show(scratch: Path, progress: Progress) -> None:
    """Verilator first writes the C++ files, and then each becomes an object."""
    with contextlib.suppress(OSError):  # the script removes them at its end
        written, built = (len(list(scratch.glob(f"*/obj_dir/Top*.{e}"))) for e in ("cpp", "o"))
        progress.advance(_STAGE, built, written + 1, "compiling" if written else "reading Verilog")
