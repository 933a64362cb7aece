"""RVV tiles that multiply quantised weights in the narrowest lanes that a group's sum fits.

A lane holds the biased weights of F columns at one k, in fields of b bits. No field is ever masked
out. With T[j] the sum over a group of activation times (lane >> j·b), column j's sum is

    T[j] - 2^b · T[j + 1] - bias · (the sum of the activations)

modulo the size of T, and T starts from what cancels the last term. So a line of weights, which is
one register, takes F - 1 shifts, and then F multiplies for each row. A group's offset, or its
zero point, never enters T: it meets that same sum of the activations, once.

An in-order core finishes its instructions in order too, so a quick scalar one waits for the vector
one before it. Hence a group is unrolled, with few of those between its multiplies. A load or a
store is free beside a multiply that takes as long.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tvm_qwen.numerics.formats import GROUPED, Format
from tvm_qwen.numerics.layout import Layout
from tvm_qwen.numerics.packing import Packing
from tvm_qwen.schedules.tiles.offsets import in_offset_units
from tvm_qwen.schedules.tiles.routine import LHS, LINES, RHS, SUMS, WORD, Routine
from tvm_qwen.schedules.tiles.tile import Tile, TileShape, passes
from tvm_qwen.schedules.tiles.vector import REGISTERS
from tvm_qwen.schedules.tiles.vector_groups import offset_mantissas, split_scales, widen_scales
from tvm_qwen.target.board import VLENS

# The registers that hold lines of weights while a group is summed, and then its scales.
_SPARE = 8
# A T is twice as wide as a lane, and so takes two registers.
_MOST_DOTS = (REGISTERS - _SPARE) // 2
# In one group, so that its code stays in the instruction cache.
_MOST_MULTIPLIES = 2048
# What loading and shifting the lines and widening their scales costs, in rows.
_OVERHEAD = 1.25
# For what waits to be scaled. It shares a core's first cache with the weights.
_BUFFER_REGISTERS, _MOST_BUFFER_BYTES = 512, 24 * 1024
# The cores where a scalar instruction after a short multiply costs as much as the next few.
SLOW_STARTERS = "sifive-x280", "sifive-x390"
_LOADS = {8: "lb", 16: "lh"}


def fits_bytes(format: Format) -> bool:
    """Whether lanes of 8 bits will do, whose sums have 16."""
    weights = format.weights
    return weights.group * -weights.levels[0] * format.activations.levels[-1] < 1 << 15


@dataclass(frozen=True)
class _Lanes:
    """The bits of a lane of weights. Every group of registers has the same lanes."""

    packing: Packing
    bits: int
    # Whether the scalars of two lines are loaded together, and not one beside each multiply.
    gathers: bool

    @classmethod
    def of(cls, format: Format, *, gathers: bool) -> "_Lanes":
        weights = format.weights
        bits, bias = 8 if fits_bytes(format) else 16, 1 << weights.bits - 1
        lhs = Packing.usual(format).lhs_layout._replace(has_totals=True)
        scale_bits = 32 if Packing.usual(format).field.has_offset else 16
        rhs = Layout(1, weights.bits, bias, scale_bits, weave=bits // weights.bits)
        return cls(Packing(format, lhs, rhs), bits, gathers)

    @property
    def fields(self) -> int:
        return self.packing.rhs_layout.weave

    @property
    def has_offsets(self) -> bool:
        return self.packing.field.has_offset

    @property
    def dot_bits(self) -> int:
        return 2 * self.bits

    @property
    def most_rows(self) -> int:
        unrolled = max(4, _MOST_MULTIPLIES // (self.fields * self.packing.step))
        return min(unrolled, _MOST_DOTS // 2 if self.gathers else _MOST_DOTS)

    def registers(self, bits: int) -> int:
        return bits // self.bits


class _Pass(ABC):
    """Some rows of a tile, along the whole of K. T takes the lowest registers."""

    def __init__(self, r: Routine, lanes: _Lanes, tile: TileShape, rows: range, spare: int) -> None:
        self.r, self.lanes, self.tile, self.rows = r, lanes, tile, rows
        self.lhs, self.rhs, self.left, self.radix = r.take(4)
        self.lines = [f"v{spare + n}" for n in range(_SPARE)]
        self.wide = lanes.registers(64)
        self.sums = [f"v{REGISTERS - (j + 1) * self.wide}" for j in range(lanes.fields)]
        self.group_lines = lanes.packing.lhs_lines(1)
        self.line_bytes = tile.columns * lanes.packing.rhs_layout.bits // 8
        self.bits = 0

    def write(self) -> None:
        r = self.r
        r.point(self.lhs, LHS, self.rows.start * WORD)
        r.emit(f"mv {self.rhs}, {RHS}", f"mv {self.left}, {LINES}")
        r.emit(f"li {self.radix}, {1 << self.lanes.packing.rhs_layout.bits}")
        r.emit(f"vsetvli {r.t0}, zero, e{self.lanes.bits}, m1, ta, ma")

    def _label(self) -> str:
        label = f".L{self.tile.name}_{len(self.r.lines)}"
        self.r.emit(f"{label}:")
        self.bits = 0  # a loop comes back here from another width
        return label

    def _configure(self, bits: int) -> None:
        if bits != self.bits:
            self.r.emit(f"vsetvli zero, zero, e{bits}, m{self.lanes.registers(bits)}, ta, ma")
        self.bits = bits

    def _move_sums(self, home: str, offset: int, *, to_memory: bool) -> None:
        """One row's."""
        instruction = f"vs{self.wide}r.v" if to_memory else f"vl{self.wide}re64.v"
        step = self.tile.columns // self.lanes.fields * WORD
        for j, sums in enumerate(self.sums):
            self.r.emit(f"{instruction} {sums}, {self.r.address(home, offset + j * step)}")

    def _read(self, register: str, row: int, line: int, byte: int, instruction: str) -> None:
        self.r.load(register, self.lhs, (line * self.tile.height + row) * WORD + byte, instruction)

    def _fetch(self, scalars: Sequence[str], row: int, k: int) -> None:
        bits = self.lanes.packing.lhs_layout.bits
        self._read(scalars[k % len(scalars)], row, *divmod(k * bits // 8, WORD), _LOADS[bits])

    def _read_total(self, register: str, row: int) -> None:
        self._read(register, row, self.lanes.packing.lhs.group_lines, WORD // 2, "lw")

    def _sweep(self, fields: Sequence[int]) -> None:
        """Sums a group into T for some fields. Lines come two at a time, and scalars a k ahead."""
        r, lanes, depth = self.r, self.lanes, self.lanes.packing.step
        rows, shifted = range(len(self.rows)), itertools.cycle(self.lines[4:])
        cells = list(itertools.product(fields, rows))
        self._configure(lanes.dot_bits)
        with r.borrowing():
            scalars = [r.take(min(2, _MOST_DOTS // len(rows))) for _ in rows]
            self._start(fields, scalars)
            self._configure(lanes.bits)
            following = self._shift(0, fields, shifted)
            for k in range(depth):
                operands, is_last = following, k + 1 == depth
                if k % 2 == 0 and lanes.gathers:
                    r.advance(self.rhs, 2 * self.line_bytes)
                    for ahead, row in itertools.product(range(k == 0, 2), rows):
                        self._fetch(scalars[row], row, k + ahead)
                    self._load_lines(k + 2)
                for n, (j, row) in enumerate(cells):
                    if n + 1 == len(cells) and not is_last:
                        following = self._shift(k + 1, fields, shifted)
                    scalar = scalars[row][k % len(scalars[row])]
                    r.emit(f"vwmaccsu.vx v{2 * n}, {scalar}, {operands[j]}")
                    if n == row and not is_last and not lanes.gathers:
                        self._fetch(scalars[row], row, k + 1)
                        if n == 0 and k % 2 == 0:
                            self._load_lines(k + 2)

    def _load_lines(self, k: int) -> None:
        if k < self.lanes.packing.step:
            self.r.emit(f"vl2re{self.lanes.bits}.v {self.lines[k % 4]}, ({self.rhs})")

    def _shift(self, k: int, fields: Sequence[int], spare: Iterator[str]) -> dict[int, str]:
        """Returns what each field multiplies."""
        if k % 2 == 0 and not self.lanes.gathers:
            self.r.advance(self.rhs, 2 * self.line_bytes)
        line, bits = self.lines[k % 4], self.lanes.packing.rhs_layout.bits
        operands = {j: next(spare) if j else line for j in fields}
        self.r.emit(*(f"vsrl.vi {operands[j]}, {line}, {j * bits}" for j in fields if j))
        return operands

    @abstractmethod
    def _start(self, fields: Sequence[int], scalars: Sequence[Sequence[str]]) -> None:
        """Loads the first lines and activations.

        Each T starts from what cancels the bias of its own field, and of those above it.
        """

    def _separate(self) -> None:
        """Turns one row's T into its columns' sums."""
        self._configure(self.lanes.dot_bits)
        for j in range(1, self.lanes.fields):
            self.r.emit(f"vnmsac.vx v{2 * j - 2}, {self.radix}, v{2 * j}")

    def _widened(self) -> Iterator[tuple[int, bool, str]]:
        """Each field's offsets, if any, and then its scales, as int32 in the same spare registers.

        With them come the field, and whether they are offsets.
        """
        if self.lanes.has_offsets:
            return self._widened_pairs()
        count = self.lanes.fields * self.lanes.registers(16)
        self.r.emit(f"vl{count}re16.v {self.lines[4]}, ({self.rhs})")
        return self._widened_scales()

    def _widened_scales(self) -> Iterator[tuple[int, bool, str]]:
        r, lanes, half = self.r, self.lanes, self.lanes.registers(16)
        for j in range(lanes.fields):
            self._configure(16)
            scales, powers, fields = (self.lines[n] for n in (0, half, 4 + j * half))
            r.emit(*widen_scales(lanes.packing.field, scales, fields, powers))
            yield j, False, scales

    def _widened_pairs(self) -> Iterator[tuple[int, bool, str]]:
        r, field, half = self.r, self.lanes.packing.field, self.lanes.registers(16)
        to, upper, words, powers = (self.lines[n] for n in (0, half, 4, 6))
        for j in range(self.lanes.fields):
            address = r.address(self.rhs, j * 2 * half * self.line_bytes)
            r.emit(f"vl{2 * half}re32.v {words}, {address}")
            self._configure(16)
            r.emit(f"vnsrl.wi {upper}, {words}, 16", f"vnsrl.wi {words}, {words}, 0")
            r.emit(*split_scales(field, words, powers, to), *offset_mantissas(field, upper, words))
            for mantissas in upper, words:
                self._configure(16)
                r.emit(f"vwmulsu.vv {to}, {mantissas}, {powers}")
                yield j, mantissas is upper, to

    def _scale_total(self, total: str, row_scale: str) -> None:
        """To what an offset is multiplied by."""
        self.r.emit(f"mul {total}, {total}, {row_scale}")
        self.r.emit(*in_offset_units(self.lanes.packing.field, total))

    def _next_group(self, left: str, top: str) -> None:
        self.r.advance(self.lhs, self.group_lines * self.tile.height * WORD)
        self.r.advance(self.rhs, self.tile.columns * self.lanes.packing.rhs_layout.scale_bits // 8)
        self.r.emit(f"addi {left}, {left}, -{self.group_lines}", f"bgtz {left}, {top}")


class _OneRow(_Pass):
    """Its 64-bit sums stay in registers."""

    def __init__(self, r: Routine, lanes: _Lanes, tile: TileShape, rows: range) -> None:
        super().__init__(r, lanes, tile, rows, _SPARE)
        self.total = r.take(1)[0] if lanes.has_offsets else ""

    def write(self) -> None:
        super().write()
        home = self.rows.start * self.tile.columns * WORD
        self._move_sums(SUMS, home, to_memory=False)
        top = self._label()
        self._sweep(range(self.lanes.fields))
        self._add_scaled()
        self._next_group(self.left, top)
        self._move_sums(SUMS, home, to_memory=True)

    def _start(self, fields: Sequence[int], scalars: Sequence[Sequence[str]]) -> None:
        r, bits = self.r, self.lanes.packing.rhs_layout.bits
        self._read_total(r.t1, 0)
        self._fetch(scalars[0], 0, 0)
        self._load_lines(0)
        r.emit(f"neg {r.t0}, {r.t1}", f"slli {r.t0}, {r.t0}, {bits - 1}")
        start = r.t0
        for j in reversed(fields):
            r.emit(f"vmv.v.x v{2 * j}, {start}")
            r.emit(*[f"slli {r.t1}, {start}, {bits}", f"add {r.t1}, {r.t1}, {r.t0}"] * (j > 0))
            start = r.t1

    def _add_scaled(self) -> None:
        r, lanes, row_scale = self.r, self.lanes, self.r.t1
        self._read(row_scale, 0, lanes.packing.lhs.group_lines, 0, "lw")
        self._separate()
        widened = self._widened()
        if lanes.has_offsets:
            self._read_total(self.total, 0)
            self._scale_total(self.total, row_scale)
        products = [f"v{2 * j}" for j in range(lanes.fields)]
        if lanes.dot_bits == 32:  # the top field is ready first
            r.emit(*(f"vmul.vx {each}, {each}, {row_scale}" for each in reversed(products)))
        for j, are_offsets, registers in widened:
            wide = products[j] if lanes.dot_bits == 32 else "v4"
            if lanes.dot_bits == 16 and not are_offsets:
                r.emit(f"vwmul.vx {wide}, {products[j]}, {row_scale}")
            self._configure(32)
            form, factor = ("vx", self.total) if are_offsets else ("vv", wide)
            r.emit(f"vwmacc.{form} {self.sums[j]}, {factor}, {registers}")


class _Rows(_Pass):
    """The 64-bit sums of several rows fit no registers, and moving them costs as much as a sweep.

    So T and the scales of a block of groups go to a buffer, and are then added a row at a time.
    With T alone in registers, a shift serves up to twelve rows, which sweep a field at a time.
    """

    def __init__(self, r: Routine, lanes: _Lanes, tile: TileShape, rows: range) -> None:
        super().__init__(r, lanes, tile, rows, REGISTERS - _SPARE)
        self.block, self.cursor = r.take(2)
        self.together = max(n for n in (1, 2, lanes.fields) if n * len(rows) <= _MOST_DOTS)
        # In bytes: one T, and one field's T of all rows.
        self.dot = 2 * self.line_bytes
        self.field = len(rows) * self.dot
        # One field's offsets, if there are any, and those with its scales, which follow them.
        self.offsets = lanes.has_offsets * lanes.registers(32) * self.line_bytes
        self.scales = self.offsets + lanes.registers(32) * self.line_bytes
        # A sweep's T are stored as the next sweep starts. So the buffer begins with one that is
        # never read, and a group's scales come before its last sweep's T.
        self.sweep = self.together * self.field
        self.group = lanes.fields * (self.field + self.scales)
        room = min(_BUFFER_REGISTERS * self.line_bytes, _MOST_BUFFER_BYTES)
        self.groups = 1 << ((room - self.sweep) // self.group).bit_length() - 1
        # With room for one more group, since T is loaded a group ahead.
        self.stack_bytes = self.sweep + (self.groups + 1) * self.group

    def write(self) -> None:
        super().write()
        r = self.r
        r.advance("sp", -self.stack_bytes)
        top = self._label()
        r.emit(f"li {self.block}, {self.groups * self.group_lines}")
        r.emit(f"bge {self.left}, {self.block}, 1f", f"mv {self.block}, {self.left}", "1:")
        self._fill_buffer()
        self._add_buffer()
        r.emit(f"sub {self.left}, {self.left}, {self.block}", f"bgtz {self.left}, {top}")
        r.advance("sp", self.stack_bytes)

    def _fill_buffer(self) -> None:
        r, lanes = self.r, self.lanes
        with r.borrowing():
            [count] = r.take(1)
            r.emit(f"mv {count}, {self.block}", f"mv {self.cursor}, sp")
            top = self._label()
            for first in range(0, lanes.fields, self.together):
                if first:
                    r.advance(self.rhs, -lanes.packing.step * self.line_bytes)
                self._sweep(range(first, first + self.together))
            for _, _, registers in self._widened():
                self._store(registers, lanes.registers(32))
            self._next_group(count, top)
        for n in range(self.sweep // self.dot):
            self._store(f"v{2 * n}", 2)

    def _store(self, first: str, registers: int, *beside: str) -> None:
        self.r.emit(f"vs{registers}r.v {first}, ({self.cursor})", *beside)
        self.r.advance(self.cursor, registers * self.line_bytes)

    def _start(self, fields: Sequence[int], scalars: Sequence[Sequence[str]]) -> None:
        r, layout, rows = self.r, self.lanes.packing.rhs_layout, range(len(self.rows))
        cells = list(itertools.product(fields, rows))
        with r.borrowing():
            factors = dict(zip(fields, [r.t1, *r.take(len(fields) - 1)], strict=True))
            for j, factor in factors.items():
                above = range(self.lanes.fields - j)
                r.emit(f"li {factor}, {-sum(layout.bias << n * layout.bits for n in above)}")
            starts = [each for place in zip(*scalars, strict=True) for each in place]
            starts += r.take(max(0, len(cells) - len(starts)))
            for row in rows:
                self._read_total(starts[row], row)
            for n, (j, row) in reversed(list(enumerate(cells))):
                r.emit(f"mul {starts[n]}, {starts[row]}, {factors[j]}")
            self._load_lines(0)
            for n, (_, row) in enumerate(cells):
                self._store(f"v{2 * n}", 2, f"vmv.v.x v{2 * n}, {starts[n]}")
                if n == row:
                    self._fetch(scalars[row], row, 0)

    def _add_buffer(self) -> None:
        r, lhs, line = self.r, self.lanes.packing.lhs, self.tile.height * WORD
        with r.borrowing():
            home, row_scales, row, last = r.take(4)
            r.point(home, SUMS, self.rows.start * self.tile.columns * WORD)
            r.point(last, home, len(self.rows) * self.tile.columns * WORD)
            # Back to the line of the block's first scales.
            r.emit(f"addi {row_scales}, {self.block}, -{lhs.group_lines}")
            r.emit(f"li {r.t0}, {line}", f"mul {row_scales}, {row_scales}, {r.t0}")
            r.emit(f"sub {row_scales}, {self.lhs}, {row_scales}", f"li {row}, 0")
            top = self._label()
            self._add_row(home, row_scales, row)
            r.advance(home, self.tile.columns * WORD)
            r.advance(row_scales, WORD)
            r.advance(row, self.dot)
            r.emit(f"bne {home}, {last}, {top}")

    def _add_row(self, home: str, row_scales: str, row: str) -> None:
        """Each load runs beside a multiply, and an address between them would part the two."""
        r, lanes, fields = self.r, self.lanes, range(self.lanes.fields)
        dots, scales = r.take(len(fields)), r.take(len(fields))
        (count, step), row_scale = r.take(2), r.t1
        for j in fields:
            passed = len(fields) * self.scales if j + self.together >= len(fields) else 0
            r.point(dots[j], "sp", self.sweep + j * self.field + passed)
            r.emit(f"add {dots[j]}, {dots[j]}, {row}")
            r.point(scales[j], "sp", len(fields) * self.field + j * self.scales + self.offsets)
        r.emit(f"mv {count}, {self.block}", f"mv {self.cursor}, {row_scales}")
        r.emit(f"li {step}, {self.group}")
        self._move_sums(home, 0, to_memory=False)
        # The sums take the upper half of the registers, and one field's scales lie below them.
        load_dot = [f"vl2re{lanes.dot_bits}.v v{2 * j}, ({dots[j]})" for j in fields]
        load_scales = [f"vl{lanes.registers(32)}re32.v v12, ({each})" for each in scales]
        r.emit(*load_dot)
        top = self._label()
        r.emit(*(f"add {each}, {each}, {step}" for each in dots))
        self._configure(lanes.dot_bits)
        r.emit(f"lw {row_scale}, 0({self.cursor})")
        self._separate()
        r.emit(load_scales[-1])
        if lanes.dot_bits == 32:
            products, multiply = [f"v{2 * j}" for j in fields], "vmul.vx"
        else:
            products, multiply = [f"v{4 + 4 * j}" for j in fields], "vwmul.vx"
        r.emit(*(f"{multiply} {products[j]}, v{2 * j}, {row_scale}" for j in reversed(fields)))
        self._configure(32)
        for j in reversed(fields):
            r.emit(f"vwmacc.vv {self.sums[j]}, {products[j]}, v12")
            r.emit(*load_scales[j - 1 : j] * (j > 0), load_dot[j])
        r.emit(*(f"add {each}, {each}, {step}" for each in scales))
        r.advance(self.cursor, self.group_lines * self.tile.height * WORD)
        r.emit(f"addi {count}, {count}, -{self.group_lines}", f"bgtz {count}, {top}")
        if lanes.has_offsets:
            self._add_offsets(row_scales, dots, count, step)
        self._move_sums(home, 0, to_memory=True)

    def _add_offsets(self, row_scales: str, offsets: Sequence[str], count: str, step: str) -> None:
        """One row's. Each field's are loaded a group ahead."""
        r, size, total = self.r, self.lanes.registers(32), self.r.t1
        loads = [f"vl{size}re32.v v{j * size}, ({each})" for j, each in enumerate(offsets)]
        for j, each in enumerate(offsets):
            r.point(each, "sp", len(offsets) * self.field + j * self.scales)
        r.emit(*loads, f"mv {count}, {self.block}", f"mv {self.cursor}, {row_scales}")
        top = self._label()
        r.emit(f"lw {r.t0}, 0({self.cursor})", f"lw {total}, {WORD // 2}({self.cursor})")
        r.emit(*(f"add {each}, {each}, {step}" for each in offsets))
        self._scale_total(total, r.t0)
        r.advance(self.cursor, self.group_lines * self.tile.height * WORD)
        r.emit(f"addi {count}, {count}, -{self.group_lines}")
        for j, load in enumerate(loads):
            r.emit(f"vwmacc.vx {self.sums[j]}, {total}, v{j * size}", load)
        r.emit(f"bgtz {count}, {top}")


def _source(lanes: _Lanes, tile: TileShape) -> str:
    routine = Routine()
    for rows in passes(tile.rows, lanes.most_rows):
        with routine.borrowing():
            (_Rows if len(rows) > 1 else _OneRow)(routine, lanes, tile, rows).write()
    return routine.finish(tile.name)


def _stack_bytes(lanes: _Lanes, tile: TileShape) -> int:
    buffered = (rows for rows in passes(tile.rows, lanes.most_rows) if len(rows) > 1)
    return max((_Rows(Routine(), lanes, tile, rows).stack_bytes for rows in buffered), default=0)


def _tile(format: Format, vlen: int, *core: str) -> Tile:
    lanes = _Lanes.of(format, gathers=bool(core))
    columns = vlen // lanes.packing.rhs_layout.bits
    costs = {(rows, columns): rows + _OVERHEAD for rows in range(1, lanes.most_rows + 1)}
    source, needs = partial(_source, lanes), frozenset({"riscv64", *core})
    return Tile(
        lanes.packing,
        source,
        "assembly",
        needs,
        vlen,
        width=columns,
        costs=costs,
        skips_padding=True,
        stack_bytes=partial(_stack_bytes, lanes),
    )


TILES = [_tile(each, vlen) for each in GROUPED for vlen in VLENS]
TILES += itertools.starmap(
    _tile, itertools.product(filter(fits_bytes, GROUPED), VLENS, SLOW_STARTERS)
)
