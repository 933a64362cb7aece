"""`fixed`: pairs of int32, whose products are summed modulo 2^64."""

import itertools

import numpy as np

from tvm_qwen.schedules.formats.format import Expr, Reader, Scaling, WeightFormat
from tvm_qwen.system.arrays import Array

_LOOPS = """\
for (int i = 0; i < ROWS; i++) {
  for (int j = 0; j < COLUMNS; j++) {
    uint64_t sum = sums[i * COLUMNS + j];
    for (int64_t line = 0; line < lines; line++) {
      const int32_t *a = &lhs[(line * ROWS + i) * 2];
      const int32_t *b = &rhs[(line * panel + j) * 2];
      sum += %s;
    }
    sums[i * COLUMNS + j] = sum;
  }
}"""


class _Pairs(WeightFormat):
    name = "fixed"
    operand_dtype, sum_dtype = "int32", "uint64"
    lhs_cell = rhs_cell = step = 2
    row_scaling = weight_scaling = Scaling("euclidean", 31)
    layout = """\
  lhs [lines][ROWS][2]    element k of row i is lhs[(k / 2 * ROWS + i) * 2 + k % 2]
  rhs [lines][panel][2]   element k of column j is rhs[(k / 2 * panel + j) * 2 + k % 2]

Elements are signed, and take all 32 bits. Sums are modulo 2^64, so any order will do."""
    any_lhs = any_rhs = "tq_any_integer(-INT32_MAX, INT32_MAX)"

    def default_tile(self, rows: int, columns: int) -> tuple[int, int]:
        return (rows, 16) if rows <= 2 else (min(rows, 4), 8)

    def sums(self, rows: Array, columns: Array) -> Array:
        return modular_sums(rows, columns)


class Winograd(_Pairs):
    """(a0 + b1)(a1 + b0) is a0·b0 + a1·b1 for one multiply, less a0·a1 and b0·b1.

    That is exact modulo 2^64, so a plan may choose it for any product of finished operands.
    """

    label = "winograd"
    counts_pairs = True
    loops = _LOOPS % "((uint64_t)a[0] + (uint64_t)b[1]) * ((uint64_t)a[1] + (uint64_t)b[0])"

    def term(self, row: Reader, column: Reader, line: Expr) -> Expr:
        a, b = ([x(line, n).astype(self.sum_dtype) for n in (0, 1)] for x in (row, column))
        return (a[0] + b[1]) * (a[1] + b[0])

    def sums(self, rows: Array, columns: Array) -> Array:
        left, right = (
            np.einsum("...k,...k", x[..., ::2], x[..., 1::2], dtype=np.int64).astype(np.uint64)
            for x in (rows, columns)
        )
        return np.asarray(modular_sums(rows, columns) + left[..., :, None] + right[..., None, :])


WINOGRAD = Winograd()


class Fixed(_Pairs):
    label = "integer"
    winograd = WINOGRAD
    loops = _LOOPS % "(uint64_t)((int64_t)a[0] * b[0]) + (uint64_t)((int64_t)a[1] * b[1])"


def modular_sums(rows: Array, columns: Array) -> Array:
    """Modulo 2^64, from 16-bit halves: float64 sums their products exactly, and BLAS is fast."""
    halves = itertools.product(enumerate(_halves(rows)), enumerate(_halves(columns)))
    parts = ((a @ b.mT).astype(np.int64) << 16 * (i + j) for (i, a), (j, b) in halves)
    return np.asarray(sum(parts)).astype(np.uint64)


def _halves(x: Array) -> tuple[Array, Array]:
    low = x.astype(np.int16).astype(np.float64)
    return low, (x - low) / (1 << 16)


FORMATS = (FIXED := Fixed(),)
