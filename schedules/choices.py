"""What is left to choose about a kernel, and the choices made when no record has better ones.

No choice changes a bit of any result.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from tvm_qwen.schedules.tiles.tile import Product

Numerics = Literal["fixed", "fp32", "fp32-seq", "int8"]
# Raised when a mode comes to round differently, so that `validate` can follow an older package.
# Version 1 balanced `int8` weights as it does `fixed` ones.
NUMERICS_VERSION = 2

# Work below which a task is not worth claiming, nor a sleeping hart worth waking.
TASK_MACS = 1 << 18
TASK_ELEMENTS = 1 << 12
_ROW_BLOCK = 64
# From here on, padding to a wider tile costs less than the tile gains.
_WIDE_COLUMNS = 512


class MatmulShape(NamedTuple):
    """`batch` products of [rows, depth] by [depth, columns], at the most rows that it takes."""

    numerics: Numerics
    batch: int
    rows: int
    columns: int
    depth: int
    constant_rhs: bool

    @property
    def macs(self) -> int:
        return self.batch * self.rows * self.columns * self.depth

    @property
    def is_float(self) -> bool:
        return self.numerics in ("fp32", "fp32-seq")


class MatmulPlan(NamedTuple):
    tile_rows: int
    tile_columns: int
    # Columns stored side by side, a multiple of `tile_columns`. It belongs to the weight.
    panel: int
    # The tiles in one task, and which way the task walks them first.
    row_block: int
    column_block: int
    rows_first: bool = True
    winograd: bool = True
    recorded: bool = False

    def product(self, numerics: Numerics) -> Product:
        if numerics == "fixed":
            return Product.WINOGRAD if self.winograd else Product.INTEGER
        return {"fp32": Product.FMA, "fp32-seq": Product.SEQUENTIAL, "int8": Product.INT8}[numerics]


class RowShape(NamedTuple):
    """A kernel that makes several passes over each of its rows."""

    operator: str
    rows: int
    width: int


class RowPlan(NamedTuple):
    rows_per_task: int
    recorded: bool = False


def default_tile(shape: MatmulShape) -> tuple[int, int]:
    if shape.is_float:
        return (1, 16) if shape.rows == 1 else (min(shape.rows, 4), 4)
    if shape.numerics == "int8":
        return min(shape.rows, 2), 32 if shape.columns >= _WIDE_COLUMNS else 16
    if shape.rows <= 2:
        return shape.rows, 16
    return (min(shape.rows, 4), 8)


def attention_tile(product: Product, queries_per_key: int) -> tuple[int, int]:
    """The tile of paged attention, whose rows are query heads that share their keys."""
    rows = max(n for n in range(1, 6) if queries_per_key % n == 0)
    columns = 16 if rows <= 2 else 8
    return rows, columns // 2 if product.is_float else columns


def blocked(shape: MatmulShape, tile_rows: int, tile_columns: int, panel: int) -> MatmulPlan:
    """The default plan around a tile: a block of rows stays in cache as panels pass by."""
    row_block = max(1, min(shape.rows, _ROW_BLOCK) // tile_rows)
    panels = math.ceil(TASK_MACS / (row_block * tile_rows * panel * shape.depth))
    column_block = min(panels * panel, TASK_MACS // shape.depth) // tile_columns
    return MatmulPlan(tile_rows, tile_columns, panel, row_block, max(1, column_block))


class Chooser:
    """The default rules. Tuning records and flags override them in subclasses."""

    def matmuls(self, shapes: Sequence[MatmulShape]) -> list[MatmulPlan]:
        """Plans for all the kernels that read one right operand. They share one panel width."""
        tiles = [default_tile(shape) for shape in shapes]
        panel = math.lcm(*(columns for _, columns in tiles))
        return [blocked(shape, *tile, panel) for shape, tile in zip(shapes, tiles, strict=True)]

    def rows(self, shape: RowShape) -> RowPlan:
        return RowPlan(max(1, TASK_ELEMENTS // shape.width))


class Overridden(Chooser):
    """`base`, but with the user's tile, or with right operands left one row after another."""

    def __init__(self, base: Chooser, tile: tuple[int, int] | None, *, original: bool) -> None:
        self._base, self._tile, self._original = base, tile, original

    def matmuls(self, shapes: Sequence[MatmulShape]) -> list[MatmulPlan]:
        plans = self._base.matmuls(shapes)
        if self._tile is None and not self._original:
            return plans
        tiles = [self._tile or (plan.tile_rows, plan.tile_columns) for plan in plans]
        panel = math.lcm(*(columns for _, columns in tiles))
        if self._original:
            panel *= math.ceil(shapes[0].columns / panel)
        return [
            blocked(shape, min(rows, shape.rows), columns, panel)
            for shape, (rows, columns) in zip(shapes, tiles, strict=True)
        ]

    def rows(self, shape: RowShape) -> RowPlan:
        return self._base.rows(shape)
