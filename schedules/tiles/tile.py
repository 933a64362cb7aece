"""A tile multiplies `rows` packed rows by `columns` packed columns, over the whole of K.

A kernel names only a `TileShape`. Which `Tile` stands behind that name is up to the target.
"""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from tvm_qwen.numerics.formats import Format
from tvm_qwen.numerics.packing import Packing

# Rows and columns.
Size = tuple[int, int]

_C_TYPES = {"float32": "float", "int32": "int32_t", "uint64": "uint64_t"}


@dataclass(frozen=True)
class TileShape:
    """The C function `name(sums, lhs, rhs, lines)`, which adds to `sums`."""

    packing: Packing
    rows: int
    columns: int
    # The columns that lie side by side in a line of the right operand.
    panel: int
    # The rows of padding that follow the tile's own in each line of the left operand.
    padding: int = 0

    @property
    def format(self) -> Format:
        return self.packing.format

    @property
    def height(self) -> int:
        """The rows that lie side by side in a line of the left operand."""
        return self.rows + self.padding

    def shortened(self, rows: int) -> "TileShape":
        """The tile for the first `rows` of the same operands and the same sums."""
        return replace(self, rows=rows, padding=self.height - rows)

    @property
    def name(self) -> str:
        rows = f"{self.rows}of{self.height}" if self.padding else self.rows
        return f"tile_{self.format.name.replace('-', '_')}_{rows}x{self.columns}_of_{self.panel}"

    @property
    def prototype(self) -> str:
        return prototype(self.name, self.format)


@dataclass(frozen=True)
class Tile:
    """One way to compute a format's sums. All ways give the same bits."""

    # How it wants its operands laid out. The packers and the embedding's lookup follow from it.
    packing: Packing
    # Defines the function of a shape, or declines it with None.
    source: Callable[[TileShape], str | None]
    language: Literal["c", "assembly"] = "c"
    # What the target must have: its instruction set, any features, and any core to tune for.
    needs: frozenset[str] = frozenset()
    # The one vector length that it is written for. None is scalar code.
    vlen: int | None = None
    # Whether it is made for QEMU's speed and not for a chip's, and so serves no user's board.
    for_emulator: bool = False
    # Whether it leaves the psABI for two more registers.
    takes_gp_and_tp: bool = False
    # None is any; a tile that has a size makes every plan take it.
    size: Size | None = None
    # The sizes that it is made for, each with the relative cost of a call.
    costs: Mapping[Size, float] = field(default_factory=dict)
    # The columns of every tile and panel, where its layout has room for no other number.
    width: int | None = None
    # Its size for a product's rows and columns, where no costs decide.
    default_size: Callable[[int, int], Size] = lambda rows, columns: (min(rows, 4), 8)
    # Whether a shape that `source` takes is also one that is worth tuning for.
    suits: Callable[[TileShape], bool] = lambda shape: True
    # Whether `source` takes a shape with `padding`. If not, the last rows pay for a whole tile.
    skips_padding: bool = False
    # What a call keeps on the stack, beside the registers that it saves.
    stack_bytes: Callable[[TileShape], int] = lambda shape: 0
    # For a board's own tile, which `source` only calls: its function, and its file in a package.
    function: str | None = None
    file: str | None = None

    def has_width(self, columns: int, panel: int) -> bool:
        return self.width is None or columns == panel == self.width

    def source_of(self, shape: TileShape) -> str | None:
        """Of any shape, or None. `source` sees only those that the other fields allow."""
        fits = self.size in (None, (shape.rows, shape.columns))
        fits &= self.has_width(shape.columns, shape.panel)
        return self.source(shape) if fits and (self.skips_padding or not shape.padding) else None


def passes(rows: int, most: int) -> list[range]:
    """As few as can be, and of about one height."""
    count = -(-rows // most)
    cuts = (-(-rows * n // count) for n in range(count + 1))
    return list(itertools.starmap(range, itertools.pairwise(cuts)))


def prototype(name: str, format: Format, *more: str, linkage: str = "") -> str:
    sums, operand = _C_TYPES[format.sum_dtype], _C_TYPES[format.operand_dtype]
    opening = f"{linkage}void {name}("
    pointers = f"{sums} *sums, const {operand} *lhs, const {operand} *rhs"
    return f"{opening}{pointers},\n{' ' * len(opening)}{', '.join(['int64_t lines', *more])})"
