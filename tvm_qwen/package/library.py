"""Turns a package into a project that builds a static library with one header."""

import re
import shlex
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import xxhash

from tvm_qwen.package.c_symbols import global_symbols
from tvm_qwen.package.chunks import Chunks
from tvm_qwen.package.export import (
    CompilerChoice,
    Library,
    cpu_for,
    dense_weights_name,
    render,
    write_project,
)
from tvm_qwen.package.metadata import WEIGHTS
from tvm_qwen.package.package import Package
from tvm_qwen.package.program import Entry, Tensor
from tvm_qwen.system.errors import InputError
from tvm_qwen.target.board import Region
from tvm_qwen.target.cc_options import CARRIED
from tvm_qwen.target.cpu import MATRIX_FEATURES
from tvm_qwen.target.flags import INCLUDE_FLAGS, library_flags
from tvm_qwen.target.memory_map import BUNDLE_HEADER_BYTES, WEIGHT_ALIGNMENT
from tvm_qwen.target.platforms import Dialect
from tvm_qwen.target.toolchain import bundled_zig

# The part of the runtime that has no state and knows no board, and what generation adds to it.
_CORE = ("context", "unwind", "chunks", "arithmetic", "recompute", "tq_fixed")
_TOKEN_LOOP = ("generate", "sampler")
_MODEL = re.compile(r"src/(model|kernels|tiles\w*)\.[cS]|board/tiles/.*\.[cS]")
# For the frames of the library and of a kernel, beside that kernel's arrays.
_FRAME_BYTES = 16 * 1024
_CORE_BYTES, _SAMPLER_BYTES = 256, 32 * 1024
_DEFAULT_THREADS = 16

# Each with its words, and what its detail is. The first five are `enum tq_fault`.
_STATUSES = {
    "OK": ("no error", ""),
    "BAD_INDEX": ("an index is out of range", "the index"),
    "NON_FINITE_INPUT": ("a non-finite value entered a MatMul", "the bits of the float"),
    "NON_FINITE_OUTPUT": ("a MatMul gave a non-finite value", "the bits of the float"),
    "DIVISION_BY_ZERO": ("an integer was divided by zero", "the dividend"),
    "BAD_ARGUMENT": ("an argument is null or out of range", ""),
    "BAD_ROWS": ("the number of rows is out of range", "that number"),
    "SHORT_BUFFER": ("a buffer is too short", ""),
    "MISALIGNED_BUFFER": ("a buffer or a tensor is misaligned", ""),
    "FOREIGN_WEIGHTS": ("the weights are not those that this library was exported with", ""),
    "TRUNCATED_WEIGHTS": ("the weights are truncated", ""),
    "DAMAGED_WEIGHTS": ("the weights are damaged", ""),
    "WRONG_VLEN": ("the vector registers are not of the length that this library needs", ""),
    "LOOSE_ARITHMETIC": ("the library was built with an option that loosens floating point", ""),
    "CONTEXT_FULL": ("the prompt leaves no room in the context for an answer", ""),
}
_FAULTS = ("INDEX", "NON_FINITE_INPUT", "NON_FINITE_OUTPUT", "DIVISION_BY_ZERO")


@dataclass(frozen=True)
class Extension:
    """What a model that generates adds to its library."""

    # Sources and headers under app/, among them library_state.h.
    files: Mapping[str, bytes]
    # For the header, and for the example, which calls its `converse`.
    declarations: str
    example: str
    # At least the size of `struct tq_library_state`.
    state_bytes: int


@dataclass(frozen=True)
class _Function:
    """An entry, with the fields of its struct as src/model.h has them."""

    name: str
    max_rows: int
    declarations: str
    fields: Mapping[str, Tensor]


def check_prefix(prefix: str) -> None:
    if not re.fullmatch(r"[A-Za-z]\w{0,63}", prefix, re.ASCII):
        raise InputError(
            f"--prefix {prefix!r} cannot begin a name in C; give a letter, and then up to 63 "
            "letters, digits and underscores"
        )
    if re.match(r"(?i)tq(_|$)", prefix):
        raise InputError(f"--prefix {prefix} is that of the library's own names; choose another")


def check_has_core(package: Package) -> None:
    if "crt_runtime/chunks.c" not in package.metadata.files:
        raise InputError(
            f"{package.path} is from an earlier release, whose code cannot be a library; "
            "compile the model again"
        )


def write_library(
    package: Package, output: Path, prefix: str, extension: Extension | None = None
) -> Path:
    """The prefix and the package have passed the two checks above."""
    values = _values(package, prefix, extension)
    interface = render("library_interface.h", **values)
    files = {f"library/{n}": render(n, **values).encode() for n in ("library.c", "library.h")}
    files |= extension.files if extension else {}

    runtime = [f"crt_runtime/{name}.c" for name in (*_CORE, *(_TOKEN_LOOP if extension else ()))]
    stored = [*filter(_MODEL.fullmatch, package.metadata.files), *runtime]
    sources = {name: package.read_file(name) or b"" for name in stored}
    sources |= {name: text for name, text in files.items() if name.endswith(".c")}
    library = Library(prefix, tuple(sources), _flags(package), partial(_is_for_example, package))
    texts = {
        f"include/{prefix}.h": interface,
        "library/names.h": _names(prefix, sources, interface),
        "example.c": render("example.c", **values),
        "CMakeLists.txt": _cmake_lists(package, library),
    }
    files |= {name: text.encode() for name, text in texts.items()}
    command = "example" if package.board.platform.is_hosted else None
    return write_project(package, output, files, command=command, library=library)


