"""`int8`: 8-bit weights that share an integer scale in groups, by 19-bit activations."""

import math

import numpy as np

from tvm_qwen.schedules.formats.fixed import modular_sums
from tvm_qwen.schedules.formats.format import Expr, QuantizedFormat, Reader, Scaling
from tvm_qwen.system.arrays import Array

# A cell holds four weights, each plus BIAS, and the line after a group's weights holds its scales.
GROUP = 64
WEIGHT_LINES = GROUP // 4
BIAS = 128
WEIGHT_LIMIT = 127
ACTIVATION_BITS = 18
# A weight times its group's scale is a number of this many bits.
_SCALED_BITS = 22
_SCALE_LIMIT = math.ceil(2**_SCALED_BITS / WEIGHT_LIMIT)
# From here on, padding to a wider tile costs less than the tile gains.
_WIDE_COLUMNS = 512


class Int8(QuantizedFormat):
    name = label = "int8"
    operand_dtype, sum_dtype = "int32", "uint64"
    lhs_cell, rhs_cell = 2, 1
    step, rhs_lines_per_step = GROUP, WEIGHT_LINES + 1
    column_multiple = 2
    row_scaling = Scaling("largest", ACTIVATION_BITS)
    weight_scaling = Scaling("largest", _SCALED_BITS)
    balance = "typical"

    layout = f"""\
K comes in groups of {GROUP} elements, so `lines` is a multiple of {GROUP // 2}. For each group:

  lhs [{GROUP // 2}][ROWS][2]   two activations of each row in a line, at most \
2^{ACTIVATION_BITS} in size
  rhs [{WEIGHT_LINES}][panel]     four weights of each column in a word, the first in the low byte;
                      a byte is its weight, from -{WEIGHT_LIMIT} to {WEIGHT_LIMIT}, plus {BIAS}
      [1][panel]      then each column's scale for the group, from 1 to {_SCALE_LIMIT}

A group's dot product fits 32 bits, signed. Sums are modulo 2^64, so any order will do."""
    loops = f"""\
for (int64_t group = 0; group < lines / {GROUP // 2}; group++) {{
  const int32_t *activations = lhs + group * {GROUP} * ROWS;
  const int32_t *weights = rhs + group * {WEIGHT_LINES + 1} * panel;
  const int32_t *scales = weights + {WEIGHT_LINES} * panel;
  for (int i = 0; i < ROWS; i++) {{
    for (int j = 0; j < COLUMNS; j++) {{
      int64_t dot = 0;
      for (int k = 0; k < {GROUP}; k++) {{
        int64_t activation = activations[(k / 2 * ROWS + i) * 2 + k % 2];
        int64_t byte = ((uint32_t)weights[k / 4 * panel + j] >> (k % 4 * 8)) & 255;
        dot += activation * (byte - {BIAS});
      }}
      sums[i * COLUMNS + j] += (uint64_t)(dot * scales[j]);
    }}
  }}
}}"""
    any_lhs = f"tq_any_integer(-(1 << {ACTIVATION_BITS}), 1 << {ACTIVATION_BITS})"
    any_rhs = (
        f"line % {WEIGHT_LINES + 1} == {WEIGHT_LINES} ? tq_any_integer(1, {_SCALE_LIMIT})"
        f" : tq_any_fields(8, {BIAS - WEIGHT_LIMIT}, {BIAS + WEIGHT_LIMIT})"
    )

    def default_tile(self, rows: int, columns: int) -> tuple[int, int]:
        return min(rows, 2), 32 if rows == 1 and columns >= _WIDE_COLUMNS else 16

    def encode(self, columns: Array, importance: Array | None = None) -> Array:
        groups = columns.reshape(*columns.shape[:-1], -1, GROUP)
        scales = np.maximum(np.ceil(np.abs(groups).max(axis=-1, keepdims=True) / WEIGHT_LIMIT), 1)
        weights = np.ascontiguousarray(np.rint(groups / scales) + BIAS, np.uint8)
        words = np.concatenate([weights.view("<i4"), scales.astype(np.int32)], axis=-1)
        return words.reshape(*columns.shape[:-1], -1)

    def decode(self, words: Array) -> Array:
        groups = words.reshape(*words.shape[:-1], -1, WEIGHT_LINES + 1)
        weights = np.ascontiguousarray(groups[..., :-1]).view(np.uint8).astype(np.int32) - BIAS
        return np.asarray(weights * groups[..., -1:]).reshape(*words.shape[:-1], -1)

    def weight(self, column: Reader, k: Expr) -> Expr:
        group = k // GROUP * (WEIGHT_LINES + 1)
        byte = column(group + k % GROUP // 4, 0).astype("int64") >> k % 4 * 8 & 255
        scale = column(group + WEIGHT_LINES, 0).astype("int64")
        return ((byte - BIAS) * scale).astype(self.sum_dtype)

    def rounded(self, columns: Array, importance: Array | None = None) -> Array:
        depth = columns.shape[-1]
        largest = np.maximum.reduceat(np.abs(columns), np.arange(0, depth, GROUP), axis=-1)
        scales = np.maximum(np.ceil(largest / WEIGHT_LIMIT), 1).repeat(GROUP, axis=-1)[..., :depth]
        return np.asarray(np.rint(columns / scales) * scales)

    def sums(self, rows: Array, columns: Array) -> Array:
        return modular_sums(rows, columns)


FORMATS = (INT8 := Int8(),)
