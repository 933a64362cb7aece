"""Integer tiles in RV64 assembly.

Under QEMU a load costs as much as three multiply-accumulates, so a tile should be as large as the
registers allow. A move to or from a float register costs nothing, so those hold sums as well.

QEMU keeps the guest's registers in memory, and caches them in the host's only from one load to the
next. So loads come in long runs, and the work after a run reuses a few temporaries: of all their
values, only the last is written back.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from tvm_qwen.numerics.formats import FIXED, INT8, WINOGRAD, Format
from tvm_qwen.numerics.packing import Packing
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
from tvm_qwen.schedules.tiles.tile import Size, Tile, TileShape

_Body = Callable[[Routine, TileShape], None]

# Takes the place of the count of lines.
END = LINES
# An x86-64 host has 14 registers for QEMU to use, and a product needs six of them.
_PAIRS_IN_HOST_REGISTERS = 4
# Under QEMU 7.2: a load in pairs of products, and what each pair too many adds to a tile's time.
_LOAD, _SPILL = 3, 0.1
# Shorter runs of loads cost as much as a pair too many.
_SHORTEST_GOOD_RUN = 5
_MOST_ROWS = 14
# From here on, padding to a wider tile costs less than the tile gains.
_WIDE_COLUMNS = 512
_COLUMNS = (*range(1, 13), 14, 16, 20, 24, 28, 32)


def _assembly(body: _Body, tile: TileShape, *, takes_gp_and_tp: bool) -> str | None:
    """None for a tile that is better left to the C compiler, such as one too large."""
    if tile.columns % tile.packing.column_multiple:
        return None
    routine = Routine(takes_gp_and_tp=takes_gp_and_tp)
    routine.emit(
        f"li {routine.t0}, {tile.height * WORD}",
        f"mul {END}, {END}, {routine.t0}",
        f"add {END}, {END}, {LHS}",
    )
    try:
        body(routine, tile)
    except OutOfRegistersError:
        return None
    return routine.finish(tile.name)


def run_length(words: int, room: int) -> int:
    """How many of `words` to load in a row: all that there is room for, in runs of one length."""
    if room < 1:
        raise OutOfRegistersError
    return math.ceil(words / math.ceil(words / room))


class _Side(NamedTuple):
    """One operand of an int32 tile."""

    pointer: str
    # The tile's words in a line, and the line's bytes.
    words: int
    stride: int
    # From the sum of one of its words to that of the next.
    sums_stride: int


def _lines_held(words: int) -> int:
    return 2 if 2 * words <= _PAIRS_IN_HOST_REGISTERS else 1


def _int32_costs(registers: int) -> dict[Size, float]:
    """In pairs of products, for the sizes that leave registers for three loads in a run."""
    costs, for_data = {}, registers - 1  # one is a temporary
    for rows, columns in itertools.product(range(1, _MOST_ROWS + 1), _COLUMNS):
        held, passing = sorted((rows, columns))
        room = (for_data - rows * columns) // _lines_held(held) - 2 * held
        if room >= 3:
            spills = 1 + _SPILL * max(0, held - _PAIRS_IN_HOST_REGISTERS)
            spills += _SPILL * (room < min(passing, _SHORTEST_GOOD_RUN))
            costs[rows, columns] = (rows * columns + _LOAD * (rows + columns)) * spills
    return costs


def _int32_size(rows: int, columns: int) -> Size:
    return (rows, 16) if rows <= 2 else (min(rows, 4), 8)


def _int32_body(r: Routine, tile: TileShape) -> None:
    """The shorter side of the tile is held in the host's registers, and the other passes by.

    A very short one is held for two lines, so that each sum is fetched half as often.
    """
    rows = _Side(LHS, tile.rows, tile.height * WORD, tile.columns)
    columns = _Side(RHS, tile.columns, tile.panel * WORD, 1)
    held, passing = sorted((rows, columns), key=lambda side: side.words)
    unroll = _lines_held(held.words)
    b0, b1 = r.take(2)
    a = [[r.take(2) for _ in range(held.words)] for _ in range(unroll)]
    sums = r.take(tile.rows * tile.columns, or_float=True)
    # The first word of a run is split where it lies.
    run = run_length(passing.words, (r.free + 1) // unroll)
    spare = iter([b1, *r.take(run * unroll - 1, or_float=True)])
    words = [[next(spare) for _ in range(run)] for _ in range(unroll)]

    def multiply(j: int, word: str, pairs: list[list[str]]) -> None:
        r.split(r.read(word), b0, b1)
        for i, (a0, a1) in enumerate(pairs):
            if tile.format is WINOGRAD:
                r.emit(f"add {r.t0}, {b0}, {a1}", f"add {r.t1}, {b1}, {a0}")
                r.emit(f"mul {r.t0}, {r.t0}, {r.t1}")
            else:
                r.emit(f"mul {r.t0}, {b0}, {a0}", f"mul {r.t1}, {b1}, {a1}")
                r.emit(f"add {r.t0}, {r.t0}, {r.t1}")
            r.add_to(sums[i * held.sums_stride + j * passing.sums_stride], r.t0)

    def step(lines: int) -> None:
        for line, i in itertools.product(range(lines), range(held.words)):
            r.load(a[line][i][1], held.pointer, line * held.stride + i * WORD)
        r.advance(held.pointer, lines * held.stride)
        for first in range(0, passing.words, run):
            batch = range(first, min(first + run, passing.words))
            for line, j in itertools.product(range(lines), batch):
                r.load(words[line][j - first], passing.pointer, line * passing.stride + j * WORD)
            if batch.stop == passing.words:
                r.advance(passing.pointer, lines * passing.stride)
            for a0, a1 in itertools.chain(*a[:lines]) if first == 0 else ():
                r.split(a1, a0, a1)
            for j, line in itertools.product(batch, range(lines)):
                multiply(j, words[line][j - first], a[line])

    homes = [(total, f"{n * WORD}({SUMS})") for n, total in enumerate(sums)]
    r.emit(*(load_word(*home) for home in homes))
    if unroll == 2:
        r.advance(END, -rows.stride)
        r.emit(f"bgeu {LHS}, {END}, 2f")
    r.emit("1:")
    step(unroll)
    r.emit(f"bltu {LHS}, {END}, 1b")
    if unroll == 2:
        r.emit("2:", f"bne {LHS}, {END}, 3f")
        step(1)
        r.emit("3:")
    r.emit(*(store_word(*home) for home in homes))


def _int8_size(rows: int, columns: int) -> Size:
    return min(rows, 2), 32 if rows == 1 and columns >= _WIDE_COLUMNS else 16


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
    words = r.take(run_length(pairs, r.free), or_float=True)
    # The first sums stay in whatever registers are left.
    homes = [f"{n * WORD}({SUMS})" for n in range(tile.rows * tile.columns)]
    kept = dict(zip(homes, r.take(min(r.free, len(homes)), or_float=True), strict=False))
    r.emit(*(load_word(total, home) for home, total in kept.items()))
    r.emit(f"li {mask}, 0xff000000ff", "1:", f"li {count}, {tile.packing.rhs.group_lines}")
    r.clear(activations + lanes)

    r.emit("2:")
    for i, row in enumerate(a):
        r.emit(f"ld {row[1]}, {i * WORD}({LHS})")
        r.emit(f"ld {row[3]}, {(tile.height + i) * WORD}({LHS})")
    for first in range(0, pairs, len(words)):
        loaded = list(zip(range(first, pairs), words, strict=False))
        for pair, word in loaded:
            r.load(word, RHS, pair * WORD)
        for row, total in zip(a, activations, strict=True) if first == 0 else ():
            r.split(row[1], *row[:2])
            r.split(row[3], *row[2:])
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
    r.advance(LHS, 2 * tile.height * WORD)
    r.advance(RHS, tile.panel * 4)
    r.emit(f"addi {count}, {count}, -1", f"bnez {count}, 2b")

    # The group is done, and its scales are the next line.
    biases = [row[0] for row in a]
    r.emit(f"li {r.t0}, {tile.packing.rhs_layout.bias * (1 + 2**32)}")
    for bias, total in zip(biases, activations, strict=True):
        r.emit(f"mul {bias}, {r.read(total)}, {r.t0}")
    scales, (low, high) = a[0][1:3], (weights, rest)
    for pair in range(pairs):
        r.emit(f"ld {scales[1]}, {pair * WORD}({RHS})")
        r.split(scales[1], *scales)
        for i, bias in enumerate(biases):
            r.emit(f"sub {high}, {r.read(lanes[i * pairs + pair])}, {bias}")
            r.emit(f"sext.w {low}, {high}", f"sub {high}, {high}, {low}")
            r.emit(f"srai {high}, {high}, 32")
            for j, (lane, scale) in enumerate(zip((low, high), scales, strict=True), 2 * pair):
                r.emit(f"mul {lane}, {lane}, {scale}")
                if (home := homes[i * tile.columns + j]) in kept:
                    r.add_to(kept[home], lane)
                else:
                    r.emit(
                        f"ld {r.t0}, {home}", f"add {r.t0}, {r.t0}, {lane}", f"sd {r.t0}, {home}"
                    )
    r.advance(RHS, tile.panel * 4)
    r.emit(f"bne {LHS}, {END}, 1b", *(store_word(total, home) for home, total in kept.items()))


def assembly_tiles(
    format: Format,
    body: _Body,
    default_size: Callable[[int, int], Size],
    costs: Callable[[int], Mapping[Size, float]] = lambda registers: {},
    on_chips: Size | None = None,
) -> list[Tile]:
    """Two for QEMU, which the `costs` are of, and one for chips. Only the first leaves the psABI.

    A chip pays for each move to or from a float register, so `on_chips` is a smaller size.
    """
    tile = partial(
        Tile,
        Packing.usual(format),
        language="assembly",
        needs=frozenset({"riscv64"}),
        skips_padding=True,
    )

    def chip_size(rows: int, columns: int) -> Size:
        return (min(rows, on_chips[0]), on_chips[1]) if on_chips else default_size(rows, columns)

    def emulated(takes_gp_and_tp: bool) -> Tile:
        return tile(
            partial(_assembly, body, takes_gp_and_tp=takes_gp_and_tp),
            for_emulator=True,
            takes_gp_and_tp=takes_gp_and_tp,
            costs=costs(Routine(takes_gp_and_tp=takes_gp_and_tp).free),
            default_size=default_size,
        )

    chip = tile(partial(_assembly, body, takes_gp_and_tp=False), default_size=chip_size)
    return [emulated(True), emulated(False), chip]


TILES = [
    *assembly_tiles(FIXED, _int32_body, _int32_size, _int32_costs, on_chips=(3, 4)),
    *assembly_tiles(WINOGRAD, _int32_body, _int32_size, _int32_costs, on_chips=(3, 4)),
    *assembly_tiles(INT8, _int8_body, _int8_size, on_chips=(2, 8)),
]
