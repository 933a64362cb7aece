"""Paged attention's tiles, the panels of its cache, its schedule rule and its search space."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tvm import s_tir, tirx

from tvm_qwen.numerics.formats import FORMATS, Format
from tvm_qwen.numerics.packing import Packing
from tvm_qwen.schedules.choices import AttentionKey
from tvm_qwen.schedules.spaces import Decisions
from tvm_qwen.schedules.tiles.paged import PagedShape, scalar_paged_tile
from tvm_qwen.schedules.tiles.registry import (
    cheapest_size,
    is_fast,
    is_scalar,
    packing_for,
    paged_tiles,
    search_sizes,
    tile_sizes,
)
from tvm_qwen.schedules.tiles.tile import Size, TileShape
from tvm_qwen.schedules.trace import decide
from tvm_qwen.schedules.vectors import VECTOR_REDUCTION
from tvm_qwen.target.target import Target

_MOST_SCALAR_ROWS = 8
# A longer run spreads a call's cost further, but reads from more places at once.
_RUNS, _DEFAULT_RUN = (1, 2, 4, 8, 16, 32), 8


class AttentionPlan(NamedTuple):
    """The decisions that a kernel is written for. A tile's rows are query heads of one key."""

    tile_rows: int
    key_columns: int
    value_columns: int
    # The blocks of values that one call of their tile takes.
    run: int

    def tiles(
        self, packing: Packing, panels: Sequence[int], block_tokens: int
    ) -> tuple[TileShape, TileShape]:
        """For the keys, and for the values."""
        keys = TileShape(packing, self.tile_rows, self.key_columns, panels[0])
        values = packing, self.tile_rows, self.value_columns, panels[1]
        lines = packing.lhs_lines(block_tokens)
        return keys, PagedShape(*values, lines=lines) if self.run > 1 else TileShape(*values)

    def narrow_tiles(
        self, packing: Packing, panels: Sequence[int], block_tokens: int, head_dim: int
    ) -> tuple[TileShape, ...]:
        """For a 16-bit cache. Wherever the paged tile can serve, it reads that as it lies."""

        def narrow(columns: int, panel: int, depth: int) -> TileShape:
            shape = packing, self.tile_rows, columns, panel
            paged = PagedShape(*shape, lines=packing.lhs_lines(depth), rhs_bits=16)
            # Only the scalar tile can run out of registers.
            scalar = scalar_paged_tile(takes_gp_and_tp=True)
            fits = packing != scalar.packing or scalar.source(paged)
            return paged if self.run > 1 and fits else TileShape(*shape)

        columns = self.key_columns, self.value_columns
        return tuple(map(narrow, columns, panels, (head_dim, block_tokens)))


def attention_tile(
    target: Target, format: Format, queries_per_key: int, tokens: int
) -> tuple[int, int]:
    """The tile of paged attention, whose rows are query heads that share their keys."""
    if size := cheapest_size(target, format, queries_per_key, tokens):
        return size
    rows = max(n for n in range(1, 6) if queries_per_key % n == 0)
    columns = 16 if rows <= 2 else 8
    return rows, columns // 2 if format.is_float else columns


