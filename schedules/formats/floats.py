"""`fp32` and `fp32-seq`: floats as they are, summed in one fixed order."""

from typing import Any

import numpy as np

from tvm_qwen.schedules.formats.format import WeightFormat
from tvm_qwen.system.arrays import Array

# `fp32` sums this many products before it adds them to the total.
FMA_BLOCK = 128

_LAYOUT = """\
  lhs [lines][ROWS]    element k of row i is lhs[k * ROWS + i]
  rhs [lines][panel]   element k of column j is rhs[k * panel + j]
"""


class _Floats(WeightFormat):
    operand_dtype = sum_dtype = "float32"
    lhs_cell = rhs_cell = step = 1
    any_lhs = any_rhs = "tq_any_float()"

    def default_tile(self, rows: int, columns: int) -> tuple[int, int]:
        return (1, 16) if rows == 1 else (min(rows, 4), 4)


class Fused(_Floats):
    name, label = "fp32", "fma"
    layout = f"""\
{_LAYOUT}
The order decides the bits. Each block of {FMA_BLOCK} lines is summed from zero, in order, with
fused multiply-adds, and is then added to the sum."""
    loops = f"""\
for (int i = 0; i < ROWS; i++) {{
  for (int j = 0; j < COLUMNS; j++) {{
    for (int64_t first = 0; first < lines; first += {FMA_BLOCK}) {{
      float block = 0;
      for (int64_t k = first; k < lines && k < first + {FMA_BLOCK}; k++) {{
        block = __builtin_fmaf(lhs[k * ROWS + i], rhs[k * panel + j], block);
      }}
      sums[i * COLUMNS + j] += block;
    }}
  }}
}}"""

    @property
    def depth_multiple(self) -> int:
        return FMA_BLOCK

    def sums(self, rows: Array, columns: Array) -> Array:
        """A product of two float32 is exact in float64, which is how an FMA takes it."""
        return _in_order(rows, columns, np.float64, FMA_BLOCK)

    @staticmethod
    def sum_error(rows: Array, columns: Array) -> Array:
        """NumPy has no FMA, and in float64 a partial sum is now and then rounded the other way."""
        return np.asarray(2.0**-22 * (np.abs(rows) @ np.abs(columns).mT))


class Sequential(_Floats):
    name, label = "fp32-seq", "sequential"
    layout = f"""\
{_LAYOUT}
The order decides the bits. Each product is rounded to a float, and is then added to the sum, one
line after another."""
    loops = """\
for (int i = 0; i < ROWS; i++) {
  for (int j = 0; j < COLUMNS; j++) {
    for (int64_t k = 0; k < lines; k++) {
      sums[i * COLUMNS + j] += lhs[k * ROWS + i] * rhs[k * panel + j];
    }
  }
}"""

    def sums(self, rows: Array, columns: Array) -> Array:
        return _in_order(rows, columns, np.float32, rows.shape[-1])


def _in_order(rows: Array, columns: Array, product_dtype: Any, block_length: int) -> Array:
    a, b = (np.ascontiguousarray(np.moveaxis(x, -1, 0), product_dtype) for x in (rows, columns))
    total: Any = np.float32(0)
    for start in range(0, len(a), block_length):
        block: Any = np.float32(0)
        for k in range(start, min(start + block_length, len(a))):
            block = (block + a[k, ..., :, None] * b[k, ..., None, :]).astype(np.float32)
        total = total + block
    return np.asarray(total)


FORMATS = FUSED, SEQUENTIAL = Fused(), Sequential()
