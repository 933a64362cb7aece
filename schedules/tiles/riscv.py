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
from tvm_qwen.schedules.tiles.routine import (
    LHS,
    LINES,
    RHS,
    SUMS,
    WORD,
    OutOfRegistersError,
    Routine,
    load_word,
    store_word,
)
from tvm_qwen.schedules.tiles.tile import Tile, TileShape

# Takes the place of the count of lines.
_END = LINES
# An x86-64 host has 14 registers for QEMU to use, and a product needs six of them.
_LHS_PAIRS_IN_HOST_REGISTERS = 4


def _assembly(body: Callable[[Routine, TileShape], None], tile: TileShape) -> str | None:
    """None for a tile that is better left to the C compiler, such as one too large."""
    if tile.columns % tile.format.column_multiple:
        return None
    routine = Routine()
    routine.emit(
        f"li {routine.t0}, {tile.rows * WORD}",
        f"mul {_END}, {_END}, {routine.t0}",
        f"add {_END}, {_END}, {LHS}",
    )
    try:
        body(routine, tile)
    except OutOfRegistersError:
        return None
    return routine.finish(tile.name)


def _run_length(words: int, room: int) -> int:
    """How many of `words` to load in a row: all that there is room for, in runs of one length."""
    if room < 1:
        raise OutOfRegistersError
    return math.ceil(words / math.ceil(words / room))


def _int32_body(r: Routine, tile: TileShape) -> None:
    """A tile of few rows takes two lines a round, and so fetches each sum half as often."""
    unroll = 2 if 2 * tile.rows <= _LHS_PAIRS_IN_HOST_REGISTERS else 1
    b0, b1 = r.take(2)
    a = [[r.take(2) for _ in range(tile.rows)] for _ in range(unroll)]
    sums = r.take(tile.rows * tile.columns, or_float=True)
    run = _run_length(tile.columns, r.free // unroll)
    words = [r.take(run, or_float=True) for _ in range(unroll)]
    lhs_line, rhs_line = tile.rows * WORD, tile.panel * WORD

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
            r.load(a0, LHS, n * WORD)
        for first in range(0, tile.columns, run):
            columns = range(first, min(first + run, tile.columns))
            for line, j in itertools.product(range(lines), columns):
                r.load(words[line][j - first], RHS, line * rhs_line + j * WORD)
            for a0, a1 in pairs if first == 0 else ():
                r.split(a0, a1)
            for j, line in itertools.product(columns, range(lines)):
                multiply(j, words[line][j - first], a[line])
        r.advance(LHS, lines * lhs_line)
        r.advance(RHS, lines * rhs_line)

    homes = [(total, f"{n * WORD}({SUMS})") for n, total in enumerate(sums)]
    r.emit(*(load_word(*home) for home in homes))
    if unroll == 2:
        r.emit(f"addi {_END}, {_END}, -{lhs_line}", f"bgeu {LHS}, {_END}, 2f")
    r.emit("1:")
    step(unroll)
    r.emit(f"bltu {LHS}, {_END}, 1b")
    if unroll == 2:
        r.emit("2:", f"bne {LHS}, {_END}, 3f")
        step(1)
        r.emit("3:")
    r.emit(*(store_word(*home) for home in homes))


def _int8_body(r: Routine, tile: TileShape) -> None:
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
        r.emit(f"ld {row[0]}, {i * WORD}({LHS})")
        r.emit(f"ld {row[2]}, {(tile.rows + i) * WORD}({LHS})")
    for first in range(0, pairs, len(words)):
        loaded = list(zip(range(first, pairs), words, strict=False))
        for pair, word in loaded:
            r.load(word, RHS, pair * WORD)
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
    r.advance(LHS, 2 * tile.rows * WORD)
    r.advance(RHS, tile.panel * 4)
    r.emit(f"addi {count}, {count}, -1", f"bnez {count}, 2b")

    # The group is done, and its scales are the next line.
    biases = [row[0] for row in a]
    r.emit(f"li {r.t0}, {BIAS * (1 + 2**32)}")
    for bias, total in zip(biases, activations, strict=True):
        r.emit(f"mul {bias}, {r.read(total)}, {r.t0}")
    scales, (low, high) = a[0][1:3], (weights, rest)
    for pair in range(pairs):
        r.emit(f"ld {scales[0]}, {pair * WORD}({RHS})")
        r.split(*scales)
        for i, bias in enumerate(biases):
            r.emit(f"sub {high}, {r.read(lanes[i * pairs + pair])}, {bias}")
            r.emit(f"sext.w {low}, {high}", f"sub {high}, {high}, {low}")
            r.emit(f"srai {high}, {high}, 32")
            for j, (lane, scale) in enumerate(zip((low, high), scales, strict=True), 2 * pair):
                home = f"{(i * tile.columns + j) * WORD}({SUMS})"
                r.emit(f"mul {lane}, {lane}, {scale}", f"ld {r.t0}, {home}")
                r.emit(f"add {r.t0}, {r.t0}, {lane}", f"sd {r.t0}, {home}")
    r.advance(RHS, tile.panel * 4)
    r.emit(f"bne {LHS}, {_END}, 1b")


TILES = [
    Tile(format, partial(_assembly, body), "assembly", needs=frozenset({"riscv64"}))
    for format, body in ((FIXED, _int32_body), (WINOGRAD, _int32_body), (INT8, _int8_body))
]
