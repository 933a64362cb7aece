"""Which tiles a target has. Each module beside this one may list its `TILES`."""

import functools

from tvm_qwen.schedules.formats.format import WeightFormat
from tvm_qwen.schedules.registry import collect
from tvm_qwen.schedules.tiles.board import board_tiles
from tvm_qwen.schedules.tiles.portable import portable
from tvm_qwen.schedules.tiles.tile import Tile, TileShape
from tvm_qwen.target.target import Target


@functools.cache
def _built_in() -> list[Tile]:
    """A tile that needs more of the target makes more of it, and so comes first."""
    return sorted(collect("tvm_qwen.schedules.tiles", "TILES"), key=lambda tile: -len(tile.needs))


def tiles_for(target: Target, format: WeightFormat) -> list[Tile]:
    """Best first. A board's own tiles leave room for no others."""
    own = [tile for tile in board_tiles(target) if tile.format is format]
    has = {target.isa, *target.features}
    usable = [tile for tile in _built_in() if tile.format is format and tile.needs <= has]
    return own or [*usable, portable(format)]


def tile_sizes(target: Target, format: WeightFormat) -> list[tuple[int, int]]:
    """The sizes that plans must choose from, or none if they are free."""
    return [tile.size for tile in tiles_for(target, format) if tile.size]


def implement(target: Target, shape: TileShape) -> tuple[Tile, str]:
    """The best tile that takes `shape`, and its source."""
    for tile in tiles_for(target, shape.format):
        if tile.size in (None, (shape.rows, shape.columns)) and (source := tile.source(shape)):
            return tile, source
    raise ValueError(f"{target.board.name} has no tile for {shape.name}")


def is_fast(target: Target, shape: TileShape) -> bool:
    """Whether the target's best tile takes `shape`, and takes it well."""
    best = tiles_for(target, shape.format)[0]
    return best.suits(shape) and best.source(shape) is not None
