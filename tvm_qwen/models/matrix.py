"""A constant matrix in the reference, which is where a numerics mode may round."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from tvm_qwen.system.arrays import Array

_VECTORS_AT_ONCE = 8192  # widened to float64


@dataclass(frozen=True)
class Matrix:
    """`vectors` [..., N, K]. `round_rows` gets what they multiply, and `balance` [..., 1, K]."""

    vectors: Array
    balance: Array | None = None
    round_rows: Callable[[Array, Array], Array] | None = None
    order: Array | None = None
    """[..., 1, K]: the feature of each element of `vectors`, where they are not in order."""

    def pick(self, index: int) -> Self:
        """One of a stack of matrices."""
        balance, order = (None if x is None else x[index] for x in (self.balance, self.order))
        return type(self)(self.vectors[index], balance, self.round_rows, order)

    def project(self, rows: Array, dtype: type = np.float64) -> Array:
        """[..., M, K] to [..., M, N], summed in float64."""
        if self.order is not None:
            rows = rows.take(self.order.reshape(-1), -1)
        if self.round_rows and self.balance is not None:
            rows = self.round_rows(rows, self.balance)
        starts = range(0, self.vectors.shape[-2], _VECTORS_AT_ONCE)
        parts = (self.vectors[..., n : n + _VECTORS_AT_ONCE, :].astype(np.float64) for n in starts)
        return np.concatenate([(rows @ part.mT).astype(dtype) for part in parts], axis=-1)


# Makes a Matrix of float32 vectors, given the name of their weight.
Rounding = Callable[[Array, str], Matrix]
# Gets a value under its name, and gives what the model is to go on with.
Follow = Callable[[str, Array], Array]


def unchanged(name: str, value: Array) -> Array:
    return value


def rows_name(node: str) -> str:
    """For the rows that a node's MatMul multiplies, as [positions or 1, n, K]."""
    return f"{node}#rows"


def unrounded(vectors: Array, name: str) -> Matrix:
    return Matrix(vectors)
