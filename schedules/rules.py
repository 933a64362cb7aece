"""Schedule rules. Each takes a kernel's TensorIR and the target, and gives a schedule or None.

A rule is also a search space: what it `decide`s is what the tuner searches, and its defaults are
one trace in that space. A trace cannot branch, so steps that depend on a value come after
`enter_postproc`, and are taken anew for each candidate.

Our own kernels end in a block called "result". docs/extending.md lists their attributes.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import s_tir
from tvm.tirx import ForKind, IntImm, IterVar

from tvm_qwen.schedules.attention import paged_attention
from tvm_qwen.schedules.choices import TASK_ELEMENTS, MatmulKey, MatmulPlan
from tvm_qwen.schedules.replay import MAX_UNROLLED
from tvm_qwen.schedules.spaces import (
    ELEMENTS_PER_TASK,
    matmul_options,
    row_tiles,
    rows_per_task,
)
from tvm_qwen.schedules.trace import decide
from tvm_qwen.schedules.vectors import succeeds, vectorize
from tvm_qwen.target.target import Target

Rule = Callable[[Any, Target], s_tir.Schedule | None]

# The float32 in a line of a cache.
_STRIP = 16


def tiled_matmul(function: Any, target: Target) -> s_tir.Schedule | None:
    """Blocks the tiles into tasks, and computes each one's sums right before their epilogue."""
    if "matmul_plan" not in function.attrs:
        return None
    sch, plan = s_tir.Schedule(function), MatmulPlan(*function.attrs["matmul_plan"])
    # The kernel is written for its tile and its panel, so those decisions are only marks here.
    options = matmul_options(MatmulKey(*function.attrs["matmul_shape"]), target)
    decided = {name: decide(sch, name, options[name], value) for name, value in plan.trace.choices}
    *stages, result = _blocks(sch)
    *batch, row_tiles, column_tiles = sch.get_loops(result)[: len(function.attrs["extents"])]
    # Placed first, so that the splits give the sums the same bounds test as the result.
    for sums in () if plan.depth_block else stages:
        sch.compute_at(sums, column_tiles, preserve_unit_loops=True)
    row_blocks, rows = _split_into_blocks(sch, row_tiles, decided["row_block"])
    column_blocks, columns = _split_into_blocks(sch, column_tiles, decided["column_block"])
    sch.reorder(row_blocks, column_blocks, columns, rows)
    sch.enter_postproc()
    if not plan.rows_first:
        sch.reorder(rows, columns)
    for sums in stages if plan.depth_block else ():
        # Each block along K serves a whole run of tiles before the next one is read.
        sch.compute_at(sums, columns if plan.rows_first else rows, preserve_unit_loops=True)
        *run, depth_blocks = sch.get_loops(sums)[: -function.attrs["tile_loops"]][-3:]
        sch.reorder(depth_blocks, *run)
    sch.parallel(sch.fuse(*batch, row_blocks, column_blocks))
    vectorize(sch, result, target)
    if count := function.attrs.get("tile_loops"):
        # An outer block takes over the zeroing and the bounds test, which no intrinsic matches.
        sch.blockize(sch.get_loops(sch.get_sblock("sums"))[-count])
        sch.tensorize(sch.get_loops(sch.get_sblock("sums"))[-count], function.attrs["tile"])
    return sch


def _task_elements(target: Target) -> int:
    """A thread stays awake between kernels, so less is worth sharing than with a sleeping hart."""
    return TASK_ELEMENTS // 8 if target.board.platform.is_hosted else TASK_ELEMENTS


