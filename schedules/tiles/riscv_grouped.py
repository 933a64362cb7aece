"""Tiles for the grouped formats in RV64 assembly. riscv.py says what QEMU makes cheap.

One multiply sums several products. A mask leaves some of a column's weights in lanes of a register,
and the multiplier holds their activations in the opposite order:

    (w0 + w1·B + w2·B²)(a2 + a1·B + a0·B²) = ... + (w0·a0 + w1·a1 + w2·a2)·B² + ...

What lies above that top lane is dropped. The lanes below it sum fewer products, so if a group's
sum fits a lane, they stay under half of the top one's unit, and rounding takes them off.
Weights are masked with a bias, which the sum starts without. Where the lanes leave bits to spare, a
second mask takes the next weights where they lie, and its multiplier is that much smaller.

The sums stay in memory, so that the columns can be a loop. Unrolled, a tile of two rows is so long
that QEMU takes eight times as long over it.
"""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from tvm_qwen.numerics.formats import GROUPED
from tvm_qwen.numerics.packing import Packing
from tvm_qwen.schedules.tiles.offsets import in_offset_units
from tvm_qwen.schedules.tiles.riscv import END, assembly_tiles
from tvm_qwen.schedules.tiles.routine import (
    LHS,
    RHS,
    SUMS,
    WORD,
    OutOfRegistersError,
    Routine,
)
from tvm_qwen.schedules.tiles.tile import Size, TileShape

_BITS = 64
# An offset reaches no further.
_MOST_SUMS = 256
# The activations that a row can hold in registers. A longer group is taken a piece at a time.
_PIECE = 32


class _Lanes(NamedTuple):
    number: int
    width: int

    @property
    def top(self) -> int:
        return _BITS - self.width

    @property
    def ones(self) -> int:
        return sum(1 << n * self.width for n in range(self.number))


class _Pick(NamedTuple):
    """The weights of 64 bits that one multiply takes."""

    weights: range
    # How far the word has been shifted down by then, and where the first of them lies in it.
    down: int
    offset: int


