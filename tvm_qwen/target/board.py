"""A board is a folder: board.toml, which this module reads, and the C behind tq_board.h."""

import contextlib
import json
import math
import os
import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, combinations
from pathlib import Path
from typing import Any, Literal

from tvm_qwen.system import resources
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.host_limits import usable_cores
from tvm_qwen.system.schema import Natural, Table, decode, require
from tvm_qwen.system.text import decode_text
from tvm_qwen.target.board_tile import BoardTile, tiles_among
from tvm_qwen.target.cores import InstructionCost, check_core
from tvm_qwen.target.platforms import PLATFORMS, Boot, Isa, Platform

# Version 2 gave the folder tiles/ its meaning, holds the board's own code to its features, and
# added keys. Version 3 added more, and [[memory]]. Every added key is optional.
FORMAT_VERSION = 3
MAX_HARTS = 16
PAGE_BYTES = 4096
RAM = "RAM"
# The lengths of vector register, in bits, that kernels can be compiled for.
VLENS = (128, 256, 512, 1024)
CHIP_FIGURES = ("clock_hz", "macs_per_cycle", "memory_bytes_per_second")
# What a [[memory]] may hold, and the part of the memory map that each is.
HOLDABLE = {"weights": "weights", "cache": "state", "workspace": "workspace", "stacks": "stacks"}

_SV39_BYTES = 2**38
# What tq_stack_check.S needs of a board's own start.S.
_STARTS_AS_OURS = re.compile(rb"(?s)csrw\s+(mscratch|IN_MODE\(scratch\)),\s*sp.*report_trap")
_MAX_TOML_BYTES = 2**20
_MAX_TOML_DEPTH = 16
_STRING_OR_COMMENT = re.compile(
    r'"""(?:\\.|.)*?(?:"{3,5}|\Z)|"(?:\\.|[^"\n])*"?'
    r"|'''.*?(?:'{3,5}|\Z)|'[^'\n]*'?|#[^\n]*",
    re.DOTALL,
)


class Region(Table, frozen=True):
    """A range of guest addresses."""

    address: Natural
    size: Natural

    @property
    def end(self) -> int:
        return self.address + self.size

    def overlaps(self, other: "Region") -> bool:
        return max(self.address, other.address) < min(self.end, other.end)

    def contains(self, other: "Region") -> bool:
        return self.address <= other.address and other.end <= self.end


class Ram(Table, frozen=True):
    """Where memory may lie. A package takes only as much as it needs."""

    base: Natural
    max_bytes: Natural
    # Kept for the image, at the base or after the firmware.
    image_bytes: Natural = 0
    # Kept free at the end of RAM, whose size is a multiple of this.
    tail_bytes: Natural = 0
    holes: tuple[Region, ...] = ()
    # The firmware's own, at the base.
    firmware_bytes: Natural = 0

    def __post_init__(self) -> None:
        for name in ("base", "max_bytes", "image_bytes", "tail_bytes", "firmware_bytes"):
            require(getattr(self, name) % PAGE_BYTES == 0, f"ram.{name} must be a multiple of 4096")
        for hole in self.holes:
            require(hole.address >= self.image.end, "a hole lies in the image")

    @property
    def image(self) -> Region:
        return Region(self.base + self.firmware_bytes, self.image_bytes)


class Memory(Table, frozen=True):
    """A [[memory]], such as flash or SRAM. RAM is the one that holds all that no other does."""

    name: str
    base: Natural
    size: Natural
    holds: tuple[str, ...]
    read_only: bool = False
    # For estimates alone. None is as fast as RAM.
    bytes_per_second: float | None = None

    def __post_init__(self) -> None:
        require(self.name.strip() and self.name.isprintable(), "a memory needs a name, on one line")
        it = f"the memory {self.name}"
        require(self.size, f"{it} has a size of 0")
        require(self.extent.end < 2**63, f"{it} ends beyond {2**63:#x}")
        for key, value in (("base", self.base), ("size", self.size)):
            require(value % PAGE_BYTES == 0, f"{it} has the {key} {value:#x}, no multiple of 4096")
        for held in self.holds:
            require(held in HOLDABLE, f"{it} holds {held!r}; give any of {', '.join(HOLDABLE)}")
            require(self.holds.count(held) == 1, f"{it} lists {held} twice")
            is_written = held != "weights"
            require(
                not (self.read_only and is_written), f"{it} is read-only, so cannot hold {held}"
            )
        _check_figure(f"bytes_per_second of {it}", self.bytes_per_second)

    @property
    def extent(self) -> Region:
        return Region(self.base, self.size)

    def __str__(self) -> str:
        return f"{self.name} at {self.base:#x}"


