"""Formats in which each short group along K has an integer scale, on both sides of the product.

They are `int4`, all that take 8-bit activations, and those that hold a file's own integers.
"""

import functools
import operator
import textwrap
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvm_qwen.schedules.formats.fixed import modular_sums
from tvm_qwen.schedules.formats.format import Expr, QuantizedFormat, Reader, Scaling
from tvm_qwen.schedules.formats.scale_search import best_scales
from tvm_qwen.system.arrays import Array

WORD_BITS = 32
# A row is first scaled to this many bits, as in `int8`. Each group then drops those that it must.
ROW_BITS = 18


def _unsigned(word: Any, offset: Any, bits: int) -> Any:
    """Of an array or of an expression."""
    return word >> offset & (1 << bits) - 1


def _signed(word: Any, offset: Any, bits: int) -> Any:
    half = 1 << bits - 1
    return (_unsigned(word, offset, bits) ^ half) - half


def _words(fields: Array, bits: int) -> Array:
    """Joins the last axis into words, with the first field lowest."""
    count = WORD_BITS // bits
    if bits in (8, 16):
        return np.ascontiguousarray(_padded(fields, count), f"<i{bits // 8}").view("<i4")
    if bits == 4:
        nibbles = fields.astype(np.int8, copy=False)
        return _words(nibbles[..., ::2] & 15 | nibbles[..., 1::2] << 4, 8)
    fields = _padded(fields.astype(np.int64) & (1 << bits) - 1, count)
    shifted = fields.reshape(*fields.shape[:-1], -1, count) << bits * np.arange(count)
    return np.asarray(shifted.sum(axis=-1).astype(np.int32))


def _fields(words: Array, bits: int) -> Array:
    offsets = np.arange(0, WORD_BITS - bits + 1, bits, dtype=np.int32)
    fields = words if bits == WORD_BITS else _signed(words[..., None], offsets, bits)
    return np.asarray(fields).reshape(*words.shape[:-1], -1)


def _padded(x: Array, multiple: int, axis: int = -1) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple)
    return np.pad(x, widths) if widths[axis][1] else x


@dataclass(frozen=True)
class ScaleField:
    """A group's scale, from its low bit up: a signed mantissa, an exponent, and a zero point."""

    mantissa_bits: int
    exponent_bits: int = 0
    zero_bits: int = 0

    @property
    def bits(self) -> int:
        return self.mantissa_bits + self.exponent_bits + self.zero_bits

    @property
    def per_word(self) -> int:
        return WORD_BITS // self.bits

    @property
    def stride(self) -> int:
        return WORD_BITS // self.per_word

    def nearest(self, scales: Array) -> Array:
        """The nearest scales that a field can hold."""
        return np.asarray(np.ldexp(*self._split(scales)))

    def _split(self, scales: Array) -> tuple[Array, Array]:
        size_bits = self.mantissa_bits - 1
        exponents = np.clip(np.frexp(scales)[1] - size_bits, 0, (1 << self.exponent_bits) - 1)
        limit = (1 << size_bits) - 1
        return np.clip(np.rint(np.ldexp(scales, -exponents)), -limit, limit), exponents

    def encode(self, scales: Array, zeros: Array | None) -> Array:
        mantissas, exponents = self._split(scales)
        fields = _unsigned(mantissas.astype(np.int32), 0, self.mantissa_bits)
        fields |= exponents << self.mantissa_bits
        if zeros is not None:
            fields |= zeros.astype(np.int32) << self.bits - self.zero_bits
        return np.asarray(fields)

    def scale(self, field: Any) -> Any:
        mantissa = _signed(field, 0, self.mantissa_bits)
        if not self.exponent_bits:
            return mantissa
        return mantissa * (
            (field & 0 | 1) << _unsigned(field, self.mantissa_bits, self.exponent_bits)
        )

    def less_zero(self, levels: Any, field: Any) -> Any:
        if not self.zero_bits:
            return levels
        return levels - _signed(field, self.bits - self.zero_bits, self.zero_bits)


