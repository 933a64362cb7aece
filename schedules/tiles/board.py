"""The tiles that a board's folder brings, and the first draft of one."""

import textwrap

from tvm_qwen.schedules.formats import FORMATS
from tvm_qwen.schedules.formats.format import WeightFormat
from tvm_qwen.schedules.tiles.portable import any_panel_prototype, plain_loops
from tvm_qwen.schedules.tiles.tile import Tile, TileShape
from tvm_qwen.system.errors import InputError
from tvm_qwen.target.board_tile import BoardTile
from tvm_qwen.target.target import Target

_ABOUT = """\
This board's {tile.numerics} tile: {tile.rows} x K by K x {tile.columns}, added to \
sums[ROWS][COLUMNS].
Rewrite the body as you like, or put {tile.stem}.S in this file's place.

Every {tile.numerics} MatMul calls it, with edges and single rows padded to a whole tile. At boot
it is checked against the loops below, and must give their bits. Harts call it at the same time.

Both operands are streams of lines along K, and `lines` counts those of lhs. A line of rhs has
`panel` columns side by side, and rhs points at the first of the COLUMNS that are this call's.
Each operand is aligned only to what one row, or one column, has in a line.

{layout}"""


def board_tiles(target: Target) -> list[Tile]:
    return [_tile(own, _format(own, str(target.board.folder / own.file))) for own in target.tiles]


def first_draft(tile: BoardTile, origin: str) -> str:
    """A C file that is right, for the user to make fast. `origin` is whom to blame."""
    format = _format(tile, origin)
    about = textwrap.indent(_ABOUT.format(tile=tile, layout=format.layout), " * ")
    comment = about.replace("\n\n", "\n *\n").removeprefix(" * ")
    opening = any_panel_prototype(tile.function, format)
    loops = plain_loops(format, tile.rows, tile.columns)
    return f"/* {comment} */\n#include <stdint.h>\n\n{opening} {{\n{loops}}}\n"


def _format(tile: BoardTile, origin: str) -> WeightFormat:
    names = [name for name, format in FORMATS.items() if format.is_for_boards]
    if tile.numerics not in names:
        raise InputError(f"{origin}: {tile.numerics} is not one of {', '.join(names)}")
    return FORMATS[tile.numerics]


def _tile(own: BoardTile, format: WeightFormat) -> Tile:
    def call(shape: TileShape) -> str:
        return (
            f"{shape.prototype} {{\n  {own.function}(sums, lhs, rhs, lines, {shape.panel});\n}}\n"
        )

    size = rows, columns = own.rows, own.columns
    costs = {size: rows * columns + rows + columns}  # its multiplies and its loads
    file = f"board/{own.file}"
    return Tile(format, call, size=size, costs=costs, function=own.function, file=file)
