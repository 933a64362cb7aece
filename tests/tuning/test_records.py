import dataclasses
import json
import math
import resource
import signal

import numpy as np
import pytest
from onnx import helper

import tvm_qwen
from command_line import save_graph
from one_matmul import DEPTH, ROWS, SHAPE, save_model
from tvm_qwen.api.tune import list_tasks
from tvm_qwen.compiler.options import CompileOptions
from tvm_qwen.compiler.recorded import Recorded, shipped_files
from tvm_qwen.compiler.records import Record, TargetName, append_records, read_records
from tvm_qwen.runner.objectives import INSTRUCTIONS
from tvm_qwen.schedules.choices import MatmulPlan, Planner, RowKey
from tvm_qwen.schedules.trace import Step, Trace
from tvm_qwen.system.errors import InputError, TvmQwenError
from tvm_qwen.system.progress import SILENT
from tvm_qwen.target.target import Target
from tvm_qwen.tuning.trials import TrialSetup, measure

SLOW = MatmulPlan(1, 1, 3, 1, 1, winograd=False)
SCALAR = TargetName.of(Target.of())
BEST = Record("best", SCALAR, "time", SHAPE, SLOW.trace, 0.5, 0.9, None, {"qemu": "7.2"})


def stored(key):
    return {name.replace("format_name", "numerics"): v for name, v in key._asdict().items()}


def version_1(*kernels):
    """A line as the release wrote it."""
    head = {"format": "tvm-qwen tuning record", "format_version": 1, "kind": "best"}
    timed = [{"shape": stored(s), "plan": p, "seconds": 0.5, "ratio": 0.9} for s, p in kernels]
    tail = {"isa": "riscv64", "kernels": timed, "error": None, "measured_on": {}}
    return json.dumps(head | tail) + "\n"


def plan_1(plan):
    return {name: value for name, value in plan._asdict().items() if name != "depth_block"}


class Notes(list):
    note = list.append

    def advance(self, *_):
        pass


@pytest.fixture
def path(tmp_path):
    return tmp_path / "records.jsonl"


def test_a_planted_record_shows_in_the_code_and_changes_no_bit(tmp_path, path):
    model = save_model(tmp_path / "model.onnx")
    append_records(path, [BEST])
    plain = tvm_qwen.compile(model, tmp_path / "plain", harts=1)
    planted = tvm_qwen.compile(model, tmp_path / "planted", harts=1, tuning_records=path)
    assert (plain.kernels_from_records, planted.kernels_from_records) == (0, 1)
    assert "tile_fixed_1x1_of_3" in (tmp_path / "planted/src/kernels.c").read_text()
    assert "tile_fixed_1x1_of_3" not in (tmp_path / "plain/src/kernels.c").read_text()
    x = {"x": np.random.default_rng(1).standard_normal((ROWS, DEPTH), np.float32)}
    first, second = (tvm_qwen.run(each.package, x).outputs["y"] for each in (plain, planted))
    assert first.tobytes() == second.tobytes()


def test_the_last_best_record_wins_whatever_its_objective_and_trials_do_not_count(path):
    plan = SLOW._replace(tile_rows=2)
    later = dataclasses.replace(BEST, trace=plan.trace, objective="instructions")
    append_records(path, [BEST, later, dataclasses.replace(BEST, kind="trial")])
    assert Recorded(Target.of(), path).matmuls([SHAPE]) == [plan]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target": SCALAR._replace(isa="host")}, "another target"),
        ({"target": SCALAR._replace(features=(*SCALAR.features, "zba"))}, "another target"),
        ({"target": SCALAR._replace(vlen=256)}, "another target"),
        ({"target": SCALAR._replace(tiles=("fixed_1x1",))}, "another target"),
        ({"key": SHAPE._replace(format_name="fp32")}, "other shapes"),
        ({"key": SHAPE._replace(depth=8)}, "other shapes"),
        ({"trace": SLOW._replace(depth_block=7).trace}, "tiles that qemu-virt does not have"),
        ({"kind": "trial"}, "unfinished"),
    ],
)
def test_a_record_that_does_not_apply_is_skipped_with_a_message(path, changes, message):
    append_records(path, [dataclasses.replace(BEST, **changes)])
    planner = Recorded(Target.of(), path, notes := Notes())
    assert planner.matmuls([SHAPE]) == Planner(Target.of()).matmuls([SHAPE])
    planner.note_unused()
    assert len(notes) == 1
    assert message in notes[0]


def test_kernels_that_read_one_weight_get_a_panel_that_suits_them_all(path):
    append_records(path, [BEST])
    shapes = [SHAPE._replace(rows=1), SHAPE]
    other, recorded = Recorded(Target.of(), path).matmuls(shapes)
    default = Planner(Target.of()).matmuls(shapes)[0]
    assert other[:2] == default[:2]
    assert recorded == SLOW._replace(panel=math.lcm(3, default.tile_columns))
    assert other.panel == recorded.panel


def test_a_line_torn_at_any_byte_costs_only_itself(path):
    line = BEST.encode()
    for whole in (0, 1):
        for cut in range(1, len(line) - 1, 7):
            path.write_bytes(line * whole + line[:cut])
            assert read_records(path, notes := Notes()) == [BEST] * whole
            assert "cut short" in notes[0]
            append_records(path, [BEST])
            assert path.read_bytes() == line * (whole + 1)


def test_a_file_that_an_editor_saved_is_read_and_added_to(path):
    line = BEST.encode().rstrip()
    path.write_bytes(b"\xef\xbb\xbf" + line + b"\r\n\r\n" + line)
    append_records(path, [BEST])
    assert read_records(path, notes := Notes()) == [BEST] * 3
    assert notes == []


