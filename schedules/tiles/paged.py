"""A `fixed` tile in RV64 assembly that goes on along K through several blocks of the cache.

A block has only 16 lines of values. An ordinary tile would move its sums and its saved registers
through memory for each, which under QEMU adds a fifth to its time. It also reads a 16-bit cache as
it lies, which any other tile needs widened first.
"""

import itertools
import math
from dataclasses import dataclass
from functools import partial

from tvm_qwen.numerics.formats import FIXED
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
from tvm_qwen.schedules.tiles.tile import Tile, TileShape

STARTS, PAGED_LINES = LINES, "a4"


@dataclass(frozen=True, kw_only=True)
class PagedShape(TileShape):
    """`name(sums, lhs, rhs, starts, lines)`: as a tile over several blocks, one after another.

    Block n has its `self.lines` lines at rhs + starts[n]. Those of `lhs` follow on, and are zeros
    from `lines` to the end of that block, since a tile may take it whole.
    """

    lines: int
    rhs_bits: int = 32

    @property
    def name(self) -> str:
        return f"{super().name}_in_{self.lines}s" + ("_int16" if self.rhs_bits == 16 else "")

    @property
    def prototype(self) -> str:
        plain = super().prototype.replace("int32_t *rhs", f"int{self.rhs_bits}_t *rhs")
        return plain.replace("int64_t lines", "const int64_t *starts, int64_t lines")

    @property
    def cells_a_word(self) -> int:
        return 32 // self.rhs_bits


def _source(tile: TileShape, *, takes_gp_and_tp: bool) -> str | None:
    assert isinstance(tile, PagedShape)
    if tile.columns % tile.cells_a_word:
        return None
    routine = Routine(takes_gp_and_tp=takes_gp_and_tp)
    try:
        _body(routine, tile)
    except OutOfRegistersError:
        return None
    return routine.finish(tile.name)


def _body(r: Routine, tile: PagedShape) -> None:
    """Loads come in long runs, for the reasons in riscv.py."""
    held = 2 if tile.rows <= 2 and tile.lines % 2 == 0 else 1
    count, end, b0, b1 = r.take(4)
    pairs = [r.take(2) for _ in range(held * tile.rows)]
    sums = r.take(tile.rows * tile.columns, or_float=True)
    width = tile.columns // tile.cells_a_word
    runs = math.ceil(width / max(r.free // held, 1))
    words = [r.take(held, or_float=True) for _ in range(math.ceil(width / runs))]
    homes = [(total, f"{n * WORD}({SUMS})") for n, total in enumerate(sums)]
    lhs_line, rhs_line = tile.rows * WORD, tile.panel * WORD // tile.cells_a_word
    start = f"ld {r.t0}, 0({STARTS})", f"slli {r.t0}, {r.t0}, {tile.rhs_bits // 16}"

    r.emit(f"mv {count}, {PAGED_LINES}", *(load_word(*home) for home in homes))
    r.emit("1:", *start, f"add {RHS}, {RHS}, {r.t0}")
    r.point(end, LHS, tile.lines * lhs_line)
    r.emit("2:")
    for n, (_, a1) in enumerate(pairs):
        r.load(a1, LHS, n * WORD)
    for first in range(0, width, len(words)):
        run = list(itertools.product(range(first, width)[: len(words)], range(held)))
        for j, line in run:
            r.load(words[j - first][line], RHS, line * rhs_line + j * WORD)
        for a0, a1 in pairs if first == 0 else ():
            r.split(a1, a0, a1)
        for (j, line), cell in itertools.product(run, range(tile.cells_a_word)):
            word = r.read(words[j - first][line])
            if tile.rhs_bits == 16:
                _split_narrow(r, word, cell, b0, b1)
            else:
                r.split(word, b0, b1)
            for i, (a0, a1) in enumerate(pairs[line * tile.rows :][: tile.rows]):
                r.emit(f"mul {r.t0}, {b0}, {a0}", f"mul {r.t1}, {b1}, {a1}")
                r.emit(f"add {r.t0}, {r.t0}, {r.t1}")
                r.add_to(sums[i * tile.columns + j * tile.cells_a_word + cell], r.t0)
    r.advance(LHS, held * lhs_line)
    r.advance(RHS, held * rhs_line)
    r.emit(f"bltu {LHS}, {end}, 2b", *start, f"sub {RHS}, {RHS}, {r.t0}")
    r.advance(RHS, -tile.lines * rhs_line)
    r.advance(STARTS, WORD)
    r.advance(count, -tile.lines)
    r.emit(f"bgtz {count}, 1b")
    r.emit(*(store_word(*home) for home in homes))


def _split_narrow(r: Routine, word: str, cell: int, low: str, high: str) -> None:
    """Turns the first or the second pair of int16 in a word into two int64."""
    r.emit(f"slli {low}, {word}, {16 if cell else 48}", f"srai {low}, {low}, 48")
    r.emit(f"srai {high}, {word}, 48" if cell else f"sraiw {high}, {word}, 16")


def scalar_paged_tile(*, takes_gp_and_tp: bool) -> Tile:
    source, needs = partial(_source, takes_gp_and_tp=takes_gp_and_tp), frozenset({"riscv64"})
    return Tile(Packing.usual(FIXED), source, "assembly", needs, takes_gp_and_tp=takes_gp_and_tp)


def _plain_loops(tile: TileShape) -> str:
    assert isinstance(tile, PagedShape)
    return f"""\
{tile.prototype} {{
  for (int64_t line = 0; line < lines; line++, lhs += {2 * tile.rows}) {{
    int64_t first = starts[line / {tile.lines}] + line % {tile.lines} * {2 * tile.panel};
    for (int i = 0; i < {tile.rows}; i++) {{
      for (int j = 0; j < {2 * tile.columns}; j++) {{
        int64_t product = (int64_t)lhs[2 * i + j % 2] * rhs[first + j];
        sums[i * {tile.columns} + j / 2] += (uint64_t)product;
      }}
    }}
  }}
}}
"""


# For a library, in place of a tile that fits the registers only with gp and tp.
PLAIN_PAGED_TILE = Tile(Packing.usual(FIXED), _plain_loops)
