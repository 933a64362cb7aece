"""Integer tiles for VLEN 1024, from the few instructions that QEMU 10 turns into the host's SIMD.

Those are additions, plain multiplications and shifts on one whole register. A multiply-add, a
widening instruction, a register group or a shorter `vl` calls a helper for each lane instead, and
is tens of times slower. Loads are fast only as bytes, and of several registers at once.

So a pass's LMUL counts single registers here. Widths that these do not take are left to rvv.py.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from tvm_qwen.numerics.formats import FIXED, GROUPED, INT8, Format
from tvm_qwen.numerics.layout import Layout
from tvm_qwen.numerics.packing import Packing
from tvm_qwen.schedules.tiles.offsets import in_offset_units
from tvm_qwen.schedules.tiles.routine import LINES, SUMS, WORD
from tvm_qwen.schedules.tiles.tile import Tile, TileShape
from tvm_qwen.schedules.tiles.vector import REGISTERS, WORD_BITS, Pass, TileSeries

# The longest register that QEMU has, and the longest that it expands in line.
_VLEN = 1024
_BYTES = _VLEN // 8
# Registers in one load. Weights come from beyond the host's cache, and then eight are slower.
_LOADED, _STREAMED = 8, 4
# The last eight registers are for loads, and the one before them is a temporary.
_FIRST_LOADED = REGISTERS - _LOADED
_TEMPORARY = f"v{_FIRST_LOADED - 1}"


class _WholeRegisters(TileSeries):
    def takes(self, tile: TileShape, vlen: int) -> bool:
        return tile.columns in (lmul * vlen // WORD_BITS for lmul in self.lmuls)


def _configure(p: Pass, bits: int) -> None:
    p.emit(f"vsetvli {p.routine.t0}, zero, e{bits}, m1, ta, ma")


def _accumulate(p: Pass, total: int, factor: int, scalar: str) -> None:
    p.emit(
        f"vmul.vx {_TEMPORARY}, v{factor}, {scalar}", f"vadd.vv v{total}, v{total}, {_TEMPORARY}"
    )


def _extract(p: Pass, to: str, lanes: str, offset: int, bits: int, shift: str = "vsra") -> None:
    """A field of each 64-bit lane. No immediate is large enough for these shifts."""
    t1 = p.routine.t1
    if up := 64 - bits - offset:
        p.emit(f"li {t1}, {up}", f"vsll.vx {to}, {lanes}, {t1}")
    p.emit(f"li {t1}, {64 - bits}", f"{shift}.vx {to}, {to if up else lanes}, {t1}")


def _add_from_stack(p: Pass, places: Sequence[tuple[int, int]], stride: int) -> None:
    """Registers of 64-bit sums, each of a row and of every `stride`th column from some first."""
    source, target, part, total = p.temporaries
    p.emit(f"mv {source}, sp")
    for place in places:
        p.routine.point(target, SUMS, p.sums_offset(*place))
        p.emit(f"li {p.count}, {_BYTES // WORD}")
        with p.repeat(p.count):
            p.emit(f"ld {part}, ({source})", f"ld {total}, ({target})")
            p.emit(f"add {total}, {total}, {part}", f"sd {total}, ({target})")
            p.routine.advance(source, WORD)
            p.routine.advance(target, stride * WORD)


class _Int8(_WholeRegisters):
    """With w a column's word and logical shifts, its four products sum, modulo 2^32, to

        a0·w + (a1 - 256·a0)(w >> 8) + (a2 - 256·a1)(w >> 16) + (a3 - 256·a2)(w >> 24)

    so no byte is masked. Read as lanes of 64 bits, a group's sums give the even and the odd
    columns, which are scaled and summed apart, on the stack.
    """

    packing = Packing.usual(INT8)
    lmuls = (1, 2, 4)
    overhead = 1.0

    def most_rows(self, lmul: int) -> int:
        return self._first_shifted(lmul) // lmul

    def _first_shifted(self, lmul: int) -> int:
        return (_FIRST_LOADED - 1 - 3 * lmul) // lmul * lmul

    def write(self, p: Pass) -> None:
        cells = itertools.product(range(p.lmul), (0, 1), range(len(p.rows)))
        places = [(row, n * p.lanes + odd) for n, odd, row in cells]
        size = math.ceil(len(places) / _LOADED) * _LOADED * _BYTES
        p.routine.advance("sp", -size)
        _configure(p, 32)
        p.emit(*(f"vmv.v.i v{n}, 0" for n in range(_FIRST_LOADED, REGISTERS)))
        for offset in range(0, size, _LOADED * _BYTES):
            p.emit(f"vs{_LOADED}r.v v{_FIRST_LOADED}, {p.routine.address('sp', offset)}")
        p.emit(f"mv {p.left}, {LINES}")
        with p.repeat(p.left, self.packing.lhs_lines(1)):
            self._sum_group(p)
            self._add_scaled(p, places)
        _add_from_stack(p, places, 2)
        p.routine.advance("sp", size)

    def _add_scaled(self, p: Pass, places: Sequence[tuple[int, int]]) -> None:
        scales = self._first_shifted(p.lmul)
        scale = f"v{scales + p.lmul}"
        p.emit(f"vl{p.lmul}re8.v v{scales}, ({p.rhs})", p.next_line())
        _configure(p, 64)
        for first in range(0, len(places), _LOADED):
            home = p.routine.address("sp", first * _BYTES)
            p.emit(f"vl{_LOADED}re8.v v{_FIRST_LOADED}, {home}")
            for total, (row, column) in enumerate(places[first:][:_LOADED], _FIRST_LOADED):
                n, odd = divmod(column, p.lanes)
                if row == 0:
                    _extract(p, scale, f"v{scales + n}", 32 * odd, 32)
                _extract(p, _TEMPORARY, f"v{row * p.lmul + n}", 32 * odd, 32)
                p.emit(f"vmul.vv {_TEMPORARY}, {_TEMPORARY}, {scale}")
                p.emit(f"vadd.vv v{total}, v{total}, {_TEMPORARY}")
            p.emit(f"vs{_LOADED}r.v v{_FIRST_LOADED}, {home}")
        _configure(p, 32)

    def _sum_group(self, p: Pass) -> None:
        """A row's dot products go to its registers, and its activations' sum to its scalar."""
        dots = range(len(p.rows) * p.lmul)
        p.emit(*(f"vmv.v.i v{n}, 0" for n in dots))
        p.routine.clear(p.scalars)
        # A taller pass gains less by fewer loads than it loses by the length of its loop.
        is_short_run = p.tile.panel == len(p.columns) and len(p.rows) <= 2
        lines = _STREAMED // p.lmul if is_short_run else 1
        p.emit(f"li {p.count}, {self.packing.rhs.group_lines}")
        with p.repeat(p.count, lines):
            p.emit(f"vl{lines * p.lmul}re8.v v{_FIRST_LOADED}, ({p.rhs})", *[p.next_line()] * lines)
            for line in range(lines):
                self._multiply(p, line)
            p.routine.advance(p.lhs, p.lhs_offset(0, 4 * lines))
        for row, activations in enumerate(p.scalars):
            p.emit(
                f"li {p.routine.t0}, {self.packing.rhs_layout.bias}",
                f"mul {activations}, {activations}, {p.routine.t0}",
            )
            p.emit(*(f"vsub.vx v{n}, v{n}, {activations}" for n in dots[row * p.lmul :][: p.lmul]))

    def _multiply(self, p: Pass, line: int) -> None:
        t0, a, first = p.routine.t0, p.temporaries, self._first_shifted(p.lmul)
        for row, activations in enumerate(p.scalars):
            # Only the low half of a scalar counts, so a pair serves as its first.
            p.emit(*(f"ld {a[k]}, {p.lhs_offset(row, 4 * line + k)}({p.lhs})" for k in (0, 2)))
            p.emit(*(f"srli {a[k + 1]}, {a[k]}, 32" for k in (0, 2)))
            p.emit(*(f"add {activations}, {activations}, {each}" for each in a))
            for k in (3, 2, 1):
                p.emit(f"slli {t0}, {a[k - 1]}, 8", f"sub {a[k]}, {a[k]}, {t0}")
            for n in range(p.lmul):
                word = _FIRST_LOADED + line * p.lmul + n
                for k, factor in enumerate([word, *range(first + 3 * n, first + 3 * n + 3)]):
                    # Shifted where it is first used, while QEMU still has it in host registers.
                    if k and not row:
                        p.emit(f"vsrl.vi v{factor}, v{word}, {8 * k}")
                    _accumulate(p, row * p.lmul + n, factor, a[k])


class _Grouped(TileSeries):
    """A line is one register, whose lanes hold several columns each. narrow.py has the identity.

    A lane is as narrow as a group's sum allows: 4-bit weights and 8-bit activations take 16 bits,
    for four columns. The weave leaves a weight within the bits that its scale has in its register,
    so both come apart into the same lanes of 64 bits.
    """

    overhead = 0.75
    _SHIFTED, _SCALE, _OFFSET, _FIRST_LINE = 25, "v26", "v27", REGISTERS - _STREAMED
    # For each row's T, and then for the sums, which never leave them.
    _FREE = tuple(f"v{n}" for n in range(_SHIFTED) if f"v{n}" != _TEMPORARY)

    def __init__(self, format: Format) -> None:
        weights, usual = format.weights, Packing.usual(format)
        bias, scale_bits = -weights.levels[0], 16 if usual.field.bits <= 16 else 32
        self._layout = Layout(1, weights.bits, bias, scale_bits, weave=scale_bits // weights.bits)
        self.packing = Packing(format, usual.lhs_layout._replace(has_totals=True), self._layout)
        largest = weights.group * bias * format.activations.levels[-1]
        self._lane_bits = 16 if largest < 1 << 15 else 32
        self._fields = self._lane_bits // weights.bits
        self.lmuls = (WORD_BITS // weights.bits,)
        # The first column of each register of sums, which has every `_stride`th from there.
        self._stride, self._part = 64 // scale_bits, _VLEN // scale_bits
        parts = range(0, _VLEN // weights.bits, self._part)
        self._firsts = [part + place for part in parts for place in range(self._stride)]

    def tile(self, vlen: int) -> Tile:
        return replace(super().tile(vlen), width=vlen // self._layout.bits)

    def most_rows(self, lmul: int) -> int:
        return len(self._FREE) // (self._fields + len(self._firsts))

    def _dots(self, row: int) -> range:
        return range(row * self._fields, (row + 1) * self._fields)

    def write(self, p: Pass) -> None:
        places = list(itertools.product(range(len(p.rows)), self._firsts))
        sums = dict(zip(places, self._FREE[len(p.rows) * self._fields :], strict=False))
        _configure(p, 64)
        p.emit(*(f"vmv.v.i {each}, 0" for each in sums.values()), f"mv {p.left}, {LINES}")
        with p.repeat(p.left, self.packing.lhs_lines(1)):
            _configure(p, self._lane_bits)
            self._start_group(p)
            self._sum_group(p)
            self._separate(p)
            _configure(p, 64)
            for column in self._firsts:
                self._unpack_scales(p, *divmod(column, self._part))
                for row in range(len(p.rows)):
                    self._add_scaled(p, sums[row, column], row, *divmod(column, self._part))
        p.routine.advance("sp", -len(sums) * _BYTES)
        for n, each in enumerate(sums.values()):
            p.emit(f"vs1r.v {each}, {p.routine.address('sp', n * _BYTES)}")
        _add_from_stack(p, places, self._stride)
        p.routine.advance("sp", len(sums) * _BYTES)

    def _start_group(self, p: Pass) -> None:
        """Each T starts from what cancels the bias of its own field, and of those above it."""
        start, lhs = p.routine.t1, self.packing.lhs
        for row, total in enumerate(p.scalars):
            place = p.lhs_offset(row, lhs.group_lines * lhs.cell_words + 1)
            p.routine.load(total, p.lhs, place, "lw")
            biases = 0
            for dots in reversed(self._dots(row)):
                biases = (biases << self._layout.bits) + self._layout.bias
                p.emit(f"li {start}, {-biases}", f"mul {start}, {start}, {total}")
                p.emit(f"vmv.v.x v{dots}, {start}")

    def _next_cells(self, p: Pass) -> None:
        p.emit(*(f"ld {cell}, {row * WORD}({p.lhs})" for row, cell in enumerate(p.scalars)))
        p.routine.advance(p.lhs, p.tile.height * WORD)

    def _next_lines(self, p: Pass, count: int) -> None:
        p.emit(f"vl{count}re8.v v{self._FIRST_LINE}, ({p.rhs})")
        p.routine.advance(p.rhs, count * _BYTES)

    def _sum_group(self, p: Pass) -> None:
        depth, bits, *_ = self.packing.lhs_layout
        activations = p.temporaries[: len(p.rows)]
        p.emit(f"li {p.count}, {self.packing.step}")
        with p.repeat(p.count, depth):
            self._next_cells(p)
            for k in range(depth):
                if k % _STREAMED == 0:
                    self._next_lines(p, _STREAMED)
                for a, cell in zip(activations, p.scalars, strict=True):
                    p.emit(f"slli {a}, {cell}, {64 - (k + 1) * bits}")
                    p.emit(f"srai {a}, {a}, {64 - bits}")
                line = self._FIRST_LINE + k % _STREAMED
                for j in range(self._fields):
                    if j:
                        p.emit(f"vsrl.vi v{self._SHIFTED}, v{line}, {j * self._layout.bits}")
                    for row, a in enumerate(activations):
                        _accumulate(p, self._dots(row)[j], self._SHIFTED if j else line, a)

    def _separate(self, p: Pass) -> None:
        """Turns each T into its column's sum, and leaves a row's scale and total in its scalar."""
        self._next_cells(p)
        for row in range(len(p.rows)):
            for dots, above in itertools.pairwise(self._dots(row)):
                p.emit(f"vsll.vi {_TEMPORARY}, v{above}, {self._layout.bits}")
                p.emit(f"vsub.vv v{dots}, v{dots}, {_TEMPORARY}")

    def _unpack_scales(self, p: Pass, part: int, place: int) -> None:
        """Those at one place in the 64-bit lanes of a part of the panel."""
        field, loaded = self.packing.field, min(self._layout.weave, _STREAMED)
        if part % loaded == place == 0:
            self._next_lines(p, loaded)
        fields, bit = f"v{self._FIRST_LINE + part % loaded}", place * self._layout.scale_bits
        _extract(p, self._SCALE, fields, bit, field.mantissa_bits)
        if field.has_offset:
            upper_bits = field.bits - field.offset_place
            _extract(p, self._OFFSET, fields, bit + field.offset_place, upper_bits)
        if field.exponent_bits:
            _extract(p, _TEMPORARY, fields, bit + field.mantissa_bits, field.exponent_bits, "vsrl")
            p.emit(f"vsll.vv {self._SCALE}, {self._SCALE}, {_TEMPORARY}")
        if field.zero_bits:
            p.emit(f"vmul.vv {self._OFFSET}, {self._OFFSET}, {self._SCALE}")
        elif field.offset_bits:
            p.emit(f"vsll.vv {self._OFFSET}, {self._OFFSET}, {_TEMPORARY}")

    def _add_scaled(self, p: Pass, sums: str, row: int, part: int, place: int) -> None:
        terms, cell, t1 = f"v{self._SHIFTED}", p.scalars[row], p.routine.t1
        lane, j = divmod(place * self._layout.weave + part, self._fields)
        _extract(p, terms, f"v{self._dots(row)[j]}", lane * self._lane_bits, self._lane_bits)
        p.emit(f"vmul.vv {terms}, {terms}, {self._SCALE}")
        if self.packing.field.has_offset:
            p.emit(f"srai {t1}, {cell}, 32", *in_offset_units(self.packing.field, t1))
            p.emit(f"vmul.vx {_TEMPORARY}, {self._OFFSET}, {t1}")
            p.emit(f"vadd.vv {terms}, {terms}, {_TEMPORARY}")
        p.emit(f"sext.w {t1}, {cell}", f"vmul.vx {terms}, {terms}, {t1}")
        p.emit(f"vadd.vv {sums}, {sums}, {terms}")


class _Fixed(_WholeRegisters):
    """A column's pair is a lane of 64 bits, and so 32 columns take two registers."""

    packing = Packing.usual(FIXED)
    lmuls = (1,)
    overhead = 1.0

    def most_rows(self, lmul: int) -> int:
        return (_FIRST_LOADED - 1) // 2

    def write(self, p: Pass) -> None:
        half, (a0, a1, *_) = p.routine.t1, p.temporaries
        rows, high, low = range(len(p.rows)), _FIRST_LOADED, _FIRST_LOADED + 2
        _configure(p, 64)
        for row in rows:
            p.emit(f"vl2re8.v v{2 * row}, {p.sums_address(row)}")
        p.emit(f"li {half}, 32", f"mv {p.count}, {LINES}")
        with p.repeat(p.count):
            p.emit(f"vl2re8.v v{high}, ({p.rhs})", p.next_line())
            for n in (0, 1):
                p.emit(f"vsll.vx v{low + n}, v{high + n}, {half}")
                p.emit(*(f"vsra.vx v{v + n}, v{v + n}, {half}" for v in (low, high)))
            for row in rows:
                p.emit(f"ld {a0}, {p.lhs_offset(row, 0)}({p.lhs})")
                p.emit(f"srai {a1}, {a0}, 32", f"sext.w {a0}, {a0}")
                for n in (0, 1):
                    _accumulate(p, 2 * row + n, low + n, a0)
                    _accumulate(p, 2 * row + n, high + n, a1)
            p.routine.advance(p.lhs, p.lhs_offset(0, 2))
        for row in rows:
            p.emit(f"vs2r.v v{2 * row}, {p.sums_address(row)}")


_SERIES = (_Int8(), _Fixed(), *map(_Grouped, GROUPED))
TILES = [replace(series.tile(_VLEN), for_emulator=True) for series in _SERIES]
