"""Tiles for processors with RVV 1.0. They keep to Zve64d, and to loads of unit stride."""

from abc import abstractmethod
from dataclasses import replace

from tvm_qwen.numerics.formats import FIXED, FMA_BLOCK, FUSED, GROUPED, INT8, SEQUENTIAL, Format
from tvm_qwen.numerics.packing import Packing
from tvm_qwen.schedules.tiles.routine import LINES
from tvm_qwen.schedules.tiles.vector import REGISTERS, WORD_BITS, WORD_BYTES, Pass, TileSeries
from tvm_qwen.schedules.tiles.vector_groups import Groups, signed
from tvm_qwen.target.board import VLENS

# Elements of K in one round of the innermost loop.
_UNROLL = 8
# A widening instruction doubles its group, and a group has at most eight registers.
_WIDEST_TO_WIDEN = 4


class _OuterProducts(TileSeries):
    """Row i sums in the i-th register group. The last groups hold the right operand."""

    # Registers of sums for one of operands.
    widening = 1

    @abstractmethod
    def unpack(self, p: Pass) -> list[list[str]]:
        """For each element of K in a line of rhs, the instructions that make it ready."""

    @abstractmethod
    def multiply(self, p: Pass, total: str, scalar: str) -> list[str]:
        """Adds a scalar times the element that is ready to a row's sums."""

    def scalar(self, p: Pass, row: int, k: int) -> tuple[str, int]:
        """What loads an element of the left operand, and its offset."""
        return "flw" if self.packing.format.is_float else "lw", p.lhs_offset(row, k)

    def totals(self, p: Pass) -> list[str]:
        return [f"v{row * self.widening * p.lmul}" for row in range(len(p.rows))]

    def clear(self, p: Pass) -> None:
        p.emit(*(f"vmv.v.i {total}, 0" for total in self.totals(p)))

    def move_sums(self, p: Pass, instruction: str) -> None:
        for row, total in enumerate(self.totals(p)):
            p.emit(f"{instruction} {total}, {p.sums_address(row)}")

    def round(self, p: Pass, lines: int) -> None:
        """Each scalar is loaded an element ahead, so that an in-order core need not wait for it."""
        elements = self.unpack(p) * lines

        def fetch(row: int, k: int) -> None:
            if k < len(elements):
                load, offset = self.scalar(p, row, k)
                p.emit(f"{load} {p.scalars[row]}, {offset}({p.lhs})")

        for k, instructions in enumerate(elements):
            p.emit(*instructions)
            for row in range(len(p.rows)) if k == 0 else ():
                fetch(row, 0)
            for row, total in enumerate(self.totals(p)):
                p.emit(*self.multiply(p, total, p.scalars[row]))
                fetch(row, k + 1)
        p.routine.advance(p.lhs, self.scalar(p, 0, len(elements))[1])

    def sweep(self, p: Pass) -> None:
        """As many lines of rhs as `count` says."""
        lines = _UNROLL // len(self.unpack(p))
        p.emit(f"addi {p.count}, {p.count}, -{lines - 1}")
        with p.unless(f"blez {p.count}"), p.repeat(p.count, lines):
            self.round(p, lines)
        p.emit(f"addi {p.count}, {p.count}, {lines - 1}")
        with p.unless(f"blez {p.count}"), p.repeat(p.count):
            self.round(p, 1)


class _Floats(_OuterProducts):
    overhead = 1.0

    def unpack(self, p: Pass) -> list[list[str]]:
        return [[f"vle32.v {p.last_group(1)}, ({p.rhs})", p.next_line()]]


