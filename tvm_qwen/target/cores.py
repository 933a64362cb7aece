"""The cores that --mtune can name: the 64-bit ones of LLVM 22."""

import difflib
from dataclasses import dataclass

from tvm_qwen.system.schema import Natural, Table, require


class InstructionCost(Table, frozen=True):
    """For how many cycles an instruction holds the core, in place of what LLVM says or lacks."""

    cycles: float
    # LLVM's mnemonic, or only a label where `match` is given.
    name: str | None = None
    # The encodings whose bits under `mask` are `match`.
    match: Natural | None = None
    mask: Natural = 0xFFFF_FFFF

    def __post_init__(self) -> None:
        require(0 <= self.cycles < 1e9, "an instruction's cycles must be from 0 to 1e9")
        require(self.name or self.match is not None, "an instruction needs a name or a match")
        require(not (self.match or 0) & ~self.mask, "an instruction's match must lie in its mask")

    def fits(self, word: int, text: str | None) -> bool:
        if self.match is not None:
            return word & self.mask == self.match
        return text is not None and text.split()[0] == self.name


@dataclass(frozen=True)
class Core:
    # The one vector length that LLVM's model of it is for. None is a model with no vectors.
    vlen: int | None = None
    # Of its first data cache, where that is so small that a MatMul is best cut along K.
    cache_bytes: int | None = None
    # Whether a product costs it as little as a sum, so that trading one for the other only loses.
    multiplies_cheaply: bool = False
    # What we assume of instructions that LLVM's model of it lacks, unless the board says.
    assumed: tuple[InstructionCost, ...] = ()


CORES = {
    "andes-ax25": Core(),
    "andes-ax45": Core(),
    "andes-ax45mpv": Core(512),
    "andes-nx45": Core(),
    "generic-ooo": Core(),
    "mips-p8700": Core(),
    "rocket-rv64": Core(cache_bytes=16384),
    "sifive-p450": Core(),
    "sifive-p470": Core(128),
    "sifive-p550": Core(),
    "sifive-p670": Core(128),
    "sifive-p870": Core(128),
    "sifive-s21": Core(),
    "sifive-s51": Core(),
    "sifive-s54": Core(),
    "sifive-s76": Core(multiplies_cheaply=True),
    "sifive-u54": Core(),
    "sifive-u74": Core(multiplies_cheaply=True),
    "sifive-x280": Core(512, multiplies_cheaply=True),
    "sifive-x390": Core(1024, multiplies_cheaply=True),
    "spacemit-x60": Core(256, assumed=(InstructionCost(1, "smt.vmadot", 0xE200002B, 0xFE00407F),)),
    "syntacore-scr3-rv64": Core(),
    "syntacore-scr4-rv64": Core(),
    "syntacore-scr5-rv64": Core(),
    "syntacore-scr7": Core(),
    "tt-ascalon-d8": Core(256),
    "veyron-v1": Core(),
    "xiangshan-kunminghu": Core(),
    "xiangshan-nanhu": Core(),
}


def spelled(name: str) -> str:
    """As LLVM does, where zig has underscores."""
    return name.lower().replace("_", "-")


def check_core(name: str, source: str) -> None:
    """Raises `SchemaError`, with the nearest name first among those to choose from."""
    near = [core for core in CORES if spelled(name) in core]
    near += difflib.get_close_matches(spelled(name), CORES, 1, 0.5)
    choices = ", ".join(dict.fromkeys([*near, *CORES]))
    require(spelled(name) in CORES, f"{source} {name}: no such core; choose from {choices}")
