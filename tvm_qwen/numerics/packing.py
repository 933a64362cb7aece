"""A format with a layout for each operand: all that a kernel and its tile must agree on."""

import functools
import operator
from dataclasses import dataclass
from typing import Any, Self

from tvm_qwen.numerics.bfloat import BfloatStream
from tvm_qwen.numerics.formats import BFLOAT, FORMATS, WINOGRAD, Format
from tvm_qwen.numerics.layout import WORD_BITS, Layout, Reader, Stream
from tvm_qwen.numerics.numbers import ScaleField


@dataclass(frozen=True)
class Packing:
    format: Format
    lhs_layout: Layout
    rhs_layout: Layout

    @classmethod
    @functools.cache
    def usual(cls, format: Format) -> Self:
        """That of the scalar tiles: 64 bits of a row in a cell, and a word of quantised weights."""
        if not format.is_quantized:
            layout = Layout(1 if format.is_float else 2)
            return cls(format, layout, layout)
        lhs_bits = _field_bits(format.activations.bits)
        depth, bits = WORD_BITS // format.weights.bits, format.weights.bits
        rhs = cls.of_depth(format, depth).rhs_layout
        # Narrow activations share a multiply along K. One that fills a word meets the bytes of two
        # columns instead, whose bias leaves no sign to extend.
        if (lhs_bits, bits) == (WORD_BITS, 8):
            rhs = Layout(depth, bits, bias=1 << bits - 1)
        return cls(format, Layout(2 * WORD_BITS // lhs_bits, lhs_bits), rhs)

    @classmethod
    def of_depth(cls, format: Format, depth: int) -> Self:
        """With `depth` neighbours along K together on both sides, as a matrix unit takes them."""
        weights = format.weights
        # The harts pack rows at the same time, so no two may share a word.
        lhs = Layout(depth, max(_field_bits(format.activations.bits), WORD_BITS // depth))
        if weights.field is None:
            return cls(format, lhs, Layout(depth))
        per_word, words = WORD_BITS // weights.field.bits, depth * weights.bits // WORD_BITS
        scale_bits = WORD_BITS // (per_word if words else min(per_word, 2))
        rhs = Layout(
            depth, weights.bits, 0, scale_bits, max(1, per_word * words), scales_first=True
        )
        return cls(format, lhs, rhs)

    def to_attribute(self) -> tuple[str, Layout, Layout]:
        return self.format.name, self.lhs_layout, self.rhs_layout

    @classmethod
    def from_attribute(cls, attribute: Any) -> Self:
        name, lhs, rhs = attribute
        return cls(FORMATS[name], Layout(*lhs), Layout(*rhs))

    @functools.cached_property
    def lhs(self) -> Stream:
        return Stream(self.format.activations, self.lhs_layout)

    @functools.cached_property
    def rhs(self) -> Stream:
        stream = BfloatStream if self.format is BFLOAT else Stream
        return stream(self.format.weights, self.rhs_layout)

    @property
    def field(self) -> ScaleField:
        """That of quantised weights."""
        assert self.format.weights.field
        return self.format.weights.field

    @property
    def for_winograd(self) -> "Packing":
        """The same operands under Winograd's product, where that gives the same sums."""
        return Packing.usual(WINOGRAD) if self == Packing.usual(FORMATS["fixed"]) else self

    @property
    def step(self) -> int:
        """K is padded to a multiple of this."""
        return max(self.lhs.step, self.rhs.step)

    @property
    def depth_multiple(self) -> int:
        """Where K can be cut between two calls of a tile, with no change to any bit."""
        return max(self.format.block, self.step, self.rhs.run_depth)

    @property
    def column_multiple(self) -> int:
        """A tile reads 64 bits of a line of quantised weights at a time, or at least a word."""
        if self == Packing.usual(self.format):
            return 2 if self.format.is_quantized else 1
        return self.rhs.narrowest_panel

    def lhs_lines(self, depth: int) -> int:
        """A tile's `lines`."""
        return self.lhs.lines(-(-depth // self.step) * self.step)

    def rhs_lines(self, lhs_lines: int) -> int:
        return self.rhs.lines(self.lhs.depth(lhs_lines))

    def term(self, rows: Reader, i: Any, columns: Reader, j: Any, panel: int, line: Any) -> Any:
        """What one line of the left operand adds to the sum of a row and a column, in TensorIR."""
        lhs, rhs, dtype = self.lhs, self.rhs, self.format.sum_dtype
        step, place = line // lhs.run_lines, line % lhs.run_lines
        first = place % lhs.group_lines * lhs.layout.depth
        ks = [first + n for n in range(lhs.layout.depth)]
        a = [lhs.level(rows, 0, i, step, k).astype(dtype) for k in ks]
        if lhs.numbers.field is None or (field := rhs.numbers.field) is None:
            b = [rhs.value(columns, panel, j, step * lhs.step + k).astype(dtype) for k in ks]
            if self.format.counts_pairs:
                return (a[0] + b[1]) * (a[1] + b[0])
            return functools.reduce(operator.add, map(operator.mul, a, b))
        held = rhs.scale_field(columns, panel, j, step)
        b = [rhs.level(columns, panel, j, step, k).astype(dtype) for k in ks]
        # The line that holds the row's scale adds nothing.
        scale = lhs.scale_field(rows, 0, i, step) * (1 - place // lhs.group_lines)
        dot = functools.reduce(operator.add, map(operator.mul, a, b))
        term = dot * (scale * field.scale(held)).astype(dtype)
        if field.has_offset:
            term += functools.reduce(operator.add, a) * (scale * field.offset(held)).astype(dtype)
        return term


def _field_bits(bits: int) -> int:
    return 1 << (bits - 1).bit_length()