def holder_of(part: str, memories: Iterable[Memory]) -> Memory | None:
    """The one that claims this part of the memory map. None leaves it to RAM."""
    return next((each for each in memories if part in map(HOLDABLE.get, each.holds)), None)


class UartInterrupt(Table, frozen=True):
    """How a received byte wakes the lead hart."""

    plic: Natural
    source: Natural
    # The lead's, in the mode that the image runs in.
    context: Natural


class Uart(Table, frozen=True):
    """A 16550. Sizes are in bytes."""

    address: Natural
    stride: Natural = 1
    width: Natural = 1
    # None leaves the rate and the format as the firmware set them.
    divisor: Natural | None = None
    # None is polled.
    interrupt: UartInterrupt | None = None

    def __post_init__(self) -> None:
        require(self.width in (1, 2, 4), "uart.width is in bytes, and must be 1, 2 or 4")
        is_aligned = self.stride and not (self.stride % self.width or self.address % self.width)
        require(is_aligned, "uart.address and uart.stride must be multiples of uart.width")
        require(
            self.divisor is None or 0 < self.divisor < 2**16, "uart.divisor must be from 1 to 65535"
        )


class Qemu(Table, frozen=True):
    """All that a board, and so a package, may say about QEMU: two bare names, never an option."""

    machine: str
    cpu: str | None = None

    def __post_init__(self) -> None:
        for name in (self.machine, self.cpu):
            is_name = name is None or re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name)
            require(is_name, f"qemu: {name!r} is not the plain name of a machine or a CPU")


class BoardSpec(Table, frozen=True):
    """The contents of board.toml. A package carries a copy."""

    name: str
    isa: Isa
    max_harts: Natural
    timebase_hz: Natural
    ram: Ram
    memory: tuple[Memory, ...] = ()
    features: tuple[str, ...] = ()
    # Harts with a lower id exist, but stay parked.
    first_hart: Natural = 0
    qemu: Qemu | None = None
    vlen: int | None = None
    boot: Boot = "reset"
    # Whether a payload guards its stacks with Sv39.
    paging: bool = False
    # None leaves the serial line to the board's own C.
    uart: Uart | None = None
    # The line holds one byte and has no flow control, so the guest acknowledges each.
    paced_input: bool = False
    # The core to schedule for and to model.
    mtune: str | None = None
    instructions: tuple[InstructionCost, ...] = ()
    # The core whose RTL stands in for QEMU.
    rtl: Literal["rocket"] | None = None
    # For estimates alone.
    clock_hz: float | None = None
    macs_per_cycle: float | None = None
    memory_bytes_per_second: float | None = None

    def __post_init__(self) -> None:
        require(re.fullmatch(r"[\w.-]+", self.name), "name must be letters, digits, '.' and '-'")
        require(1 <= self.max_harts <= MAX_HARTS, f"max_harts must be from 1 to {MAX_HARTS}")
        require(self.first_hart <= MAX_HARTS, f"first_hart must be at most {MAX_HARTS}")
        require(self.timebase_hz > 0, "timebase_hz must be above 0")
        check_features(self.features)
        check_vlen(self.vlen)
        if self.rtl:
            require(not self.qemu, "rtl and [qemu] each say where the board runs; give one")
            is_as_built = (self.isa, self.boot, self.max_harts) == ("riscv64", "reset", 1)
            require(is_as_built, "Rocket's RTL has one riscv64 hart, which boots from reset")
        require(self.is_riscv or self.vlen is None, "vlen is for RISC-V boards")
        if self.mtune is not None:
            require(self.is_riscv, "mtune is for RISC-V boards")
            check_core(self.mtune, "mtune")
        require((self.isa, self.boot) in PLATFORMS, f'{self.isa} has no boot = "{self.boot}"')
        if self.platform.is_hosted:
            has_devices = self.uart or self.ram.firmware_bytes
            require(not has_devices, "uart and firmware are for bare-metal boards")
        else:
            require(self.ram.image_bytes, "ram.image_bytes is missing")
        require(self.platform.firmware or not self.paging, 'paging needs boot = "sbi"')
        if self.paging:
            ends = (self.ram.base + self.ram.max_bytes, self.uart.address if self.uart else 0)
            require(
                max(ends) <= _SV39_BYTES,
                f"with paging, RAM and the UART must lie below {_SV39_BYTES:#x}",
            )
        for name in CHIP_FIGURES:
            _check_figure(name, getattr(self, name))
        self._check_memory()

    def _check_memory(self) -> None:
        ram = Region(self.ram.base, self.ram.max_bytes)
        for each in self.memory:
            it, extent = f"the memory {each.name}", each.extent
            require(not self.platform.is_hosted, "[[memory]] is for bare-metal boards")
            require(each.name.upper() != RAM, f"{it} has the name of [ram]; give it another")
            require(
                not extent.overlaps(ram),
                f"{it} overlaps [ram], which reaches from {ram.address:#x} to {ram.end:#x}; move it"
                + (", or lower ram.max_bytes" if each.base > self.ram.image.end else ""),
            )
            has_uart = self.uart and extent.overlaps(Region(self.uart.address, 1))
            require(not has_uart, f"{it} overlaps the UART")
            is_mapped = not self.paging or extent.end <= _SV39_BYTES
            require(is_mapped, f"with paging, {it} must lie below {_SV39_BYTES:#x}")
        for one, other in combinations(self.memory, 2):
            require(one.name != other.name, f"two memories have the name {one.name}")
            both = f"the memories {one.name} and {other.name}"
            require(not one.extent.overlaps(other.extent), f"{both} overlap")
            shared = [held for held in one.holds if held in other.holds]
            require(not shared, f"{both} both hold {' and '.join(shared)}; each lies in one place")

    @property
    def platform(self) -> Platform:
        return PLATFORMS[self.isa, self.boot]

    @property
    def is_riscv(self) -> bool:
        """Of any other instruction set we know no features, vectors or encodings."""
        return self.isa == "riscv64"


