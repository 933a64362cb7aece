import dataclasses
import json
import resource
import signal

import numpy as np
import pytest

import tvm_qwen
from one_matmul import DEPTH, ROWS, SHAPE, save_model
from tvm_qwen.compiler.recorded import Recorded, shipped_files
from tvm_qwen.compiler.records import Record, append_records, read_records
from tvm_qwen.schedules.choices import Chooser, MatmulPlan
from tvm_qwen.system.errors import InputError, TvmQwenError
from tvm_qwen.target.target import Target

SLOW = MatmulPlan(1, 1, 3, 1, 1, winograd=False)
BEST = Record("best", "riscv64", (SHAPE,), (SLOW,), (0.5,), (0.9,), None, {"qemu": "7.2"})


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
    assert "tile_integer_1x1_of_3" in (tmp_path / "planted/src/kernels.c").read_text()
    assert "tile_integer_1x1_of_3" not in (tmp_path / "plain/src/kernels.c").read_text()
    x = {"x": np.random.default_rng(1).standard_normal((ROWS, DEPTH), np.float32)}
    first, second = (tvm_qwen.run(each.package, x).outputs["y"] for each in (plain, planted))
    assert first.tobytes() == second.tobytes()


def test_the_last_best_record_wins_and_trials_do_not_count(path):
    later = dataclasses.replace(BEST, plans=(SLOW._replace(tile_rows=2),))
    append_records(path, [BEST, later, dataclasses.replace(BEST, kind="trial")])
    assert Recorded(Target.of(), path).matmuls([SHAPE]) == [later.plans[0]._replace(recorded=True)]


@pytest.mark.parametrize(
    ("isa", "shape", "kind", "message"),
    [
        ("host", SHAPE, "best", "other shapes, numerics, instruction sets"),
        ("riscv64", SHAPE._replace(numerics="fp32"), "best", "other shapes"),
        ("riscv64", SHAPE._replace(depth=8), "best", "other shapes"),
        ("riscv64", SHAPE, "trial", "unfinished"),
    ],
)
def test_a_record_that_does_not_apply_is_skipped_with_a_message(path, isa, shape, kind, message):
    append_records(path, [dataclasses.replace(BEST, kind=kind)])
    chooser = Recorded(Target.of("host" if isa == "host" else "qemu-virt"), path, notes := Notes())
    assert chooser.matmuls([shape]) == Chooser(chooser.target).matmuls([shape])
    chooser.note_unused()
    assert len(notes) == 1
    assert message in notes[0]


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
        if key in ("isa", "error", "measured_on") or "measured_on" in parents:
            continue  # any text will do for these
        if key == "vlen" and wrong is None:
            continue
        table = holder = json.loads(BEST.encode())
        for parent in parents:
            holder = holder[parent]
        holder[key] = wrong
        path.write_bytes(BEST.encode() + json.dumps(table).encode())
        assert read_records(path, notes := Notes()) == [BEST], key
        assert "line 2: skipped" in notes[0]


@pytest.mark.parametrize(
    ("numerics", "plans"),
    [
        ("fixed", [SLOW._replace(tile_columns=2)]),
        ("fixed", [SLOW, SLOW._replace(panel=4)]),
        ("int3", [SLOW]),
    ],
)
def test_a_layout_that_cannot_be_built_is_skipped(path, numerics, plans):
    shapes, ones = (SHAPE._replace(numerics=numerics),) * len(plans), (1.0,) * len(plans)
    append_records(path, [Record("best", "riscv64", shapes, tuple(plans), ones, ones, None, {})])
    assert read_records(path, notes := Notes()) == []
    assert len(notes) == 1


def test_a_record_for_a_tile_that_the_target_lacks_is_skipped(path):
    shapes = (SHAPE._replace(numerics="int8"),)
    append_records(path, [Record("best", "riscv64", shapes, (SLOW,), (1.0,), (1.0,), None, {})])
    chooser = Recorded(Target.of(), path, notes := Notes())
    assert chooser.matmuls(shapes) == Chooser(Target.of()).matmuls(shapes)
    chooser.note_unused()
    assert "tiles that qemu-virt does not have" in notes[0]


def test_other_files_are_refused_by_name(tmp_path):
    model = save_model(tmp_path / "model.onnx")
    before = model.read_bytes()
    for wrong in (model, tmp_path, tmp_path / "absent"):
        with pytest.raises(InputError, match=wrong.name):
            Recorded(Target.of(), wrong)
    with pytest.raises(InputError, match="holds no tuning records"):
        tvm_qwen.tune(model, model)
    assert model.read_bytes() == before


def test_the_shipped_records_all_apply_and_none_loses_to_the_default():
    notes = Notes()
    records = [record for file in shipped_files() for record in read_records(file, notes)]
    assert records
    assert notes == []
    assert all(record.kind == "best" and max(record.ratios) <= 1 for record in records)


def test_a_record_serves_its_own_vector_length_and_version_1_only_scalar_code(path):
    wide = MatmulPlan(5, 256, 512, 2, 2, winograd=False)
    old = BEST.encode().replace(b'"format_version": 2', b'"format_version": 1')
    path.write_bytes(old.replace(b' "vlen": null,', b""))
    append_records(path, [dataclasses.replace(BEST, plans=(wide,), vlen=1024)])
    for vlen, plan in ((None, SLOW), (1024, wide)):
        chosen = Recorded(Target.of(vlen=vlen), path).matmuls([SHAPE])
        assert chosen == [plan._replace(recorded=True)]
    chooser = Recorded(target := Target.of(vlen=256), path, notes := Notes())
    assert chooser.matmuls([SHAPE]) == Chooser(target).matmuls([SHAPE])
    chooser.note_unused()
    assert "2 of 2 tasks" in notes[0]
