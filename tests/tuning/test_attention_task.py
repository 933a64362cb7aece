"""Paged attention as a task of the tuner."""

from dataclasses import replace

import pytest

import tvm_qwen
from tvm_qwen.compiler.frontend.model import Model
from tvm_qwen.compiler.options import CompileOptions
from tvm_qwen.compiler.passes.context import Context
from tvm_qwen.compiler.pipeline import design
from tvm_qwen.compiler.recorded import Recorded
from tvm_qwen.compiler.records import append_records
from tvm_qwen.kernels.kinds import AttentionTask, find_tasks
from tvm_qwen.numerics.modes import mode_of
from tvm_qwen.runner.objectives import INSTRUCTIONS
from tvm_qwen.schedules.attention import AttentionSpace
from tvm_qwen.schedules.choices import AttentionKey, Planner
from tvm_qwen.schedules.tiles.paged import PagedShape
from tvm_qwen.schedules.tiles.registry import implement
from tvm_qwen.target.target import Target
from tvm_qwen.tuning.campaign import ranked
from tvm_qwen.tuning.designs import Designs
from tvm_qwen.tuning.trials import TrialSetup, measure


def test_a_candidate_beats_the_default_and_its_record_is_followed(tmp_path):
    """Seven queries a key have no divisor that makes a tile, so padding them pays."""
    shapes = {"decode": AttentionKey("fixed", 1, 1, 7, 32, 32)}
    shapes["prefill"] = shapes["decode"]._replace(rows=4)
    model = Model([AttentionTask(shape).function(name) for name, shape in shapes.items()])
    options = CompileOptions(harts=1)
    target = options.resolve_target()
    found = find_tasks(model.entries, Context(target, mode_of("fixed"), Planner(target)))
    tasks = {task.key: task for task in ranked(found)}
    assert {*shapes.values()} <= tasks.keys()

    task = tasks[shapes["prefill"]]
    wanted = {"tile_rows": 4, "key_columns": 8, "value_columns": 8, "run": 16, "heads_first": 0}
    designs = Designs(task.tensor_ir, target, task.space(Recorded(target)), ())
    (trace,) = (t for t in designs.everything() if t.decisions == wanted)
    setup = TrialSetup(options, INSTRUCTIONS)
    ((record, _),) = measure(setup, setup.default(task), [trace], rounds=1)
    assert record.error is None
    assert record.ratio < 1

    append_records(path := tmp_path / "records.jsonl", [replace(record, kind="best")])
    kernels = design(model, options.replace(tuning_records=path)).calls.kernels
    (tuned,) = (kernel for kernel in kernels if kernel.recorded)
    assert tuned.key == task.key
    assert tuned.scheduled.trace.decisions == wanted
    assert [(tile.rows, tile.columns) for tile in tuned.tiles] == [(4, 8), (4, 8)]


@pytest.mark.parametrize("board", ["scalar", "vector", "own tiles"])
@pytest.mark.parametrize("numerics", ["fixed", "fp32"])
def test_any_decisions_give_tiles_that_the_target_has(board, numerics, tmp_path):
    target = Target.of(vlen=256 if board == "vector" else None)
    if board == "own tiles":
        made = tvm_qwen.new_board(tmp_path / "b", tiles=[f"{numerics}:4x6", f"{numerics}:1x3"])
        target = Target.of(str(made.path))
    space = AttentionSpace(AttentionKey(numerics, 1, 2, 7, 20, 32), target)
    for n in (0, 1, 3, 16, 1 << 24):
        plan = space.plan(dict.fromkeys(space.options, n))
        assert space.plan(plan._asdict()) == plan
        for tile in plan.tiles(space.packing, space.panels, 32):
            assert tile.panel % tile.columns == 0
            assert implement(target, tile)
            assert not isinstance(tile, PagedShape) or (
                numerics == "fixed" and board != "own tiles"
            )
