"""The QEMU options that boot a package, which supplies only names and numbers for them."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from tvm_qwen.package.metadata import Metadata
from tvm_qwen.system.errors import InputError
from tvm_qwen.target.board import BoardSpec, Qemu, Region
from tvm_qwen.target.cpu import MATRIX_FEATURES, promised_length
from tvm_qwen.target.memory_map import PLACEMENTS, MemoryMap, Placement

# The machines whose RAM starts at `_RAM_BASE`, whatever a board says.
_KNOWN_MACHINES = ("virt", "spike", "sifive_u", "microchip-icicle-kit", "shakti_c")
_RAM_BASE = 0x8000_0000
# What each has below its RAM. A longer RAM stands in for any memory above.
_FLASH = {"virt": [Region(0x2000_0000, 0x400_0000)]}
_SRAM = {"sifive_u": [Region(0x800_0000, 0x200_0000), Region(0x2000_0000, 0x1000_0000)]}

# Before this version QEMU spells some extensions with a capital.
_LOWER_CASE_SINCE = (8, 2)
_CAPITALISED = re.compile(r"zfh|zfhmin|zfa|zve\d+[fd]")

# Tag_RISCV_arch of an ELF's attributes, such as "rv64i2p1_m2p0_zba1p0".
_ARCH_ATTRIBUTE = re.compile(rb"\x05rv64(i\d+p\d+[a-z0-9_]*)\0")
# The rest of a compiler's features are about tuning.
_EXTENSION = re.compile(r"[a-z]|[xz][a-z0-9]+")
# What every board's CPU has; then hints, promises about timing and caches, and instructions that
# no compiler emits unasked. QEMU has no switch for many of these, and runs the image without.
_NO_SWITCH_NEEDED = re.compile(
    r"[imafdcg]|zicsr|zifencei|zmmul|zaamo|zalrsc|zc[ad]"
    r"|h|zihint\w+|zicntr|zihpm|zic64b|zic[bc]\w+|za\d*w?rs|zama16b|zv?kt|zimop|zcmop"
    r"|zvl\d+b"
)
# QEMU turns these on with any of the wider extensions, and may not know them by name.
_PART_OF = {
    "zfhmin": {"zfh"},
    "zvfhmin": {"zvfh"},
    "zvkb": {"zvbb"},
    "zve64d": {"v"},
    "zve64f": {"v"},
    "zve64x": {"v", "zve64f"},
    "zve32f": {"v", "zve64f"},
    "zve32x": {"v", "zve64x", "zve32f"},
}
_DEFAULT_VECTOR_BITS = 128
# These fill every element that the standard leaves undefined with ones, as some chips do, so that
# a kernel which relies on one goes wrong here too. QEMU's inline SIMD is kept at an LMUL of 1 or
# more.
_ONES_IN_UNDEFINED_ELEMENTS = ("rvv_ta_all_1s=on", "rvv_ma_all_1s=on")
_ONES_SINCE = (7, 2)
# The first of each run of versions that take the same switches, the newest first.
SWITCH_VERSIONS = (_LOWER_CASE_SINCE, _ONES_SINCE, (0, 0))


def qemu_of(board: BoardSpec) -> Qemu:
    """The board's [qemu] table, without which it cannot be run here."""
    if board.qemu is None:
        raise InputError(
            f"the board {board.name} names no QEMU machine; run it with --machine or --serial, "
            "or get its C project with `tvm-qwen export`"
        )
    return board.qemu


def machine_arguments(
    metadata: Metadata,
    image: str,
    ram: str,
    ram_options: str,
    *,
    folder: Path = Path(),
    count_instructions: bool = False,
) -> list[str]:
    """The options that boot `image` over the file `ram`, with no device but the board's own.

    That file has the size of `qemu_ram`. `folder` has the package's files.
    """
    board, memory_map = metadata.board, metadata.memory_map
    size = memory_map.qemu_ram.size
    # Aligned, the host can map the file in huge pages, and weights stream with fewer TLB misses.
    backend = f"memory-backend-file,id=ram,size={size},align=2M,{ram_options}"
    arguments = [
        *("-machine", f"{qemu_of(board).machine},memory-backend=ram"),
        *("-object", f"{backend},mem-path={_escaped(ram)}"),
        *("-m", f"{size // 1024}K"),
        *("-smp", str(board.first_hart + memory_map.harts)),
        *("-bios", "default" if board.platform.firmware else "none", "-kernel", image),
        *("-nodefaults", "-no-user-config", "-no-reboot", "-nic", "none", "-display", "none"),
    ]
    if apart := metadata.weights_apart:
        file = _escaped(str(folder / apart.name))
        arguments += ["-device", f"loader,file={file},addr={apart.address:#x},force-raw=on"]
    if count_instructions:
        return [*arguments, "-accel", "tcg,thread=single", "-icount", "shift=0,sleep=off"]
    return [*arguments, "-accel", "tcg,thread=multi"]


