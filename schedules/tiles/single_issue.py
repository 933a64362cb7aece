"""The `fp32` tile for Rocket, which pays a cycle for every instruction and waits out every miss.

So a pass keeps as many sums as the registers hold, and its loop is unrolled, with each load well
before its use. A tall tile's passes take turns on each block of K, while that is in the cache.
"""

import itertools
from typing import NamedTuple

from tvm_qwen.numerics.formats import FMA_BLOCK, FUSED
from tvm_qwen.numerics.packing import Packing
from tvm_qwen.schedules.tiles.routine import IMMEDIATE_LIMIT, LHS, LINES, RHS, SUMS, Routine
from tvm_qwen.schedules.tiles.tile import Size, Tile, TileShape, passes

_FLOATS, _FLOAT_BYTES = 32, 4
_UNROLL = 8
_MOST_PASSES = 4


class _Side(NamedTuple):
    pointer: str
    # The pass's own vectors, and all that lie side by side.
    vectors: range
    lanes: int

    def load(self, r: Routine, to: str, n: int, k: int) -> None:
        r.load(to, self.pointer, (k * self.lanes + self.vectors[n]) * _FLOAT_BYTES, "flw")


class _Pass:
    """Some rows, for one block. The shorter side is held in registers, and the other passes by."""

    def __init__(self, r: Routine, tile: TileShape, rows: range, block: str) -> None:
        self.r, self.block, self.first_sum = r, block, rows.start * tile.columns
        lhs, rhs, self.left = r.take(3)
        self.rows = _Side(lhs, rows, tile.height)
        self.columns = _Side(rhs, range(tile.columns), tile.panel)
        self.held, self.passing = sorted((self.columns, self.rows), key=lambda s: len(s.vectors))
        self.dots = [r.take_floats(tile.columns) for _ in rows]
        self.factors = r.take_floats(len(self.held.vectors))
        self.ring = r.take_floats(len(self.passing.vectors))

    def write(self) -> None:
        r, dots = self.r, [*itertools.chain(*self.dots)]
        r.emit(f"mv {self.rows.pointer}, {LHS}", f"mv {self.columns.pointer}, {RHS}")
        r.emit(f"mv {self.left}, {self.block}", *(f"fmv.w.x {dot}, zero" for dot in dots))
        in_reach = IMMEDIATE_LIMIT // (max(self.rows.lanes, self.columns.lanes) * _FLOAT_BYTES)
        for lines in sorted({1, min(_UNROLL, in_reach) or 1}, reverse=True):
            r.emit(f"li {r.t1}, {lines}", f"blt {self.left}, {r.t1}, 3f", "2:")
            for k in range(lines):
                self._multiply(k)
            for side in self.rows, self.columns:
                r.advance(side.pointer, lines * side.lanes * _FLOAT_BYTES)
            r.emit(f"addi {self.left}, {self.left}, -{lines}", f"bge {self.left}, {r.t1}, 2b", "3:")
        spare = self.factors + self.ring
        homes = [f"{(self.first_sum + n) * _FLOAT_BYTES}({SUMS})" for n in range(len(dots))]
        for first in range(0, len(dots), len(spare)):
            batch = list(zip(spare, dots[first:], homes[first:], strict=False))
            r.emit(*(f"flw {total}, {home}" for total, _, home in batch))
            r.emit(*(f"fadd.s {total}, {total}, {dot}" for total, dot, _ in batch))
            r.emit(*(f"fsw {total}, {home}" for total, _, home in batch))

    def _multiply(self, k: int) -> None:
        r, ring, count = self.r, self.ring, len(self.passing.vectors)
        self.passing.load(r, ring[0], 0, k)
        for n, factor in enumerate(self.factors):
            self.held.load(r, factor, n, k)
        for n in range(1, len(ring)):
            self.passing.load(r, ring[n], n, k)
        for n, value in zip(range(count), itertools.cycle(ring)):
            dots = self.dots[n] if self.passing is self.rows else [row[n] for row in self.dots]
            for dot, factor in zip(dots, self.factors, strict=True):
                r.emit(f"fmadd.s {dot}, {value}, {factor}, {dot}")
            if n + len(ring) < count:
                self.passing.load(r, value, n + len(ring), k)


def _most_rows(columns: int) -> int:
    """Of a pass, with two registers or more for the side that passes by."""
    return sum(m * columns + min(m, columns) + 2 <= _FLOATS for m in range(1, _FLOATS))


def _source(tile: TileShape) -> str | None:
    if tile.rows > _MOST_PASSES * (most := _most_rows(tile.columns)):
        return None
    r = Routine()
    (block,) = r.take(1)
    r.emit(
        "1:", f"li {block}, {FMA_BLOCK}", f"bge {LINES}, {block}, 2f", f"mv {block}, {LINES}", "2:"
    )
    for rows in passes(tile.rows, most):
        with r.borrowing():
            _Pass(r, tile, rows, block).write()
    for pointer, lanes in (LHS, tile.height), (RHS, tile.panel):
        r.advance(pointer, FMA_BLOCK * lanes * _FLOAT_BYTES)
    r.emit(f"sub {LINES}, {LINES}, {block}", f"blez {LINES}, 4f", "j 1b", "4:")
    return r.finish(tile.name)


def _default_size(rows: int, columns: int) -> Size:
    return (1, 16) if rows == 1 else (min(rows, 12), 4)


TILES = [
    Tile(
        Packing.usual(FUSED),
        _source,
        "assembly",
        frozenset({"riscv64", "rocket-rv64"}),
        default_size=_default_size,
        skips_padding=True,
    )
]
