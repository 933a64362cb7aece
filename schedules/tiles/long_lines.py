"""RVV tiles of quantised weights for cores that take a cycle to start each vector instruction.

There a multiply of one register takes three cycles and one of two takes five, and a scalar load
hides only behind the longer. Such lines leave registers for few rows. So a group of weights is
widened once, into a buffer on the stack, and the rows sweep that two at a time.
"""

import itertools

from tvm_qwen.numerics.formats import GROUPED, INT8, Format
from tvm_qwen.numerics.layout import Layout
from tvm_qwen.numerics.packing import Packing
from tvm_qwen.schedules.tiles.narrow import SLOW_STARTERS, fits_bytes
from tvm_qwen.schedules.tiles.routine import IMMEDIATE_LIMIT, LHS, LINES, RHS, SUMS, WORD, Routine
from tvm_qwen.schedules.tiles.tile import Tile, TileShape
from tvm_qwen.schedules.tiles.vector_groups import widen_scales
from tvm_qwen.target.board import VLENS

_MOST_ROWS = 16
# What widening a group and its scales costs, in rows.
_OVERHEAD = 1.0
# Two 32-bit sums, so that no multiply waits for the one before it. A lone row has both.
_DOTS, _SCALES = ("v0", "v4"), "v8"
# Eight registers each. They take turns to hold lines, and then 64-bit sums.
_BANKS = 16, 24
# How many multiplies before its own an activation is loaded.
_AHEAD = 2
_LOADS = {8: "lb", 16: "lh", 32: "lw"}


def _lane_bits(packing: Packing) -> int:
    return max(16, packing.lhs_layout.bits)


def _buffer_bytes(tile: TileShape) -> int:
    return tile.packing.step * tile.columns * _lane_bits(tile.packing) // 8


