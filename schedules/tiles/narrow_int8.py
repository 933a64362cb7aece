"""The RVV tile of `int8`, whose activations are too long for a narrow lane.

An activation is 16·high + low. A line of weights, which is one register of bytes, is multiplied
by `low` as it is, and by `high` once it is widened and 16 times as large. That is three narrow
multiplies' work, where 32-bit lanes would take four, and nothing has to be shifted out of a word.
"""

import itertools

from tvm_qwen.numerics.formats import INT8
from tvm_qwen.numerics.layout import Layout
from tvm_qwen.numerics.packing import Packing
from tvm_qwen.schedules.tiles.routine import LHS, LINES, RHS, SUMS, WORD, Routine
from tvm_qwen.schedules.tiles.tile import Tile, TileShape, passes
from tvm_qwen.target.board import VLENS

_PACKING = Packing(INT8, Packing.usual(INT8).lhs_layout, Layout(1, 8))
_LOW_BITS = 4
# The products with `low` that 16 bits can sum.
_RUN = 16
# The lines that are multiplied between two changes of width.
_BATCH = 4
_MOST_ROWS = 3
# What loading and widening the lines costs, in rows.
_OVERHEAD = 0.5
# A row has four registers from v0 for a group's sum, and two from here for a run's.
_LOWS = 12
# While a group is summed these hold lines, and then its scales and a row's 64-bit sums.
_LINES, _WIDE_LINES = 20, 24


class _Pass:
    """Some rows of a tile, along the whole of K."""

    def __init__(self, r: Routine, tile: TileShape, rows: range) -> None:
        self.r, self.tile, self.rows = r, tile, rows
        self.lhs, self.rhs, self.left, self.radix = r.take(4)
        cells = list(itertools.product(range(_BATCH), range(len(rows))))
        # By register: the line of a batch and the row whose activation it holds.
        self.scalars = dict(zip(r.take(len(cells)), cells, strict=True))

    def write(self) -> None:
        r, lines = self.r, _PACKING.lhs_lines(1)
        top = f".L{self.tile.name}_{self.rows.start}"
        r.point(self.lhs, LHS, self.rows.start * WORD)
        r.emit(f"mv {self.rhs}, {RHS}", f"mv {self.left}, {LINES}")
        r.emit(f"li {self.radix}, {1 << _LOW_BITS}", f"vsetvli {r.t0}, zero, e8, m1, ta, ma")
        r.emit(f"{top}:")
        for first in range(0, _PACKING.step, _BATCH):
            self._multiply(first)
        self._add_scaled()
        r.advance(self.lhs, lines * self.tile.height * WORD)
        r.emit(f"addi {self.left}, {self.left}, -{lines}", f"bgtz {self.left}, {top}")

    def _configure(self, bits: int) -> None:
        self.r.emit(f"vsetvli zero, zero, e{bits}, m{bits // 8}, ta, ma")

    def _fetch(self, scalar: str, row: int, k: int) -> None:
        line, place = divmod(k, 2)
        self.r.load(scalar, self.lhs, (line * self.tile.height + row) * WORD + 4 * place, "lw")

    def _multiply(self, first: int) -> None:
        """A batch of lines. An activation is loaded twice, since that hides behind a multiply."""
        r = self.r
        r.emit(f"vl{_BATCH}re8.v v{_LINES}, ({self.rhs})")
        for scalar, (n, row) in self.scalars.items() if first == 0 else ():
            self._fetch(scalar, row, n)
        r.emit(*(f"andi {each}, {each}, {(1 << _LOW_BITS) - 1}" for each in self.scalars))
        r.advance(self.rhs, _BATCH * self.tile.columns)
        self._configure(8)
        for n in range(_BATCH):
            r.emit(f"vwmul.vx v{_WIDE_LINES + 2 * n}, v{_LINES + n}, {self.radix}")
        for scalar, (n, row) in self.scalars.items():
            self._add_product(_LOWS + 2 * row, scalar, _LINES + n, (first + n) % _RUN)
            self._fetch(scalar, row, first + n)
        self._configure(16)
        shifts = (f"srai {each}, {each}, {_LOW_BITS}" for each in self.scalars)
        r.emit(next(shifts))
        for scalar, (n, row) in self.scalars.items():
            r.emit(*itertools.islice(shifts, 1))
            self._add_product(4 * row, scalar, _WIDE_LINES + 2 * n, first + n)
            if first + _BATCH < _PACKING.step:
                self._fetch(scalar, row, first + _BATCH + n)
        if (first + _BATCH) % _RUN == 0:
            for row in range(len(self.rows)):
                r.emit(f"vwadd.wv v{4 * row}, v{4 * row}, v{_LOWS + 2 * row}")

    def _add_product(self, total: int, scalar: str, line: int, terms: int) -> None:
        """To a sum that has so many `terms`."""
        if terms:
            self.r.emit(f"vwmacc.vx v{total}, {scalar}, v{line}")
        else:
            self.r.emit(f"vwmul.vx v{total}, v{line}, {scalar}")

    def _add_scaled(self) -> None:
        r, columns = self.r, self.tile.columns
        self._configure(32)
        r.emit(f"vle32.v v{_LINES}, ({self.rhs})")
        r.advance(self.rhs, 4 * columns)
        for n, row in enumerate(self.rows):
            home = r.address(SUMS, row * columns * WORD)
            r.emit(f"vl8re64.v v{_WIDE_LINES}, {home}")
            r.emit(f"vwmacc.vv v{_WIDE_LINES}, v{4 * n}, v{_LINES}")
            r.emit(f"vs8r.v v{_WIDE_LINES}, {home}")


def _source(tile: TileShape) -> str:
    routine = Routine()
    for rows in passes(tile.rows, _MOST_ROWS):
        with routine.borrowing():
            _Pass(routine, tile, rows).write()
    return routine.finish(tile.name)


def _tile(vlen: int) -> Tile:
    columns = vlen // 8
    costs = {(rows, columns): rows + _OVERHEAD for rows in range(1, _MOST_ROWS + 1)}
    needs = frozenset({"riscv64"})
    return Tile(
        _PACKING, _source, "assembly", needs, vlen, width=columns, costs=costs, skips_padding=True
    )


TILES = [_tile(vlen) for vlen in VLENS]
