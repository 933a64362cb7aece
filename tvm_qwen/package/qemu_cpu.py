"""The extensions that QEMU's CPU must have for an image, and the options that ask for them."""

import re
from collections.abc import Iterable

from tvm_qwen.target.board import Qemu

# Before this version QEMU spells some extensions with a capital.
LOWER_CASE_SINCE = (8, 2)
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
)
# QEMU turns these on with any of the wider extensions, and may not know them by name.
_PART_OF = {
    "zfhmin": {"zfh"},
    "zvfhmin": {"zvfh"},
    "zvkb": {"zvbb"},
    "zve64d": {"v"},
    "zve64f": {"v", "zve64d"},
    "zve64x": {"v", "zve64f"},
    "zve32f": {"v", "zve64f"},
    "zve32x": {"v", "zve64x", "zve32f"},
}
_DEFAULT_VECTOR_BITS = 128


def extensions_in(image: bytes) -> list[str]:
    """What the compiler says that it built for, be it from a feature, a core or a flag of --cc."""
    found = _ARCH_ATTRIBUTE.search(image)
    words = found[1].decode().split("_") if found else []
    return [re.sub(r"\d+p\d+$", "", word) for word in words]


def cpu_switches(features: Iterable[str], version: tuple[int, ...]) -> dict[str, str]:
    """The settings of the CPU that `features` need, such as "zba=on", and the extension of each."""
    names = {name for name in features if _EXTENSION.fullmatch(name)}
    if "b" in names:
        names = names - {"b"} | {"zba", "zbb", "zbs"}
    switches, vector_bits = {}, _DEFAULT_VECTOR_BITS
    for name in sorted(names):
        if length := re.fullmatch(r"zvl(\d{1,5})b", name):
            vector_bits = max(vector_bits, int(length[1]))
        elif not _NO_SWITCH_NEEDED.fullmatch(name) and names.isdisjoint(_PART_OF.get(name, ())):
            capital = () < version < LOWER_CASE_SINCE and _CAPITALISED.fullmatch(name)
            switches[f"{name.capitalize() if capital else name}=on"] = name
    if vector_bits > _DEFAULT_VECTOR_BITS:
        switches[f"vlen={vector_bits}"] = f"zvl{vector_bits}b"
    return switches


def cpu_arguments(qemu: Qemu, switches: Iterable[str]) -> list[str]:
    """QEMU will not start, and names the switch, if the CPU cannot have one of them."""
    if qemu.cpu:
        return ["-cpu", ",".join([qemu.cpu, *switches])]
    return [word for switch in switches for word in ("-global", f"riscv-cpu.{switch}")]
