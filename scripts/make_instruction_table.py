"""Writes the audit's table of RV64 instructions, by asking LLVM's disassembler.

    python scripts/make_instruction_table.py [llvm-mc-22]

Use the LLVM that the pinned zig is built on, so that the table knows what the compiler knows.
"""

import functools
import operator
import random
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import product

from tvm_qwen.target.instructions import TABLE, is_custom

LLVM_MC = sys.argv[1] if len(sys.argv) > 1 else "llvm-mc-22"
VECTOR_OPCODES = (0x57, 0x77)
# These cannot be had with F and D, or are for RV32 alone.
NEVER = re.compile(r"z[fdh]inx(min)?|zilsd|zclsd|zcf|e")
# These take the encodings of Zcd, so they are disassembled apart from it.
FOR_ZCD = {"zcmp", "zcmt", "zce"}


def llvm_mc(features: Iterable[str], text: str, *options: str) -> str:
    command = [LLVM_MC, "-triple=riscv64", f"-mattr={','.join(features)}", *options]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=False).stdout


def disassemble(words: Iterable[int], features: Iterable[str]) -> dict[int, str]:
    """The mnemonic of each word that is an instruction."""
    lines = (word.to_bytes(4 if word & 3 == 3 else 2, "little") for word in words)
    text = "".join(f"[{','.join(map(hex, line))}]\n" for line in lines)
    listing = llvm_mc(features, text, "--disassemble", "--show-encoding", "-M", "no-aliases")
    return {
        int.from_bytes(bytes.fromhex(re.sub("0x|,", "", encoding)), "little"): name
        for name, encoding in re.findall(r"(?m)^\t(\S+).*encoding: \[([0-9a-fx,]+)\]", listing)
    }


def standard_extensions() -> list[str]:
    command = [LLVM_MC, "-triple=riscv64", "-mattr=help"]
    listing = subprocess.run(command, input="", capture_output=True, text=True, check=True).stderr
    names = re.findall(r"(?m)^  ([a-z]|[zs][a-z0-9]+) +- '", listing)
    return [name for name in names if not NEVER.fullmatch(name)]


@functools.cache
def implied_by(extension: str) -> set[str]:
    listing = llvm_mc([f"+{extension}"], "", "-riscv-add-build-attributes")
    # LLVM lists C for Zca too, where that is all of it.
    return set(re.findall(r"_([a-z0-9]+?)\d+p\d+", listing)) - {extension, "c"}


def long_words() -> Iterator[int]:
    """Every value of each field that selects an instruction, with seeded registers."""
    bits = random.Random(0).getrandbits
    for opcode, funct3 in product(range(3, 128, 4), range(8)):
        if opcode & 0x1F == 0x1F or is_custom(opcode):
            continue
        base = funct3 << 12 | opcode
        for top in range(1 << 12):
            yield top << 20 | base
            yield top << 20 | bits(5) << 15 | base
            yield top << 20 | bits(5) << 15 | bits(5) << 7 | base
        if opcode in VECTOR_OPCODES:
            for funct7, vs1, _ in product(range(1 << 7), range(32), range(4)):
                yield funct7 << 25 | vs1 << 15 | bits(5) << 7 | base
                yield funct7 << 25 | bits(5) << 20 | vs1 << 15 | bits(5) << 7 | base


def patterns(words: Iterable[int], features: list[str]) -> dict[str, tuple[int, int, int]]:
    """For each mnemonic the bits that never change, their values, and an example."""
    found = disassemble(words, features)
    # A register field may have kept a bit by chance, so flip each bit of a few examples too.
    for _ in range(2):
        examples = {(name, word % 7): word for word, name in found.items() if word & 3 == 3}
        flips = (word ^ 1 << bit for word in examples.values() for bit in range(7, 32))
        found |= disassemble(flips, features)
    groups = defaultdict(list)
    for word, name in found.items():
        groups[name].append(word)
    table = {}
    for name, group in groups.items():
        changing = functools.reduce(operator.or_, (word ^ group[0] for word in group))
        mask = (0xFFFF_FFFF if group[0] & 3 == 3 else 0xFFFF) & ~changing
        table[name] = mask, group[0] & mask, group[-1]
    return table


def rows(words: Iterable[int], extensions: list[str]) -> Iterator[tuple[str, str, int, int]]:
    """What each instruction needs, its mnemonic, its mask and its match."""
    everything = [f"+{name}" for name in extensions]
    table = patterns(words, everything)
    examples = [example for _, _, example in table.values()]

    def known_with(*features: str) -> set[str]:
        return set(disassemble(examples, features).values())

    base = known_with("+i")
    alone = {each: known_with(f"+{each}") for each in extensions}
    without = {each: known_with(*everything, f"-{each}") for each in extensions}
    for name, (mask, match, _) in table.items():
        if name in base:
            needs = "i"
        elif enough := {each for each in extensions if name in alone[each]}:
            needs = "|".join(sorted(each for each in enough if not implied_by(each) & enough))
        else:
            each_of = {each for each in extensions if name not in without[each]}
            needs = "+".join(sorted(each_of.difference(*map(implied_by, each_of))))
        yield needs, name, mask, match


def main() -> None:
    extensions = standard_extensions()
    short = [word for word in range(1 << 16) if word & 3 != 3]
    found = {
        row[1]: row
        for words, chosen in (
            (short, [name for name in extensions if name in FOR_ZCD]),
            ([*short, *long_words()], [name for name in extensions if name not in FOR_ZCD]),
        )
        for row in rows(words, chosen)
    }
    TABLE.write_text(
        "# Written by scripts/make_instruction_table.py. The first line lists the extensions that\n"
        "# the table covers. Each other has: extensions needed, mnemonic, mask, match.\n"
        f"{' '.join(extensions)}\n"
        + "".join("{} {} {:x} {:x}\n".format(*row) for row in sorted(found.values()))
    )


if __name__ == "__main__":
    main()
