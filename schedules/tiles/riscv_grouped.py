"""Tiles for the grouped formats in RV64 assembly. riscv.py says what QEMU makes cheap.

One multiply sums several products. A mask leaves some of a column's weights in lanes of a register,
and the multiplier holds their activations in the opposite order:

    (w0 + w1·B + w2·B²)(a2 + a1·B + a0·B²) = ... + (w0·a0 + w1·a1 + w2·a2)·B² + ...

What lies above that top lane is dropped. The lanes below it sum fewer products, so if a group's
sum fits a lane, they stay under half of the top one's unit, and rounding takes them off.
Weights are masked with a bias, which the sum starts without.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from tvm_qwen.schedules.formats.grouped import FORMATS, Grouped
from tvm_qwen.schedules.tiles.riscv import END, assembly_tile
from tvm_qwen.schedules.tiles.routine import (
    LHS,
    RHS,
    SUMS,
    WORD,
    OutOfRegistersError,
    Routine,
    load_word,
    store_word,
)
from tvm_qwen.schedules.tiles.tile import TileShape

_BITS = 64
# An offset reaches no further.
_MOST_SUMS = 256


class _Lanes(NamedTuple):
    count: int
    width: int

    @property
    def top(self) -> int:
        return (self.count - 1) * self.width


def _lanes(format: Grouped) -> _Lanes:
    """The most in which a group's sum fits, signed. Each begins where a weight does."""
    largest = format.step * format.activation_limit << format.bits - 1
    for count in (4, 3, 2):
        lanes = _Lanes(count, _BITS // count // format.bits * format.bits)
        if largest < 1 << lanes.width - 1:
            return lanes
    raise ValueError(f"a group of {format.name} does not fit a register")


class _Row(NamedTuple):
    """What a row holds in registers for the length of a group."""

    # For each 64 bits of a column, one for each multiply.
    multipliers: list[list[str]]
    # What a column's sum starts from: the rounding of the top lane, less the weights' bias.
    start: str
    scale: str
    # Of its activations, if there are zero points.
    total: list[str]


class _Writer:
    def __init__(self, format: Grouped, r: Routine, tile: TileShape) -> None:
        if tile.rows * tile.columns > _MOST_SUMS:
            raise OutOfRegistersError
        self.format, self.r, self.tile, self.lanes = format, r, tile, _lanes(format)
        # Which weights of 64 bits each multiply takes. Any that the lanes leave over goes alone.
        self.per_word, apart = _BITS // format.bits, self.lanes.width // format.bits
        covered = apart * self.lanes.count
        self.picks = [range(first, covered, apart) for first in range(apart)]
        self.picks += [range(k, k + 1) for k in range(covered, self.per_word)]

        self.mask, self.flip, self.scales, self.slot, self.fields, self.lane = r.take(6)
        self.words, self.dots = r.take(max(format.weight_lines, 4)), r.take(tile.rows)
        self.rows = [self._take_row() for _ in range(tile.rows)]
        # The others stay in memory.
        self.sums = r.take(min(tile.rows * tile.columns, r.free), or_float=True)

    def _take_row(self) -> _Row:
        take = partial(self.r.take, or_float=True)
        multipliers = [take(len(self.picks)) for _ in range(self.format.weight_lines // 2)]
        start, scale, *total = take(3 if self.format.field.zero_bits else 2)
        return _Row(multipliers, start, scale, total)

    def write(self) -> None:
        r, format, line = self.r, self.format, self.tile.panel * 4
        level, field = (1 << format.bits) - 1, format.field
        homes = [(total, f"{n * WORD}({SUMS})") for n, total in enumerate(self.sums)]
        r.emit(*(load_word(*home) for home in homes))
        r.emit(f"li {self.mask}, {self._ones * level:#x}")
        r.emit(f"li {self.flip}, {(2**_BITS - 1) // level << format.bits - 1:#x}")
        r.emit("1:", f"mv {self.scales}, {RHS}", f"li {self.slot}, 0")
        r.advance(RHS, line)
        r.emit("2:")
        for i, row in enumerate(self.rows):
            self._read_row(i, row)
        r.advance(LHS, format.lhs_lines_per_step * self.tile.height * WORD)
        for pair in range(self.tile.columns // 2):
            self._read_pair(pair)
            for half in range(2):
                self._multiply(self.words[half : format.weight_lines : 2])
                self._add_scaled(2 * pair + half)
        r.advance(RHS, format.weight_lines * line)
        r.emit(f"beq {LHS}, {END}, 3f", f"addi {self.slot}, {self.slot}, {field.stride}")
        r.emit(f"li {r.t0}, {field.per_word * field.stride}", f"bne {self.slot}, {r.t0}, 2b")
        r.emit("j 1b", "3:", *(store_word(*home) for home in homes))

    @property
    def _ones(self) -> int:
        return sum(1 << n * self.lanes.width for n in range(self.lanes.count))

    def _read_row(self, i: int, row: _Row) -> None:
        r, format, lanes = self.r, self.format, self.lanes
        per_line = _BITS // format.slot_bits
        lines = self.per_word // per_line
        # Sums of the multipliers that meet a weight in every lane, and in only one.
        full, alone = self.fields, self.dots[0]
        r.clear([full, alone])
        for part, multipliers in enumerate(row.multipliers):
            for n in range(lines):
                r.load(self.words[n], LHS, ((part * lines + n) * self.tile.height + i) * WORD)
            for pick, multiplier in zip(self.picks, multipliers, strict=True):
                for lane, k in enumerate(pick):
                    to, offset = r.t0 if lane else self.lane, k % per_line * format.slot_bits
                    self._signed(to, self.words[k // per_line], offset, format.slot_bits)
                    if up := lanes.top - lane * lanes.width:
                        r.emit(f"slli {to}, {to}, {up}")
                    if lane:
                        r.add_to(self.lane, to)
                r.move(multiplier, self.lane)
                r.add_to(full if len(pick) > 1 else alone, self.lane)
        r.emit(f"li {r.t0}, {self._ones:#x}", f"mul {full}, {full}, {r.t0}")
        r.emit(f"add {full}, {full}, {alone}", f"li {alone}, {1 << lanes.top - 1:#x}")
        for total in row.total:
            r.emit(f"add {r.t0}, {full}, {alone}")
            self._signed(r.t0, r.t0, lanes.top, lanes.width)
            r.move(total, r.t0)
        r.emit(f"slli {full}, {full}, {format.bits - 1}", f"sub {full}, {alone}, {full}")
        r.move(row.start, full)
        r.load(full, LHS, (format.activation_lines * self.tile.height + i) * WORD)
        r.emit(f"sext.w {full}, {full}")
        r.move(row.scale, full)

    def _read_pair(self, pair: int) -> None:
        """A load has a word of two columns. Two of them trade halves, to have one column each."""
        r, words = self.r, self.words[: self.format.weight_lines]
        for n, word in enumerate(words):
            r.load(word, RHS, n * self.tile.panel * 4 + pair * WORD)
        r.load(self.fields, self.scales, pair * WORD)
        r.emit(f"srl {self.fields}, {self.fields}, {self.slot}")
        for a, b in zip(words[::2], words[1::2], strict=True):
            r.emit(f"srli {r.t0}, {a}, 32", f"xor {r.t0}, {r.t0}, {b}", f"slli {r.t0}, {r.t0}, 32")
            r.emit(f"xor {a}, {a}, {r.t0}", f"srli {r.t0}, {r.t0}, 32", f"xor {b}, {b}, {r.t0}")

    def _masked(self, word: str) -> Iterator[None]:
        """Leaves the biased weights of each multiply in `lane`, one after another."""
        r, bits, done = self.r, self.format.bits, 0
        r.emit(f"xor {word}, {word}, {self.flip}")
        for pick in self.picks:
            if pick.start == self.per_word - 1:
                r.emit(f"srli {self.lane}, {word}, {(pick.start - done) * bits}")
            else:
                if pick.start:
                    r.emit(f"srli {word}, {word}, {(pick.start - done) * bits}")
                r.emit(f"and {self.lane}, {word}, {self.mask}")
            done = pick.start
            yield

    def _multiply(self, words: Sequence[str]) -> None:
        r = self.r
        for dot, row in zip(self.dots, self.rows, strict=True):
            r.move(dot, row.start)
        for part, word in enumerate(words):
            for n, _ in enumerate(self._masked(word)):
                for dot, row in zip(self.dots, self.rows, strict=True):
                    r.emit(f"mul {r.t0}, {self.lane}, {r.read(row.multipliers[part][n])}")
                    r.add_to(dot, r.t0)

    def _add_scaled(self, column: int) -> None:
        r, field, first = self.r, self.format.field, column % 2 * 32
        # The column's first word is used up.
        scale, zero = self.lane, self.words[column % 2]
        self._signed(scale, self.fields, first, field.mantissa_bits)
        if field.exponent_bits:
            r.emit(f"srli {r.t0}, {self.fields}, {first + field.mantissa_bits}")
            r.emit(f"andi {r.t0}, {r.t0}, {(1 << field.exponent_bits) - 1}")
            r.emit(f"sll {scale}, {scale}, {r.t0}")
        if field.zero_bits:
            self._signed(zero, self.fields, first + field.bits - field.zero_bits, field.zero_bits)
        for i, (dot, row) in enumerate(zip(self.dots, self.rows, strict=True)):
            self._signed(dot, dot, self.lanes.top, self.lanes.width)
            for total in row.total:
                r.emit(f"mul {r.t0}, {zero}, {r.read(total)}", f"sub {dot}, {dot}, {r.t0}")
            r.emit(f"mul {dot}, {dot}, {r.read(row.scale)}", f"mul {dot}, {dot}, {scale}")
            if (n := i * self.tile.columns + column) < len(self.sums):
                r.add_to(self.sums[n], dot)
            else:
                home = f"{n * WORD}({SUMS})"
                r.emit(f"ld {r.t0}, {home}", f"add {r.t0}, {r.t0}, {dot}", f"sd {r.t0}, {home}")

    def _signed(self, to: str, word: str, offset: int, bits: int) -> None:
        if up := _BITS - bits - offset:
            self.r.emit(f"slli {to}, {word}, {up}")
        self.r.emit(f"srai {to}, {to if up else word}, {_BITS - bits}")


def _body(format: Grouped, r: Routine, tile: TileShape) -> None:
    _Writer(format, r, tile).write()


TILES = [assembly_tile(format, partial(_body, format), {}) for format in FORMATS]
