"""What all RVV tiles share: how a tile is cut into passes, and the loop of one pass.

A lane is a column, so every sum keeps the order that the scalar tiles give it. A pass holds one
register group of sums for each of its rows, and goes along K once. It loads a line of the right
operand, and multiplies it by one scalar for each row. A tile that is too large for the registers
takes several passes, and one that is narrower than a group takes a shorter `vl`.

Nothing is masked, and no tail element reaches memory.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from tvm_qwen.numerics.packing import Packing
from tvm_qwen.schedules.tiles.routine import LHS, RHS, SUMS, Routine
from tvm_qwen.schedules.tiles.tile import Size, Tile, TileShape, passes

REGISTERS = 32
# Of an operand's word, and so of a lane.
WORD_BITS, WORD_BYTES = 32, 4
# Each row of a pass keeps a scalar in a register.
_MOST_ROWS = 12
_TEMPORARIES = 4
# A vector instruction takes a beat for each register of its group, and this many for its issue and
# its scalar. That ranks the many-row `fp32` tiles as llvm-mca's model of the SpacemiT X60 does.
_ISSUE_BEATS = 4 / 3
# Taller tiles pad a short prompt by more than they save on a long one.
_MOST_OFFERED_ROWS = 16


class Pass:
    """Some rows and columns of a tile, and the scalar registers that walk along K for them."""

    def __init__(
        self,
        routine: Routine,
        tile: TileShape,
        vlen: int,
        rows: range,
        columns: range,
        registers: Sequence[str],
    ) -> None:
        self.routine, self.tile, self.rows, self.columns = routine, tile, rows, columns
        self.emit, self.lanes = routine.emit, vlen // WORD_BITS
        self.lmul = _lmul(len(columns), self.lanes)
        # `stride` is a line of rhs in bytes. `left` and `count` are for a series's loops.
        self.lhs, self.rhs, self.stride, self.left, self.count, *others = registers
        self.temporaries, self.scalars = others[:_TEMPORARIES], others[_TEMPORARIES:][: len(rows)]

    def begin(self) -> None:
        packing, routine = self.tile.packing, self.routine
        cell = packing.rhs.cell_words * WORD_BYTES
        routine.point(self.lhs, LHS, self.rows.start * packing.lhs.cell_words * WORD_BYTES)
        routine.point(self.rhs, RHS, self.columns.start * cell)
        self.emit(f"li {self.stride}, {self.tile.panel * cell}")

    def configure(self, columns: int, lmul: int, bits: int = WORD_BITS) -> None:
        t0 = self.routine.t0
        self.emit(f"li {t0}, {columns}", f"vsetvli zero, {t0}, e{bits}, m{lmul}, ta, ma")

    def last_group(self, groups: int) -> str:
        """The register group that lies so many from the end."""
        return f"v{REGISTERS - groups * self.lmul}"

    def next_line(self) -> str:
        return f"add {self.rhs}, {self.rhs}, {self.stride}"

    def lhs_offset(self, row: int, k: int) -> int:
        """In bytes from `lhs`, for a row of this pass."""
        line, word = divmod(k, cell := self.tile.packing.lhs.cell_words)
        return ((line * self.tile.height + row) * cell + word) * WORD_BYTES

    def sums_offset(self, row: int, column: int = 0) -> int:
        size = 4 if self.tile.format.is_float else 8
        return (self.rows[row] * self.tile.columns + self.columns[column]) * size

    def sums_address(self, row: int, column: int = 0) -> str:
        return self.routine.address(SUMS, self.sums_offset(row, column))

    def label(self) -> str:
        """A name that no line before this one can have been given."""
        return f".L{self.tile.name}_{len(self.routine.lines)}"

    @contextmanager
    def repeat(self, counter: str, step: int = 1) -> Iterator[None]:
        """A loop that runs at least once, and until `counter` is used up."""
        self.emit(f"{(top := self.label())}:")
        yield
        self.emit(f"addi {counter}, {counter}, -{step}", f"bgtz {counter}, {top}")

    @contextmanager
    def unless(self, branch: str) -> Iterator[None]:
        """Skips its body by a branch that lacks only its target."""
        self.emit(f"{branch}, {(end := self.label())}_end")
        yield
        self.emit(f"{end}_end:")


class TileSeries(ABC):
    """The vector tiles of one packing, at any size and vector length."""

    packing: Packing
    # Of the operands.
    lmuls: Sequence[int] = (1, 2, 4, 8)
    # What it costs to load and unpack the right operand, in rows.
    overhead: float

    @abstractmethod
    def most_rows(self, lmul: int) -> int:
        """That the vector registers have room for."""

    @abstractmethod
    def write(self, p: Pass) -> None:
        """Adds the products of one pass to its sums."""

    def takes(self, tile: TileShape, vlen: int) -> bool:
        return True

    def tile(self, vlen: int) -> Tile:
        lanes = vlen // WORD_BITS
        sizes = [
            (rows, lmul * lanes)
            for lmul in self.lmuls
            for rows in range(1, min(2 * self.most_rows(lmul), _MOST_OFFERED_ROWS) + 1)
        ]
        costs = {size: self._cost(size, lanes) for size in sizes}
        source = partial(self._source, vlen)
        needs = frozenset({"riscv64"})
        return Tile(self.packing, source, "assembly", needs, vlen, costs=costs, skips_padding=True)

    def _passes(self, size: Size, lanes: int) -> Iterator[tuple[range, range]]:
        (rows, columns), widest = size, max(self.lmuls) * lanes
        for first in range(0, columns, widest):
            strip = range(first, min(first + widest, columns))
            most = min(self.most_rows(_lmul(len(strip), lanes)), _MOST_ROWS)
            yield from ((part, strip) for part in passes(rows, most))

    def _cost(self, size: Size, lanes: int) -> float:
        return sum(
            (len(rows) + self.overhead) * (_lmul(len(columns), lanes) + _ISSUE_BEATS)
            for rows, columns in self._passes(size, lanes)
        )

    def _source(self, vlen: int, tile: TileShape) -> str | None:
        if not self.takes(tile, vlen):
            return None
        routine = Routine()
        parts = list(self._passes((tile.rows, tile.columns), vlen // WORD_BITS))
        height = max(len(rows) for rows, _ in parts)
        registers = routine.take(5 + _TEMPORARIES)
        registers += (
            [f"ft{n}" for n in range(height)] if tile.format.is_float else routine.take(height)
        )
        for rows, columns in parts:
            each = Pass(routine, tile, vlen, rows, columns, registers)
            each.begin()
            self.write(each)
        return routine.finish(tile.name)


def _lmul(columns: int, lanes: int) -> int:
    return 1 << (math.ceil(columns / lanes) - 1).bit_length()
