"""The options of `compile`, which every command that takes a model shares."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypedDict, Unpack, cast, get_args

from tvm_qwen.numerics.formats import GROUP_SIZES
from tvm_qwen.numerics.modes import NUMERICS, Mode, mode_of
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.options import Option, Range, check_options, keywords_of
from tvm_qwen.system.text import flag, parse_size
from tvm_qwen.target.board import MAX_HARTS, VLENS, built_in_boards, load_board
from tvm_qwen.target.target import Target
from tvm_qwen.target.toolchain import Toolchain

CacheBits = Literal[32, 16]
Dump = Literal["relax", "tir", "c", "asm"]
InputShapes = Mapping[str, tuple[int, ...]]
_Path = str | os.PathLike[str]

DEFAULT_MAX_LENGTH = 2048
DEFAULT_CHUNK_ROWS = 64
MAX_TILE = 32
# Eight vector registers of 1,024 bits.
MAX_TILE_COLUMNS = 256

_CHECKPOINT = "compiling a checkpoint"
_option = partial(Option, group="compiling")
_onnx = partial(Option, group="compiling an ONNX file")


def _size(meaning: str, most: int) -> Option:
    return Option(meaning, "N", Range(1, most), group=_CHECKPOINT)


class CompileFlags(TypedDict, total=False):
    """The keyword arguments of every function that compiles. None is a flag left out."""

    target: Annotated[
        str,
        _option(f"{', '.join(built_in_boards())}, or a board folder", "BOARD", default="qemu-virt"),
    ]
    harts: Annotated[
        int | Literal["auto"],
        _option(f"1 to {MAX_HARTS}, or by the board", "N|auto", Range(1), default="auto"),
    ]
    numerics: Annotated[
        str,
        _option(
            "how MatMul is computed (default: fixed, fp32 for a chip, or by a quantised file)",
            choices=NUMERICS,
        ),
    ]
    activation_bits: Annotated[int | None, _option("with int8 or int4 (default: wider)", "8")]
    group_size: Annotated[
        int | None,
        _option("weights that share a scale (default: by the format)", choices=GROUP_SIZES),
    ]
    calibration: Annotated[_Path | None, _option("a text that guides int4 (default: ours)", "FILE")]
    memory: Annotated[int | str | None, _option("the most RAM to allow, such as 512MiB", "SIZE")]
    matmul_tile: Annotated[tuple[int, int] | None, _option("overrides records, such as 2x4", "MxN")]
    matmul_rhs_layout: Annotated[
        Literal["original", "column-panel"], _option("how weights lie", default="column-panel")
    ]
    tuning_records: Annotated[_Path | None, _option("tried before the shipped records", "PATH")]
    dump_code: Annotated[
        Collection[Dump], _option("written to PACKAGE/dump/", ",".join(get_args(Dump)), default=())
    ]
    plugin: Annotated[
        _Path | Sequence[_Path],
        _option("defines PASSES, RULES or FAMILIES", "FILE.py", default=(), repeats=True),
    ]
    cc: Annotated[str | None, _option("the C compiler (default: zig cc)", "COMMAND")]
    mcpu: Annotated[str | None, _option("changes the board's CPU features", "FEATURES")]
    mtune: Annotated[str | None, _option("the core to schedule for and to model", "CORE")]
    vlen: Annotated[int | None, _option("RVV 1.0 kernels, for so many bits", choices=VLENS)]

    input_shapes: Annotated[InputShapes | None, _onnx('such as "a:[1,8] b:[1,0,8]"', "SHAPES")]

    max_length: Annotated[
        int | None,
        _size(f"tokens a sequence (default: {DEFAULT_MAX_LENGTH}, or the model's limit)", 1 << 20),
    ]
    max_batch: Annotated[int | None, _size("sequences at once (default: 1)", 256)]
    chunk_rows: Annotated[
        int | None, _size(f"tokens a prefill step (default: {DEFAULT_CHUNK_ROWS})", 1024)
    ]
    cache_blocks: Annotated[int | None, _size("of KV cache (default: for a full batch)", 1 << 22)]
    cache_bits: Annotated[CacheBits, Option("of the KV cache", default=32, group=_CHECKPOINT)]


# Those that shape a module, and so belong to `load`.
IMPORT_FLAGS = ("input_shapes", "max_length", "max_batch", "chunk_rows", "cache_blocks")


@dataclass(init=False)
class CompileOptions:
    """Flags that have been checked, and what follows from them."""

    # Every key is there.
    flags: CompileFlags

    def __init__(self, **given: Unpack[CompileFlags]) -> None:
        defaults = {name: each.default for name, each in keywords_of(CompileFlags).items()}
        if unknown := given.keys() - defaults:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        flags = self.flags = cast(CompileFlags, defaults | given)
        if not flags["numerics"]:
            flags["numerics"] = load_board(flags["target"]).default_numerics(flags["mtune"])
        check_options(CompileFlags, flags)
        mode_of(flags["numerics"], flags["activation_bits"], flags["group_size"])
        if flags["memory"] is not None and not self.memory_bytes:
            raise InputError(f"--memory {flags['memory']}: give a size such as 512MiB or 2GiB")
        for dump in flags["dump_code"]:
            Option("", choices=get_args(Dump)).check("dump_code", dump)
        rows, columns = flags["matmul_tile"] or (1, 1)
        if not (1 <= rows <= MAX_TILE and 1 <= columns <= MAX_TILE_COLUMNS):
            raise InputError(
                f"--matmul-tile {rows}x{columns}: rows go from 1 to {MAX_TILE}, "
                f"and columns to {MAX_TILE_COLUMNS}"
            )

    @property
    def mode(self) -> Mode:
        flags = self.flags
        return mode_of(flags["numerics"], flags["activation_bits"], flags["group_size"])

    def replace(self, **changes: Unpack[CompileFlags]) -> Self:
        return type(self)(**self.flags | changes)

    def resolve_target(self) -> Target:
        flags = self.flags
        return Target.of(
            flags["target"],
            flags["mcpu"],
            flags["harts"],
            flags["vlen"],
            flags["cc"],
            flags["mtune"],
        )

    def resolve_toolchain(self) -> Toolchain:
        flags = self.flags
        return Toolchain(
            load_board(flags["target"]), flags["cc"], flags["mcpu"], flags["vlen"], flags["mtune"]
        )

    @property
    def memory_bytes(self) -> int | None:
        return None if self.flags["memory"] is None else parse_size(str(self.flags["memory"]))

    @property
    def plugins(self) -> list[Path]:
        given = self.flags["plugin"]
        return [Path(given)] if isinstance(given, str | os.PathLike) else list(map(Path, given))

    @property
    def checkpoint_flags(self) -> list[str]:
        """The flags in use that only a checkpoint can honour."""
        return [
            flag(name)
            for name, (_, default, option) in keywords_of(CompileFlags).items()
            if option and option.group == _CHECKPOINT and self.flags.get(name) != default
        ]

    def to_json(self) -> dict[str, Any]:
        """As a package records them: with no path of this machine."""
        flags = self.flags
        shapes, tile, cc = flags["input_shapes"], flags["matmul_tile"], flags["cc"]
        return {
            **flags,
            "target": os.path.basename(os.path.normpath(flags["target"])),  # noqa: PTH119
            "input_shapes": {n: list(shape) for n, shape in shapes.items()} if shapes else None,
            "memory": self.memory_bytes,
            "matmul_tile": tile and list(tile),
            "calibration": flags["calibration"] is not None,
            "tuning_records": flags["tuning_records"] is not None,
            "plugin": [path.name for path in self.plugins],
            "dump_code": sorted(flags["dump_code"]),
            "cc": cc and " ".join(word.rpartition("/")[2] for word in cc.split()),
        }
