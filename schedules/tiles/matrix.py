"""Tiles for the two instructions that sum products of bytes: SpacemiT's vmadot, and Zvqdotq's.

Either takes one register of weights as it lies in a line. A byte of 4-bit weights holds two
columns, a vector apart, and one multiply by 16 gives both: the product's high half is the upper
nibble, and its low half is 16 times the lower one. Those sums are divided when their group ends.

The instructions are written as `.insn`, which every assembler takes.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

from tvm_qwen.numerics.formats import GROUPED, Format
from tvm_qwen.numerics.layout import WORD_BITS, Layout
from tvm_qwen.numerics.packing import Packing
from tvm_qwen.schedules.tiles.routine import IMMEDIATE_LIMIT, LHS, LINES, RHS, SUMS, WORD, Routine
from tvm_qwen.schedules.tiles.tile import Tile, TileShape
from tvm_qwen.schedules.tiles.vector_groups import widen_scales
from tvm_qwen.target.board import VLENS

# Of a pass, and of a tile whose activations are all within an immediate's reach.
_MOST_ROWS, _MOST_HEIGHT = 4, 64
# A tile's columns, in vectors of int32. One row takes them in one pass, and more take two.
_VECTORS = 4
_SCALE_BITS = 16
# The elements along K whose addresses are all made in one go.
_PIECE = 32
# What loading, unpacking and scaling the weights costs, in rows.
_OVERHEAD = 3
# v0 to v7 hold operands and then scales. The dot products lie above, and the sums at the top.
_DOTS, _END = 8, 32


class _Pass(ABC):
    """Some rows, and some vectors of columns, along the whole of K."""

    feature: str
    vlens: Sequence[int]
    # The products in each of the instruction's dot products.
    depth: int
    # The registers of weights in one load, and two that take their lower nibbles.
    width, lower = 2, (4, 5)
    # Where those loads go in turn.
    buffers: tuple[int, ...] = (0, 2)
    # The scalar registers of each row.
    scalars_a_row = 2

    def __init__(self, r: Routine, tile: TileShape, vlen: int, rows: range, vectors: range) -> None:
        self.r, self.tile, self.vlen, self.rows, self.vectors = r, tile, vlen, rows, vectors
        self.lanes, self.stream = vlen // WORD_BITS, tile.packing.rhs
        self.cell_bytes, self.has_nibbles = self.stream.cell_bits // 8, self.stream.layout.bits == 4
        self.line_bytes = tile.panel * self.cell_bytes
        self.lhs, self.rhs, self.left, self.scales, self.run = r.take(5)
        self.sixteen, self.sixteenth, self.ones = r.take(3)
        self.scalars = [r.take(self.scalars_a_row) for _ in rows]
        self.setting, self.piece_start = "", 0
        self.dots = self.place_dots()

    @classmethod
    def packing(cls, format: Format, vlen: int) -> Packing:
        weave, run = 8 // format.weights.bits, cls.depth * 8 // _SCALE_BITS
        rhs = Layout(cls.depth * weave, format.weights.bits, 0, _SCALE_BITS, run, True, weave)
        span = vlen // WORD_BITS * (weave > 1)
        return Packing(format, Layout(WORD, 8), rhs._replace(scales_by_group=True, span=span))

    @classmethod
    def for_rows(cls, count: int) -> type["_Pass"]:
        return cls

    @abstractmethod
    def place_dots(self) -> dict[tuple[int, int], int]:
        """The registers of the dot products: one for each row of each vector, or as many."""

    @abstractmethod
    def fetch(self, k: int) -> None:
        """The activations from `k` on, counted from the piece's start."""

    @abstractmethod
    def multiply(self, k: int, weights: int, vector: int, part: int) -> None:
        """By a register of weights, which holds one part of a vector of columns."""

    def configure(self, bits: int, count: int, tail: str = "ta") -> None:
        size = bits * count
        lmul = f"m{max(1, size // self.vlen)}"
        if (setting := f"{count}, e{bits}, {lmul}, {tail}, ma") == self.setting:
            return
        self.setting = setting
        if size >= self.vlen:
            self.r.emit(f"vsetvli {self.r.t1}, zero, e{bits}, {lmul}, {tail}, ma")
        else:
            self.r.emit(f"vsetivli zero, {setting}")

    def address(self, base: str, offset: int) -> str:
        """Made as the piece starts if it can be, since later it would wait for the vector unit."""
        if not (0 < offset < IMMEDIATE_LIMIT and self.r.free_integers):
            return self.r.address(base, offset)
        (register,) = self.r.take(1)
        self.r.lines.insert(self.piece_start, f"addi {register}, {base}, {offset}")
        return f"({register})"

    def lhs_offset(self, row: int, k: int) -> int:
        return (k // WORD * self.tile.height + row) * WORD + k % WORD

    def write(self) -> None:
        r, lines = self.r, self.tile.packing.lhs_lines(1)
        top = f".L{self.tile.name}_{len(r.lines)}"
        r.point(self.lhs, LHS, self.rows.start * WORD)
        r.point(self.rhs, RHS, (column := self.vectors.start * self.lanes) * self.cell_bytes)
        r.emit(f"mv {self.left}, {LINES}")
        r.emit(f"li {self.sixteen}, 16", f"li {self.sixteenth}, {1 << WORD_BITS - 4:#x}")
        r.emit(f"li {self.ones}, -1")
        self.move_sums("vl{}re64.v")
        r.emit(f"{top}_run:")
        r.point(self.scales, self.rhs, column * (_SCALE_BITS // 8 - self.cell_bytes))
        r.advance(self.rhs, self.line_bytes)
        r.emit(f"li {self.run}, {self.stream.layout.run}", f"{top}:")
        self.setting = ""  # the loop comes back here from another
        for first in range(0, self.stream.step, _PIECE):
            if first:
                self._advance(0)
            with r.borrowing():
                self._sum_piece(is_first=first == 0)
                if first + _PIECE == self.stream.step:
                    self.add_scaled()
        self._advance(self.tile.height * WORD)
        r.advance(self.scales, self.tile.panel * _SCALE_BITS // 8)
        r.emit(f"addi {self.left}, {self.left}, -{lines}", f"blez {self.left}, {top}_end")
        r.emit(f"addi {self.run}, {self.run}, -1", f"bgtz {self.run}, {top}")
        r.emit(f"j {top}_run", f"{top}_end:")
        self.move_sums("vs{}r.v")

    def _advance(self, scale_bytes: int) -> None:
        self.r.advance(self.lhs, self.lhs_offset(0, _PIECE) + scale_bytes)
        self.r.advance(self.rhs, _PIECE // self.stream.layout.depth * self.line_bytes)

    def home(self, row: int, column: int) -> str:
        column += self.vectors.start * self.lanes
        return self.r.address(SUMS, (self.rows[row] * self.tile.columns + column) * WORD)

    def move_sums(self, instruction: str) -> None:
        for n, (row, vector) in enumerate(self.dots, 1):
            home = self.home(row, vector * self.lanes)
            self.r.emit(f"{instruction.format(2)} v{_END - 2 * n}, {home}")

    def _sum_piece(self, *, is_first: bool) -> None:
        """Weights come a step ahead, if there are two buffers."""
        r, depth, parts = self.r, self.stream.layout.depth, self.stream.cell_words
        places = range(0, len(self.vectors) * parts, self.width)
        steps = list(itertools.product(range(_PIECE // depth), places))
        ahead = len(self.buffers) - 1

        def load(n: int) -> None:
            for line, place in steps[n : n + 1]:
                address = self.address(self.rhs, line * self.line_bytes + place * self.vlen // 8)
                r.emit(f"vl{self.width}re32.v v{self.buffers[n % len(self.buffers)]}, {address}")

        self.piece_start = len(r.lines)
        for n in range(ahead):
            load(n)
        for n, (line, place) in enumerate(steps):
            clears = is_first and n == 0
            # Only the long load can follow a multiply without a wait, or precede one.
            loads_last = n == 0 and (is_first or ahead > 0)
            if not loads_last:
                load(n + ahead)
            for k in range(0, depth, self.depth) if place == 0 else ():
                self.fetch(line * depth + k)
            if loads_last:
                self.configure(8, self.vlen // 8)
                load(n + ahead)
            if clears:  # a multiply takes half the time of a move
                r.emit(*(f"vmul.vx v{at}, v{at}, zero" for at in self.dots.values()))
            for j in range(0, self.width, 2):
                self._multiply_two(self.buffers[n % len(self.buffers)] + j, line * depth, place + j)

    def _multiply_two(self, held: int, k: int, place: int) -> None:
        """With nibbles, an even vector's place has a line's first k, and the next has the rest."""
        parts = self.stream.cell_words
        if self.has_nibbles:
            self.configure(8, self.vlen // 8)
            self.r.emit(*(f"vmul.vx v{self.lower[j]}, v{held + j}, {self.sixteen}" for j in (0, 1)))
            self.r.emit(*(f"vmulh.vx v{held + j}, v{held + j}, {self.sixteen}" for j in (0, 1)))
        for j in (0, 1):
            vector, part = divmod(place + j, parts)
            if not self.has_nibbles:
                self.multiply(k, held + j, vector, part)
                continue
            for side, weights in enumerate((self.lower[j], held + j)):
                self.multiply(k + vector % 2 * self.depth, weights, vector // 2 * 2 + side, part)

    def load_scales(self) -> None:
        """The columns', as int32 from v0 on."""
        self.r.emit(f"vl{len(self.vectors) // 2}re32.v v4, ({self.scales})")
        self.configure(_SCALE_BITS, len(self.vectors) * self.lanes)
        self.r.emit(*widen_scales(self.tile.packing.field, "v0", "v4", "v6"))

    def divide_lower(self) -> None:
        self.configure(WORD_BITS, self.lanes)
        lower = (at for (_, n), at in self.dots.items() if n % 2 == 0 and self.has_nibbles)
        self.r.emit(*(f"vmulh.vx v{at}, v{at}, {self.sixteenth}" for at in lower))

    def add_scaled(self) -> None:
        r, scales = self.r, [first for first, *_ in self.scalars]
        for row, scale in enumerate(scales):
            r.load(scale, self.lhs, self.lhs_offset(row, _PIECE), "lw")
        self.load_scales()
        self.divide_lower()
        cells = sorted(self.dots, key=lambda cell: -(cell[1] % 2))
        r.emit(*(f"vmul.vx v{self.dots[c]}, v{self.dots[c]}, {scales[c[0]]}" for c in cells))
        sums = {cell: _END - 2 * n for n, cell in enumerate(self.dots, 1)}
        r.emit(*(f"vwmacc.vv v{sums[c]}, v{self.dots[c]}, v{c[1]}" for c in cells))


class _Vqdot(_Pass):
    """A lane is a column, and adds its four bytes times the four of a scalar."""

    feature, vlens, depth = "zvqdotq", VLENS, 4

    def place_dots(self) -> dict[tuple[int, int], int]:
        cells = itertools.product(range(len(self.rows)), range(len(self.vectors)))
        return {cell: n for n, cell in enumerate(cells, _DOTS)}

    def fetch(self, k: int) -> None:
        for row, scalars in enumerate(self.scalars):
            self.r.load(scalars[k // self.depth % 2], self.lhs, self.lhs_offset(row, k), "lw")

    def multiply(self, k: int, weights: int, vector: int, part: int) -> None:
        self.configure(WORD_BITS, self.lanes)
        for row, scalars in enumerate(self.scalars):
            operands = f"x{self.dots[row, vector]}, {scalars[k // self.depth % 2]}, x{weights}"
            self.r.emit(f".insn r 0x57, 6, 0x59, {operands} # vqdot.vx")


class _Vmadot(_Pass):
    feature, vlens, depth = "xsmtvdot", (256,), 8
    width = 4

    @classmethod
    def for_rows(cls, count: int) -> type[_Pass]:
        return _VmadotOneRow if count == 1 else _VmadotRows

    def vmadot(self, dots: int, rows: int, columns: int) -> None:
        self.configure(8, self.vlen // 8)
        self.r.emit(f".insn r 0x2b, 3, 0x71, x{dots}, x{rows}, x{columns} # smt.vmadot")


class _VmadotRows(_Vmadot):
    """Four rows by four columns, into a pair of registers that each hold two rows.

    The dot products stay so, and the scales are spread to match. Widened, each row has a register.
    """

    buffers, scalars_a_row = (0,), 0

    def place_dots(self) -> dict[tuple[int, int], int]:
        """The second of each pair is left out where it would hold no rows."""
        held = (0, 1, 2, 3) if len(self.rows) > 2 else (0, 2)
        return {(n, vector): _DOTS + 4 * vector + n for n in held for vector in (0, 1)}

    def fetch(self, k: int) -> None:
        self._load_rows(6 + k // self.depth % 2, self.address(self.lhs, self.lhs_offset(0, k)))

    def _load_rows(self, to: int, address: str) -> None:
        if len(self.rows) == _MOST_ROWS:
            self.r.emit(f"vl1re32.v v{to}, {address}")
        else:
            self.configure(WORD_BITS, 2 * len(self.rows))
            self.r.emit(f"vle32.v v{to}, {address}")

    def multiply(self, k: int, weights: int, vector: int, part: int) -> None:
        self.vmadot(_DOTS + 4 * vector + 2 * part, 6 + k // self.depth % 2, weights)

    def move_sums(self, instruction: str) -> None:
        for row, quarter in itertools.product(range(len(self.rows)), range(4)):
            home = self.home(row, quarter * self.lanes // 2)
            self.r.emit(f"{instruction.format(1)} v{2 * _DOTS + 4 * quarter + row}, {home}")

    def add_scaled(self) -> None:
        r, half = self.r, self.lanes // 2
        row_scales = self.address(self.lhs, self.lhs_offset(0, _PIECE))
        self.load_scales()
        self._load_rows(7, row_scales)
        # A row's scale lies twice in its line. Times 2^32 + 1, it lies four times in v4 or v5.
        self.configure(WORD_BITS, self.lanes)
        r.emit("vwaddu.vv v4, v7, v7", "vmv.v.v v2, v0", "vmv.v.v v3, v1")
        r.emit(f"vwmaccu.vx v4, {self.ones}, v7")
        r.emit(*(f"vslideup.vi v{n}, v{n + 2}, {half}" for n in (0, 1)))
        self.configure(WORD_BITS, half, "tu")
        r.emit(*(f"vslidedown.vi v{n}, v{n}, {half}" for n in (2, 3)))
        self.divide_lower()
        dots = sorted(self.dots.values(), reverse=True)
        r.emit(*(f"vmul.vv v{at}, v{at}, v{4 + at % 2}" for at in dots))
        r.emit(*(f"vwmacc.vv v{2 * at}, v{at}, v{at // 4 % 2 + (at & 2)}" for at in dots))


class _VmadotOneRow(_Vmadot):
    """Of two neighbours, one meets the activations as row 0 and the other as row 1.

    So they share their pair of registers, whose first then holds a whole vector of columns. Rows 2
    and 3 are zeros, which leaves the second free to hold something else.
    """

    buffers, lower, scalars_a_row = (0, 4), (11, 15), _PIECE // _Vmadot.depth
    # Two registers that keep only row 0 and only row 1, and the first for a piece's activations.
    _MASKS, _ACTIVATIONS = (9, 13), 16

    def place_dots(self) -> dict[tuple[int, int], int]:
        return {(0, vector): _DOTS + 2 * vector for vector in self.vectors}

    def write(self) -> None:
        first, second = self._MASKS
        self.configure(64, self.lanes // 2)
        self.r.emit(f"vid.v v{first}", f"vxor.vi v{second}, v{first}, 1")
        for mask in self._MASKS:
            self.r.emit(f"vadd.vi v{mask}, v{mask}, -1", f"vsra.vi v{mask}, v{mask}, 2")
        super().write()

    def fetch(self, k: int) -> None:
        """All of a piece's at once, since they take another width than its multiplies."""
        if k:
            return
        scalars = dict(zip(range(0, _PIECE, self.depth), self.scalars[0], strict=True))
        for first, scalar in scalars.items():
            self.r.load(scalar, self.lhs, self.lhs_offset(0, first))
        self.configure(64, self.lanes // 2)
        for (first, scalar), part in itertools.product(scalars.items(), (0, 1)):
            self.r.emit(
                f"vand.vx v{self._activations(first, part)}, v{self._MASKS[part]}, {scalar}"
            )

    def _activations(self, k: int, part: int) -> int:
        return self._ACTIVATIONS + 2 * (k // self.depth) + part

    def multiply(self, k: int, weights: int, vector: int, part: int) -> None:
        self.vmadot(self.dots[0, vector], self._activations(k, part), weights)


def _source(unit: type[_Pass], vlen: int, tile: TileShape) -> str | None:
    if tile.height > _MOST_HEIGHT:
        return None
    routine = Routine()
    for first in range(0, tile.rows, _MOST_ROWS):
        rows = range(first, min(first + _MOST_ROWS, tile.rows))
        width = _VECTORS if len(rows) == 1 else _VECTORS // 2
        for vector in range(0, _VECTORS, width):
            with routine.borrowing():
                vectors = range(vector, vector + width)
                unit.for_rows(len(rows))(routine, tile, vlen, rows, vectors).write()
    return routine.finish(tile.name)


def _tile(unit: type[_Pass], format: Format, vlen: int) -> Tile:
    columns = _VECTORS * vlen // WORD_BITS
    costs = {(rows, columns): rows + _OVERHEAD for rows in range(1, _MOST_ROWS + 1)}
    source, needs = partial(_source, unit, vlen), frozenset({"riscv64", unit.feature})
    packing = unit.packing(format, vlen)
    return Tile(
        packing, source, "assembly", needs, vlen, width=columns, costs=costs, skips_padding=True
    )


_UNITS: tuple[type[_Pass], ...] = (_Vmadot, _Vqdot)
TILES = [
    _tile(unit, format, vlen)
    for format in GROUPED
    if format.activations.bits == 8 and format.weights.group >= _PIECE
    if not Packing.usual(format).field.has_offset
    for unit in _UNITS
    for vlen in unit.vlens
]