def _check_figure(name: str, value: float | None) -> None:
    require(value is None or 0 < value < math.inf, f"{name} must be a finite number above 0")


def check_vlen(vlen: int | None) -> None:
    require(vlen in (None, *VLENS), f"vlen must be one of {', '.join(map(str, VLENS))}")


def check_features(features: tuple[str, ...]) -> None:
    """Features end up on the command lines of the compiler and of QEMU, so they must be names."""
    for feature in features:
        require(re.fullmatch(r"[a-z][a-z0-9_]*", feature), f"{feature!r} is not a CPU feature")


@dataclass(frozen=True)
class Board:
    """A board folder that has been read."""

    folder: Path
    spec: BoardSpec
    tiles: tuple[BoardTile, ...] = ()
    is_built_in: bool = False
    version: int = FORMAT_VERSION

    @property
    def is_users_version_1(self) -> bool:
        return self.version == 1 and not self.is_built_in

    @property
    def is_emulator(self) -> bool:
        """A built-in board is one of QEMU's machines. A user's own stands for their chip."""
        return self.is_built_in and (self.spec.qemu is not None or self.spec.boot == "linux")

    def default_numerics(self, mtune: str | None = None) -> Literal["fixed", "fp32"]:
        """`fixed` is quick under QEMU. On a chip it is slow, unless the chip has a tile for it."""
        is_for_qemu = self.is_emulator or self.spec.qemu
        is_chip = self.spec.is_riscv and (not is_for_qemu or mtune or self.spec.mtune)
        has_tile = any(tile.format == "fixed" for tile in self.tiles)
        return "fp32" if is_chip and not has_tile else "fixed"

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def platform(self) -> Platform:
        return self.spec.platform

    def resolve_harts(self, harts: int | Literal["auto"]) -> int:
        """The count to build for: `harts` if the board has them, or what suits the board."""
        if harts == "auto":
            if self.is_emulator or self.platform.is_hosted:
                return min(usable_cores(), self.spec.max_harts)
            # Beside a [qemu] table, max_harts may be only the most that QEMU can be asked for.
            return 1 if self.spec.qemu else self.spec.max_harts
        if not 1 <= harts <= self.spec.max_harts:
            has = f"1 to {self.spec.max_harts} harts" if self.spec.max_harts > 1 else "one hart"
            raise InputError(f"--harts {harts}: {self.name} has {has}")
        return harts

    def files(self) -> dict[str, Path]:
        """The board's sources by name: the common ones that it calls for, unless it has its own."""
        own = self.own_files()
        starts_as_ours = "start.S" not in own or _STARTS_AS_OURS.search(own["start.S"].read_bytes())
        parts = [name for name in self.platform.sources if name != "stack_check" or starts_as_ours]
        parts += ["emulator"] * (self.is_emulator and not self.platform.is_hosted)
        parts += ["uart16550"] * bool(self.spec.uart)
        named = [resources.folder("board") / name for name in parts]
        common = [path for each in named for path in (_sources(each) if each.is_dir() else [each])]
        return {path.name: path for path in common} | own

    def own_files(self) -> dict[str, Path]:
        """By their paths from the top of the folder."""
        paths = (*_sources(self.folder), *(_sources(self.folder / "tiles") if self.tiles else ()))
        return {str(path.relative_to(self.folder)): path for path in paths}

    def renamed_toml(self, name: str) -> str:
        """board.toml in today's version and under another name, with its comments kept."""
        path = self.folder / "board.toml"
        text = decode_text(path.read_bytes())
        changes = {"format_version": FORMAT_VERSION, "name": name}
        for key, value in changes.items():
            line = rf"""(?m)^([ \t]*["']?{key}["']?[ \t]*=[ \t]*)[^\s#]+"""
            text = re.sub(line, rf"\g<1>{json.dumps(value)}", text, count=1)
        with contextlib.suppress(tomllib.TOMLDecodeError):
            if tomllib.loads(text) == _read_toml(path) | changes:
                return text
        raise InputError(f"{path}: write `name` and `format_version` each on one line, to copy it")


