"""The search spaces: for each kind of kernel, a loop nest and MetaSchedule's decisions on it.

A space's decisions are its plans' fields, so a trace and a list of plans say the same thing.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

from tvm import ir, s_tir
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from tvm_qwen.schedules.choices import Chooser, MatmulPlan, MatmulShape, RowPlan, RowShape
from tvm_qwen.schedules.formats import FORMATS
from tvm_qwen.schedules.tiles.registry import (
    SCALAR_ROWS,
    is_fast,
    is_scalar,
    search_sizes,
    tile_sizes,
)
from tvm_qwen.target.target import Target

PANELS = (4, 6, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48)
TILES_ACROSS_PANEL = (1, 2, 3, 4)
# In tiles. A task's blocks decide what stays in the host's caches and in QEMU's TLB.
ROW_BLOCKS = (2, 4, 8, 16, 32, 64)
COLUMN_BLOCKS = (1, 2, 4, 8, 16, 32)
ROWS_PER_TASK = (1, 2, 4, 8, 16, 32, 64, 128)

# A record serves any number of harts, so no plan may leave sixteen of them short of tasks.
_ENOUGH_TASKS = 32
_FEATURES = 16


class Space(Protocol):
    """The plans for the kernels of one task."""

    def workload(self) -> Any:
        """The unscheduled loops, as an IRModule."""

    def schedule(self, sch: s_tir.Schedule, plans: Sequence[Any] | None = None) -> None:
        """Samples the decisions and applies them. With `plans`, it decides as they do."""

    def plans(self, values: Iterator[int]) -> tuple[Any, ...] | None:
        """What the sampled values stand for, or None if that is not worth measuring."""

    def features(self, plans: Sequence[Any]) -> list[list[float]]:
        """For the cost model: a row for each kernel, as long in every space."""


class MatmulSpace:
    """All kernels that read one weight. The panel is decided once, since it is the weight's."""

    def __init__(self, shapes: Sequence[MatmulShape], target: Target) -> None:
        self._shapes, self._chooser = shapes, Chooser(target)
        self._defaults = self._chooser.matmuls(shapes)
        format = shapes[0].format
        self._sizes = [] if is_scalar(target, format) else search_sizes(target, format)
        self._is_sized = bool(tile_sizes(target, format))
        self._panels: Sequence[int] = PANELS
        self._across: Sequence[int] = TILES_ACROSS_PANEL
        self._winograd = [1, 0] if format.winograd else [1]
        if self._sizes:
            widths = [columns for _, columns in self._sizes]
            self._panels = sorted({math.lcm(*widths), *(n * k for n in widths for k in (1, 2))})
            self._across = sorted({p // n for p in self._panels for n in widths if p % n == 0})
            self._winograd = [0]

    def workload(self) -> Any:
        return _loop_nests([(s.batch, s.rows, s.columns, s.depth) for s in self._shapes])

    def schedule(self, sch: s_tir.Schedule, plans: Sequence[MatmulPlan] | None = None) -> None:
        panel = _sample(sch, self._panels, plans[0].panel if plans else None)
        for n, shape in enumerate(self._shapes):
            options = (
                self._rows(shape),
                self._across,
                ROW_BLOCKS if shape.rows > 1 else [1],
                COLUMN_BLOCKS,
                [1, 0] if shape.rows > 1 else [1],
                self._winograd,
            )
            given = _values(plans[n]) if plans else [None] * len(options)
            tile_rows, across, row_block, column_block, rows_first, winograd = (
                _sample(sch, *each) for each in zip(options, given, strict=True)
            )
            block = sch.get_sblock(f"kernel{n}")
            batch, i, j, k = sch.get_loops(block)
            row_blocks, row_tiles, i = sch.split(i, [None, row_block, tile_rows])
            panels, j = sch.split(j, [None, panel])
            in_panel, j = sch.split(j, [across, None])
            column_blocks, column_tiles = sch.split(
                sch.fuse(panels, in_panel), [None, column_block]
            )
            sch.reorder(batch, row_blocks, column_blocks, column_tiles, row_tiles, k, i, j)
            # A trace cannot branch on a decision, so these two are left as marks.
            sch.annotate(block, "rows_first", rows_first)
            sch.annotate(block, "winograd", winograd)

    def _rows(self, shape: MatmulShape) -> list[int]:
        """More rows than a product has are worth trying only if a tile cannot be cut down."""
        options = sorted(dict(self._sizes)) or SCALAR_ROWS
        return [rows for rows in options if self._is_sized or rows <= shape.rows]

    def plans(self, values: Iterator[int]) -> tuple[MatmulPlan, ...] | None:
        panel, plans = next(values), []
        for shape, default in zip(self._shapes, self._defaults, strict=True):
            rows, across, row_block, column_block, rows_first, winograd = (
                next(values) for _ in range(6)
            )
            if panel % across:
                return None
            columns = panel // across
            row_block = min(row_block, math.ceil(shape.rows / rows))
            column_block = min(column_block, math.ceil(shape.columns / columns))
            # Where a block is one tile thick, both orders are the same loop.
            order = bool(rows_first) or 1 in (row_block, column_block)
            plan = MatmulPlan(rows, columns, panel, row_block, column_block, order, bool(winograd))
            if not self._is_worthwhile(shape, plan, default):
                return None
            plans.append(plan)
        return tuple(plans)

    def features(self, plans: Sequence[MatmulPlan]) -> list[list[float]]:
        return list(map(_matmul_features, self._shapes, plans))

    def _is_worthwhile(self, shape: MatmulShape, plan: MatmulPlan, default: MatmulPlan) -> bool:
        if _task_count(shape, plan) < min(_ENOUGH_TASKS, _task_count(shape, default)):
            return False
        if not self._chooser.allows(shape, plan):
            return False
        # A tile under half the default's size loads so much more that it cannot win.
        tile = plan.tile(shape.numerics)
        is_large = 2 * tile.rows * tile.columns >= default.tile_rows * default.tile_columns
        if self._sizes:
            return self._is_sized or (is_large and (tile.rows, tile.columns) in self._sizes)
        return is_large and is_fast(self._chooser.target, tile)


class RowSpace:
    """Softmax and its like, which have only the rows of a task to choose."""

    def __init__(self, shape: RowShape, target: Target) -> None:
        self._shape, self._default = shape, Chooser(target).rows(shape)

    def workload(self) -> Any:
        return _loop_nests([(self._shape.rows, self._shape.width)])

    def schedule(self, sch: s_tir.Schedule, plans: Sequence[RowPlan] | None = None) -> None:
        most = max(self._shape.rows // _ENOUGH_TASKS, self._default.rows_per_task)
        options = [rows for rows in ROWS_PER_TASK if rows <= min(most, self._shape.rows)]
        per_task = _sample(sch, options, plans[0].rows_per_task if plans else None)
        sch.split(sch.get_loops(sch.get_sblock("kernel0"))[0], [None, per_task])

    def plans(self, values: Iterator[int]) -> tuple[RowPlan, ...]:
        return (RowPlan(next(values)),)

    def features(self, plans: Sequence[RowPlan]) -> list[list[float]]:
        rows = plans[0].rows_per_task
        return [[*[-1.0] * (_FEATURES - 2), rows * self._shape.width, self._shape.rows / rows]]


def _values(plan: MatmulPlan) -> list[int]:
    across = plan.panel // plan.tile_columns
    blocks = plan.row_block, plan.column_block
    return [plan.tile_rows, across, *blocks, int(plan.rows_first), int(plan.winograd)]


def _sample(sch: s_tir.Schedule, options: Sequence[int], given: int | None) -> Any:
    options = [*options] if given is None or given in options else [*options, given]
    decision = None if given is None else options.index(given)
    return sch.sample_categorical(options, [1 / len(options)] * len(options), decision)


def _loop_nests(nests: Sequence[Sequence[int]]) -> Any:
    """For each nest a block `kernel<n>`, which sums over its last axis."""
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        T.func_name("main")
        buffers = [
            [T.arg(f"{name}{n}", T.buffer(shape, "float32")) for name, shape in shapes.items()]
            for n, nest in enumerate(nests)
            for shapes in [{"terms": list(nest), "sums": list(nest[:-1])}]
        ]
        with T.sblock("root"):
            for n, (nest, (terms, sums)) in enumerate(zip(nests, buffers, strict=True)):
                with ExitStack() as frames:
                    loops = [frames.enter_context(T.serial(0, extent)) for extent in nest]
                    frames.enter_context(T.sblock(f"kernel{n}"))
                    kinds = [*[T.axis.spatial] * (len(nest) - 1), T.axis.reduce]
                    axes = tuple(kind(e, i) for kind, e, i in zip(kinds, nest, loops, strict=True))
                    T.buffer_store(sums, sums[axes[:-1]] + terms[axes], axes[:-1])
    return ir.IRModule({"main": builder.get()})


def _task_count(shape: MatmulShape, plan: MatmulPlan) -> int:
    down = math.ceil(shape.rows / (plan.tile_rows * plan.row_block))
    return shape.batch * down * math.ceil(shape.columns / (plan.tile_columns * plan.column_block))


def _matmul_features(shape: MatmulShape, plan: MatmulPlan) -> list[float]:
    rows, columns = plan.tile_rows, plan.tile_columns
    padded = math.ceil(shape.rows / rows) * rows * math.ceil(shape.columns / columns) * columns
    return [
        2 * list(FORMATS).index(shape.numerics) + plan.winograd,
        shape.rows,
        shape.depth,
        shape.constant_rhs,
        rows,
        columns,
        rows * columns,  # registers
        1 / rows + 1 / columns,  # loads for a product
        padded / (shape.rows * shape.columns),
        plan.panel,
        plan.panel / columns,
        plan.rows_first,
        plan.row_block * rows * shape.depth,  # what a task reads of each operand
        plan.column_block * columns * shape.depth,
        plan.row_block * rows * plan.column_block * columns * shape.depth,
        _task_count(shape, plan),
    ]
