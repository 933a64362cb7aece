"""Quantised tiles for Rocket, whose integer multiplier is slow and whose FPU is pipelined.

A group's sum has at most 32 significant bits, and with both of its scales at most 48. So it is
exact in a double, and only the total needs integers.
"""

import itertools
from typing import NamedTuple

from tvm_qwen.numerics.formats import GROUPED, INT8
from tvm_qwen.numerics.layout import Stream
from tvm_qwen.numerics.numbers import WHOLE
from tvm_qwen.numerics.packing import Packing
from tvm_qwen.schedules.tiles.offsets import in_offset_units
from tvm_qwen.schedules.tiles.routine import LHS, LINES, RHS, SUMS, WORD, Routine
from tvm_qwen.schedules.tiles.tile import Tile, TileShape

_FLOATS = 32
# The levels that are converted in one go.
_AT_ONCE = 12
# In instructions for each level: its load, any shifts and its conversion.
_ROW, _COLUMN = 2, 3


class _Side(NamedTuple):
    stream: Stream
    pointer: str
    # The tile's own vectors, and all that lie side by side.
    vectors: int
    lanes: int

    @property
    def line_bytes(self) -> int:
        return self.lanes * self.stream.cell_bits // 8

    def load(self, r: Routine, to: str, lane: int, k: int) -> None:
        layout = self.stream.layout
        line, place = divmod(k, layout.depth)
        offset = line * self.line_bytes + (lane * layout.depth + place) * layout.bits // 8
        instruction = {16: "lh", 32: "lw"}.get(layout.bits, "lbu" if layout.bias else "lb")
        r.load(to, self.pointer, offset, instruction)

    def extend(self, r: Routine, loaded: str, k: int) -> None:
        layout = self.stream.layout
        if layout.bias:
            r.emit(f"addi {loaded}, {loaded}, -{layout.bias}")
        if layout.bits == 4:
            r.emit(*[f"slli {loaded}, {loaded}, 60"] * (1 - k % 2))
            r.emit(f"srai {loaded}, {loaded}, {4 if k % 2 else 60}")