def _picks(lanes: _Lanes, bits: int) -> list[_Pick]:
    """In order. Any weight that the lanes leave over goes alone."""
    apart, count = lanes.width // bits, _BITS // bits
    covered = apart * lanes.number
    masks = 1 + count - covered
    picks = [
        _Pick(range(first, covered, apart), first // masks * masks * bits, first % masks * bits)
        for first in range(apart)
    ]
    return picks + [_Pick(range(k, k + 1), k * bits, 0) for k in range(covered, count)]


def _lanes(packing: Packing) -> _Lanes:
    """The most in which a piece's sum fits, signed. Each begins where a weight does."""
    bits = packing.rhs_layout.bits
    largest = min(packing.step, _PIECE) * packing.format.activations.levels[-1] << bits - 1
    for count in (4, 3, 2):
        lanes = _Lanes(count, _BITS // count // bits * bits)
        if largest < 1 << lanes.width - 1:
            return lanes
    raise ValueError(f"a group of {packing.format} does not fit a register")


class _Row(NamedTuple):
    """What a row holds in registers for the length of a piece."""

    # For each 64 bits of a column, one for each multiply.
    multipliers: list[list[str]]
    # What a column's sum starts from: the rounding of the top lane, less the weights' bias.
    start: str
    scale: str
    # Of its activations, if there are offsets, and in their units.
    total: list[str]


class _Writer:
    def __init__(self, r: Routine, tile: TileShape) -> None:
        if tile.rows * tile.columns > _MOST_SUMS:
            raise OutOfRegistersError
        self.r, self.tile, self.lanes = r, tile, _lanes(tile.packing)
        self.lhs, self.rhs, self.field = tile.packing.lhs, tile.packing.rhs, tile.packing.field
        # Two rows of multipliers for bytes would leave no register for their totals.
        is_crowded = tile.rows > 1 and self.rhs.layout.bits == 8 and self.field.has_offset
        self.pieces = -(-tile.packing.step // (_PIECE >> is_crowded))
        self.piece_lines = self.rhs.group_lines // self.pieces
        self.piece_bytes = self.lhs.group_lines // self.pieces * tile.height * WORD
        self.picks = _picks(self.lanes, self.rhs.layout.bits)
        self.masks = {offset: r.take(1)[0] for offset in sorted({p.offset for p in self.picks})}
        self.flip, self.scales, self.slot, self.fields, self.lane = r.take(5)
        # The end of the sums. Two rows of bytes leave no register for it within the psABI.
        self.last = r.take(1)[0] if r.takes_gp_and_tp or tile.rows == 1 else None
        self.words = r.take(max(self.piece_lines, 4))
        self.dots = [r.take(tile.rows) for _ in range(2)]
        self.line, self.group_bytes = tile.panel * 4, self.lhs.run_lines * tile.height * WORD
        # A single row takes a whole run at a time if it can, and so fetches its sums less often.
        self.totals = [self.slot, self.scales] if tile.rows == 1 else []
        self.run = [[self._take_row() for _ in range(tile.rows)]]
        with suppress(OutOfRegistersError):
            more = self.rhs.layout.run - 1 if self.totals and self.pieces == 1 else 0
            self.run += [[self._take_row()] for _ in range(more)]

    def _take_row(self) -> _Row:
        take = partial(self.r.take, or_float=True)
        multipliers = [take(len(self.picks)) for _ in range(self.piece_lines // 2)]
        start, scale, *total = take(3 if self.field.has_offset else 2)
        return _Row(multipliers, start, scale, total)

    def write(self) -> None:
        r = self.r
        level = (1 << self.rhs.layout.bits) - 1
        r.point(self.last or r.t1, SUMS, self.tile.columns * WORD)
        if not self.last:
            r.emit("addi sp, sp, -16", f"sd {r.t1}, 0(sp)")
        for offset, mask in self.masks.items():
            r.emit(f"li {mask}, {self.lanes.ones * level << offset:#x}")
        r.emit(f"li {self.flip}, {(2**_BITS - 1) // level << self.rhs.layout.bits - 1:#x}")
        r.emit("1:")
        if len(self.run) > 1:
            r.point(r.t1, LHS, len(self.run) * self.group_bytes)
            r.emit(f"bgtu {r.t1}, {END}, 5f")
            self._pass(self.run)
            r.emit(f"bne {LHS}, {END}, 1b", "j 3f", "5:")
        r.move(self.scales, RHS)
        r.advance(RHS, self.line)
        r.emit(f"li {self.slot}, 0", "2:")
        for later in reversed(range(self.pieces)):
            self._pass(self.run[:1], later)
        r.emit(
            f"beq {LHS}, {END}, 3f", f"addi {self.slot}, {self.slot}, {self.rhs.layout.scale_bits}"
        )
        r.emit(
            f"li {r.t0}, {self.rhs.layout.run * self.rhs.layout.scale_bits}",
            f"bne {self.slot}, {r.t0}, 2b",
        )
        r.emit("j 1b", "3:")
        if not self.last:
            r.advance("sp", 16)

    def _pass(self, groups: Sequence[list[_Row]], later: int = 0) -> None:
        """Goes over the columns once: for a whole run, or for a piece that has `later` after it."""
        r, columns, is_run = self.r, self.tile.columns, len(groups) > 1
        for rows in groups:
            for i, row in enumerate(rows):
                self._read_row(i, row, (later + 1) * self.piece_bytes)
            r.advance(LHS, self.piece_bytes + (0 if later else self.tile.height * WORD))
        # A whole run begins with its scales, and needs no second pointer.
        totals, scales, first_line = (self.totals, RHS, 1) if is_run else ([], self.scales, 0)
        parts = range(self.piece_lines // 2)
        for part in parts if is_run else ():
            self._load(part, first_line)
        r.emit("4:", f"ld {self.fields}, 0({scales})")
        r.emit(*(f"ld {total}, {n * WORD}({SUMS})" for n, total in enumerate(totals)))
        if not is_run:
            r.emit(f"srl {self.fields}, {self.fields}, {self.slot}")
            for part in parts:
                self._load(part, first_line)
        for n, rows in enumerate(groups):
            for dots, (i, row) in itertools.product(self.dots, enumerate(rows)):
                r.move(dots[i], row.start)
            for part in parts:
                self._multiply(rows, part)
                # Loads go a group ahead, or the host would wait for them. After the last group
                # comes the first of the next two columns, which at worst lies in the next line.
                if is_run:
                    pair, group = divmod(n + 1, len(groups))
                    self._load(part, first_line + group * self.piece_lines, pair)
            for column in range(2):
                self._scale(rows, column, column * 32 + n * self.rhs.layout.scale_bits)
                for i, dot in enumerate(self.dots[column]):
                    if is_run:
                        r.add_to(totals[column], dot)
                        continue
                    home = f"{(i * columns + column) * WORD}({SUMS})"
                    r.emit(f"ld {r.t0}, {home}", f"add {r.t0}, {r.t0}, {dot}", f"sd {r.t0}, {home}")
        r.emit(*(f"sd {total}, {n * WORD}({SUMS})" for n, total in enumerate(totals)))
        for pointer, step in {RHS: WORD, scales: WORD, SUMS: 2 * WORD}.items():
            r.advance(pointer, step)
        if not self.last:
            r.load(r.t1, "sp", 0)
        r.emit(f"bne {SUMS}, {self.last or r.t1}, 4b")
        r.advance(RHS, (first_line + len(groups) * self.piece_lines) * self.line - columns * 4)
        if not is_run:
            r.advance(scales, -columns * 4)
        r.advance(SUMS, -columns * WORD)

    def _read_row(self, i: int, row: _Row, scales_at: int) -> None:
        r, lanes = self.r, self.lanes
        per_line = _BITS // self.lhs.layout.bits
        lines = self.lhs.layout.bits // self.rhs.layout.bits
        # Sums of the multipliers, each moved up to where its first weight lies: of those that
        # meet a weight in every lane, and in only one.
        full, alone = self.fields, self.dots[0][0]
        r.clear([full, alone])
        for part, multipliers in enumerate(row.multipliers):
            for n in range(lines):
                r.load(self.words[n], LHS, ((part * lines + n) * self.tile.height + i) * WORD)
            for pick, multiplier in zip(self.picks, multipliers, strict=True):
                for lane, k in enumerate(pick.weights):
                    to, offset = r.t0 if lane else self.lane, k % per_line * self.lhs.layout.bits
                    self._signed(to, self.words[k // per_line], offset, self.lhs.layout.bits)
                    if up := lanes.top - pick.offset - lane * lanes.width:
                        r.emit(f"slli {to}, {to}, {up}")
                    if lane:
                        r.add_to(self.lane, to)
                r.move(multiplier, self.lane)
                if pick.offset:
                    r.emit(f"slli {self.lane}, {self.lane}, {pick.offset}")
                r.add_to(full if len(pick.weights) > 1 else alone, self.lane)
        r.emit(f"li {r.t0}, {lanes.ones:#x}", f"mul {full}, {full}, {r.t0}")
        r.emit(f"add {full}, {full}, {alone}", f"li {alone}, {1 << lanes.top - 1:#x}")
        for total in row.total:
            r.emit(f"add {r.t0}, {full}, {alone}")
            self._signed(r.t0, r.t0, lanes.top, lanes.width)
            r.emit(*in_offset_units(self.field, r.t0))
            r.move(total, r.t0)
        r.emit(f"slli {full}, {full}, {self.rhs.layout.bits - 1}", f"sub {full}, {alone}, {full}")
        r.move(row.start, full)
        r.load(full, LHS, scales_at + i * WORD)
        r.emit(f"sext.w {full}, {full}")
        r.move(row.scale, full)

    def _load(self, part: int, first_line: int, pair: int = 0) -> None:
        for n in (2 * part, 2 * part + 1):
            self.r.load(self.words[n], RHS, (first_line + n) * self.line + pair * WORD)

    def _multiply(self, rows: Sequence[_Row], part: int) -> None:
        """Both columns use a multiplier at once, so that QEMU can then give up its register."""
        r, (a, b) = self.r, self.words[2 * part : 2 * part + 2]
        # A load has a word of two columns. Two of them trade halves, to have one column each.
        r.emit(f"li {r.t1}, -1", f"srli {r.t1}, {r.t1}, 32")
        r.emit(f"srli {r.t0}, {a}, 32", f"and {a}, {a}, {r.t1}", f"slli {self.lane}, {b}, 32")
        r.emit(f"or {a}, {a}, {self.lane}", f"not {r.t1}, {r.t1}", f"and {b}, {b}, {r.t1}")
        r.emit(f"or {b}, {b}, {r.t0}")
        for n in range(len(self.picks)):
            for word, dots in zip((a, b), self.dots, strict=True):
                self._mask(word, n)
                for dot, row in zip(dots, rows, strict=True):
                    r.emit(f"mul {r.t0}, {self.lane}, {r.read(row.multipliers[part][n])}")
                    r.add_to(dot, r.t0)

    def _mask(self, word: str, n: int) -> None:
        """Leaves the biased weights of a word's n-th multiply in `lane`. They come in order."""
        r, pick = self.r, self.picks[n]
        if n == 0:
            r.emit(f"xor {word}, {word}, {self.flip}")
        elif down := pick.down - self.picks[n - 1].down:
            is_last = pick.down == _BITS - self.rhs.layout.bits
            r.emit(f"srli {self.lane if is_last else word}, {word}, {down}")
            if is_last:
                return
        r.emit(f"and {self.lane}, {word}, {self.masks[pick.offset]}")

    def _scale(self, rows: Sequence[_Row], column: int, first: int) -> None:
        """Finishes a column's dot products, whose scale begins at the bit `first`."""
        r, field, dots = self.r, self.field, self.dots[column]
        scale = self.lane
        for dot in dots:
            self._signed(dot, dot, self.lanes.top, self.lanes.width)
        if field.zero_bits:
            self._add_totals(rows, dots, first)
        self._signed(scale, self.fields, first, field.mantissa_bits)
        if field.offset_bits:  # it joins between the scale's mantissa and the exponent of both
            r.emit(*(f"mul {dot}, {dot}, {scale}" for dot in dots))
            self._add_totals(rows, dots, first)
            self._exponent(scale, first)
        elif field.exponent_bits:
            self._exponent(r.t0, first)
            r.emit(f"sll {scale}, {scale}, {r.t0}")
        for dot, row in zip(dots, rows, strict=True):
            r.emit(f"mul {dot}, {dot}, {r.read(row.scale)}")
            r.emit(f"{'sll' if field.offset_bits else 'mul'} {dot}, {dot}, {scale}")

    def _add_totals(self, rows: Sequence[_Row], dots: Sequence[str], first: int) -> None:
        """Each row's, times the column's zero point or offset."""
        r, place = self.r, self.field.offset_place
        self._signed(self.lane, self.fields, first + place, self.field.bits - place)
        for dot, row in zip(dots, rows, strict=True):
            r.emit(f"mul {r.t0}, {self.lane}, {r.read(*row.total)}", f"add {dot}, {dot}, {r.t0}")

    def _exponent(self, to: str, first: int) -> None:
        self.r.emit(f"srli {to}, {self.fields}, {first + self.field.mantissa_bits}")
        self.r.emit(f"andi {to}, {to}, {(1 << self.field.exponent_bits) - 1}")

    def _signed(self, to: str, word: str, offset: int, bits: int) -> None:
        if up := _BITS - bits - offset:
            self.r.emit(f"slli {to}, {word}, {up}")
        self.r.emit(f"srai {to}, {to if up else word}, {_BITS - bits}")


def _body(r: Routine, tile: TileShape) -> None:
    _Writer(r, tile).write()


def _default_size(rows: int, columns: int) -> Size:
    return min(rows, 2), 32 if columns >= 32 else 16


TILES = [tile for format in GROUPED for tile in assembly_tiles(format, _body, _default_size)]