def _values(package: Package, prefix: str, extension: Extension | None) -> dict[str, object]:
    program, board = package.program, package.board
    context = _CORE_BYTES + (_SAMPLER_BYTES + extension.state_bytes if extension else 0)
    declared = (package.read_file("src/model.h") or b"").decode(errors="replace")
    return {
        "name": prefix,
        "extension": extension,
        "entries": [_function(entry, declared) for entry in program.entries],
        "sizes": {
            "context": context,
            "weights": package.memory_map.weights.size,
            "cache": program.state_bytes,
            "workspace": program.workspace_bytes,
            "io": program.io_bytes if extension else 0,
            "stack": -(-program.kernel_stack_bytes // 1024) * 1024 + _FRAME_BYTES,
        },
        "alignment": WEIGHT_ALIGNMENT,
        "io_bytes": program.io_bytes,
        "statuses": _STATUSES,
        "faults": {f"TQ_FAULT_{f}": s for f, s in zip(_FAULTS, [*_STATUSES][1:], strict=False)},
        "default_threads": _DEFAULT_THREADS,
        "harts": package.harts,
        "is_riscv": board.is_riscv,
        "is_hosted": board.platform.is_hosted,
        "features": package.metadata.cpu_features,
        "vlen": package.vlen,
        "weights_file": WEIGHTS if board.platform.is_hosted else dense_weights_name(package),
        **_weight_checks(package),
    }


def _function(entry: Entry, declared: str) -> _Function:
    found = re.search(
        rf"(?s)struct tq_model_{re.escape(entry.name)}_tensors \{{\n(.*?)\n\}};", declared
    )
    names = re.findall(r"(?m)^[\w ]+\*(\w+);", found[1]) if found else []
    tensors = (*entry.inputs, *entry.outputs)
    if not found or len(names) != len(tensors):
        raise InputError(f"src/model.h does not declare the tensors of the entry {entry.name!r}")
    return _Function(entry.name, entry.max_rows, found[1], dict(zip(names, tensors, strict=True)))


def _weight_checks(package: Package) -> dict[str, object]:
    """What the library knows its weights by. Offsets count from their start."""
    start, chunks = package.memory_map.weights.address, Chunks.of(package.memory_map)
    name, base = package.metadata.weights_file

    def read(region: Region) -> bytes:
        with (package.path / name).open("rb") as file:
            file.seek(region.address - base)
            return file.read(region.size)

    return {
        "header": read(Region(start, BUNDLE_HEADER_BYTES)),
        "spans": [(span.address - start, span.size) for span in chunks.spans],
        "chunk_bytes": chunks.chunk_bytes,
        "hashes": (chunks.hashes.address - start, chunks.hashes.size),
        "hash_of_hashes": xxhash.xxh64_intdigest(read(chunks.hashes)),
    }


def _flags(package: Package) -> dict[Dialect, list[str]]:
    return {
        dialect: library_flags(dialect, package.board, cpu_for(package, dialect))
        for dialect in typing.get_args(Dialect)
    }


def _is_for_example(package: Package, name: str) -> bool:
    """Under an operating system it needs our runtime only to emulate a matrix unit on QEMU."""
    if package.board.platform.is_hosted and not {*MATRIX_FEATURES} & {
        *package.metadata.cpu_features
    }:
        return name == "example.c"
    return not (_MODEL.fullmatch(name) or name.startswith(("app/", "library/", "src/tile_checks")))


def _names(prefix: str, sources: Mapping[str, bytes], interface: str) -> str:
    """The header that every source of the library is compiled after."""
    symbols = {
        symbol
        for name, text in sources.items()
        for symbol in global_symbols(name, text.decode(errors="replace"))
    }
    private = sorted(symbols - set(re.findall(rf"\b({prefix}_\w+)\(", interface)))
    lines = [
        "/* Global symbols begin with the library's name, so that two can share a program. */",
        "#define TQ_LIBRARY 1",
        *(f"#define {each} {prefix}_tq_{each.removeprefix('tq_')}" for each in private),
    ]
    return "\n".join([*lines, ""])


def _cmake_lists(package: Package, library: Library) -> str:
    def quoted(text: str) -> str:
        return '"' + re.sub(r'[\\"$;]', r"\\\g<0>", text) + '"'

    options = shlex.join(CompilerChoice.of(package.metadata).options)
    anchored = quoted(f"SHELL:{options}").replace(CARRIED, f'\\"${{here}}\\"/{CARRIED}')
    return render(
        "CMakeLists.txt",
        name=library.name,
        library=library,
        is_riscv=package.board.is_riscv,
        zig_folder=str(Path(bundled_zig()[0]).parent),
        include_folders=[flag.removeprefix("-I") for flag in INCLUDE_FLAGS],
        options=options and anchored,
        quoted=quoted,
    )