class _Fused(_Floats):
    packing = Packing.usual(FUSED)

    def most_rows(self, lmul: int) -> int:
        return REGISTERS // lmul - 1

    def multiply(self, p: Pass, total: str, scalar: str) -> list[str]:
        return [f"vfmacc.vf {total}, {scalar}, {p.last_group(1)}"]

    def write(self, p: Pass) -> None:
        p.configure(len(p.columns), p.lmul)
        p.emit(f"mv {p.left}, {LINES}")
        with p.repeat(p.left, FMA_BLOCK):
            p.emit(f"li {p.count}, {FMA_BLOCK}")
            with p.unless(f"bge {p.left}, {p.count}"):
                p.emit(f"mv {p.count}, {p.left}")
            self.clear(p)
            self.sweep(p)
            for row, block in enumerate(self.totals(p)):
                home, total = p.sums_address(row), p.last_group(1)
                p.emit(f"vle32.v {total}, {home}", f"vfadd.vv {block}, {total}, {block}")
                p.emit(f"vse32.v {block}, {home}")


class _FusedInFours(_Fused):
    """For the cores whose models take longer over one group of eight registers than two of four."""

    cores = ("spacemit-x60", "tt-ascalon-d8")
    lmuls = (1, 2, 4)


class _Sequential(_Floats):
    packing = Packing.usual(SEQUENTIAL)

    def most_rows(self, lmul: int) -> int:
        return REGISTERS // lmul - 2

    def multiply(self, p: Pass, total: str, scalar: str) -> list[str]:
        product = p.last_group(2)
        return [
            f"vfmul.vf {product}, {p.last_group(1)}, {scalar}",
            f"vfadd.vv {total}, {total}, {product}",
        ]

    def write(self, p: Pass) -> None:
        p.configure(len(p.columns), p.lmul)
        self.move_sums(p, "vle32.v")
        p.emit(f"mv {p.count}, {LINES}")
        self.sweep(p)
        self.move_sums(p, "vse32.v")