def _escaped(path: str) -> str:
    return path.replace(",", ",,")


def memory_clash(metadata: Metadata, placement: Placement) -> str | None:
    """Why a QEMU with this habit must not boot the package, to follow its name in a sentence."""
    memory_map, machine = metadata.memory_map, qemu_of(metadata.board).machine
    if machine in _KNOWN_MACHINES and memory_map.ram.address != _RAM_BASE:
        return (
            f"has the RAM of its {machine} machine at {_RAM_BASE:#x}, but ram.base is "
            f"{memory_map.ram.address:#x}; change that in board.toml, or run on a machine that "
            "has RAM there"
        )
    if lack := _lacking_memory(memory_map, machine):
        return lack
    region = memory_map.under_device_tree(placement)
    if region is None:
        return None
    others = (p for p in PLACEMENTS if p.since > placement.since)
    clear = next((p.since for p in others if not memory_map.under_device_tree(p)), None)
    upgrade = f"use QEMU {clear[0]}.{clear[1]} or later, or " if clear else ""
    return (
        f"would write its device tree at {placement.tree(memory_map.qemu_ram).address:#x}, over "
        f"the {region} region; {upgrade}compile the model again, for a board with RAM to spare"
    )


def _lacking_memory(memory_map: MemoryMap, machine: str) -> str | None:
    """So neither the loader nor the guest is ever pointed at one of the machine's devices."""
    for part, region in memory_map.regions.items():
        memory = memory_map.memory_of(part)
        kind, usable = "writable memory", _SRAM.get(machine, [])
        if part == "weights":
            kind, usable = "memory", usable + _FLASH.get(machine, [])
        if not any(each.contains(region) for each in (memory_map.qemu_ram, *usable)):
            places = "".join(f"within {each.address:#x} to {each.end:#x}, " for each in usable)
            return (
                f"has no {kind} from {region.address:#x} to {region.end:#x} on its {machine} "
                f"machine, where {memory.name} lies; in board.toml put that {places}"
                f"{'or ' if places else ''}above RAM, or run on a machine that has it"
            )
    return None


def extensions_in(image: bytes) -> list[str]:
    """What the compiler says that it built for, be it from a feature, a core or a flag of --cc."""
    found = _ARCH_ATTRIBUTE.search(image)
    words = found[1].decode().split("_") if found else []
    return [re.sub(r"\d+p\d+$", "", word) for word in words]


def cpu_switches(
    features: Iterable[str], vlen: int | None, version: tuple[int, ...]
) -> dict[str, str]:
    """The settings of the CPU that `features` need, such as "zba=on", and the extension of each."""
    names = {name for name in features if _EXTENSION.fullmatch(name)} - {*MATRIX_FEATURES}
    if "b" in names:
        names = names - {"b"} | {"zba", "zbb", "zbs"}
    # QEMU 7.2 has no switch for it alone, and with that of 10.0 the unit cannot be turned on.
    if "zve64d" in names:
        names.add("v")
    switches = {}
    for name in sorted(names):
        if not _NO_SWITCH_NEEDED.fullmatch(name) and names.isdisjoint(_PART_OF.get(name, ())):
            capital = () < version < _LOWER_CASE_SINCE and _CAPITALISED.fullmatch(name)
            switches[f"{name.capitalize() if capital else name}=on"] = name
    bits = vlen or promised_length(names)
    if vlen or bits > _DEFAULT_VECTOR_BITS:
        switches[f"vlen={bits}"] = f"zvl{bits}b"
    if vlen:
        switches["vext_spec=v1.0"] = "v"  # or QEMU prints that it has assumed so
    if vlen and not () < version < _ONES_SINCE:
        switches |= dict.fromkeys(_ONES_IN_UNDEFINED_ELEMENTS, "v")
    return switches


def user_mode_arguments(features: Sequence[str], switches: Iterable[str]) -> list[str]:
    """Those of qemu-riscv64. The program stands in for a matrix unit only where it is told to."""
    has_matrix_unit = not {*MATRIX_FEATURES}.isdisjoint(features)
    return ["-cpu", ",".join(["rv64", *switches]), *["-E", "TQ_EMULATE_MATRIX=1"] * has_matrix_unit]


def cpu_arguments(qemu: Qemu, switches: Iterable[str]) -> list[str]:
    """QEMU will not start, and names the switch, if the CPU cannot have one of them."""
    if qemu.cpu:
        return ["-cpu", ",".join([qemu.cpu, *switches])]
    return [word for switch in switches for word in ("-global", f"riscv-cpu.{switch}")]
