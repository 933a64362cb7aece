"""A `fixed` tile in RV64 assembly that goes on along K through several blocks of the cache.

A block has only 16 lines of values. An ordinary tile would move its sums and its saved registers
through memory for each, which under QEMU adds a fifth to its time.
"""

import itertools
import math
from dataclasses import dataclass

from tvm_qwen.schedules.formats.fixed import FIXED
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

_STARTS, _COUNT = LINES, "a4"


@dataclass(frozen=True, kw_only=True)
class PagedShape(TileShape):
    """`name(sums, lhs, rhs, starts, count)`: as a tile over `count` blocks, one after another.

    Block n has its `lines` lines at rhs + starts[n]. Those of `lhs` follow on.
    """

    lines: int

    @property
    def name(self) -> str:
        return f"{super().name}_in_{self.lines}s"

    @property
    def prototype(self) -> str:
        return super().prototype.replace("int64_t lines", "const int64_t *starts, int64_t count")


def _source(tile: TileShape) -> str | None:
    assert isinstance(tile, PagedShape)
    routine = Routine()
    try:
        _body(routine, tile)
    except OutOfRegistersError:
        return None
    return routine.finish(tile.name)


def _body(r: Routine, tile: PagedShape) -> None:
    """Loads come in long runs, for the reasons in tiles/riscv.py."""
    held = 2 if tile.rows <= 2 and tile.lines % 2 == 0 else 1
    count, end, b0, b1 = r.take(4)
    pairs = [r.take(2) for _ in range(held * tile.rows)]
    sums = r.take(tile.rows * tile.columns, or_float=True)
    runs = math.ceil(tile.columns / max(r.free // held, 1))
    words = [r.take(held, or_float=True) for _ in range(math.ceil(tile.columns / runs))]
    homes = [(total, f"{n * WORD}({SUMS})") for n, total in enumerate(sums)]
    lhs_line, rhs_line = tile.rows * WORD, tile.panel * WORD
    start = f"ld {r.t0}, 0({_STARTS})", f"slli {r.t0}, {r.t0}, 2"

    r.emit(f"mv {count}, {_COUNT}", *(load_word(*home) for home in homes))
    r.emit("1:", *start, f"add {RHS}, {RHS}, {r.t0}")
    r.point(end, LHS, tile.lines * lhs_line)
    r.emit("2:")
    for n, (_, a1) in enumerate(pairs):
        r.load(a1, LHS, n * WORD)
    for first in range(0, tile.columns, len(words)):
        run = list(itertools.product(range(first, tile.columns)[: len(words)], range(held)))
        for j, line in run:
            r.load(words[j - first][line], RHS, line * rhs_line + j * WORD)
        for a0, a1 in pairs if first == 0 else ():
            r.split(a1, a0, a1)
        for j, line in run:
            r.split(r.read(words[j - first][line]), b0, b1)
            for i, (a0, a1) in enumerate(pairs[line * tile.rows :][: tile.rows]):
                r.emit(f"mul {r.t0}, {b0}, {a0}", f"mul {r.t1}, {b1}, {a1}")
                r.emit(f"add {r.t0}, {r.t0}, {r.t1}")
                r.add_to(sums[i * tile.columns + j], r.t0)
    r.advance(LHS, held * lhs_line)
    r.advance(RHS, held * rhs_line)
    r.emit(f"bltu {LHS}, {end}, 2b", *start, f"sub {RHS}, {RHS}, {r.t0}")
    r.advance(RHS, -tile.lines * rhs_line)
    r.advance(_STARTS, WORD)
    r.emit(f"addi {count}, {count}, -1", f"bnez {count}, 1b")
    r.emit(*(store_word(*home) for home in homes))


PAGED_TILE = Tile(FIXED, _source, "assembly", needs=frozenset({"riscv64"}))