# Three to a word, which pays for each column's shift within 4.5 bits a weight.
SHORT = ScaleField(10)
# Holds any FP16 scale that lies within 2^8 of its column's largest, exactly.
HALF = ScaleField(12, 4)
HALF_AND_ZERO = ScaleField(12, 4, 4)


class Grouped(QuantizedFormat):
    """Weights come in runs: a line of scales, and then the levels of each group that it serves."""

    operand_dtype, sum_dtype = "int32", "uint64"
    lhs_cell, rhs_cell = 2, 1
    column_multiple = 2
    row_scaling = Scaling("largest", ROW_BITS)
    balance = "typical"
    # No product exceeds 2^(ROW_BITS + 27).
    max_depth = 1 << 18

    def __init__(
        self, name: str, bits: int, field: ScaleField, activation_bits: int, group: int = 32
    ) -> None:
        self.name, self.label = name, name.replace("-", "_")
        self.bits, self.field, self.step = bits, field, group
        self.activation_bits, self.activation_limit = (
            activation_bits,
            (1 << activation_bits - 1) - 1,
        )
        self.is_searched = bits == 4
        # What an activation takes in memory.
        self.slot_bits = 8 if activation_bits == 8 else 16
        self.weight_lines = group * bits // WORD_BITS
        self.activation_lines = group * self.slot_bits // (self.lhs_cell * WORD_BITS)
        self.run_lines = 1 + field.per_word * self.weight_lines
        self.rhs_lines_per_step = 1 + self.weight_lines
        # Of a column's largest scale.
        self.scale_bits = (
            26 - bits + (bits == 8) if field.exponent_bits else field.mantissa_bits - 1
        )
        self.weight_scaling = Scaling("largest", self.scale_bits + bits - 1)
        self.most_row_scale = -(-(1 << ROW_BITS) // self.activation_limit)
        self.any_lhs = (
            f"line % {self.activation_lines + 1} == {self.activation_lines}"
            f" ? tq_any_integer(1, {self.most_row_scale})"
            f" : tq_any_fields({self.slot_bits}, -{self.activation_limit}, {self.activation_limit})"
        )
        # Any word is also a line of scales.
        self.any_rhs = f"tq_any_fields({bits}, -{1 << bits - 1}, {(1 << bits - 1) - 1})"
        self.layout, self.loops = _layout(self), _loops(self)

    @property
    def lhs_lines_per_step(self) -> int:
        return self.activation_lines + 1

    @property
    def depth_multiple(self) -> int:
        return self.step * self.field.per_word

    def rhs_lines(self, lhs_lines: int) -> int:
        groups = lhs_lines // self.lhs_lines_per_step
        return groups * self.weight_lines + -(-groups // self.field.per_word)

    def default_tile(self, rows: int, columns: int) -> tuple[int, int]:
        return min(rows, 2), 32 if columns >= 32 else 16

    # The weights.

    def _quantized(self, columns: Array, importance: Array | None) -> tuple[Array, Array]:
        """Levels [..., groups, step] and scales [..., groups, 1]."""
        groups, highest = self._groups(columns), (1 << self.bits - 1) - 1
        if not self.is_searched:
            largest = np.abs(groups).max(axis=-1, keepdims=True)
            scales = self.field.nearest(np.ceil(largest / highest))
        else:
            weights = None if importance is None else self._groups(importance)
            scales = best_scales(groups, weights, self.field.nearest)
        levels = np.rint(groups / np.where(scales == 0, np.inf, scales))
        return np.clip(levels, -highest - 1, highest, out=levels), scales

    def _groups(self, x: Array) -> Array:
        return _padded(x, self.step).reshape(*x.shape[:-1], -1, self.step)

    def encode(self, columns: Array, importance: Array | None = None) -> Array:
        levels, scales = self._quantized(columns, importance)
        return self.encode_levels(levels.reshape(*columns.shape[:-1], -1), scales[..., 0])

    def rounded(self, columns: Array, importance: Array | None = None) -> Array:
        levels, scales = self._quantized(columns, importance)
        return (levels * scales).reshape(*columns.shape[:-1], -1)[..., : columns.shape[-1]]

    def encode_levels(self, levels: Array, scales: Array, zeros: Array | None = None) -> Array:
        """The words of levels [..., K] in whole groups, with a scale and a zero point for each."""
        heads = _words(self.field.encode(scales, zeros), self.field.stride)
        words = _words(levels, self.bits)
        bodies = _padded(words, self.run_lines - 1).reshape(*heads.shape, -1)
        runs = np.concatenate([heads[..., None], bodies], axis=-1)
        return runs.reshape(*heads.shape[:-1], -1)[..., : heads.shape[-1] + words.shape[-1]]

    def decode(self, words: Array) -> Array:
        *leading, lines = words.shape
        runs = _padded(words, self.run_lines).reshape(*leading, -1, self.run_lines)
        fields = _fields(runs[..., 0], self.field.stride)[..., None]
        levels = _fields(runs[..., 1:], self.bits).reshape(*leading, -1, self.step)
        weights = self.field.less_zero(levels, fields) * self.field.scale(fields)
        depth = (lines - runs.shape[-2]) * WORD_BITS // self.bits
        return np.asarray(weights).reshape(*leading, -1)[..., :depth]

    def weight(self, column: Reader, k: Expr) -> Expr:
        field = self._field(column, k // self.step)
        level = self._level(column, k // self.step, k % self.step)
        return (self.field.less_zero(level, field) * self.field.scale(field)).astype(self.sum_dtype)

    def _field(self, column: Reader, group: Expr) -> Expr:
        word = column(group // self.field.per_word * self.run_lines, 0).astype("int64")
        return word >> group % self.field.per_word * self.field.stride

    def _level(self, column: Reader, group: Expr, k: Expr) -> Expr:
        per_word = WORD_BITS // self.bits
        line = group * self.weight_lines + group // self.field.per_word + 1 + k // per_word
        return _signed(column(line, 0).astype("int64"), k % per_word * self.bits, self.bits)

    # The activations.

    def rounded_rows(self, rows: Array) -> Array:
        groups = self._groups(np.rint(rows))
        largest = np.abs(groups).max(axis=-1, keepdims=True)
        scales = np.maximum(np.ceil(largest / self.activation_limit), 1)
        rounded = np.floor(groups / scales + 0.5) * scales
        return np.asarray(rounded.reshape(*rows.shape[:-1], -1)[..., : rows.shape[-1]])

    def encode_rows(self, levels: Array, scales: Array) -> Array:
        """The words of levels [..., groups, step] and scales [..., groups, 1]."""
        parts = _words(levels, self.slot_bits), *[scales.astype(np.int32)] * self.lhs_cell
        return np.concatenate(parts, axis=-1).reshape(*levels.shape[:-2], -1)

    def decode_rows(self, words: Array) -> Array:
        groups = words.reshape(*words.shape[:-1], -1, self.lhs_lines_per_step * self.lhs_cell)
        levels = _fields(groups[..., : -self.lhs_cell], self.slot_bits)
        return np.asarray(levels * groups[..., -self.lhs_cell, None]).reshape(*words.shape[:-1], -1)

    # The product.

    def term(self, row: Reader, column: Reader, line: Expr) -> Expr:
        lines, per_word = self.activation_lines, WORD_BITS // self.slot_bits
        group, place = line // (lines + 1), line % (lines + 1)
        field, per_line = self._field(column, group), self.lhs_cell * per_word

        def product(n: int) -> Expr:
            word = row(line, n // per_word).astype("int64")
            level = self._level(column, group, place % lines * per_line + n)
            activation = _signed(word, n % per_word * self.slot_bits, self.slot_bits)
            return activation * self.field.less_zero(level, field)

        dot = functools.reduce(operator.add, map(product, range(per_line)))
        # The line that holds the row's scale adds nothing.
        row_scale = row(group * (lines + 1) + lines, 0).astype("int64") * (1 - place // lines)
        return (dot * row_scale * self.field.scale(field)).astype(self.sum_dtype)

    def sums(self, rows: Array, columns: Array) -> Array:
        return modular_sums(rows, columns)


def _layout(f: Grouped) -> str:
    field = f.field
    parts = [f"a signed mantissa of {field.mantissa_bits} bits"]
    if field.exponent_bits:
        parts.append(f"{field.exponent_bits} bits that say how far it is shifted left")
    if field.zero_bits:
        parts.append(f"a signed zero point of {field.zero_bits} bits, to be taken off each weight")
    notes = (
        f"The last run may have fewer groups. From its low bit, a column's scale is "
        f"{', then '.join(parts)}. Activations and weights are in two's complement, with the first "
        "lowest in its word. A group's dot product times the row's scale fits 32 bits, signed. "
        "Sums are modulo 2^64, so any order will do."
    )
    return f"""\
K comes in groups of {f.step} elements, so `lines` is a multiple of {f.lhs_lines_per_step}. \
For each group:

  lhs [{f.activation_lines}][ROWS][2]   activations as int{f.slot_bits}_t, at most \
{f.activation_limit} in size
      [1][ROWS][2]   then in the first word the row's scale, from 1 to {f.most_row_scale}

For each run of {field.per_word} groups:

  rhs [1][panel]     a column's scales, of {field.stride} bits each, the first lowest
      [{f.run_lines - 1}][panel]    then its weights, of {f.bits} bits each

{textwrap.fill(notes, 96)}"""


def _loops(f: Grouped) -> str:
    def signed(word: str, offset: str | int, bits: int) -> str:
        rest = WORD_BITS - bits
        up = rest - offset if isinstance(offset, int) else f"({rest} - {offset})"
        return f"((int32_t)({word} << {up}) >> {rest})"

    field, slots, levels = f.field, WORD_BITS // f.slot_bits, WORD_BITS // f.bits
    scale, zero = signed("field", 0, field.mantissa_bits), ""
    if field.exponent_bits:
        scale += f" * (1 << (field >> {field.mantissa_bits} & {(1 << field.exponent_bits) - 1}))"
    if field.zero_bits:
        offset = field.bits - field.zero_bits
        zero = f"\n        weight -= {signed('field', offset, field.zero_bits)};"
    return f"""\
for (int64_t group = 0; group < lines / {f.lhs_lines_per_step}; group++) {{
  const int32_t *activations = lhs + group * {f.lhs_lines_per_step} * ROWS * 2;
  const int32_t *row_scales = activations + {f.activation_lines} * ROWS * 2;
  const int32_t *scales = rhs + group / {field.per_word} * {f.run_lines} * panel;
  const int32_t *weights = scales + (1 + group % {field.per_word} * {f.weight_lines}) * panel;
  for (int i = 0; i < ROWS; i++) {{
    for (int j = 0; j < COLUMNS; j++) {{
      uint32_t field = (uint32_t)scales[j] >> (group % {field.per_word} * {field.stride});
      int32_t dot = 0;
      for (int k = 0; k < {f.step}; k++) {{
        uint32_t a = activations[(k / {2 * slots} * ROWS + i) * 2 + k / {slots} % 2];
        uint32_t b = weights[k / {levels} * panel + j];
        int32_t activation = {signed("a", f"k % {slots} * {f.slot_bits}", f.slot_bits)};
        int32_t weight = {signed("b", f"k % {levels} * {f.bits}", f.bits)};{zero}
        dot += activation * weight;
      }}
      int64_t scale = {scale};
      sums[i * COLUMNS + j] += (uint64_t)(dot * row_scales[i * 2] * scale);
    }}
  }}
}}"""


# With 12 bits, one 64-bit multiply sums three products. schedules/tiles/riscv_grouped.py has how.
_FOUR_BITS = [
    Grouped(name + suffix, 4, field, activation_bits, group)
    for name, field, group in (
        ("int4", SHORT, 32),
        ("int4-f16", HALF, 32),
        ("int4-zero", HALF_AND_ZERO, 32),
        ("int4-zero-g16", HALF_AND_ZERO, 16),
    )
    for suffix, activation_bits in (("", 12), ("-a8", 8))
]
FORMATS = (*_FOUR_BITS, Grouped("int8-f16", 8, HALF, 16), Grouped("int8-a8", 8, HALF, 8))