def _sources(folder: Path) -> list[Path]:
    paths = sorted(folder.iterdir())
    return [p for p in paths if p.suffix in (".c", ".h", ".S", ".ld") and p.name[0] != "."]


def _tiles(folder: Path, version: int) -> tuple[BoardTile, ...]:
    """A version 1 board may have a folder of that name for other things."""
    paths = _sources(folder) if folder.is_dir() else []
    is_meant = version > 1 or any(re.fullmatch(r"\w+_\d+x\d+", path.stem) for path in paths)
    return tiles_among(paths) if is_meant else ()


def built_in_boards() -> dict[str, Path]:
    """Their folders, by name."""
    paths = sorted(resources.folder("board").glob("*/board.toml"))
    return {path.parent.name.replace("_", "-"): path.parent for path in paths}


def load_board(target: str | os.PathLike[str], flag: str = "--target") -> Board:
    """Reads a built-in board by its name, or any board by the path of its folder."""
    built_in = built_in_boards()
    target = os.fspath(target)
    folder = built_in.get(target.replace("_", "-"), Path(target))
    path = folder / "board.toml"
    try:
        table = _read_toml(path)
        version = table.pop("format_version", None)
        require(version in (1, 2, FORMAT_VERSION), "format_version must be 1, 2 or 3")
        is_built_in = folder in built_in.values()
        folder = folder.resolve()
        spec, tiles = decode(BoardSpec, table), _tiles(folder / "tiles", version)
        return Board(folder, spec, tiles, is_built_in, version)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(
            f"{flag} {target}: give {', '.join(built_in)}, or a folder that holds a board.toml"
        ) from None
    except OSError as error:
        raise InputError(f"{error.filename or path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def _read_toml(path: Path) -> dict[str, Any]:
    """tomllib recurses into each bracket, and takes quadratic time over a dotted key."""
    with path.open("rb") as file:
        content = file.read(_MAX_TOML_BYTES + 1)
    require(len(content) <= _MAX_TOML_BYTES, f"it is over {_MAX_TOML_BYTES >> 20} MiB")
    text = decode_text(content)
    bare = _STRING_OR_COMMENT.sub("", text)
    brackets = accumulate(1 if mark in "[{" else -1 for mark in re.findall(r"[][{}]", bare))
    keys = (key.count(".") + 1 for key in re.split(r"[=,\n]", bare))
    depth = max(*brackets, *keys, 0)
    require(depth <= _MAX_TOML_DEPTH, f"it is nested more than {_MAX_TOML_DEPTH} deep")
    return tomllib.loads(text)