class _Fixed(_OuterProducts):
    """For host_simd.py's layout: a column's pair is loaded whole, and narrowed to each half."""

    packing = Packing.usual(FIXED)
    lmuls = (1, 2, _WIDEST_TO_WIDEN)
    widening, overhead = 2, 1.5

    def most_rows(self, lmul: int) -> int:
        return (REGISTERS // lmul - 3) // 2

    def unpack(self, p: Pass) -> list[list[str]]:
        pairs, half = p.last_group(2), p.last_group(3)
        return [
            [f"vle64.v {pairs}, ({p.rhs})", p.next_line(), f"vnsrl.wi {half}, {pairs}, 0"],
            [f"vnsrl.wx {half}, {pairs}, {p.routine.t1}"],
        ]

    def multiply(self, p: Pass, total: str, scalar: str) -> list[str]:
        return [f"vwmacc.vx {total}, {scalar}, {p.last_group(3)}"]

    def write(self, p: Pass) -> None:
        p.configure(len(p.columns), p.lmul)
        self.move_sums(p, "vle64.v")
        p.emit(f"li {p.routine.t1}, 32", f"mv {p.count}, {LINES}")
        self.sweep(p)
        self.move_sums(p, "vse64.v")


class _Scaled(_OuterProducts):
    """A group is summed in 32 bits. Each weight is shifted out of its word once, for all rows."""

    # The register groups that unpacking takes.
    busy = 2

    @abstractmethod
    def load_scales(self, p: Pass, first: int, scales: str, spare: str) -> None:
        """Of the group that has just been summed, from the pass's column `first`."""

    def most_rows(self, lmul: int) -> int:
        return (REGISTERS - max(self.busy * lmul, 3 * min(lmul, _WIDEST_TO_WIDEN))) // lmul

    def multiply(self, p: Pass, total: str, scalar: str) -> list[str]:
        return [f"vmacc.vx {total}, {scalar}, {p.last_group(2)}"]

    def sum_group(self, p: Pass, weight_lines: int) -> None:
        self.clear(p)
        lines = _UNROLL // len(self.unpack(p))
        p.emit(f"li {p.count}, {weight_lines}")
        with p.repeat(p.count, lines):
            self.round(p, lines)

    def add_scaled(self, p: Pass) -> None:
        """Adds the group to the sums in memory, in halves if it is too wide to widen."""
        lmul = min(p.lmul, _WIDEST_TO_WIDEN)
        wide, scales = (f"v{REGISTERS - groups * lmul}" for groups in (2, 3))
        for first in range(0, len(p.columns), lmul * p.lanes):
            if lmul < p.lmul:
                p.configure(min(len(p.columns) - first, lmul * p.lanes), lmul)
            self.load_scales(p, first, scales, wide)
            for row in range(len(p.rows)):
                home, dots = p.sums_address(row, first), f"v{row * p.lmul + first // p.lanes}"
                p.emit(f"vle64.v {wide}, {home}", f"vwmacc.vv {wide}, {dots}, {scales}")
                p.emit(f"vse64.v {wide}, {home}")
        if lmul < p.lmul:
            p.configure(len(p.columns), p.lmul)


class _Int8(_Scaled):
    packing = Packing.usual(INT8)
    overhead = 2.25

    def unpack(self, p: Pass) -> list[list[str]]:
        words, weights = p.last_group(1), p.last_group(2)
        # Flipping a biased byte's top bit leaves the weight in two's complement.
        load = [f"vle32.v {words}, ({p.rhs})", p.next_line()]
        load.append(f"vxor.vx {words}, {words}, {p.routine.t1}")
        first, *others = (signed(weights, words, at, 8) for at in range(0, WORD_BITS, 8))
        return [load + first, *others]

    def load_scales(self, p: Pass, first: int, scales: str, spare: str) -> None:
        p.emit(f"vle32.v {scales}, {p.routine.address(p.rhs, first * WORD_BYTES)}")

    def write(self, p: Pass) -> None:
        p.configure(len(p.columns), p.lmul)
        p.emit(
            f"li {p.routine.t1}, {self.packing.rhs_layout.bias * 0x01010101:#x}",
            f"mv {p.left}, {LINES}",
        )
        with p.repeat(p.left, self.packing.lhs_lines(1)):
            self.sum_group(p, self.packing.rhs.group_lines)
            self.add_scaled(p)
            p.emit(p.next_line())


class _Grouped(_Scaled):
    def __init__(self, format: Format) -> None:
        self.packing = Packing.usual(format)
        self.busy = 3 if self.packing.field.zero_bits else 2
        self.overhead = self.busy + 0.25

    def scalar(self, p: Pass, row: int, k: int) -> tuple[str, int]:
        return Groups(p).activation(row, k)

    def unpack(self, p: Pass) -> list[list[str]]:
        words, weights, bits = p.last_group(1), p.last_group(2), self.packing.rhs_layout.bits
        less = [f"vsub.vv {weights}, {weights}, {p.last_group(3)}"] * bool(
            self.packing.field.zero_bits
        )
        first, *others = (signed(weights, words, n, bits) + less for n in range(0, WORD_BITS, bits))
        return [[f"vle32.v {words}, ({p.rhs})", p.next_line(), *first], *others]

    def load_scales(self, p: Pass, first: int, scales: str, spare: str) -> None:
        groups = Groups(p)
        p.emit(f"vle32.v {spare}, {p.routine.address(groups.line, first * WORD_BYTES)}")
        groups.scales(scales, spare)

    def write(self, p: Pass) -> None:
        groups = Groups(p)
        p.configure(len(p.columns), p.lmul)
        with groups.each():
            if self.packing.field.zero_bits:
                p.emit(f"vle32.v {p.last_group(3)}, ({groups.line})")
                groups.zeros(p.last_group(3))
            self.sum_group(p, self.packing.rhs.group_lines)
            for row, dots in enumerate(self.totals(p)):
                p.emit(f"vmul.vx {dots}, {dots}, {groups.load_row_scale(row)}")
            self.add_scaled(p)


# An offset needs the rows' totals, which this layout lacks. So the scalar tiles stand in.
_FORMATS = [each for each in GROUPED if not Packing.usual(each).field.offset_bits]
_SERIES = (_Fused(), _Sequential(), _Fixed(), _Int8(), *map(_Grouped, _FORMATS))
TILES = [series.tile(vlen) for series in _SERIES for vlen in VLENS]
TILES += [
    replace(_FusedInFours().tile(256), needs=frozenset({"riscv64", core}))
    for core in _FusedInFours.cores
]
