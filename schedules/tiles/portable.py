"""A format's plain loops as a tile: for any size and any processor, and the judge of the others."""

import textwrap

from tvm_qwen.schedules.formats.format import WeightFormat
from tvm_qwen.schedules.tiles.tile import Tile, TileShape, prototype


def portable(format: WeightFormat) -> Tile:
    def source(shape: TileShape) -> str:
        body = plain_loops(format, shape.rows, shape.columns)
        return f"{shape.prototype} {{\n  const int64_t panel = {shape.panel};\n{body}}}\n"

    return Tile(format, source)


def any_panel_prototype(name: str, format: WeightFormat, linkage: str = "") -> str:
    """Of a tile that is written once, and so is told the panel's width."""
    return prototype(name, format, "int64_t panel", linkage=linkage)


def plain_loops(format: WeightFormat, rows: int, columns: int) -> str:
    sizes = f"enum {{ ROWS = {rows}, COLUMNS = {columns} }};"
    return textwrap.indent(f"{sizes}\n{format.loops}\n", "  ")