class _Writer:
    """The shorter side of the tile is held in registers, and the other passes by."""

    def __init__(self, tile: TileShape) -> None:
        self.r, self.tile, packing = Routine(), tile, tile.packing
        self.rows = _Side(packing.lhs, LHS, tile.rows, tile.height)
        self.columns = _Side(packing.rhs, RHS, tile.columns, tile.panel)
        self.held, self.passing = sorted((self.columns, self.rows), key=lambda side: side.vectors)
        self.count, self.scales, self.slot, *self.loaded = self.r.take(3 + _AT_ONCE)
        floats = iter(self.r.take_floats(_FLOATS))
        self.dots = [[next(floats) for _ in range(tile.columns)] for _ in range(tile.rows)]
        # Of each row's activations.
        self.totals = [next(floats) for _ in range(tile.rows * packing.field.has_offset)]
        self.spare = list(floats)[:_AT_ONCE]

    def write(self) -> str:
        r, rhs = self.r, self.columns.stream
        layout, depth = rhs.layout, max(rhs.layout.depth, self.rows.stream.layout.depth)
        r.emit("1:")
        if layout.scales_first:
            r.emit(f"mv {self.scales}, {RHS}", f"li {self.slot}, 0")
            r.advance(RHS, self.columns.line_bytes)
        r.emit("2:", f"li {self.count}, {rhs.step // depth}")
        r.clear([*itertools.chain(*self.dots, self.totals)])
        r.emit("3:")
        for k in range(depth):
            self._multiply(k)
        for side in self.rows, self.columns:
            r.advance(side.pointer, depth // side.stream.layout.depth * side.line_bytes)
        r.emit(f"addi {self.count}, {self.count}, -1", f"bnez {self.count}, 3b")
        self._add_scaled()
        r.emit(f"addi {LINES}, {LINES}, -{self.tile.packing.lhs_lines(1)}", f"beqz {LINES}, 4f")
        if layout.scales_first:
            r.emit(f"addi {self.slot}, {self.slot}, {layout.scale_bits}")
            r.emit(f"li {r.t0}, {layout.run * layout.scale_bits}", f"bne {self.slot}, {r.t0}, 2b")
        r.emit("j 1b", "4:")
        return r.finish(self.tile.name)

    def _multiply(self, k: int) -> None:
        """Conversions come together, since each would wait for the multiplies before it."""
        r, factors = self.r, self.spare[: self.held.vectors]
        room = self.spare[len(factors) :]
        for first in range(0, self.passing.vectors, len(room)):
            passing = list(zip(range(first, self.passing.vectors), room, strict=False))
            levels = [(self.held, *each) for each in enumerate(factors) if first == 0]
            levels += [(self.passing, *each) for each in passing]
            loads = list(zip(levels, self.loaded, strict=False))
            for (side, lane, _), word in loads:
                side.load(r, word, lane, k)
            for (side, *_), word in loads:
                side.extend(r, word, k)
            r.emit(*(f"fcvt.d.w {value}, {word}" for (*_, value), word in loads))
            for lane, value in passing:
                products = zip(self._dots(lane), factors, strict=True)
                r.emit(*(f"fmadd.d {dot}, {value}, {factor}, {dot}" for dot, factor in products))
            for side, lane, value in levels:
                if side is self.rows and self.totals:
                    r.emit(f"fadd.d {self.totals[lane]}, {self.totals[lane]}, {value}")

    def _dots(self, lane: int) -> list[str]:
        """Those of one passing vector."""
        return self.dots[lane] if self.passing is self.rows else [row[lane] for row in self.dots]

    def _add_scaled(self) -> None:
        r, scale, word = self.r, self.spare[0], self.loaded[0]
        for j in range(self.tile.columns):
            self._column_scale(word, j)
            r.emit(f"fcvt.d.l {scale}, {word}")
            r.emit(*(f"fmul.d {row[j]}, {row[j]}, {scale}" for row in self.dots))
            if self.totals:
                self._add_offset(j, word)
        for i, row in enumerate(self.dots) if self.rows.stream.scale_lines else ():
            r.load(word, LHS, i * WORD, "lw")
            r.emit(f"fcvt.d.w {scale}, {word}", *(f"fmul.d {dot}, {dot}, {scale}" for dot in row))
        for side in self.rows, self.columns:
            if side.stream.scale_lines and not side.stream.layout.scales_first:
                r.advance(side.pointer, side.line_bytes)
        dots = [*itertools.chain(*self.dots)]
        for n in range(-2, len(dots)):
            r.emit(*[f"ld {r.t0}, {n * WORD}({SUMS})"] * (n >= 0))
            r.emit(
                *(f"fcvt.l.d {self.loaded[(n + 2) % 3]}, {dot}, rtz" for dot in dots[n + 2 :][:1])
            )
            if n >= 0:
                r.emit(
                    f"add {r.t0}, {r.t0}, {self.loaded[n % 3]}", f"sd {r.t0}, {n * WORD}({SUMS})"
                )

    def _column_scale(self, to: str, j: int) -> None:
        r, field = self.r, self.tile.packing.field
        r.load(to, RHS if field == WHOLE else self.scales, j * 4, "lw")
        if field == WHOLE:
            return
        r.emit(f"srl {r.t1}, {to}, {self.slot}", f"slli {to}, {r.t1}, {64 - field.mantissa_bits}")
        r.emit(f"srai {to}, {to}, {64 - field.mantissa_bits}")
        if field.exponent_bits:
            r.emit(f"srli {r.t1}, {r.t1}, {field.mantissa_bits}")
            r.emit(
                f"andi {r.t1}, {r.t1}, {(1 << field.exponent_bits) - 1}", f"sll {to}, {to}, {r.t1}"
            )

    def _add_offset(self, j: int, scale: str) -> None:
        """After `_column_scale`, which leaves the exponent in t1."""
        r, field, word, offset = self.r, self.tile.packing.field, self.loaded[1], self.spare[1]
        r.load(word, self.scales, j * 4, "lw")
        r.emit(f"slli {word}, {word}, {64 - field.bits}")
        r.emit(f"srai {word}, {word}, {64 - field.bits + field.offset_place}")
        r.emit(f"mul {word}, {word}, {scale}" if field.zero_bits else f"sll {word}, {word}, {r.t1}")
        r.emit(*in_offset_units(field, word), f"fcvt.d.l {offset}, {word}")
        for row, total in zip(self.dots, self.totals, strict=True):
            r.emit(f"fmadd.d {row[j]}, {total}, {offset}, {row[j]}")


def _fits(packing: Packing, rows: int, columns: int) -> bool:
    return rows * (columns + packing.field.has_offset) + min(rows, columns) + 2 <= _FLOATS


def _source(tile: TileShape) -> str | None:
    return _Writer(tile).write() if _fits(tile.packing, tile.rows, tile.columns) else None


def _tile(packing: Packing) -> Tile:
    sizes = itertools.product(range(1, 15), (2, 4, 8, 12, 16))
    costs = {(m, n): m * n + _ROW * m + _COLUMN * n for m, n in sizes if _fits(packing, m, n)}
    tallest = max(m for m, n in costs if n == 4)
    return Tile(
        packing,
        _source,
        "assembly",
        frozenset({"riscv64", "rocket-rv64"}),
        costs=costs,
        default_size=lambda rows, columns: (1, 16) if rows == 1 else (min(rows, tallest), 4),
        skips_padding=True,
    )


TILES = [_tile(Packing.usual(each)) for each in (INT8, *GROUPED)]