def test_a_file_in_utf16_is_refused_for_that_reason(path):
    path.write_text(BEST.encode().decode(), encoding="utf-16")
    with pytest.raises(InputError, match="save it as UTF-8"):
        read_records(path, Notes())


def test_a_full_disk_leaves_whole_lines(path):
    append_records(path, [BEST])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 50, limits[1]))
    try:
        with pytest.raises(TvmQwenError, match="cannot write"):
            append_records(path, [BEST])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert path.read_bytes() == BEST.encode()


def places(value, where=()):
    yield where
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*where, key))


@pytest.mark.parametrize("wrong", [None, -1, 0, 2**70, "exit(1)", [], [[]], {"a": 1}, float("nan")])
def test_no_field_takes_a_wrong_value(path, wrong):
    for *parents, key in filter(None, places(json.loads(BEST.encode()))):
        where = {*parents, key}
        if where & {"isa", "error", "measured_on"} or (
            wrong == "exit(1)" and "features" in parents
        ):
            continue  # any text will do for these
        table = holder = json.loads(BEST.encode())
        for parent in parents:
            holder = holder[parent]
        is_valid = (key, wrong) in [("features", []), ("rows_first", 0), ("decisions", {"a": 1})]
        if holder[key] == wrong or is_valid:
            continue
        holder[key] = wrong
        path.write_bytes(BEST.encode() + json.dumps(table).encode())
        assert read_records(path, notes := Notes()) == [BEST], key
        assert "line 2: skipped" in notes[0]


@pytest.mark.parametrize(
    "step",
    [
        Step("Annotate", ("l1", 1), ("pragma_import_c",), ()),
        Step("Annotate", ("l1", '"int x;"'), ("vector_reduction",), ()),
        Step("TransformLayout", ("b0", '{"nodes": []}'), (), ()),
        Step("RFactor", ("l1",), (0,), ("b2",)),
        Step("Split", ("b0", None, 2), (1, 0), ("l2", "l3")),
        Step("Split", ("l1", None, 2**40), (1, 0), ("l2", "l3")),
        Step("Parallel", ("l9",), (), ()),
    ],
)
def test_a_trace_holds_only_known_primitives_with_checked_arguments(path, step):
    start = (
        Step("GetSBlock", (), ("result", "main"), ("b0",)),
        Step("GetLoops", ("b0",), (), ("l1",)),
    )
    good, bad = (dataclasses.replace(BEST, trace=Trace((), s)) for s in (start, (*start, step)))
    append_records(path, [good, bad])
    assert read_records(path, notes := Notes()) == [good]
    assert step.primitive in notes[0]


def test_version_1_serves_every_scalar_target_of_its_instruction_set(path):
    decode, wide = SHAPE._replace(rows=1), MatmulPlan(1, 12, 12, 1, 2)
    narrow, row = (
        MatmulPlan(3, 4, 12, 2, 5, rows_first=False, winograd=False),
        RowKey("softmax", 9, 8),
    )
    lines = (
        version_1((decode, plan_1(wide)), (SHAPE, plan_1(narrow))),
        version_1((row, {"rows_per_task": 3})),
    )
    path.write_text("".join(lines))
    for target in (Target.of(), Target.of("sifive-u"), Target.of(mcpu="rv64gc_zba")):
        planner = Recorded(target, path)
        assert planner.matmuls([decode, SHAPE]) == [wide, narrow]
        assert planner.choice(row).trace.decisions == {"rows_per_task": 3}
    for target in (Target.of(vlen=256), Target.of("host")):
        assert Recorded(target, path).choice(SHAPE) is None


@pytest.mark.parametrize(
    ("numerics", "plan"), [("fixed", SLOW._replace(tile_columns=2)), ("int3", SLOW)]
)
def test_a_layout_of_version_1_that_cannot_be_built_is_skipped(path, numerics, plan):
    path.write_text(version_1((SHAPE._replace(format_name=numerics), plan_1(plan))))
    assert read_records(path, notes := Notes()) == []
    assert len(notes) == 1


def test_other_files_are_refused_by_name(tmp_path):
    model = save_model(tmp_path / "model.onnx")
    before = model.read_bytes()
    for wrong in (model, tmp_path, tmp_path / "absent"):
        with pytest.raises(InputError, match=wrong.name):
            Recorded(Target.of(), wrong)
    with pytest.raises(InputError, match="holds no tuning records"):
        tvm_qwen.tune(model, model)
    assert model.read_bytes() == before


def test_the_shipped_records_all_apply_and_claim_a_gain():
    notes = Notes()
    records = [record for file in shipped_files() for record in read_records(file, notes)]
    assert notes == []
    assert records
    for record in records:
        assert Recorded(Target.of(vlen=record.target.vlen)).choice(record.key).trace == record.trace
        assert record.ratio < 1


def test_a_shipped_record_still_executes_fewer_instructions_than_the_default(tmp_path):
    """Counted anew, so it fails when the rules have caught up with the records."""
    records = [record for file in shipped_files() for record in read_records(file, SILENT)]
    record = min((r for r in records if r.objective == "instructions"), key=lambda r: r.ratio)
    _, rows, depth = record.key
    ports = {"x": ("float32", [rows, depth])}, {"y": ("float32", [rows, 32])}
    nodes, weight = [helper.make_node("MatMul", ["x", "w"], ["y"])], np.ones((depth, 32), "float32")
    model = save_graph(tmp_path / "m.onnx", nodes, *ports, {"w": weight})
    flags = {"harts": 1, "vlen": record.target.vlen}
    (task,) = (each for each in list_tasks(model, **flags) if each.key == record.key)
    setup = TrialSetup(CompileOptions(**flags), INSTRUCTIONS)
    ((again, _),) = measure(setup, setup.default(task), [record.trace], 1)
    assert again.ratio < INSTRUCTIONS.margin
