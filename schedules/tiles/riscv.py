"""Integer tiles in RV64 assembly.

Under QEMU a load costs as much as three multiply-accumulates, so a tile should be as large as the
registers allow. A move to or from a float register costs nothing, so those hold sums as well.

QEMU keeps the guest's registers in memory, and caches them in the host's only from one load to the
next. So loads come in long runs, and the work after a run reuses a few temporaries: of all their
values, only the last is written back.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial

from tvm_qwen.schedules.formats.fixed import FIXED, WINOGRAD
from tvm_qwen.schedules.formats.int8 import BIAS, INT8, WEIGHT_LINES
from tvm_qwen.schedules.tiles.tile import Tile, TileShape

_SUMS, _LHS, _RHS, _END = "a0", "a1", "a2", "a3"
_SCRATCH = [*(f"t{n}" for n in range(7)), "a4", "a5", "a6", "a7"]
_SAVED = [*(f"s{n}" for n in range(12)), "ra", "gp", "tp"]
_FLOAT_SCRATCH = [*(f"ft{n}" for n in range(12)), *(f"fa{n}" for n in range(8))]
_FLOAT_SAVED = [f"fs{n}" for n in range(12)]
_WORD = 8
_IMMEDIATE_LIMIT = 2048
_PAGE = 4096
# An x86-64 host has 14 registers for QEMU to use, and a product needs six of them.
_LHS_PAIRS_IN_HOST_REGISTERS = 4


class _OutOfRegistersError(Exception):
    pass


class _Routine:
    """Instructions, and the registers that they have taken."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._integers = [*_SCRATCH, *_SAVED]
        self._floats = [*_FLOAT_SCRATCH, *_FLOAT_SAVED]
        self.t0, self.t1 = self.take(2)

    def emit(self, *lines: str) -> None:
        self.lines += lines

    @property
    def free(self) -> int:
        return len(self._integers) + len(self._floats)

    def take(self, count: int, *, or_float: bool = False) -> list[str]:
        taken = []
        for _ in range(count):
            pool = self._integers or (self._floats if or_float else [])
            if not pool:
                raise _OutOfRegistersError
            taken.append(pool.pop(0))
        return taken

    def split(self, low: str, high: str) -> None:
        """Turns the pair of int32 in `low` into two int64."""
        self.emit(f"srai {high}, {low}, 32", f"sext.w {low}, {low}")

    def load(self, register: str, base: str, offset: int) -> None:
        if offset >= _IMMEDIATE_LIMIT:
            self.emit(f"li {self.t0}, {offset}", f"add {self.t0}, {self.t0}, {base}")
            base, offset = self.t0, 0
        self.emit(_load(register, f"{offset}({base})"))

    def read(self, total: str) -> str:
        """An integer register with the value of `total`."""
        if not total.startswith("f"):
            return total
        self.emit(f"fmv.x.d {self.t1}, {total}")
        return self.t1

    def add_to(self, total: str, term: str) -> None:
        held = self.read(total)
        self.emit(f"add {held}, {held}, {term}")
        if held != total:
            self.emit(f"fmv.d.x {total}, {held}")

    def clear(self, totals: list[str]) -> None:
        self.emit(*(f"fmv.d.x {r}, zero" if r.startswith("f") else f"li {r}, 0" for r in totals))

    def advance(self, pointer: str, step: int) -> None:
        if step < _IMMEDIATE_LIMIT:
            self.emit(f"addi {pointer}, {pointer}, {step}")
        else:
            self.emit(f"li {self.t0}, {step}", f"add {pointer}, {pointer}, {self.t0}")

    def finish(self, name: str) -> str:
        saved = [r for r in (*_SAVED, *_FLOAT_SAVED) if r not in (*self._integers, *self._floats)]
        frame = -(-len(saved) * _WORD // 16) * 16
        slots = [(register, f"{n * _WORD}(sp)") for n, register in enumerate(saved)]
        lines = [
            f"addi sp, sp, -{frame}",
            *(_store(*slot) for slot in slots),
            *self.lines,
            *(_load(*slot) for slot in slots),
            f"addi sp, sp, {frame}",
            "ret",
        ]
        # QEMU chains a loop to itself only if it lies within one page.
        alignment = min(_PAGE, 1 << (4 * len(lines)).bit_length())
        head = [f'.section .text.{name}, "ax"', f".globl {name}", f".balign {alignment}"]
        body = [line if line.endswith(":") else f"  {line}" for line in lines]
        tail = [f".type {name}, @function", f".size {name}, . - {name}", ""]
        return "\n".join([*head, f"{name}:", *body, *tail])


def _load(register: str, address: str) -> str:
    return f"{'fld' if register.startswith('f') else 'ld'} {register}, {address}"


def _store(register: str, address: str) -> str:
    return f"{'fsd' if register.startswith('f') else 'sd'} {register}, {address}"


def _assembly(body: Callable[[_Routine, TileShape], None], tile: TileShape) -> str | None:
    """None for a tile that is better left to the C compiler, such as one too large."""
    if tile.columns % tile.format.column_multiple:
        return None
    routine = _Routine()
    routine.emit(
        f"li {routine.t0}, {tile.rows * _WORD}",
        f"mul {_END}, {_END}, {routine.t0}",
        f"add {_END}, {_END}, {_LHS}",
    )
    try:
        body(routine, tile)
    except _OutOfRegistersError:
        return None
    return routine.finish(tile.name)


def _run_length(words: int, room: int) -> int:
    """How many of `words` to load in a row: all that there is room for, in runs of one length."""
    if room < 1:
        raise _OutOfRegistersError
    return math.ceil(words / math.ceil(words / room))


def _int32_body(r: _Routine, tile: TileShape) -> None:
    """A tile of few rows takes two lines a round, and so fetches each sum half as often."""
    unroll = 2 if 2 * tile.rows <= _LHS_PAIRS_IN_HOST_REGISTERS else 1
    b0, b1 = r.take(2)
    a = [[r.take(2) for _ in range(tile.rows)] for _ in range(unroll)]
    sums = r.take(tile.rows * tile.columns, or_float=True)
    run = _run_length(tile.columns, r.free // unroll)
    words = [r.take(run, or_float=True) for _ in range(unroll)]
    lhs_line, rhs_line = tile.rows * _WORD, tile.panel * _WORD

    def multiply(j: int, word: str, rows: list[list[str]]) -> None:
        pair = r.read(word)
        r.emit(f"sext.w {b0}, {pair}", f"srai {b1}, {pair}, 32")
        for i, (a0, a1) in enumerate(rows):
            if tile.format is WINOGRAD:
                r.emit(f"add {r.t0}, {b0}, {a1}", f"add {r.t1}, {b1}, {a0}")
                r.emit(f"mul {r.t0}, {r.t0}, {r.t1}")
            else:
                r.emit(f"mul {r.t0}, {b0}, {a0}", f"mul {r.t1}, {b1}, {a1}")
                r.emit(f"add {r.t0}, {r.t0}, {r.t1}")
            r.add_to(sums[i * tile.columns + j], r.t0)

    def step(lines: int) -> None:
        pairs = [pair for rows in a[:lines] for pair in rows]
        for n, (a0, _) in enumerate(pairs):
            r.load(a0, _LHS, n * _WORD)
        for first in range(0, tile.columns, run):
            columns = range(first, min(first + run, tile.columns))
            for line, j in itertools.product(range(lines), columns):
                r.load(words[line][j - first], _RHS, line * rhs_line + j * _WORD)
            for a0, a1 in pairs if first == 0 else ():
                r.split(a0, a1)
            for j, line in itertools.product(columns, range(lines)):
                multiply(j, words[line][j - first], a[line])
        r.advance(_LHS, lines * lhs_line)
        r.advance(_RHS, lines * rhs_line)

    homes = [(total, f"{n * _WORD}({_SUMS})") for n, total in enumerate(sums)]
    r.emit(*(_load(*home) for home in homes))
    if unroll == 2:
        r.emit(f"addi {_END}, {_END}, -{lhs_line}", f"bgeu {_LHS}, {_END}, 2f")
    r.emit("1:")
    step(unroll)
    r.emit(f"bltu {_LHS}, {_END}, 1b")
    if unroll == 2:
        r.emit("2:", f"bne {_LHS}, {_END}, 3f")
        step(1)
        r.emit("3:")
    r.emit(*(_store(*home) for home in homes))


def _int8_body(r: _Routine, tile: TileShape) -> None:
    """One load brings four weights of two columns, and one multiply serves both columns.

    A register sums a·(u + v·2^32) modulo 2^64, where u and v are the two columns' biased weights.
    With the bias taken off, it holds U + V·2^32 for the columns' true sums over one group. Since
    |a| <= 2^18, |weight| <= 127 and a group has 64 of them, |U| and |V| are at most 127·2^24,
    which is under 2^31. So U is the register's low half, signed, and no lane overflows.
    """
    pairs = tile.columns // 2
    mask, count = r.take(2)
    a = [r.take(4) for _ in range(tile.rows)]
    weights, rest = r.take(2)
    activations = r.take(tile.rows, or_float=True)
    lanes = r.take(tile.rows * pairs, or_float=True)
    words = r.take(_run_length(pairs, r.free), or_float=True)
    r.emit(f"li {mask}, 0xff000000ff", "1:", f"li {count}, {WEIGHT_LINES}")
    r.clear(activations + lanes)

    r.emit("2:")
    for i, row in enumerate(a):
        r.emit(f"ld {row[0]}, {i * _WORD}({_LHS})")
        r.emit(f"ld {row[2]}, {(tile.rows + i) * _WORD}({_LHS})")
    for first in range(0, pairs, len(words)):
        loaded = list(zip(range(first, pairs), words, strict=False))
        for pair, word in loaded:
            r.load(word, _RHS, pair * _WORD)
        for row, total in zip(a, activations, strict=True) if first == 0 else ():
            r.split(*row[:2])
            r.split(*row[2:])
            r.emit(f"add {r.t0}, {row[0]}, {row[1]}", f"add {r.t1}, {row[2]}, {row[3]}")
            r.emit(f"add {r.t0}, {r.t0}, {r.t1}")
            r.add_to(total, r.t0)
        for pair, word in loaded:
            r.emit(f"mv {rest}, {r.read(word)}")
            for k in range(4):
                r.emit(f"and {weights}, {rest}, {mask}")
                if k < 3:
                    r.emit(f"srli {rest}, {rest}, 8")
                for i, row in enumerate(a):
                    r.emit(f"mul {r.t0}, {weights}, {row[k]}")
                    r.add_to(lanes[i * pairs + pair], r.t0)
    r.advance(_LHS, 2 * tile.rows * _WORD)
    r.advance(_RHS, tile.panel * 4)
    r.emit(f"addi {count}, {count}, -1", f"bnez {count}, 2b")

    # The group is done, and its scales are the next line.
    biases = [row[0] for row in a]
    r.emit(f"li {r.t0}, {BIAS * (1 + 2**32)}")
    for bias, total in zip(biases, activations, strict=True):
        r.emit(f"mul {bias}, {r.read(total)}, {r.t0}")
    scales, (low, high) = a[0][1:3], (weights, rest)
    for pair in range(pairs):
        r.emit(f"ld {scales[0]}, {pair * _WORD}({_RHS})")
        r.split(*scales)
        for i, bias in enumerate(biases):
            r.emit(f"sub {high}, {r.read(lanes[i * pairs + pair])}, {bias}")
            r.emit(f"sext.w {low}, {high}", f"sub {high}, {high}, {low}")
            r.emit(f"srai {high}, {high}, 32")
            for j, (lane, scale) in enumerate(zip((low, high), scales, strict=True), 2 * pair):
                home = f"{(i * tile.columns + j) * _WORD}({_SUMS})"
                r.emit(f"mul {lane}, {lane}, {scale}", f"ld {r.t0}, {home}")
                r.emit(f"add {r.t0}, {r.t0}, {lane}", f"sd {r.t0}, {home}")
    r.advance(_RHS, tile.panel * 4)
    r.emit(f"bne {_LHS}, {_END}, 1b")


TILES = [
    Tile(format, partial(_assembly, body), "assembly", needs=frozenset({"riscv64"}))
    for format, body in ((FIXED, _int32_body), (WINOGRAD, _int32_body), (INT8, _int8_body))
]
