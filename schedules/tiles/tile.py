"""A tile multiplies `rows` packed rows by `columns` packed columns, over the whole of K.

A kernel names only a `TileShape`. Which `Tile` stands behind that name is up to the target.
"""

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
    # None is any; a tile that has a size makes every plan take it.
    size: Size | None = None
    # The sizes that it is made for, each with the relative cost of a call. A built-in tile with a
    # layout of its own is given only weights whose panels and tiles have one of these widths.
    costs: Mapping[Size, float] = field(default_factory=dict)
    # Whether it is given the others too, since `source` takes any width in any panel.
    takes_any_width: bool = False
    # Its size for a product's rows and columns, where no costs decide.
    default_size: Callable[[int, int], Size] = lambda rows, columns: (min(rows, 4), 8)
    # Whether a shape that `source` takes is also one that is worth tuning for.
    suits: Callable[[TileShape], bool] = lambda shape: True
    # Whether `source` takes a shape with `padding`. If not, the last rows pay for a whole tile.
    skips_padding: bool = False
    # For a board's own tile, which `source` only calls: its function, and its file in a package.
    function: str | None = None
    file: str | None = None

    @property
    def widths(self) -> set[int]:
        return {columns for _, columns in self.costs}


def prototype(name: str, format: Format, *more: str, linkage: str = "") -> str:
    sums, operand = _C_TYPES[format.sum_dtype], _C_TYPES[format.operand_dtype]
    opening = f"{linkage}void {name}("
    pointers = f"{sums} *sums, const {operand} *lhs, const {operand} *rhs"
    return f"{opening}{pointers},\n{' ' * len(opening)}{', '.join(['int64_t lines', *more])})"