class _Writer:
    def __init__(self, tile: TileShape) -> None:
        self.r, self.tile, self.packing = Routine(), tile, tile.packing
        self.cursor, self.row, self.lhs, self.home, self.last, self.bias = self.r.take(6)
        self.scalars = self.r.take(2 * _AHEAD)
        self.bits = _lane_bits(self.packing)
        self.bank_bytes, self.bank_lines = 8 * tile.columns, 64 // self.bits
        self.banks = self.packing.step // self.bank_lines
        # The line of the group at which `lhs` points.
        self.line = 0

    def write(self) -> str:
        r, tile, lines = self.r, self.tile, self.packing.lhs_lines(1)
        r.advance("sp", -_buffer_bytes(tile))
        r.emit(f"li {self.bias}, {self.packing.rhs_layout.bias}", f".L{tile.name}:")
        self._widen_weights()
        self._load_scales()
        r.emit(f"mv {self.row}, {LHS}", f"mv {self.home}, {SUMS}")
        if tile.rows > 1:
            r.point(self.last, LHS, tile.rows // 2 * 2 * WORD)
            r.emit(f".L{tile.name}_rows:")
            self._add_rows(2)
            r.emit(f"bne {self.row}, {self.last}, .L{tile.name}_rows")
        if tile.rows % 2:
            self._add_rows(1)
        r.advance(LHS, lines * tile.height * WORD)
        r.emit(f"addi {LINES}, {LINES}, -{lines}", f"bgtz {LINES}, .L{tile.name}")
        r.advance("sp", _buffer_bytes(tile))
        return r.finish(tile.name)

    def _configure(self, bits: int, lines: int = 1) -> None:
        self.r.emit(f"vsetvli {self.r.t0}, zero, e{bits}, m{lines * bits // 8}, ta, ma")

    def _widen_weights(self) -> None:
        """A bank at a time. Each is stored while the next is widened."""
        r, layout, count = self.r, self.packing.rhs_layout, self.bank_lines
        r.emit(f"mv {self.cursor}, sp")
        self._configure(8 if self.bits == 16 else 32, count)
        for n in range(self.banks + 1):
            source, bank = "v0", f"v{_BANKS[n % 2]}"
            if n < self.banks:
                if n % layout.depth == 0:
                    r.emit(f"vl{count}re8.v v0, ({RHS})")
                    r.advance(RHS, count * self.tile.columns)
                if layout.depth > 1:
                    source = "v4"
                    r.emit("vsrl.vi v4, v0, 4" if n % 2 else "vand.vi v4, v0, 15")
                r.emit(
                    f"vwsubu.vx {bank}, {source}, {self.bias}"
                    if self.bits == 16
                    else f"vsext.vf4 {bank}, {source}"
                )
            if n:
                r.emit(f"vs8r.v v{_BANKS[1 - n % 2]}, ({self.cursor})")
                r.advance(self.cursor, self.bank_bytes)

    def _depths(self) -> list[int]:
        """The k of each line of the buffer. A bank has one field of its bytes."""
        fields, count = self.packing.rhs_layout.depth, self.bank_lines
        firsts = range(0, self.packing.step, fields * count)
        return [k + j + n * fields for k in firsts for j in range(fields) for n in range(count)]

    def _load_scales(self) -> None:
        r, bits = self.r, self.packing.rhs_layout.scale_bits
        if bits == 32:
            r.emit(f"vl4re32.v {_SCALES}, ({RHS})")
        else:
            self._configure(16)
            r.emit(f"vl2re16.v v0, ({RHS})", *widen_scales(self.packing.field, _SCALES, "v0", "v2"))
        r.advance(RHS, self.tile.columns * bits // 8)

    def _read(self, register: str, row: int, byte: int, bits: int) -> None:
        """From so far into a row's group."""
        (line, byte), stride = divmod(byte, WORD), self.tile.height * WORD
        if (line + 1 - self.line) * stride > IMMEDIATE_LIMIT:
            self.r.advance(self.lhs, (line - self.line) * stride)
            self.line = line
        offset = (line - self.line) * stride + row * WORD + byte
        self.r.load(register, self.lhs, offset, _LOADS[bits])

    def _sweep(self, rows: int) -> list[str]:
        """Sums a group, and loads the first row's 64-bit sums. Returns any scales of the rows."""
        r, lhs, bits = self.r, self.packing.lhs, self.packing.lhs_layout.bits
        places = [(row, k * bits // 8, bits) for k in self._depths() for row in range(rows)]
        multiplies, widening = len(places), "w" * (self.bits == 16)
        if self.tile.format is not INT8:  # whose rows have one scale for all groups
            places += [(row, lhs.group_lines * WORD, 32) for row in range(rows)]
        scalars = [self.scalars[n % len(self.scalars)] for n in range(len(places))]
        self.line = 0
        r.emit(f"vl8re8.v v{_BANKS[0]}, (sp)", f"mv {self.lhs}, {self.row}")
        r.emit(f"mv {self.cursor}, sp")
        for n in range(_AHEAD):
            self._read(scalars[n], *places[n])
        self._configure(self.bits)
        for n in range(multiplies):
            bank, step = divmod(n, self.bank_lines * rows)
            dot, line = _DOTS[n % 2], f"v{_BANKS[bank % 2] + step // rows * self.bits // 8}"
            if n < len(_DOTS):
                r.emit(f"v{widening}mul.vx {dot}, {line}, {scalars[n]}")
            else:
                r.emit(f"v{widening}macc.vx {dot}, {scalars[n]}, {line}")
            if step == 0:
                r.advance(self.cursor, self.bank_bytes)
            elif step == 1:
                following = self.cursor if bank + 1 < self.banks else self.home
                r.emit(f"vl8re64.v v{_BANKS[1 - bank % 2]}, ({following})")
            if n + _AHEAD < len(places):
                self._read(scalars[n + _AHEAD], *places[n + _AHEAD])
        return scalars[multiplies:]

    def _add_rows(self, rows: int) -> None:
        r, row_scales, homes = self.r, self._sweep(rows), (self.home, self.cursor)
        r.advance(self.row, rows * WORD)
        r.emit(f"addi {self.cursor}, {self.home}, {self.bank_bytes}")
        self._configure(32)
        if rows == 1:
            r.emit(f"vadd.vv {_DOTS[0]}, {_DOTS[0]}, {_DOTS[1]}")
        else:
            r.emit(f"vl8re64.v v{_BANKS[1]}, ({self.cursor})")
        for row, dot in enumerate(_DOTS[:rows]):
            if row_scales:
                r.emit(f"vmul.vx {dot}, {dot}, {row_scales[row]}")
            r.emit(f"vwmacc.vv v{_BANKS[row]}, {dot}, {_SCALES}")
            r.emit(f"vs8r.v v{_BANKS[row]}, ({homes[row]})")
        r.advance(self.home, rows * self.bank_bytes)


def _tile(format: Format, vlen: int, core: str) -> Tile:
    bits, columns = format.weights.bits, vlen // 8
    rhs = Layout(1, 8) if format is INT8 else Layout(8 // bits, bits, 1 << bits - 1, 16)
    return Tile(
        Packing(format, Packing.usual(format).lhs_layout, rhs),
        lambda tile: _Writer(tile).write(),
        "assembly",
        frozenset({"riscv64", core}),
        vlen,
        width=columns,
        costs={(rows, columns): rows + _OVERHEAD for rows in range(1, _MOST_ROWS + 1)},
        skips_padding=True,
        stack_bytes=_buffer_bytes,
    )


# Where a group's sum fits 16 bits, the tile in narrow lanes needs half as many multiplies.
_FORMATS = [INT8, *itertools.filterfalse(fits_bytes, GROUPED)]
_FORMATS = [each for each in _FORMATS if not Packing.usual(each).field.has_offset]
TILES = list(itertools.starmap(_tile, itertools.product(_FORMATS, VLENS, SLOW_STARTERS)))
