"""What a weight format is: how a MatMul's operands are scaled, packed and summed.

A tile reads two streams of lines. A line holds one cell for each row of the tile, or for each
column of the panel, and a cell holds one or more 32-bit words:

    lhs [lines][rows][cell]    rhs [lines][panel][cell]    sums [rows][columns]
"""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from tvm_qwen.system.arrays import Array

Expr = Any
# Reads one row or one column of a packed operand in TensorIR: (line, word of the cell).
Reader = Callable[[Expr, Expr], Expr]


class Scaling(NamedTuple):
    """Each vector is scaled by the power of two that brings this norm just under 2^bits."""

    norm: Literal["euclidean", "sum", "largest"]
    bits: int


class WeightFormat(ABC):
    """By default both operands hold plain numbers, in order along K."""

    name: str
    # In the C names of its tiles.
    label: str
    operand_dtype: str
    sum_dtype: str
    lhs_cell: int
    rhs_cell: int
    # K is padded to whole steps of this many elements, which take this many lines of weights,
    # at most.
    step: int
    rhs_lines_per_step = 1
    # The built-in tiles take columns this many at a time.
    column_multiple = 1
    # The longest K, where its sums have less room than any row's norm has.
    max_depth: int | None = None

    # How floats become integers. None leaves them floats.
    row_scaling: Scaling | None = None
    weight_scaling: Scaling | None = None
    # What measures a constant's features, in compiler/ir/balance.py.
    balance: Literal["largest", "typical"] = "largest"

    # The same operands under Winograd's product, where that gives the same sums.
    winograd: "WeightFormat | None" = None
    # Whether a sum also holds both operands' sums of x[2k]·x[2k + 1], to be taken off later.
    counts_pairs = False

    # The format in C. `layout` is prose for whoever writes a tile, and `loops` the body of the
    # plainest one, in terms of sums, lhs, rhs, lines, panel, ROWS and COLUMNS.
    layout: str
    loops: str
    # Expressions over tq_tile_check.h, for any word that `line` of each operand may hold.
    any_lhs: str
    any_rhs: str
    # Whether it has those and a `layout`, so that a board's own tile for it can be checked.
    is_for_boards = True

    @property
    def is_float(self) -> bool:
        return self.row_scaling is None

    @property
    def depth_multiple(self) -> int:
        """Where K can be cut between two calls of a tile, with no change to any bit."""
        return self.step

    @property
    def at_run_time(self) -> str:
        """The format that stands in where the right operand is not a constant weight."""
        return self.name

    @property
    def lhs_lines_per_step(self) -> int:
        return self.step // self.lhs_cell

    def lhs_lines(self, depth: int) -> int:
        """The lines that hold `depth` elements along K, with their padding."""
        return -(-depth // self.step) * self.lhs_lines_per_step

    def rhs_lines(self, lhs_lines: int) -> int:
        return lhs_lines // self.lhs_lines_per_step * self.rhs_lines_per_step

    @abstractmethod
    def default_tile(self, rows: int, columns: int) -> tuple[int, int]:
        """The tile for a product of this size, when no record has a better one."""

    def weight(self, column: Reader, k: Expr) -> Expr:
        """Looks up element `k` of a packed column, in TensorIR."""
        return column(k // self.rhs_cell, k % self.rhs_cell).astype(self.sum_dtype)

    def term(self, row: Reader, column: Reader, line: Expr) -> Expr:
        """What one line of the left operand adds to a sum, in TensorIR."""
        products = (
            row(line, n).astype(self.sum_dtype) * self.weight(column, line * self.lhs_cell + n)
            for n in range(self.lhs_cell)
        )
        return functools.reduce(operator.add, products)

    def decode(self, words: Array) -> Array:
        """`weight` in NumPy, for whole columns [..., words]."""
        return words

    def decode_rows(self, words: Array) -> Array:
        """The same for the left operand."""
        return words

    @abstractmethod
    def sums(self, rows: Array, columns: Array) -> Array:
        """What a tile must sum to: [..., M, N] for [..., M, K] and decoded [..., N, K]."""

    # With the same arguments: how far a tile may lie from `sums`, if at all.
    sum_error: Callable[[Array, Array], Array] | None = None


class EncodedFormat(WeightFormat):
    """Holds weights as something other than plain numbers. Only the compiler can pack it."""

    # Whether its scales are chosen by a search, and so heed `importance`.
    is_searched = False

    @property
    def at_run_time(self) -> str:
        return "fixed"

    @abstractmethod
    def encode(self, columns: Array, importance: Array | None = None) -> Array:
        """The words of scaled columns [..., K], where K is in whole steps.

        `importance` [..., 1, K] is what a squared error costs in each feature.
        """


class QuantizedFormat(EncodedFormat):
    """Holds weights in so few bits that the model changes."""

    # Both by the largest value.
    row_scaling: Scaling
    weight_scaling: Scaling

    @abstractmethod
    def rounded(self, columns: Array, importance: Array | None = None) -> Array:
        """What is left of scaled columns [..., K], in real numbers.

        `validate` holds a package to this, so it must not be written with `encode`.
        """

    def rounded_rows(self, rows: Array) -> Array:
        """The same for scaled rows of the left operand."""
        return np.asarray(np.rint(rows))
