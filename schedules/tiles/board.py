"""The tiles that a board's folder brings, and the first draft of one."""

import textwrap

from tvm_qwen.numerics.formats import BFLOAT, FORMATS
from tvm_qwen.numerics.layout import Stream
from tvm_qwen.numerics.numbers import WHOLE
from tvm_qwen.numerics.packing import Packing
from tvm_qwen.schedules.tiles.portable import any_panel_prototype, plain_loops
from tvm_qwen.schedules.tiles.tile import Tile, TileShape
from tvm_qwen.system.errors import InputError
from tvm_qwen.target.board_tile import BoardTile
from tvm_qwen.target.target import Target

_ABOUT = """\
This board's {tile.format} tile: {tile.rows} x K by K x {tile.columns}, added to \
sums[ROWS][COLUMNS].
Rewrite the body as you like, or put {tile.stem}.S in this file's place.

Every {tile.format} MatMul calls it, with edges and single rows padded to a whole tile. At boot
it is checked against the loops below, and must give their bits. Harts call it at the same time.

Both operands are streams of lines along K, and `lines` counts those of lhs. A line of rhs has
`panel` columns side by side, and rhs points at the first of the COLUMNS that are this call's.
Each operand is aligned only to what one row, or one column, has in a line.

{layout}"""
_HOOKS = """
/* Each hart calls these before its first tile of a kernel, and after its last. Either may go. */
void {0}_setup(void) {{}}
void {0}_teardown(void) {{}}
"""


def board_tiles(target: Target) -> list[Tile]:
    """Prefill, decoding and the embedding's lookup read one copy, so a format has one layout."""
    tiles, firsts = [], dict[str, tuple[BoardTile, Packing]]()
    for own in target.tiles:
        packing = _packing(own, str(target.board.folder / own.file))
        first, expected = firsts.setdefault(own.format, (own, packing))
        if packing != expected or (packing.rhs.is_interleaved and own.columns != first.columns):
            raise InputError(
                f"{target.board.folder}: {first.file} and {own.file} lay their operands out "
                f"differently, but read the same weights; give them the same "
                f"{'K' if packing != expected else 'N'}"
            )
        tiles.append(_tile(own, packing))
    return tiles


def first_draft(tile: BoardTile, origin: str) -> str:
    """A C file that is right, for the user to make fast. `origin` is whom to blame."""
    packing = _packing(tile, origin)
    about = textwrap.indent(_ABOUT.format(tile=tile, layout=_described(packing)), " * ")
    comment = about.replace("\n\n", "\n *\n").removeprefix(" * ")
    opening = any_panel_prototype(tile.function, packing)
    loops, hooks = plain_loops(packing, tile.rows, tile.columns), _HOOKS.format(tile.function)
    return f"/* {comment} */\n#include <stdint.h>\n\n{opening} {{\n{loops}}}\n{hooks}"


def _packing(tile: BoardTile, origin: str) -> Packing:
    # BF16's lists must agree with its slots, so no seeded words could check a tile for it.
    names = [name for name, format in FORMATS.items() if format is not BFLOAT]
    if tile.format not in names:
        raise InputError(f"{origin}: {tile.format} is not one of {', '.join(names)}")
    format = FORMATS[tile.format]
    if tile.depth is None:
        return Packing.usual(format)
    if tile.depth > format.weights.group > 1:
        raise InputError(f"{origin}: K is at most a group of {format.name}, {format.weights.group}")
    packing = Packing.of_depth(format, tile.depth)
    if tile.columns % (multiple := packing.column_multiple) and packing.rhs.is_interleaved:
        raise InputError(
            f"{origin}: a line must fill whole words, so make N a multiple of {multiple}"
        )
    return packing


def _tile(own: BoardTile, packing: Packing) -> Tile:
    def call(shape: TileShape) -> str:
        return (
            f"{shape.prototype} {{\n  {own.function}(sums, lhs, rhs, lines, {shape.panel});\n}}\n"
        )

    size = rows, columns = own.rows, own.columns
    costs = {size: rows * columns + rows + columns}  # its multiplies and its loads
    file = f"board/{own.file}"
    return Tile(packing, call, size=size, costs=costs, function=own.function, file=file)


def _described(packing: Packing) -> str:
    format, rhs, lines = packing.format, packing.rhs, packing.lhs_lines(1)
    notes = ["Sums are modulo 2^64, so any order will do."]
    if format.is_float:
        each = f"Each block of {format.block} products is summed from zero with fused multiply-adds"
        each = each if format.block > 1 else "Each product is rounded to a float"
        notes = [f"The order decides the bits. {each}, and is then added to the sum, in order."]
    if field := rhs.numbers.field:
        notes.append("The first field of a word is its lowest, and a last run may be short.")
        notes.append("A group's dot product, times any scale of the row's, fits 32 bits, signed.")
    if field and field != WHOLE:
        parts = [f"a signed mantissa of {field.mantissa_bits} bits"]
        if field.exponent_bits:
            parts.append(f"{field.exponent_bits} bits that say how far it is shifted left")
        if field.zero_bits:
            parts.append(
                f"a signed zero point of {field.zero_bits} bits, to be taken off each weight"
            )
        if field.offset_bits:
            parts.append(
                f"a signed offset of {field.offset_bits} bits, in units of {field.offset_unit} and "
                "shifted as the mantissa is, to be added to each scaled weight"
            )
        notes.append(f"From its low bit, a column's scale is {', then '.join(parts)}.")
    if rhs.is_interleaved:
        notes.append("`panel` is always COLUMNS.")
    heading = f"K comes in steps of {packing.step}, so `lines` is a multiple of {lines}.\n\n"
    operands = _stream("lhs", packing.lhs, "ROWS"), _stream("rhs", rhs, "panel")
    return "\n\n".join(
        [heading * (lines > 1) + operands[0], operands[1], textwrap.fill(" ".join(notes), 96)]
    )


def _stream(name: str, stream: Stream, lanes: str) -> str:
    numbers, layout, levels = stream.numbers, stream.layout, stream.numbers.levels
    kind = "floats"
    if numbers.scaling:
        sign = f"plus {layout.bias}" if layout.bias else "in two's complement"
        kind = f"from {levels[0]} to {levels[-1]}, in {layout.bits} bits, {sign}"
    if numbers.field is None:
        return f"  {name} [lines][{lanes}][{layout.depth}]: {kind}"
    body = f"[{layout.run * stream.group_lines}][{lanes}][{layout.depth}]: levels {kind}"
    cell = "" if stream.is_interleaved else f"[{stream.cell_words} words]"
    scales = f"[{lanes}]{cell}: a scale of {layout.scale_bits} bits for each group"
    if numbers.field == WHOLE:
        scales += f", from 1 to {numbers.largest_scale}"
    first, second = (scales, body) if layout.scales_first else (body, scales)
    run = f"each run of {layout.run} groups" if layout.run > 1 else "each group"
    return f"  {name}, for {run} of {numbers.group}:\n    {first}\n    {second}"
