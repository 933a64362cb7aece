"""What is left to choose about a kernel, and the choices made when no record has better ones.

No choice changes a bit of any result.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from tvm_qwen.numerics.formats import BFLOAT, FIXED, FORMATS, Format
from tvm_qwen.numerics.packing import Packing
from tvm_qwen.schedules.tiles.registry import (
    cheapest_size,
    fitted_size,
    is_fast,
    is_portable,
    is_scalar,
    packings,
    tile_sizes,
    tiles_for,
)
from tvm_qwen.schedules.tiles.tile import TileShape
from tvm_qwen.schedules.trace import Trace
from tvm_qwen.system.errors import InputError
from tvm_qwen.target.cores import CORES
from tvm_qwen.target.target import Target

# Work below which a task is not worth claiming, nor a sleeping hart worth waking.
TASK_MACS = 1 << 18
TASK_ELEMENTS = 1 << 12
_ROW_BLOCK = 64
# The tiles that one block of rows serves, on a core with a small cache.
_COLUMN_RUN = 16
# Along K. A shorter block spends more on moving its sums than any cache gives back.
_SHORTEST_BLOCK = 64


class MatmulKey(NamedTuple):
    """`batch` products of [rows, depth] by [depth, columns], at the most rows that it takes."""

    format_name: str
    batch: int
    rows: int
    columns: int
    depth: int
    constant_rhs: bool

    @property
    def format(self) -> Format:
        return FORMATS[self.format_name]

    def depth_blocks(self, target: Target) -> list[int]:
        """What a plan's `depth_block` may be: 0, or a part that K holds a whole number of times."""
        each = packings(target, self.format)
        padded = math.ceil(self.depth / each[0].step) * each[0].step
        unit = math.lcm(*(packing.depth_multiple for packing in each))
        parts = range(math.ceil(_SHORTEST_BLOCK / unit) * unit, padded // 2 + 1, unit)
        return [0, *(part for part in parts if padded % part == 0)]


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
    # The elements of K in one call of the tile, from the key's `depth_blocks`. 0 is all of them.
    depth_block: int = 0

    def tile(self, packing: Packing) -> TileShape:
        packing = packing.for_winograd if self.winograd else packing
        return TileShape(packing, self.tile_rows, self.tile_columns, self.panel)

    @property
    def trace(self) -> Trace:
        """The plan as decisions, which count the panel in tiles so that any two values fit."""
        decisions = self._asdict() | {"tiles_across": self.panel // self.tile_columns}
        del decisions["panel"]
        return Trace().deciding(decisions)

    def deciding(self, decisions: Mapping[str, int]) -> "MatmulPlan":
        values: dict[str, Any] = {**self.trace.decisions, **decisions}
        values["panel"] = values["tile_columns"] * values["tiles_across"]
        values |= {name: bool(values[name]) for name in ("rows_first", "winograd")}
        return MatmulPlan(*(values[name] for name in self._fields))


class RowKey(NamedTuple):
    """Any other of our kernels, by the rows of its first operand."""

    operator: str
    rows: int
    width: int


class AttentionKey(NamedTuple):
    """Paged attention, at the most rows that it takes and for a context of any length."""

    format_name: str
    rows: int
    kv_heads: int
    queries_per_key: int
    head_dim: int
    block_tokens: int


# What a record finds its kernels by. A new kind of task adds its key to both.
TaskKey: TypeAlias = MatmulKey | RowKey | AttentionKey
KEYS: dict[str, Any] = {"matmul": MatmulKey, "rows": RowKey, "attention": AttentionKey}


class Choice(NamedTuple):
    """A plugin's rule comes after a trial and a user's record, and before the other two."""

    trace: Trace
    source: Literal["trial", "user", "shipped", "default"] = "trial"

    @property
    def is_recorded(self) -> bool:
        return self.source in ("user", "shipped")


def blocked(key: MatmulKey, tile_rows: int, tile_columns: int, panel: int) -> MatmulPlan:
    """The default plan around a tile: a block of rows stays in cache as panels pass by."""
    row_block = math.ceil(min(key.rows, _ROW_BLOCK) / tile_rows)
    panels = math.ceil(TASK_MACS / (row_block * tile_rows * panel * key.depth))
    column_block = min(panels * panel, TASK_MACS // key.depth) // tile_columns
    return MatmulPlan(tile_rows, tile_columns, panel, row_block, max(1, column_block))


class Planner:
    """The default rules. Tuning records and flags override them in subclasses."""

    def __init__(self, target: Target) -> None:
        self.target = target

    def matmuls(self, keys: Sequence[MatmulKey]) -> list[MatmulPlan]:
        """Plans for all the kernels that read one right operand. They share one panel width."""
        tiles = [self._tile(key) for key in keys]
        # Tiles that were each fitted to their own rows might share no panel but a very wide one.
        if len(keys) == 1:
            key = keys[0]
            tiles = [fitted_size(self.target, key.format, key.rows, key.columns) or tiles[0]]
        return self._around(keys, tiles, math.lcm(*(columns for _, columns in tiles)))

    def for_bfloat(self, keys: Sequence[MatmulKey]) -> str:
        """The format of a BF16 weight that these kernels read, where several give the same sums.

        Vector tiles and a board's own take pairs of int32, and so does a user's record for pairs.
        """
        usual = keys[0].format_name
        has_tiles = is_scalar(self.target, FIXED) and not is_portable(self.target, BFLOAT)
        if usual != FIXED.name or not has_tiles:
            return usual
        for name in (BFLOAT.name, usual):
            choices = [self.choice(key._replace(format_name=name)) for key in keys]
            if any(choice and choice.source == "user" for choice in choices):
                return name
        return BFLOAT.name

    def choice(self, key: TaskKey) -> Choice | None:
        """None leaves a kernel to the rules."""
        return None

    def allows(self, key: MatmulKey, plan: MatmulPlan) -> bool:
        """Whether the target has a tile for a plan that was made elsewhere."""
        packing, sizes = (
            packings(self.target, key.format)[-1],
            tile_sizes(self.target, key.format),
        )
        if plan.depth_block not in key.depth_blocks(self.target):
            return False
        if packing.rhs.is_interleaved and plan.panel != plan.tile_columns:
            return False
        if not sizes:
            return plan.tile_columns % packing.column_multiple == 0
        return (
            plan.tile(packing).packing == packing and (plan.tile_rows, plan.tile_columns) in sizes
        )

    def _tile(self, key: MatmulKey) -> tuple[int, int]:
        size = cheapest_size(self.target, key.format, key.rows, key.columns)
        return size or tiles_for(self.target, key.format)[0].default_size(key.rows, key.columns)

    def _around(
        self, keys: Sequence[MatmulKey], tiles: Sequence[tuple[int, int]], panel: int
    ) -> list[MatmulPlan]:
        """A tile of one size pads the rows that it lacks. Only scalar ones gain by Winograd."""
        is_sized = bool(tile_sizes(self.target, keys[0].format))
        plans = (
            blocked(key, rows if is_sized else min(rows, key.rows), columns, panel)
            for key, (rows, columns) in zip(keys, tiles, strict=True)
        )
        core = CORES.get(self.target.mtune or "")
        winograd = is_scalar(self.target, keys[0].format) and not (core and core.multiplies_cheaply)
        pairs = zip(keys, plans, strict=True)
        return [self._in_cache(key, plan._replace(winograd=winograd)) for key, plan in pairs]

    def _in_cache(self, key: MatmulKey, plan: MatmulPlan) -> MatmulPlan:
        """A tile's rows, or a block of them along K, stay in a small cache as columns pass by."""
        size = self.target.small_cache_bytes
        if size is None or key.rows == 1:
            return plan
        most = size // 2 // (4 * plan.tile_rows)
        fitting = (part for part in key.depth_blocks(self.target) if part <= most < key.depth)
        return plan._replace(
            rows_first=False, depth_block=max(fitting, default=0), column_block=_COLUMN_RUN
        )


class Overridden(Planner):
    """`base`, but with the user's tile, or with right operands left one row after another."""

    def __init__(self, base: Planner, tile: tuple[int, int] | None, *, original: bool) -> None:
        super().__init__(base.target)
        self._base, self._given, self._original = base, tile, original

    def matmuls(self, keys: Sequence[MatmulKey]) -> list[MatmulPlan]:
        plans = self._base.matmuls(keys)
        if self._given is None and not self._original:
            return plans
        sizes = tile_sizes(self.target, keys[0].format)
        if self._given and sizes and tuple(self._given) not in sizes:
            given, *own = (f"{rows}x{columns}" for rows, columns in (self._given, *sizes))
            raise InputError(
                f"--matmul-tile {given}: {self.target.board.name} has its own "
                f"{keys[0].format_name} tiles; choose from {', '.join(own)}, or leave it out"
            )
        tiles = [self._given or (plan.tile_rows, plan.tile_columns) for plan in plans]
        panel = math.lcm(*(columns for _, columns in tiles))
        packing = packings(self.target, keys[0].format)[-1]
        if self._given and not sizes and self._given[1] % packing.column_multiple:
            multiple = packing.column_multiple
            wanted = "an even number" if multiple == 2 else f"a multiple of {multiple}"
            raise InputError(
                f"--matmul-tile {'x'.join(map(str, self._given))}: {packing.format} takes "
                f"{multiple} columns at a time; give {wanted}"
            )
        if self._original and packing.rhs.is_interleaved:
            raise InputError(
                f"--matmul-rhs-layout original: the tiles of {packing.format} on this target "
                "have a layout of their own; leave it out"
            )
        if self._original:
            panel *= math.ceil(keys[0].columns / panel)
        return self._around(keys, tiles, panel)

    def for_bfloat(self, keys: Sequence[MatmulKey]) -> str:
        if self._given:
            rows, columns = self._given
            if not is_fast(self.target, TileShape(Packing.usual(BFLOAT), rows, columns, columns)):
                return keys[0].format_name
        return super().for_bfloat(keys)

    def choice(self, key: TaskKey) -> Choice | None:
        is_overridden = isinstance(key, MatmulKey) and (self._given or self._original)
        return None if is_overridden else self._base.choice(key)
