"""Turns a package into a C project that builds and runs with no Python."""

import math
import os
import re
import shlex
import textwrap
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from tvm_qwen.package import c_source
from tvm_qwen.package.checksum import copy_sparse
from tvm_qwen.package.metadata import CC_OPTIONS, IMAGE, METADATA, WEIGHTS, Metadata, dense_weights
from tvm_qwen.package.package import Package
from tvm_qwen.package.program import Tensor
from tvm_qwen.package.qemu import (
    SWITCH_VERSIONS,
    cpu_arguments,
    cpu_switches,
    machine_arguments,
    memory_clash,
    user_mode_arguments,
)
from tvm_qwen.package.staging import check_vacant, staged
from tvm_qwen.system.errors import InputError
from tvm_qwen.target import simulator
from tvm_qwen.target.cc_options import CARRIED, is_harmless, options_in
from tvm_qwen.target.cpu import Cpu
from tvm_qwen.target.flags import (
    INCLUDE_FLAGS,
    compile_flags,
    lenient,
    link_flags,
    stack_check_flags,
)
from tvm_qwen.target.memory_map import PLACEMENTS
from tvm_qwen.target.platforms import Dialect
from tvm_qwen.target.toolchain import bundled_zig, write_tree

_SOURCE_FOLDERS = ("src/", "crt_runtime/", "board/")
# The C type that holds an element, and the function of main.c that prints it.
_ELEMENTS = {
    "bool": "uint8_t, print_natural",
    **{f"int{bits}": f"int{bits}_t, print_signed" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"uint{bits}_t, print_natural" for bits in (8, 16, 32, 64)},
    "float16": "uint16_t, print_half",
    "float32": "float, print_real",
    "float64": "double, print_real",
}

_PART_BYTES = 2**20

render = partial(c_source.render, "package")


@dataclass(frozen=True)
class CompilerChoice:
    """A package is data. It picks among our own commands, and gives only harmless options."""

    # The compiler whose dialect `options` are in, where that is not GCC's.
    command: str | None
    options: tuple[str, ...]
    left_out: tuple[str, ...]

    @classmethod
    def of(cls, metadata: Metadata) -> Self:
        given = metadata.extras.get(CC_OPTIONS)
        if not isinstance(given, list):
            given = options_in(str(metadata.options.get("cc") or ""))
        words = list(map(str, given))
        options = tuple(filter(is_harmless, words))
        banner = metadata.tools.get("cc", "")
        command = next((each for each in ("zig cc", "clang") if each in banner), None)
        left_out = tuple(word for word in words if word not in options)
        return cls(command if options else None, options, left_out)


@dataclass(frozen=True)
class Library:
    """What a project builds before its example."""

    name: str
    sources: Sequence[str]
    flags: Mapping[Dialect, Sequence[str]]
    # Says which of the project's other sources the example is built from.
    is_for_example: Callable[[str], bool]


def cpu_for(package: Package, dialect: Dialect) -> Cpu:
    """Only zig is sure to know the core."""
    tune = package.mtune if dialect == "zig" else None
    return Cpu(None, package.metadata.cpu_features, vlen=package.vlen, tune=tune)


def write_project(
    package: Package,
    output: Path,
    files: Mapping[str, bytes],
    *,
    command: str | None = None,
    library: Library | None = None,
    count_instructions: bool = False,
) -> Path:
    """`files` are added to the project, or take the place of its own.

    `command` names a hosted program with its own `main`, to be carried away with weights.bin.
    """
    names = [name for name in package.metadata.files if _belongs_in_project(package, name)]
    code = [name for name in names if name.startswith(_SOURCE_FOLDERS)]
    code += [name for name in files if name not in (*code, "main.c")]
    texts = _render(package, code, command, library, count_instructions)
    with staged(output, check_vacant) as folder:
        for name in (METADATA, *names):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as copy:
                copy_sparse(package.path / name, copy.fileno())
        if command:  # scp would write out the holes that follow the weights
            memory_map = package.memory_map
            os.truncate(folder / WEIGHTS, memory_map.weights.end - memory_map.ram.address)
        else:
            write_dense_weights(package, folder)
        for name, text in texts.items():
            (folder / name).write_text(text)
        write_tree(folder, files)
        if package.board.rtl:
            write_tree(folder / "rtl", simulator.sources())
    return output


def _belongs_in_project(package: Package, name: str) -> bool:
    """Leaves out the image and the runtime's request server, whose place main.c takes."""
    if name.startswith("crt_runtime/"):
        return b"tq_protocol.h" not in name.encode() + (package.path / name).read_bytes()
    # make would read any of these in preference to ours.
    return name != IMAGE and name.lower() not in ("gnumakefile", "makefile")


