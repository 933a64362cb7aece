"""Float tiles in C, unrolled so that the sums are registers whatever becomes of arrays."""

from collections.abc import Callable

from tvm_qwen.numerics.formats import FMA_BLOCK, FUSED, SEQUENTIAL, Format
from tvm_qwen.numerics.packing import Packing
from tvm_qwen.schedules.tiles.tile import Size, Tile, TileShape

_FLOAT_REGISTERS = 32
# A larger tile is not worth its time in the C compiler, and is left to the plain loops.
_MOST_SUMS = 2048


def _fused(shape: TileShape) -> str | None:
    cells, advance = _cells(shape), _advance(shape)
    return _function(
        shape,
        f"for (; lines > 0; lines -= {FMA_BLOCK}) {{",
        *(f"  float s{n} = 0;" for _, _, n in cells),
        f"  for (int64_t k = lines < {FMA_BLOCK} ? lines : {FMA_BLOCK}; k > 0; k--, {advance}) {{",
        *(f"    s{n} = __builtin_fmaf(lhs[{i}], rhs[{j}], s{n});" for i, j, n in cells),
        "  }",
        *(f"  sums[{n}] += s{n};" for _, _, n in cells),
        "}",
    )


def _sequential(shape: TileShape) -> str | None:
    cells = _cells(shape)
    return _function(
        shape,
        *(f"float s{n} = sums[{n}];" for _, _, n in cells),
        f"for (; lines > 0; lines--, {_advance(shape)}) {{",
        *(f"  s{n} += lhs[{i}] * rhs[{j}];" for i, j, n in cells),
        "}",
        *(f"sums[{n}] = s{n};" for _, _, n in cells),
    )


def _cells(shape: TileShape) -> list[tuple[int, int, int]]:
    return [(i, j, i * shape.columns + j) for i in range(shape.rows) for j in range(shape.columns)]


def _advance(shape: TileShape) -> str:
    return f"lhs += {shape.height}, rhs += {shape.panel}"


def _function(shape: TileShape, *body: str) -> str | None:
    if shape.rows * shape.columns > _MOST_SUMS:
        return None
    return "\n".join([f"{shape.prototype} {{", *(f"  {line}" for line in body), "}", ""])


def _fits_registers(shape: TileShape) -> bool:
    return shape.rows * shape.columns + min(shape.rows, shape.columns) < _FLOAT_REGISTERS


def _default_size(rows: int, columns: int) -> Size:
    return (1, 16) if rows == 1 else (min(rows, 4), 4)


def _tile(format: Format, source: Callable[[TileShape], str | None]) -> Tile:
    packing = Packing.usual(format)
    return Tile(
        packing, source, default_size=_default_size, suits=_fits_registers, skips_padding=True
    )


TILES = [_tile(FUSED, _fused), _tile(SEQUENTIAL, _sequential)]
