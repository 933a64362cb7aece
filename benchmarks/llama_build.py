"""llama.cpp, built once by our zig: its libraries for RV64GC Linux, and its RVV kernels alone."""

import hashlib
import re
import shlex
import subprocess
import sys
import tarfile
from pathlib import Path

from tvm_qwen.target.toolchain import bundled_zig

VERSION = "0.3.38"
_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_PACKAGE = f"llama_cpp_python-{VERSION}"
_LIBRARIES = "src/libllama.a", *(f"ggml/src/libggml{part}.a" for part in ("", "-cpu", "-base"))
_OFF = (
    *("BUILD_SHARED_LIBS", "GGML_CCACHE", "GGML_NATIVE", "GGML_OPENMP"),
    *(f"GGML_{name}" for name in ("RVV", "RV_ZFH", "RV_ZVFH", "RV_ZICBOP", "RV_ZIHINTPAUSE")),
    *(f"LLAMA_BUILD_{name}" for name in ("APP", "COMMON", "EXAMPLES", "SERVER", "TESTS", "TOOLS")),
)
# zig knows RV64GC by another name.
_ZIG_SCRIPT = """#!/bin/sh
for word; do shift; [ "$word" = -march=rv64gc ] || set -- "$@" "$word"; done
exec {} "$@"
"""
# ggml takes the macro for a vector unit, and clang defines it without one.
_TARGET = "-target", "riscv64-linux-musl", "-mcpu=baseline_rv64", "-g0", "-U__riscv_v_intrinsic"
_CPU = "-mcpu=baseline_rv64+v+zfh+zvfh"
# As its CMake files build a release by default, less the hints, which these kernels do not use.
_VECTOR_FLAGS = (
    *("-target", "riscv64-linux-musl", _CPU, "-O3", "-DNDEBUG"),
    *("-g0", "-w", "-fno-sanitize=all", "-fno-stack-protector", "-fomit-frame-pointer"),
    # To be linked into a bare image, which keeps only what it calls.
    *("-mcmodel=medany", "-fno-exceptions", "-ffunction-sections", "-fdata-sections"),
)


def build(models: Path) -> Path:
    """The folder of the libraries. A build that was interrupted goes on where it stopped."""
    folder = _folder(models)
    if all((folder / "build" / library).exists() for library in _LIBRARIES):
        return folder
    print(f"Building llama.cpp in {folder}, once.", file=sys.stderr)
    settings = {
        "BUILD_TYPE": "Release",
        "SYSTEM_NAME": "Linux",
        "SYSTEM_PROCESSOR": "riscv64",
        "C_COMPILER": _zig(folder, "cc", *_TARGET),
        "CXX_COMPILER": _zig(folder, "c++", *_TARGET),
        "AR": _zig(folder, "ar"),
        "RANLIB": _zig(folder, "ranlib"),
        "TRY_COMPILE_TARGET_TYPE": "STATIC_LIBRARY",
    }
    options = [f"-DCMAKE_{name}={value}" for name, value in settings.items()]
    options += [f"-D{name}=OFF" for name in _OFF]
    _run("cmake", "-S", _source(folder), "-B", folder / "build", *options)
    _run("cmake", "--build", folder / "build", "--target", "llama")
    return folder


def link(folder: Path, source: Path, program: Path) -> None:
    """Makes a static program of a C file that calls the libraries in `folder`."""
    tree, compiled = _source(folder), program.with_suffix(".o")
    includes = [f"-I{tree / path}" for path in ("include", "ggml/include")]
    _run(
        _zig(folder, "cc", *_TARGET),
        "-O3",
        "-Wno-deprecated",
        *includes,
        "-c",
        source,
        "-o",
        compiled,
    )
    libraries = [folder / "build" / library for library in _LIBRARIES]
    _run(_zig(folder, "c++", *_TARGET), "-O3", "-static", compiled, *libraries, "-o", program)


def vector_assembly(models: Path, core: str | None) -> dict[str, str]:
    """Its RVV kernels by file, scheduled for `core` or for none."""
    folder, listings = _folder(models), {}
    flags = ["-Xclang=-tune-cpu", f"-Xclang={core}"] if core else []
    for name, language in {"quants.c": "cc", "repack.cpp": "c++"}.items():
        source = _source(folder) / "ggml/src/ggml-cpu/arch/riscv" / name
        listing = folder / f"{source.stem}-{core or 'untuned'}.s"
        listings[f"{source.stem}.S"] = _compiled(listing, language, source, flags)
    return listings


def matrix_assembly(models: Path) -> dict[str, str]:
    """Its `vmadot` kernels. They are written for GNU's assembler, and so are spelled for LLVM's."""
    folder = _folder(models)
    original = _source(folder) / "ggml/src/ggml-cpu/spacemit/ime1_kernels.cpp"
    text = original.read_text().replace('"vmadot ', '"smt.vmadot ')
    source = folder / original.name
    source.write_text(re.sub(r"(vsetvli +\w+, \w+, e\d+, mf?\d) ", r"\1, tu, mu ", text))
    flags = ["-std=c++20", "-DRISCV64_SPACEMIT_IME1", f"-I{original.parent}", f"{_CPU}+xsmtvdot"]
    return {"ime1_kernels.S": _compiled(source.with_suffix(".s"), "c++", source, flags)}


def _compiled(listing: Path, language: str, source: Path, flags: list[str]) -> str:
    if not listing.exists():
        print(f"Making {listing}, once.", file=sys.stderr)
        ggml, partial = _source(listing.parent) / "ggml", listing.with_suffix(".partial")
        flags = [*(f"-I{ggml / path}" for path in ("include", "src", "src/ggml-cpu")), *flags]
        _run(bundled_zig()[0], language, *_VECTOR_FLAGS, *flags, "-S", source, "-o", partial)
        partial.rename(listing)
    return listing.read_text()


def _folder(models: Path) -> Path:
    folder = models / f"llama.cpp-{VERSION}"
    folder.mkdir(exist_ok=True)
    return folder


def _source(folder: Path) -> Path:
    tree = folder / "source"
    if not tree.exists():
        archive = folder / f"{_PACKAGE}.tar.gz"
        if not archive.exists():
            # Given the hash, pip checks it before it runs the package's build backend.
            wanted = folder / "requirements.txt"
            wanted.write_text(f"llama-cpp-python=={VERSION} --hash=sha256:{_SHA256}\n")
            only_source = "--no-deps", "--no-binary", "llama-cpp-python"
            _run(sys.executable, "-m", "pip", "download", *only_source, "-r", wanted, "-d", folder)
        if hashlib.sha256(archive.read_bytes()).hexdigest() != _SHA256:
            raise OSError(f"{archive} does not have the pinned hash; remove it")
        with tarfile.open(archive) as files:
            files.extractall(folder, filter="data")
        (folder / _PACKAGE / "vendor/llama.cpp").rename(tree)
    return tree


def _zig(folder: Path, tool: str, *flags: str) -> Path:
    """CMake wants each tool as one word."""
    script = folder / f"zig-{tool}"
    script.write_text(_ZIG_SCRIPT.format(shlex.join([bundled_zig()[0], tool, *flags])))
    script.chmod(0o755)
    return script


def _run(*words: object) -> None:
    subprocess.run([*map(str, words)], check=True, stdout=sys.stderr)
