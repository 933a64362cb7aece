"""Which tiles a target has. Each module beside this one may list its `TILES`."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence

from tvm_qwen.numerics.formats import Format
from tvm_qwen.numerics.packing import Packing
from tvm_qwen.schedules.tiles.board import board_tiles
from tvm_qwen.schedules.tiles.paged import PLAIN_PAGED_TILE, PagedShape, scalar_paged_tile
from tvm_qwen.schedules.tiles.pipelined import vector_paged_tile
from tvm_qwen.schedules.tiles.portable import portable
from tvm_qwen.schedules.tiles.tile import Size, Tile, TileShape
from tvm_qwen.system.registry import collect
from tvm_qwen.target.target import Target

# What is tried of a tile that names no sizes of its own.
SCALAR_ROWS = tuple(range(1, 15))
_SCALAR_COLUMNS = (*range(1, 9), 10, 12, 14, 16, 20, 24, 28, 32, 40, 48)


@functools.cache
def _built_in() -> list[Tile]:
    """A tile that needs more of the target makes more of it, and so comes first.

    Among equals, the order is that of their modules' names.
    """
    tiles = collect("tvm_qwen.schedules.tiles", "TILES")
    return sorted(tiles, key=lambda tile: (tile.vlen is None, -len(tile.needs)))


def _usable(target: Target, format: Format) -> list[Tile]:
    """Best first. A board's own tiles leave room for no others."""
    has = {target.isa, target.mtune, *target.features}
    return [tile for tile in board_tiles(target) if tile.packing.format is format] or [
        *(
            tile
            for tile in _built_in()
            if tile.packing.format is format
            and tile.needs <= has
            and tile.vlen in (None, target.vlen)
            if target.is_emulator or not tile.for_emulator
            if target.lends_gp_and_tp or not tile.takes_gp_and_tp
        ),
        portable(Packing.usual(format)),
    ]


def packings(target: Target, format: Format) -> list[Packing]:
    """Best first. The last takes any plan that the target allows."""
    return list(dict.fromkeys(tile.packing for tile in _usable(target, format)))


def packing_for(
    target: Target, format: Format, columns: Sequence[int] = (), panel: int = 0
) -> Packing:
    """The best for a weight in panels of this width, whose tiles have so many `columns`."""
    tiles = _usable(target, format)
    return next(t.packing for t in tiles if all(t.has_width(each, panel) for each in columns))


def tiles_for(target: Target, format: Format, packing: Packing | None = None) -> list[Tile]:
    """Those of one packing, by default the best, since they read the same weights."""
    tiles = _usable(target, format)
    return [tile for tile in tiles if tile.packing == (packing or tiles[0].packing)]


def tile_sizes(target: Target, format: Format) -> list[Size]:
    """The sizes that plans must choose from, or none if they are free."""
    return [tile.size for tile in tiles_for(target, format) if tile.size]


def is_scalar(target: Target, format: Format) -> bool:
    """Whether the format is left to the built-in scalar tiles."""
    return not any(tile.size or tile.vlen for tile in tiles_for(target, format))


def is_portable(target: Target, format: Format) -> bool:
    """Whether the format is left to its plain loops."""
    return all(tile.language == "c" and not tile.size for tile in tiles_for(target, format))


def cheapest_size(target: Target, format: Format, rows: int, columns: int) -> Size | None:
    """What covers a product at the least cost, padding included. None for scalar tiles."""
    if is_scalar(target, format):
        return None
    return _cheapest(tiles_for(target, format), rows, columns, pads=True)


def fitted_size(target: Target, format: Format, rows: int, columns: int) -> Size | None:
    """The same where the last rows get a tile of their own. None if no tile tells its costs."""
    tiles = tiles_for(target, format)
    return _cheapest(tiles, rows, columns, pads=not tiles[0].skips_padding)


def _cheapest(tiles: Sequence[Tile], rows: int, columns: int, *, pads: bool) -> Size | None:
    def total(costs: Mapping[Size, float], m: int, n: int) -> float:
        whole, left = divmod(rows, m)
        last = costs[m, n] if pads else costs.get((left, n), costs[m, n])
        return (whole * costs[m, n] + (last if left else 0)) * math.ceil(columns / n)

    rivals = tiles if tiles[0].size else tiles[:1]
    totals = {size: total(tile.costs, *size) for tile in rivals for size in tile.costs}
    return min(totals, key=totals.__getitem__, default=None)


def search_sizes(target: Target, format: Format) -> list[Size]:
    """The sizes that are worth a tuner's time. A panel is any multiple of their columns."""
    if named := {size for tile in tiles_for(target, format) for size in tile.costs}:
        return sorted(named)
    sizes, packing = itertools.product(SCALAR_ROWS, _SCALAR_COLUMNS), packing_for(target, format)
    return [(m, n) for m, n in sizes if is_fast(target, TileShape(packing, m, n, n))]


def paged_tiles(target: Target, shape: PagedShape) -> list[Tile]:
    """The one that goes with the target's best built-in tile, if there is one."""
    best = tiles_for(target, shape.format)[0]
    if best.vlen:
        tile = vector_paged_tile(best.vlen, shape.rhs_bits)
    else:
        tile = scalar_paged_tile(takes_gp_and_tp=target.lends_gp_and_tp)
    serves = not best.size and tile.packing == shape.packing and target.isa in tile.needs
    return [tile] if serves and tile.source(shape) else []


def implement(target: Target, shape: TileShape) -> tuple[Tile, str]:
    """The best tile that takes `shape`, and its source."""
    if isinstance(shape, PagedShape):
        tiles = paged_tiles(target, shape) + [PLAIN_PAGED_TILE] * target.is_library
    else:
        tiles = tiles_for(target, shape.format, shape.packing)
    for tile in tiles:
        if source := tile.source_of(shape):
            return tile, source
    raise ValueError(f"{target.board.name} has no tile for {shape.name}")


def is_fast(target: Target, shape: TileShape) -> bool:
    """Whether the target's best tile takes `shape`, and takes it well."""
    best = tiles_for(target, shape.format, shape.packing)[0]
    return best.suits(shape) and best.source_of(shape) is not None
