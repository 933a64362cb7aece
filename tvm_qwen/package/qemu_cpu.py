"""The extensions that QEMU's CPU must have for an image, and the options that ask for them."""

import re
from collections.abc import Iterable

from tvm_qwen.target.board import Qemu
from tvm_qwen.target.vectors import promised_length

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


def extensions_in(image: bytes) -> list[str]:
    """What the compiler says that it built for, be it from a feature, a core or a flag of --cc."""
    found = _ARCH_ATTRIBUTE.search(image)
    words = found[1].decode().split("_") if found else []
    return [re.sub(r"\d+p\d+$", "", word) for word in words]


def cpu_switches(
    features: Iterable[str], vlen: int | None, version: tuple[int, ...]
) -> dict[str, str]:
    """The settings of the CPU that `features` need, such as "zba=on", and the extension of each."""
    names = {name for name in features if _EXTENSION.fullmatch(name)}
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


def cpu_arguments(qemu: Qemu, switches: Iterable[str]) -> list[str]:
    """QEMU will not start, and names the switch, if the CPU cannot have one of them."""
    if qemu.cpu:
        return ["-cpu", ",".join([qemu.cpu, *switches])]
    return [word for switch in switches for word in ("-global", f"riscv-cpu.{switch}")]
