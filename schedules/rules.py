"""Schedule rules. Each takes a kernel's TensorIR and the target, and gives a schedule or None.

Our own kernels end in a block called "result". docs/extending.md lists their attributes.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import s_tir
from tvm.tirx import IntImm, IterVar

from tvm_qwen.schedules.choices import TASK_ELEMENTS, MatmulPlan
from tvm_qwen.schedules.vectors import succeeds, vectorize
from tvm_qwen.target.target import Target

Rule = Callable[[Any, Target], s_tir.Schedule | None]


def tiled_matmul(function: Any, target: Target) -> s_tir.Schedule | None:
    """Blocks the tiles into tasks, and computes each one's sums right before their epilogue."""
    if "matmul_plan" not in function.attrs:
        return None
    sch, plan = s_tir.Schedule(function), MatmulPlan(*function.attrs["matmul_plan"])
    *stages, result = _blocks(sch)
    *batch, row_tiles, column_tiles = sch.get_loops(result)[: len(function.attrs["extents"])]
    # Placed first, so that the splits give the sums the same bounds test as the result.
    for sums in () if plan.depth_block else stages:
        sch.compute_at(sums, column_tiles, preserve_unit_loops=True)
    row_blocks, rows = _split_into_blocks(sch, row_tiles, plan.row_block)
    column_blocks, columns = _split_into_blocks(sch, column_tiles, plan.column_block)
    outer, inner = (columns, rows) if plan.rows_first else (rows, columns)
    sch.reorder(row_blocks, column_blocks, outer, inner)
    for sums in stages if plan.depth_block else ():
        # Each block along K serves a whole run of tiles before the next one is read.
        sch.compute_at(sums, outer, preserve_unit_loops=True)
        *run, depth_blocks = sch.get_loops(sums)[: -function.attrs["tile_loops"]][-3:]
        sch.reorder(depth_blocks, *run)
    sch.parallel(sch.fuse(*batch, row_blocks, column_blocks))
    vectorize(sch, result, target)
    if count := function.attrs.get("tile_loops"):
        # An outer block takes over the zeroing and the bounds test, which no intrinsic matches.
        sch.blockize(sch.get_loops(sch.get_sblock("sums"))[-count])
        sch.tensorize(sch.get_loops(sch.get_sblock("sums"))[-count], function.attrs["tile"])
    return sch


def by_rows(function: Any, target: Target) -> s_tir.Schedule | None:
    """Runs all stages over one row before the next, so that temporaries are one row long."""
    if "rows_per_task" not in function.attrs:
        return None
    sch = s_tir.Schedule(function)
    *stages, result = _blocks(sch)
    if leading := sch.get_loops(result)[: len(function.attrs["extents"][:-1])]:
        for stage in reversed(stages):
            sch.compute_at(stage, leading[-1], preserve_unit_loops=True)
        tasks, _ = _split_into_blocks(sch, sch.fuse(*leading), function.attrs["rows_per_task"])
        sch.parallel(tasks)
    for block in (*stages, result):
        vectorize(sch, block, target)
    return sch


def by_elements(function: Any, target: Target) -> s_tir.Schedule | None:
    """Cuts one loop nest into tasks, leaving the inner loops as they are."""
    if "extents" not in function.attrs:
        return None
    sch = s_tir.Schedule(function)
    result = sch.get_sblock("result")
    _share_out(sch, sch.get_loops(result), function.attrs["extents"])
    vectorize(sch, result, target)
    return sch


def generic(function: Any, target: Target) -> s_tir.Schedule | None:
    """For TensorIR that is not ours: inlines what it can, and shares one loop nest among harts."""
    if not isinstance(function.body, s_tir.SBlockRealize):
        return None
    sch = s_tir.Schedule(function)
    *stages, result = sch.get_child_blocks(sch.get_sblock(function.body.block.name_hint)) or [None]
    left = [stage for stage in stages if not succeeds(sch.compute_inline, stage)]
    if result is None or not (loops := sch.get_loops(result)):
        return sch
    extents = [getattr(sch.get(loop).extent, "value", function.attrs["max_rows"]) for loop in loops]
    # The leading loops that are no reduction, as many as make tasks that are worth claiming.
    kinds = [axis.iter_type for axis in sch.get(result).iter_vars]
    count = 0
    while kinds[count:][:1] == [IterVar.DataPar] and math.prod(extents[count:]) > TASK_ELEMENTS:
        count += 1
    if count:
        shared, tasks = sch.copy(), loops[count - 1]
        is_inside = all(succeeds(shared.compute_at, stage, tasks, True) for stage in reversed(left))
        if is_inside and succeeds(lambda: shared.parallel(shared.fuse(*loops[:count]))):
            sch = shared
    for block in (*left, result):
        vectorize(sch, block, target)
    return sch


RULES: Sequence[Rule] = (tiled_matmul, by_rows, by_elements, generic)


def _blocks(sch: s_tir.Schedule) -> Any:
    return sch.get_child_blocks(sch.get_sblock("root"))


def _split_into_blocks(sch: s_tir.Schedule, loop: Any, size: int) -> Any:
    """No block is longer than the loop, so that a small kernel has no steps to skip."""
    extent = sch.get(loop).extent
    return sch.split(loop, [None, min(size, extent.value) if isinstance(extent, IntImm) else size])


def _share_out(sch: s_tir.Schedule, loops: Sequence[Any], extents: Sequence[int]) -> None:
    for axis in reversed(range(len(extents))):
        if math.prod(extents[axis:]) > TASK_ELEMENTS:
            per_task = TASK_ELEMENTS // math.prod(extents[axis + 1 :])
            tasks, _ = sch.split(loops[axis], [None, per_task])
            sch.parallel(sch.fuse(*loops[:axis], tasks))
            return
