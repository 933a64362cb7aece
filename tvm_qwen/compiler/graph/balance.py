"""Powers of two that move from a constant's features into the left operand, which is exact.

`by_largest` and `by_typical` take a matrix [..., K, N], and give an exponent for each feature as
[..., 1, K], or None where the features are even enough. docs/architecture.md says why.
"""

import numpy as np

from tvm_qwen.compiler.graph.ops.fixed import ZERO_EXPONENT, chunks, exponents
from tvm_qwen.compiler.graph.weight import Weight
from tvm_qwen.numerics.formats import Format
from tvm_qwen.system.arrays import Array

# Features are balanced once they lie this many powers of two apart. Short of that, MatMuls with
# one left operand can share its conversion.
_SPREAD = 6
# The top bits of a float's magnitude are its logarithm, in this many steps for each power of two.
_STEPS = 16
_NO_SIZE = -(1 << 14)


def by_largest(matrix: Array) -> Array | None:
    """For 32-bit weights, where every column has bits to spare."""
    largest = np.maximum(matrix.max(axis=-1), -matrix.min(axis=-1))
    return _if_uneven(exponents(largest)[..., None, :])


def by_typical(matrix: Array) -> Array | None:
    """For 8-bit weights, where one large column or weight must not cost the others their bits.

    A feature's size is the upper quartile of its weights, each taken relative to its column.
    """
    if by_largest(matrix) is None:
        return None
    totals = counts = np.zeros((*matrix.shape[:-2], 1, matrix.shape[-1]), np.int64)
    for features in chunks(matrix):
        part = matrix[..., features, :]
        totals = totals + _logarithms(part).sum(axis=-2, keepdims=True)
        counts = counts + np.count_nonzero(part, axis=-2, keepdims=True)
    columns = (totals // np.maximum(counts, 1)).astype(np.int16)

    parts = [_upper_quartiles(matrix[..., features, :], columns) for features in chunks(matrix)]
    sizes = np.concatenate(parts, axis=-2).swapaxes(-1, -2)
    steps = sizes - _quantile(sizes, 0.5) + _STEPS // 2
    return _if_uneven(np.where(sizes == _NO_SIZE, ZERO_EXPONENT, steps // _STEPS).astype(np.int32))


# By `Format.balance`.
BALANCES = {"largest": by_largest, "typical": by_typical}


def balance_of(matrix: Weight, format: Format) -> Array | None:
    """Most weights are even, and a checkpoint can show that without being widened."""
    stored = matrix.permuted
    if stored and stored.column_maxima and matrix.axes == (1, 0):
        largest = stored.column_maxima()
        if np.isfinite(largest).all() and by_largest(largest[:, None]) is None:
            return None
    return BALANCES[format.balance](matrix.load())


def _if_uneven(balance: Array) -> Array | None:
    return balance if np.ptp(balance, axis=-1).max() > _SPREAD else None


def _logarithms(x: Array) -> Array:
    """In integers, so that every machine makes the same choice."""
    return np.asarray(np.abs(x).view(np.int32) // ((1 << 23) // _STEPS), np.int16)


def _upper_quartiles(features: Array, columns: Array) -> Array:
    return _quantile(np.where(features == 0, _NO_SIZE, _logarithms(features) - columns), 0.75)


def _quantile(sizes: Array, share: float) -> Array:
    """Along the last axis, of the elements that have a size. Between two, it takes the larger."""
    above = (np.count_nonzero(sizes != _NO_SIZE, axis=-1, keepdims=True) - 1) * (1 - share)
    return np.take_along_axis(np.sort(sizes), -1 - above.astype(np.intp), axis=-1)
