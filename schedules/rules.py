"""One rule for each shape of loop nest. Every kernel ends in a block called "result"."""

import math
from collections.abc import Sequence
from typing import Any

from tvm import s_tir
from tvm.tirx import IntImm

from tvm_qwen.schedules.choices import TASK_ELEMENTS, MatmulPlan, RowPlan
from tvm_qwen.schedules.tiles.intrinsic import intrinsic, loop_count
from tvm_qwen.schedules.tiles.tile import Tile


def tile_matmul(sch: s_tir.Schedule, batch_axes: int, plan: MatmulPlan) -> None:
    """Blocks the tiles into tasks, and computes each one's sums right before their epilogue."""
    *stages, result = sch.get_child_blocks(sch.get_sblock("root"))
    *batch, row_tiles, column_tiles = sch.get_loops(result)[: batch_axes + 2]
    # Placed first, so that the splits give the sums the same bounds test as the result.
    for sums in stages:
        sch.compute_at(sums, column_tiles, preserve_unit_loops=True)
    row_blocks, rows = _split_into_blocks(sch, row_tiles, plan.row_block)
    column_blocks, columns = _split_into_blocks(sch, column_tiles, plan.column_block)
    outer, inner = (columns, rows) if plan.rows_first else (rows, columns)
    sch.reorder(row_blocks, column_blocks, outer, inner)
    sch.parallel(sch.fuse(*batch, row_blocks, column_blocks))


def _split_into_blocks(sch: s_tir.Schedule, loop: Any, size: int) -> Any:
    """No block is longer than the loop, so that a small kernel has no steps to skip."""
    extent = sch.get(loop).extent
    return sch.split(loop, [None, min(size, extent.value) if isinstance(extent, IntImm) else size])


def tensorize_matmul(sch: s_tir.Schedule, tile: Tile, lines: int) -> None:
    if count := loop_count(tile, lines):
        # An outer block takes over the zeroing and the bounds test, which no intrinsic matches.
        sch.blockize(sch.get_loops(sch.get_sblock("sums"))[-count])
        sch.tensorize(sch.get_loops(sch.get_sblock("sums"))[-count], intrinsic(tile, lines))


def by_rows(sch: s_tir.Schedule, row_axes: int, plan: RowPlan) -> None:
    """Runs all stages over one row before the next, so that temporaries are one row long."""
    *stages, result = sch.get_child_blocks(sch.get_sblock("root"))
    leading = sch.get_loops(result)[:row_axes]
    if not leading:
        return
    for stage in reversed(stages):
        sch.compute_at(stage, leading[-1], preserve_unit_loops=True)
    tasks, _ = _split_into_blocks(sch, sch.fuse(*leading), plan.rows_per_task)
    sch.parallel(tasks)


def by_elements(sch: s_tir.Schedule, extents: Sequence[int]) -> None:
    """Cuts one loop nest into tasks, leaving the inner loops as they are."""
    loops = sch.get_loops(sch.get_sblock("result"))
    for axis in reversed(range(len(extents))):
        if math.prod(extents[axis:]) > TASK_ELEMENTS:
            per_task = TASK_ELEMENTS // math.prod(extents[axis + 1 :])
            tasks, _ = sch.split(loops[axis], [None, per_task])
            sch.parallel(sch.fuse(*loops[:axis], tasks))
            return
