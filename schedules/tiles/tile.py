"""A tile multiplies `rows` packed rows by `columns` packed columns, over the whole of K.

Both operands are streams of lines. A line holds one cell for each row of the tile, or for each
column of the panel, and a cell holds consecutive elements along K:

    lhs [lines][rows][cell]    rhs [lines][panel][cell]    sums [rows][columns]
"""

import enum
from dataclasses import dataclass

# `fp32` sums this many products before it adds them to the total.
FMA_BLOCK = 128

# `int8` weights share a scale in groups. A cell holds four of them, each plus INT8_BIAS, and the
# line after a group's weights holds its scales.
INT8_GROUP = 64
INT8_BIAS = 128
INT8_WEIGHT_LIMIT = 127
INT8_ACTIVATION_BITS = 18
# A weight times its group's scale is a number of this many bits.
INT8_SCALED_BITS = 22
INT8_WEIGHT_LINES = INT8_GROUP // 4


class Product(enum.StrEnum):
    """How a tile multiplies and sums."""

    FMA = "fma"
    SEQUENTIAL = "sequential"
    # Pairs of int32, summed modulo 2^64.
    INTEGER = "integer"
    # Winograd's inner product: (a0 + b1)(a1 + b0) is a0·b0 + a1·b1 for one multiply, once the
    # sums of a0·a1 and of b0·b1 are taken off. That is exact modulo 2^64.
    WINOGRAD = "winograd"
    INT8 = "int8"

    @property
    def is_float(self) -> bool:
        return self in (Product.FMA, Product.SEQUENTIAL)

    @property
    def operand_dtype(self) -> str:
        return "float32" if self.is_float else "int32"

    @property
    def sum_dtype(self) -> str:
        return "float32" if self.is_float else "uint64"

    @property
    def lhs_cell(self) -> int:
        return 1 if self.is_float else 2

    @property
    def rhs_cell(self) -> int:
        return 1 if self is Product.INT8 else self.lhs_cell

    def lhs_lines(self, depth: int) -> int:
        """The lines that hold `depth` elements along K, with their padding."""
        step = INT8_GROUP if self is Product.INT8 else self.lhs_cell
        return -(-depth // step) * step // self.lhs_cell

    def rhs_lines(self, lhs_lines: int) -> int:
        if self is Product.INT8:
            return lhs_lines * self.lhs_cell // INT8_GROUP * (INT8_WEIGHT_LINES + 1)
        return lhs_lines


@dataclass(frozen=True, order=True)
class Tile:
    """The C function `void name(sums, lhs, rhs, int64_t lhs_lines)`, which adds to `sums`."""

    product: Product
    rows: int
    columns: int
    panel: int

    @property
    def name(self) -> str:
        return f"tile_{self.product}_{self.rows}x{self.columns}_of_{self.panel}"