class AttentionSpace:
    """The plans for a shape. All share one layout of the cache, which every entry reads."""

    def __init__(self, key: AttentionKey, target: Target) -> None:
        self._key, self._target, self._format = key, target, FORMATS[key.format_name]
        self.packing = packing_for(target, self._format)
        self._is_scalar = is_scalar(target, self._format)
        rows, columns = attention_tile(target, self._format, key.queries_per_key, key.block_tokens)
        # The tokens of keys, and the features of values, that lie side by side. A scalar tile gets
        # a panel to itself: through emulated loads, a processor cannot look across a stride.
        self.panels = tuple(
            columns if self._is_scalar else math.ceil(width / columns) * columns
            for width in (key.block_tokens, key.head_dim)
        )
        self.default = self._with_run(AttentionPlan(rows, columns, columns, _DEFAULT_RUN))

    @functools.cached_property
    def _sizes(self) -> list[Size]:
        if not self._is_scalar:
            return search_sizes(self._target, self._format)
        rows, panel = min(self._key.queries_per_key, _MOST_SCALAR_ROWS), self.panels[0]
        return list(itertools.product(range(1, rows + 1), (panel, panel // 2)))

    @property
    def options(self) -> dict[str, Sequence[int]]:
        most = max(self._key.queries_per_key, self.default.tile_rows)
        keys, values = ([n for _, n in self._sizes if p % n == 0] for p in self.panels)
        return {
            "tile_rows": [m for m, _ in self._sizes if m <= most],
            "key_columns": keys,
            "value_columns": values,
            "run": _RUNS if self.default.run > 1 else [1],
        }

    def plan(self, decisions: Decisions) -> AttentionPlan:
        """The nearest that the target has tiles for."""
        wish = AttentionPlan(*(decisions.get(*each) for each in self.default._asdict().items()))
        if wish == self.default:
            return wish
        plans = (
            AttentionPlan(m, keys, values, min(_RUNS, key=lambda run: abs(run - wish.run)))
            for (m, keys), (rows, values) in itertools.product(*map(self._fitting, self.panels))
            # A kernel sets up only one tile of a board's own.
            if rows == m and (keys == values or not tile_sizes(self._target, self._format))
        )
        nearest = min(
            plans,
            key=lambda plan: [abs(a - b) for a, b in zip(plan, wish, strict=True)],
            default=self.default,
        )
        return self._with_run(nearest)

    def _fitting(self, panel: int) -> list[Size]:
        sizes = [(m, n) for m, n in self._sizes if panel % n == 0]
        if not self._is_scalar:
            return sizes
        return [s for s in sizes if is_fast(self._target, TileShape(self.packing, *s, panel))]

    def _with_run(self, plan: AttentionPlan) -> AttentionPlan:
        """Any tile but the paged one takes a block at a time."""
        layout = self.packing, self.panels, self._key.block_tokens
        tiles = *plan.tiles(*layout), *plan.narrow_tiles(*layout, self._key.head_dim)
        paged = (tile for tile in tiles if isinstance(tile, PagedShape))
        return plan if all(paged_tiles(self._target, t) for t in paged) else plan._replace(run=1)

    def fitted(self, drawn: Decisions) -> Decisions:
        return {**drawn, **self.plan(drawn)._asdict()}

    def features(self, decisions: Decisions) -> list[float]:
        key, plan = self._key, self.plan(decisions)
        parts = math.ceil(key.queries_per_key / plan.tile_rows)
        return [
            -1.0,
            key.rows,
            parts / key.queries_per_key,  # how often the cache is read
            parts * plan.tile_rows / key.queries_per_key,  # padding
            1 / plan.key_columns,  # loads of queries, and then of weights
            1 / plan.value_columns,
            1 / plan.run,  # calls
            plan.tile_rows * max(plan.key_columns, plan.value_columns),  # registers
            decisions.get("heads_first", 1),
        ]


def paged_attention(function: Any, target: Target) -> s_tir.Schedule | None:
    """A task is one tile of a row's query heads. With heads first, it finds their keys at hand."""
    if "attention_plan" not in function.attrs:
        return None
    sch, key = s_tir.Schedule(function), AttentionKey(*function.attrs["attention_shape"])
    # The kernel is written for its plan, so those decisions are only marks here.
    options = AttentionSpace(key, target).options
    for name, value in AttentionPlan(*function.attrs["attention_plan"])._asdict().items():
        decide(sch, name, options[name], value)
    heads_first = decide(sch, "heads_first", [0, 1] if key.rows > 1 else [1], 1)
    result = sch.get_sblock("result")
    rows, heads, parts = sch.get_loops(result)
    sch.enter_postproc()
    loops = (heads, rows, parts) if sch.get(heads_first) else (rows, heads, parts)
    sch.reorder(*loops)
    sch.parallel(sch.fuse(*loops))
    for block in _innermost(sch, result) if target.vlen else ():
        (axis,), loop = sch.get(block).iter_vars, sch.get_loops(block)[-1]
        if axis.iter_type == tirx.IterVar.DataPar:
            sch.vectorize(loop)
        else:
            sch.annotate(loop, VECTOR_REDUCTION, 1)
    return sch


def _innermost(sch: s_tir.Schedule, block: Any) -> Iterator[Any]:
    """The blocks that hold no other. Those that call a tile have no loop, and are left out."""
    children = sch.get_child_blocks(block)
    if not children and sch.get(block).iter_vars:
        yield block
    for child in children:
        yield from _innermost(sch, child)
