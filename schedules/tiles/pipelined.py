"""The `fixed` tiles for RVV: the ordinary one, and the one for a `PagedShape`.

A line of the right operand holds one element of K, so it is multiplied just as it lies. It is
loaded while the line before it is multiplied, which leaves only the multiplies to wait for.
"""

from tvm_qwen.numerics.formats import FIXED
from tvm_qwen.numerics.packing import Packing
from tvm_qwen.schedules.tiles.paged import PAGED_LINES, STARTS, PagedShape
from tvm_qwen.schedules.tiles.routine import LINES, RHS, WORD
from tvm_qwen.schedules.tiles.tile import Tile
from tvm_qwen.schedules.tiles.vector import REGISTERS, WORD_BITS, Pass, TileSeries
from tvm_qwen.target.board import VLENS

# Lines in a round of the loop, and of the loop for what those rounds leave.
_ROUNDS = 16, 2


class _Fixed(TileSeries):
    """Row i sums in the i-th pair of register groups. Lines take turns in the last two groups."""

    packing = Packing.of_depth(FIXED, 1)
    lmuls = (1, 2, 4)
    overhead = 0.25
    # Of an element of the right operand.
    bits = WORD_BITS

    def most_rows(self, lmul: int) -> int:
        return (REGISTERS // lmul - 2 - (self.bits < WORD_BITS)) // 2

    def write(self, p: Pass) -> None:
        p.configure(len(p.columns), p.lmul)
        for row in range(len(p.rows)):
            p.emit(f"vle64.v v{2 * row * p.lmul}, {p.sums_address(row)}")
        self.add_products(p)
        for row in range(len(p.rows)):
            p.emit(f"vse64.v v{2 * row * p.lmul}, {p.sums_address(row)}")

    def add_products(self, p: Pass) -> None:
        p.emit(f"mv {p.count}, {LINES}")
        self.sweep(p)

    def sweep(self, p: Pass) -> None:
        """As many lines as `count` says."""
        for lines in _ROUNDS:
            p.emit(f"addi {p.count}, {p.count}, -{lines - 1}")
            with p.unless(f"blez {p.count}"):
                self._rounds(p, lines)
            p.emit(f"addi {p.count}, {p.count}, {lines - 1}")
        with p.unless(f"blez {p.count}"):
            self._begin(p)
            self._advance(p, 1)
            self._multiply(p, 0, None)

    def _rounds(self, p: Pass, lines: int) -> None:
        """The loop turns before a round's last multiplies, so nothing is read beyond the end."""
        self._begin(p)
        top = p.label()
        p.emit(f"j {top}_entry", f"{top}:")
        self._load(p, 0)
        self._multiply(p, lines - 1, 0)
        p.emit(f"{top}_entry:")
        for k in range(1, lines):
            # On an in-order core, an addition after the load would wait for it.
            p.emit(p.next_line())
            self._load(p, k)
            self._multiply(p, k - 1, k)
        self._advance(p, lines)
        p.emit(f"addi {p.count}, {p.count}, -{lines}", f"bgtz {p.count}, {top}")
        self._multiply(p, lines - 1, None)

    def _begin(self, p: Pass) -> None:
        self._load(p, 0)
        for row in range(len(p.rows)):
            self._fetch(p, row, 0)

    def _advance(self, p: Pass, lines: int) -> None:
        p.emit(p.next_line())
        p.routine.advance(p.lhs, p.lhs_offset(0, lines))

    def _load(self, p: Pass, k: int) -> None:
        p.emit(f"vle{self.bits}.v {p.last_group(1 + k % 2)}, ({p.rhs})")

    def _fetch(self, p: Pass, row: int, k: int) -> None:
        p.routine.load(p.scalars[row], p.lhs, p.lhs_offset(row, k), "lw")

    def _multiply(self, p: Pass, k: int, following: int | None) -> None:
        line = p.last_group(1 + k % 2)
        if self.bits < WORD_BITS:
            p.emit(f"vsext.vf2 {p.last_group(3)}, {line}")
            line = p.last_group(3)
        for row, scalar in enumerate(p.scalars):
            p.emit(f"vwmacc.vx v{2 * row * p.lmul}, {scalar}, {line}")
            if following is not None:
                self._fetch(p, row, following)


class _Paged(_Fixed):
    """Its sums stay in registers from one block of the cache to the next."""

    def __init__(self, bits: int) -> None:
        self.bits = bits

    def add_products(self, p: Pass) -> None:
        assert isinstance(p.tile, PagedShape)
        starts, first, *_ = (each for each in p.temporaries if each != PAGED_LINES)
        size, lines = self.bits // 8, p.tile.lines
        p.routine.point(first, RHS, p.columns.start * size)
        p.emit(f"li {p.stride}, {p.tile.panel * size}")
        p.emit(f"mv {starts}, {STARTS}", f"mv {p.left}, {PAGED_LINES}")
        with p.repeat(p.left, lines):
            p.emit(f"ld {p.rhs}, 0({starts})", f"addi {starts}, {starts}, {WORD}")
            p.emit(f"li {p.count}, {lines}")
            with p.unless(f"bge {p.left}, {p.count}"):
                p.emit(f"mv {p.count}, {p.left}")
            p.emit(f"slli {p.rhs}, {p.rhs}, {self.bits // 16}", f"add {p.rhs}, {p.rhs}, {first}")
            self.sweep(p)


def vector_paged_tile(vlen: int, rhs_bits: int) -> Tile:
    return _Paged(rhs_bits).tile(vlen)


TILES = [_Fixed().tile(vlen) for vlen in VLENS]
