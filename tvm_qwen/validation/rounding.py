"""A constant matrix, and the rows that it multiplies, rounded as a numerics mode rounds them.

This restates docs/numerics.md in real numbers. It shares only the choice of a balance with the
compiler, so that a fault in packing shows as a difference.
"""

from dataclasses import dataclass

import numpy as np

from tvm_qwen.compiler.ir.balance import BALANCES
from tvm_qwen.compiler.ir.ops.fixed import ZERO_EXPONENT, chunks, exponents
from tvm_qwen.reference.matrix import Matrix
from tvm_qwen.schedules.formats.format import QuantizedFormat
from tvm_qwen.system.arrays import Array


@dataclass(frozen=True)
class FormatRounding:
    format: QuantizedFormat
    numerics_version: int
    rounds_rows: bool = True

    def __call__(self, vectors: Array) -> Matrix:
        balance = BALANCES["largest" if self.numerics_version == 1 else self.format.balance](
            vectors.mT
        )
        if balance is None:
            balance = np.zeros((*vectors.shape[:-2], 1, vectors.shape[-1]), np.int32)
        rounded, bits = np.empty(vectors.shape, np.float32), self.format.weight_scaling.bits
        for part in chunks(vectors):
            shifts = _shifts_under(bits, vectors[..., part, :], -balance)
            scaled = np.ldexp(vectors[..., part, :], shifts)
            rounded[..., part, :] = np.ldexp(self.format.rounded(scaled), -shifts)
        return Matrix(rounded, balance, self._rounded_rows if self.rounds_rows else None)

    def _rounded_rows(self, rows: Array, balance: Array) -> Array:
        shifts = _shifts_under(self.format.row_scaling.bits, rows, balance)
        return np.asarray(np.ldexp(np.rint(np.ldexp(rows, shifts)), -shifts))


def _shifts_under(bits: int, x: Array, balance: Array) -> Array:
    """The balance, and the power of two that then brings each row's largest just under 2^bits."""
    if not balance.any():
        return np.asarray(
            bits - exponents(np.abs(x).max(axis=-1, keepdims=True)) + balance[..., :1]
        )
    each = np.where(x == 0, ZERO_EXPONENT, exponents(x) + balance)
    return np.asarray(bits - each.max(axis=-1, keepdims=True, initial=ZERO_EXPONENT) + balance)