def _render(
    package: Package,
    code: list[str],
    command: str | None,
    library: Library | None,
    count_instructions: bool,
) -> dict[str, str]:
    for name in code:
        if not re.fullmatch(r"[\w./-]+", name, re.ASCII):
            raise InputError(f"{package.path}: a Makefile cannot name the source file {name!r}")
    metadata, board, entry = package.metadata, package.board, package.program.entries[0]
    units = [name for name in code if name.endswith((".c", ".S"))]
    units = list(filter(library.is_for_example, units)) if library else ["main.c", *units]
    choice = CompilerChoice.of(metadata)
    carried = [
        name for name in metadata.files if re.fullmatch(rf"{CARRIED}/[\w./-]+", name, re.ASCII)
    ]
    is_booted = (board.qemu or board.rtl) and not board.platform.make_run
    values = {
        "board": board,
        "command": command,
        "harts": package.harts,
        "dense_weights": dense_weights_name(package),
        "vlen": package.vlen,
        "cc_command": choice.command,
        "cc_options": _make_text(shlex.join(choice.options)),
        "zig_folder": _make_text(str(Path(bundled_zig()[0]).parent)),
        "flags": {
            dialect: (
                _wrapped(
                    lenient(compile_flags(dialect, board, cpu_for(package, dialect)))
                    + stack_check_flags(dialect, code)
                ),
                _wrapped(link_flags(dialect, board, cpu_for(package, dialect))),
            )
            for dialect in typing.get_args(Dialect)
        },
        "includes": " ".join(INCLUDE_FLAGS),
        "sources": _wrapped(units),
        "library": library,
        "wrapped": _wrapped,
        "headers": _wrapped([*(name for name in code if name.endswith(".h")), *carried]),
        "qemu": _qemu_values(metadata, count_instructions),
        "rtl": board.rtl and _rtl_values(metadata),
        "loads": [_load(metadata, tensor) for tensor in entry.inputs if is_booted],
        "inputs": entry.inputs,
        "outputs": [_print_arguments(tensor) for tensor in entry.outputs],
    }
    names = ["Makefile"] if library else ["main.c", "Makefile"]
    return {name: render(name, **values) for name in names}


def _qemu_values(metadata: Metadata, count_instructions: bool) -> dict[str, object] | None:
    """What `make run` needs to know, for whichever QEMU it finds. It calls QEMU 7.2 702."""
    board, features = metadata.board, metadata.cpu_features

    def cpus(arguments: Callable[[Iterable[str]], list[str]]) -> list[tuple[str, int]]:
        """Each distinct CPU, with the oldest version that takes it."""
        switches = {_number(v): cpu_switches(features, metadata.vlen, v) for v in SWITCH_VERSIONS}
        return list({shlex.join(arguments(each)): v for v, each in switches.items()}.items())

    if board.platform.is_hosted and board.is_riscv:
        return {"user_mode": True, "cpus": cpus(partial(user_mode_arguments, features))}
    if board.qemu is None or board.platform.is_hosted:
        return None
    size = metadata.memory_map.qemu_ram.size
    is_longer = size > metadata.memory_map.ram.size
    ram = ("build/ram.bin" if is_longer else WEIGHTS, "share=off,reserve=off")
    clashes = [
        (_number(p.since), _refusal(memory_clash(metadata, p), "This QEMU ")) for p in PLACEMENTS
    ]
    return {
        "arguments": _wrapped(
            machine_arguments(
                metadata, f"build/{IMAGE}", *ram, count_instructions=count_instructions
            )
        ),
        "user_mode": False,
        "longer_ram": is_longer and size,
        "cpus": cpus(partial(cpu_arguments, board.qemu)),
        "clashes": clashes if any(clash for _, clash in clashes) else [],
    }


def _rtl_values(metadata: Metadata) -> dict[str, object]:
    paths = {"cached": simulator.cached_path(), "verilog": simulator.verilog_folder() or ""}
    return {
        **{name: _make_text(str(path)) for name, path in paths.items()},
        "lack": _refusal(simulator.lacking_memory(metadata.memory_map)),
        "weights": metadata.weights_apart,
    }


def _refusal(reason: str | None, subject: str = "") -> str | None:
    """A recipe's commands that fail with these words, in which a board may have named anything."""
    words = reason and shlex.quote(subject + reason).replace("$", "$$")
    return words and f"printf '%s\\n' {words} >&2; exit 1"


def _number(version: tuple[int, int]) -> int:
    return 100 * version[0] + version[1]


def _load(metadata: Metadata, tensor: Tensor) -> dict[str, object]:
    """Where an input's file goes, and the sizes that it may have."""
    step = tensor.nbytes // tensor.shape[0] if tensor.per_row and tensor.nbytes else tensor.nbytes
    sizes = f"{step} bytes" + (f" a row, up to {tensor.nbytes}" if step < tensor.nbytes else "")
    return {
        "address": hex(metadata.address_of(tensor)),
        "step": step,
        "most": tensor.nbytes,
        "sizes": f"{tensor.dtype} {list(tensor.shape)}, which is {sizes}",
    }


def _make_text(text: str) -> str:
    # Backslashes before a "#" escape one another.
    return re.sub(r"(\\*)#", r"\1\1\\#", text.replace("$", "$$"))


def _wrapped(words: Iterable[str]) -> str:
    lines = textwrap.wrap(shlex.join(words), 84, break_long_words=False, break_on_hyphens=False)
    return " \\\n\t\t".join(lines)


def _print_arguments(tensor: Tensor) -> str:
    """The arguments of main.c's PRINT_OUTPUT."""
    count = f"ROWS * {math.prod(tensor.shape[1:])}" if tensor.per_row else math.prod(tensor.shape)
    place = f"tq_arenas.{tensor.arena} + {tensor.offset}"
    name = "".join(c if c.isprintable() else "?" for c in tensor.name)  # the project prints it
    return f"{c_source.literal(name)}, {_ELEMENTS[tensor.dtype]}, {place}, {count}"


def dense_weights_name(package: Package) -> str:
    return dense_weights(package.memory_map).name


def write_dense_weights(package: Package, folder: Path) -> None:
    """Writes the weights region alone, for a boot loader or JTAG to put in place."""
    region, path = package.memory_map.weights, folder / dense_weights_name(package)
    name, base = package.metadata.weights_file
    with (package.path / name).open("rb") as source, path.open("wb") as dense:
        source.seek(region.address - base)
        for done in range(0, region.size, _PART_BYTES):
            dense.write(source.read(min(_PART_BYTES, region.size - done)))
