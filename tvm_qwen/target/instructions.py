"""Which extensions an RV64 instruction needs."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Set
from dataclasses import dataclass
from pathlib import Path

TABLE = Path(__file__).with_name("instructions.txt")

_CUSTOM_OPCODES = (0x0B, 0x2B, 0x5B, 0x7B)
# The part of the SYSTEM opcode that is left to vendors, as a mask and a match.
_CUSTOM_SYSTEM = (0x8C00_307F, 0x8C00_0073)
# Zeros and c.nop, with which an assembler or a linker aligns code on any processor.
_PADDING = (0x0000, 0x0001)
# What older compilers leave unsaid, since they are older than the names of these parts.
_PARTS = {
    "m": {"zmmul"},
    "a": {"zaamo", "zalrsc"},
    "c": {"zca", "zcd"},
    "zbc": {"zbkc"},
    # RVV 0.7, which the table lacks, shares most of its encodings with 1.0.
    **{name: {"zve32x", "zve32f", "zve64x"} for name in ("v", "zve64d", "xtheadvector")},
}


@dataclass(frozen=True)
class Instruction:
    mnemonic: str
    mask: int
    match: int
    # Any one of these sets of extensions will do.
    needs: tuple[frozenset[str], ...]

    @property
    def needs_text(self) -> str:
        return " or ".join(" with ".join(sorted(each)) for each in self.needs)


def is_custom(word: int) -> bool:
    """Whether the standard leaves this encoding to the makers of a chip."""
    mask, match = _CUSTOM_SYSTEM
    return word & 0x7F in _CUSTOM_OPCODES or word & mask == match


def decode(word: int) -> Instruction | None:
    """Of two that fit, such as zext.h and packw, the one that fixes more bits."""
    fitting = (each for each in _table()[1] if word & each.mask == each.match)
    return max(fitting, key=lambda each: each.mask.bit_count(), default=None)


def outside(words: Iterable[int], extensions: Set[str]) -> set[int]:
    """Those of `words` that a processor with just these extensions cannot run."""
    covered, instructions = _table()
    has = {"i", *extensions}.union(*(_PARTS.get(name, ()) for name in extensions))
    matches = defaultdict(set)
    for each in instructions:
        if any(needed <= has for needed in each.needs):
            matches[each.mask].add(each.match)
    left = set(words).difference(_PADDING)
    # The loosest masks take the most words away.
    for mask in sorted(matches, key=int.bit_count):
        allowed = matches[mask]
        left = {word for word in left if word & mask not in allowed}
    left = {word for word in left if not is_custom(word)}
    # A vendor's extension, or a draft, may use any encoding that the standard ones leave free.
    return left if extensions <= covered else {word for word in left if decode(word)}


@functools.cache
def _table() -> tuple[frozenset[str], list[Instruction]]:
    covered, *rows = (line.split() for line in TABLE.read_text().splitlines() if line[0] != "#")
    return frozenset(covered), [
        Instruction(
            mnemonic,
            int(mask, 16),
            int(match, 16),
            tuple(frozenset(each.split("+")) for each in needs.split("|")),
        )
        for needs, mnemonic, mask, match in rows
    ]