def by_rows(function: Any, target: Target) -> s_tir.Schedule | None:
    """Runs all stages over one row before the next, so that temporaries are one row long."""
    if "row_width" not in function.attrs:
        return None
    sch = s_tir.Schedule(function)
    extents, width = function.attrs["extents"], function.attrs["row_width"]
    *stages, result = _blocks(sch)
    if leading := sch.get_loops(result)[: len(extents[:-1])]:
        default = max(1, _task_elements(target) // width)
        options = rows_per_task(math.prod(extents[:-1]), default)
        per_task = decide(sch, "rows_per_task", options, min(default, math.prod(extents[:-1])))
        for stage in reversed(stages):
            sch.compute_at(stage, leading[-1], preserve_unit_loops=True)
        tasks, _ = _split_into_blocks(sch, sch.fuse(*leading), per_task)
        sch.parallel(tasks)
    tile = decide(sch, "row_tile", row_tiles(width, target), 0)
    sch.enter_postproc()
    for block in (*stages, result):
        _tile_row(sch, sch.get_loops(block)[-1], sch.get(tile), target)
        vectorize(sch, block, target)
    return sch


def by_elements(function: Any, target: Target) -> s_tir.Schedule | None:
    """Cuts one loop nest into tasks, and its longest inner loop into tiles."""
    if "extents" not in function.attrs:
        return None
    sch, extents = s_tir.Schedule(function), list(function.attrs["extents"]) or [1]
    result = sch.get_sblock("result")
    loops = sch.get_loops(result)
    # A packed operand has a row's lines outside its lanes and cells.
    row = len(extents) - (3 if function.attrs["operator"] == "pack" else 1)
    options = [n for n in ELEMENTS_PER_TASK if n < math.prod(extents)]
    per_task = decide(sch, "elements_per_task", options, _task_elements(target))
    tile = decide(sch, "row_tile", row_tiles(extents[row], target), 0)
    can_turn = row < len(extents) - 1 and not target.vlen
    row_by_row = decide(sch, "row_by_row", [0, 1] if can_turn else [0], 0)
    sch.enter_postproc()
    if can_turn and sch.get(row_by_row):
        for each in (loops, extents):
            each.insert(row, each.pop(row + 1))
        sch.reorder(*loops[row:])
        row += 1
    elif can_turn and target.small_cache_bytes and extents[row] % _STRIP == 0:
        # Rows that lie a power of two apart evict each other, so each is read in strips.
        strips, within = sch.split(loops[row], [None, _STRIP])
        loops = [*loops[:row], strips, loops[row + 1], within, loops[-1]]
        extents[row : row + 2] = extents[row] // _STRIP, extents[row + 1], _STRIP
        sch.reorder(*loops[row:])
        row += 2
    loops = _share_out(sch, loops, extents, sch.get(per_task))
    if len(extents) - row <= len(loops):
        _tile_row(sch, loops[row - len(extents)], sch.get(tile), target)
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


RULES: Sequence[Rule] = (tiled_matmul, paged_attention, by_rows, by_elements, generic)


def _blocks(sch: s_tir.Schedule) -> Any:
    return sch.get_child_blocks(sch.get_sblock("root"))


def _split_into_blocks(sch: s_tir.Schedule, loop: Any, size: Any) -> Any:
    """No block is longer than the loop, so that a small kernel has no steps to skip."""
    extent = sch.get(loop).extent
    is_short = isinstance(extent, IntImm) and extent.value < sch.get(size)
    return sch.split(loop, [None, extent.value if is_short else size])


def _share_out(
    sch: s_tir.Schedule, loops: Sequence[Any], extents: Sequence[int], per_task: int
) -> Sequence[Any]:
    """Returns the loops within a task."""
    for axis in reversed(range(len(extents))):
        if math.prod(extents[axis:]) > per_task:
            tasks, rest = sch.split(loops[axis], [None, per_task // math.prod(extents[axis + 1 :])])
            sch.parallel(sch.fuse(*loops[:axis], tasks))
            return [rest, *loops[axis + 1 :]]
    return loops


def _tile_row(sch: s_tir.Schedule, loop: Any, tile: int, target: Target) -> None:
    """A tile of a row is unrolled, or on a vector target left for `vectorize`. 0 is no tiles."""
    node = sch.get(loop)
    extent = getattr(node.extent, "value", 0)
    if 0 < tile < extent and extent % tile == 0 and node.kind == ForKind.SERIAL:
        _, within = sch.split(loop, [None, tile])
        if not target.vlen and tile <= MAX_UNROLLED:
            sch.unroll(within)
